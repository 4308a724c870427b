//! ProxmoxNodeMaintenance and ProxmoxRebalance, which are cluster-scoped.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::site::NODE_NAME;

/// The Proxmox node to close to new VMs, and whether to empty it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "ProxmoxNodeMaintenance"
)]
#[kube(shortname = "pxnm", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(label("clusterctl.cluster.x-k8s.io/move", ""))]
#[kube(
    status = "ProxmoxNodeMaintenanceStatus",
    doc = "A cordon on a Proxmox node, and its drain. Deleting it opens the node again."
)]
#[kube(
    printcolumn(name = "Node", type_ = "string", json_path = ".spec.node"),
    printcolumn(name = "Site", type_ = "string", json_path = ".status.site"),
    printcolumn(
        name = "Cordoned",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Cordoned')].status"
    ),
    printcolumn(name = "Remaining", type_ = "integer", json_path = ".status.remaining"),
    printcolumn(
        name = "SafeToReboot",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='SafeToReboot')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='SafeToReboot')].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new("!has(self.replaceMachines) || !self.replaceMachines || (has(self.drain) && self.drain)").message("needs drain: true").field_path(".replaceMachines"))]
pub struct ProxmoxNodeMaintenanceSpec {
    /// The name of the Proxmox node, such as `pve1`.
    #[schemars(length(max = 63), regex(pattern = NODE_NAME))]
    pub node: String,
    /// The name of its Proxmox cluster, or the fingerprint of that cluster's CA. Default: the only
    /// one that has such a node.
    #[schemars(length(min = 1, max = 128))]
    pub site: Option<String>,
    /// Whether this installation's VMs are migrated off the node. Default: false.
    pub drain: Option<bool>,
    /// Whether a Machine whose VM cannot migrate is deleted, for Cluster API to make another. That
    /// is never done if it would cost etcd its quorum, or lose a data disk. Default: false.
    pub replace_machines: Option<bool>,
    /// How many migrations may run at once in the Proxmox cluster. Default: 2.
    #[schemars(range(min = 1, max = 16))]
    pub parallel_migrations: Option<u8>,
    /// Whether the status only shows what would be done. The node then stays open. Default: false.
    pub dry_run: Option<bool>,
    /// A number to raise, to have migrations that have failed tried again.
    pub attempt: Option<u32>,
}

/// How far the node has been emptied.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxNodeMaintenanceStatus {
    /// `Cordoned`, `Drained`, `SafeToReboot` and `Paused`.
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The `metadata.generation` that the controller has last worked from.
    pub observed_generation: Option<i64>,
    /// The name of the Proxmox cluster that is meant.
    pub site: Option<String>,
    /// The number of this installation's VMs that are still on the node.
    pub remaining: Option<u32>,
    /// Every guest that is on the node, whoever it belongs to.
    pub guests: Option<Vec<Guest>>,
    /// The Machine that is being replaced, until its successor is up.
    pub replacement: Option<MachineReplacement>,
}

/// A Machine that is being replaced.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct MachineReplacement {
    /// The Machine's namespace.
    pub namespace: String,
    /// The name of its Cluster.
    pub cluster: String,
    /// The Machine's name.
    pub name: String,
    /// The name of its MachineDeployment or MachineSet, or empty for a control plane.
    pub set: String,
    /// The number of healthy Machines that the set had.
    pub replicas: u32,
}

/// The Proxmox cluster whose VMs are to be spread again.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(group = "infrastructure.cluster.x-k8s.io", version = "v1beta1", kind = "ProxmoxRebalance")]
#[kube(shortname = "pxrb", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(
    status = "ProxmoxRebalanceStatus",
    doc = "A request to restore the spread of VMs and their required rules, once."
)]
#[kube(
    printcolumn(name = "Site", type_ = "string", json_path = ".status.site"),
    printcolumn(name = "Remaining", type_ = "integer", json_path = ".status.remaining"),
    printcolumn(
        name = "Balanced",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Balanced')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Balanced')].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ProxmoxRebalanceSpec {
    /// The name of the Proxmox cluster, or the fingerprint of its CA. Default: the only one.
    #[schemars(length(min = 1, max = 128))]
    pub site: Option<String>,
    /// Whether the status only shows what would be moved. Default: false.
    pub dry_run: Option<bool>,
    /// A number to raise, to have a rebalance that has ended done again.
    pub attempt: Option<u32>,
}

/// How far a rebalance has come.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxRebalanceStatus {
    /// `Balanced` and `Paused`.
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The `metadata.generation` that the controller has last worked from.
    pub observed_generation: Option<i64>,
    /// The name of the Proxmox cluster that is meant.
    pub site: Option<String>,
    /// The number of VMs that are still in a wrong place.
    pub remaining: Option<u32>,
    /// Those VMs.
    pub guests: Option<Vec<Guest>>,
}

/// A VM or container, and what becomes of it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Guest {
    /// The guest's number.
    #[serde(rename = "vmID")]
    pub vm_id: u32,
    /// The guest's name.
    pub name: Option<String>,
    /// The object that owns it, as `kind/namespace/name`. Absent if it is not this installation's.
    pub owner: Option<String>,
    /// The Proxmox node that has it.
    pub node: String,
    /// Whether a reboot of that node would stop it.
    pub running: bool,
    /// What becomes of it.
    pub state: GuestState,
    /// The node that it moves to.
    pub target: Option<String>,
    /// Why it does not move, or not yet.
    pub message: Option<String>,
}

/// What becomes of a guest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum GuestState {
    /// The guest has a target, and waits for its turn.
    Queued,
    /// The guest is being migrated.
    Migrating,
    /// The guest's Machine is being replaced.
    Replacing,
    /// The guest cannot move just now, for a cause that is likely to pass.
    Waiting,
    /// The guest stays until someone acts.
    #[default]
    Staying,
}
