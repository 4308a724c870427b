//! ProxmoxClusterIdentity, which is cluster-scoped.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    image::TemplateSelector,
    site::{NODE_NAME, POOL_NAME, STORAGE_ID, ServerRef, VMID_RANGE},
};

/// A Proxmox cluster, who may use it, and within which limits.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "ProxmoxClusterIdentity",
    plural = "proxmoxclusteridentities"
)]
#[kube(shortname = "pxid", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(label("clusterctl.cluster.x-k8s.io/move-hierarchy", ""))]
#[kube(
    status = "ProxmoxClusterIdentityStatus",
    doc = "Credentials for Proxmox that namespaces may use, and cannot read."
)]
#[kube(
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Proxmox", type_ = "string", json_path = ".spec.serverRef.endpoint"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.proxmoxVersion"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new("!has(self.serverRef.secretRef.__namespace__)").message("is always the manager's; remove it").field_path(".serverRef.secretRef.namespace"))]
pub struct ProxmoxClusterIdentitySpec {
    /// The Proxmox API, and the Secret for it in the manager's namespace. That Secret is deleted
    /// with this object.
    pub server_ref: ServerRef,
    /// The namespaces that may use this identity. Default: none.
    pub allowed_namespaces: Option<AllowedNamespaces>,
    /// What their specs may name. Default: all that the token may use, and no existing VM.
    pub bounds: Option<Bounds>,
    /// How much each of them may have on this Proxmox cluster. Default: no limit.
    pub quota: Option<Quota>,
}

/// Namespaces. One is allowed if it is listed, or if the selector matches it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
#[x_kube(validation = Rule::new("has(self.list) || has(self.selector)").message("needs a list or a selector; `selector: {}` allows every namespace"))]
pub struct AllowedNamespaces {
    /// The names of namespaces.
    #[schemars(
        length(max = 1024),
        inner(length(max = 63), regex(pattern = r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"))
    )]
    pub list: Option<Vec<String>>,
    /// The labels of namespaces. An empty selector matches all.
    pub selector: Option<LabelSelector>,
}

/// What the users of an identity may name. A field that is unset allows anything of its kind.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Bounds {
    /// The resource pool that every new VM joins.
    #[schemars(length(max = 128), regex(pattern = POOL_NAME))]
    pub pool: Option<String>,
    /// The only Proxmox nodes that VMs are made on or moved to. A spec can then name no HA group.
    #[schemars(length(min = 1, max = 256), inner(length(max = 63), regex(pattern = NODE_NAME)))]
    pub nodes: Option<Vec<String>>,
    /// The only storages that new VMs get their disks on, and that a spec may name for disks,
    /// downloads or seeds.
    #[schemars(length(min = 1, max = 64), inner(length(max = 128), regex(pattern = STORAGE_ID)))]
    pub storages: Option<Vec<String>>,
    /// The only bridges and VLANs that NICs may be on.
    #[schemars(length(min = 1, max = 64))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["bridge".into()]))]
    pub networks: Option<Vec<AllowedNetwork>>,
    /// The only images, ISOs and templates that VMs may be made from.
    pub images: Option<AllowedImages>,
    /// The only VMIDs that new VMs get, such as `2000-2999`.
    #[serde(rename = "vmIDRange")]
    #[schemars(length(max = 19), regex(pattern = VMID_RANGE))]
    #[x_kube(validation = Rule::new("int(self.split('-')[0]) <= int(self.split('-')[1])").message("must begin with the lower VMID"))]
    pub vm_id_range: Option<String>,
    /// Whether a VM that exists may be taken over, by `adopt`, `existing-vm` or a provider ID.
    /// That is then any VM that the token may change, and that no other namespace has. Default: false.
    pub allow_adoption: Option<bool>,
    /// Whether `copyOf` may copy any VM that the token may clone. Default: false.
    pub allow_copies: Option<bool>,
}

/// A bridge, and the VLANs on it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct AllowedNetwork {
    /// The name of a bridge or SDN vnet.
    #[schemars(length(max = 64), regex(pattern = r"^[a-zA-Z0-9_.-]+$"))]
    pub bridge: String,
    /// The VLANs that a NIC's `tag` and `trunks` may name. 0 allows a NIC with no tag, to which a
    /// VLAN-aware bridge passes every VLAN. Default: all.
    #[schemars(length(min = 1, max = 4095), inner(range(max = 4094)))]
    pub vlans: Option<Vec<u32>>,
}

/// The sources of disks. A field that is unset allows nothing of its kind.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct AllowedImages {
    /// The URLs of images, or of the folders that they are in.
    #[schemars(
        length(max = 64),
        inner(length(max = 4096), regex(pattern = r"^https?://[^ *?#/][^ *?#]*$"))
    )]
    pub urls: Option<Vec<String>>,
    /// What an `image.volume` or an `iso` may begin with, such as `local:iso/`.
    #[schemars(
        length(max = 64),
        inner(length(max = 512), regex(pattern = r"^[a-zA-Z][a-zA-Z0-9._-]*:[a-zA-Z0-9/_.+-]*$"))
    )]
    pub volumes: Option<Vec<String>>,
    /// Templates. An `image.template` must state all that one of these states.
    #[schemars(length(max = 64))]
    pub templates: Option<Vec<TemplateSelector>>,
}

/// The most that the VMs of one namespace may add up to. A field that is unset has no limit.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Quota {
    /// The number of VMs, running or not.
    #[schemars(range(max = 1000000))]
    pub vms: Option<u32>,
    /// The number of vCPUs.
    #[schemars(range(max = 1000000))]
    pub cpus: Option<u32>,
    /// Memory, as a number of MiB or with a unit, such as `256Gi`.
    #[serde(default, deserialize_with = "crate::memory::deserialize")]
    #[schemars(schema_with = "crate::memory::schema::<0>")]
    pub memory: Option<u32>,
    /// The full size of all disks, in binary units, such as `2T`.
    #[schemars(length(max = 24))]
    #[x_kube(validation = Rule::new("self.matches('^[0-9]+([.][0-9]+)? ?[KMGTkmgt][iI]?[bB]?$')").message("must be a size with a unit, such as 2T"))]
    pub disk: Option<String>,
    /// Whether a disk may have `keep` although `disk` is set. Such a disk no longer counts once its
    /// VM has gone. Default: false.
    pub allow_kept_disks: Option<bool>,
}

/// The last observed state of the identity's Proxmox cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxClusterIdentityStatus {
    /// `Ready`, `Authorized`, `Schedulable` and `Paused`.
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The `metadata.generation` that the controller has last worked from.
    pub observed_generation: Option<i64>,
    /// The release of Proxmox VE on the node that answers.
    pub proxmox_version: Option<String>,
    /// What each namespace that names the identity has. Absent if there is no quota.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["namespace".into()]))]
    pub usage: Option<Vec<NamespaceUsage>>,
}

/// What counts against the quota of one namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct NamespaceUsage {
    /// The namespace's name.
    pub namespace: String,
    /// The number of VMs.
    pub vms: u32,
    /// The number of vCPUs.
    pub cpus: u32,
    /// The memory, such as `24G`.
    pub memory: String,
    /// The full size of all disks, such as `300G`.
    pub disk: String,
}
