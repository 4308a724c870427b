//! ProxmoxMachine.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    capi::{Initialization, MachineAddress},
    cloud_init::CloudInit,
    disk::Disk,
    image::Image,
    vm_fields::with_vm_fields,
};

with_vm_fields! {
    /// The VM to make. It is read until the VM is created; to change a machine, replace it.
    #[skip_serializing_none]
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
    #[serde(rename_all = "camelCase")]
    #[non_exhaustive]
    #[kube(
        group = "infrastructure.cluster.x-k8s.io",
        version = "v1beta1",
        kind = "ProxmoxMachine",
        namespaced
    )]
    #[kube(category = "cluster-api", shortname = "pxm", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
    #[kube(status = "ProxmoxMachineStatus", doc = "The QEMU VM of a Cluster API Machine.")]
    #[kube(validation = Rule::new("!has(oldSelf.spec.providerID) || (has(self.spec.providerID) && self.spec.providerID == oldSelf.spec.providerID)").message("providerID cannot change once it is set").field_path(".spec.providerID"))]
    #[kube(
        printcolumn(
            name = "Cluster",
            type_ = "string",
            json_path = r".metadata.labels.cluster\.x-k8s\.io/cluster-name"
        ),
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
        printcolumn(name = "Node", type_ = "string", json_path = ".status.node"),
        printcolumn(name = "VMID", type_ = "integer", json_path = ".status.vmID"),
        printcolumn(
            name = "Address",
            type_ = "string",
            json_path = ".status.addresses[?(@.type=='InternalIP')].address"
        ),
        printcolumn(
            name = "Domain",
            type_ = "string",
            json_path = ".status.failureDomain",
            priority = "1"
        ),
        printcolumn(
            name = "Power",
            type_ = "string",
            json_path = ".status.instanceStatus",
            priority = "1"
        ),
        printcolumn(
            name = "ProviderID",
            type_ = "string",
            json_path = ".spec.providerID",
            priority = "1"
        ),
        printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
    )]
    // `x == string(x)` tells a text from a number. The controller checks an amount with a unit.
    #[x_kube(validation = Rule::new("!has(self.hardware) || !has(self.hardware.memory) || (has(self.expectNode) && !self.expectNode) || (self.hardware.memory == string(self.hardware.memory) && self.hardware.memory.matches('[A-Za-z]')) || int(self.hardware.memory) >= 512").message("is in MiB, and too little for a Node; for GiB, add the unit, as in 16Gi").field_path(".hardware.memory"))]
    #[x_kube(validation = Rule::new("!has(self.options) || !has(self.options.balloon) || has(self.instanceType) || self.options.balloon == string(self.options.balloon) || (has(self.hardware) && has(self.hardware.memory) && self.hardware.memory == string(self.hardware.memory)) || self.options.balloon <= (has(self.hardware) && has(self.hardware.memory) ? self.hardware.memory : 4096)").message("must not exceed hardware.memory").field_path(".options.balloon"))]
    #[x_kube(validation = Rule::new("!has(self.options) || !has(self.options.vcpus) || has(self.instanceType) || self.options.vcpus <= (has(self.hardware) && has(self.hardware.cpu) ? self.hardware.cpu : 2) * (has(self.hardware) && has(self.hardware.sockets) ? self.hardware.sockets : 1)").message("must not exceed hardware.cpu times hardware.sockets").field_path(".options.vcpus"))]
    #[x_kube(validation = Rule::new("!has(self.sizeFromTemplate) || !self.sizeFromTemplate || (!has(self.instanceType) && (has(self.image.template) || has(self.image.byVersion)))").message("needs a template in image, and no instanceType").field_path(".sizeFromTemplate"))]
    pub struct ProxmoxMachineSpec {
        /// `proxmox://<SMBIOS UUID>`. The controller sets it before it creates the VM; it never changes.
        #[serde(rename = "providerID")]
        #[schemars(length(min = 1, max = 512))]
        pub provider_id: Option<String>,
        /// Cluster API copies this to the Machine's `spec.failureDomain`. CAPVE never sets it.
        #[schemars(length(max = 256))]
        pub failure_domain: Option<String>,
        /// Whether the guest becomes a Node. One that does not, such as a k0s controller, counts as
        /// bootstrapped once cloud-init has finished or the manager's `--bootstrap-timeout` has passed. Default: true.
        pub expect_node: Option<bool>,
        /// What the root disk is made from.
        pub image: Image,
        /// The ProxmoxInstanceType, in this namespace, that gives what `hardware` and `disks` leave out.
        #[schemars(length(min = 1, max = 253))]
        pub instance_type: Option<String>,
        /// Whether the cores, sockets and memory that `hardware` leaves out are those of the VM template.
        /// The controller then writes them there before it makes the VM. Default: false.
        pub size_from_template: Option<bool>,
        /// The root disk's settings, and further disks from `scsi1` on.
        #[schemars(length(max = 25))]
        #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
        pub disks: Option<Vec<Disk>>,
        /// Cloud-config of your own.
        pub cloud_init: Option<CloudInit>,
    }
}

/// What was last seen of the VM. All of it can be rebuilt.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxMachineStatus {
    /// `Ready`, `Reconciled`, `AddressesKnown`, `Bootstrapped`, `InFailureDomain`, `WellPlaced`, `HighlyAvailable` and `Paused`.
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The `metadata.generation` that the controller has last worked from.
    pub observed_generation: Option<i64>,
    /// Whether the VM has been configured and seen running.
    pub initialization: Option<Initialization>,
    /// The same as `initialization.provisioned`, for tools that know the older contract.
    pub ready: Option<bool>,
    /// The Proxmox node that has the VM.
    pub node: Option<String>,
    /// The failure domain that this node is in.
    pub failure_domain: Option<String>,
    /// The site's `region`, or else the name of the Proxmox cluster.
    pub region: Option<String>,
    /// The VM's number.
    #[serde(rename = "vmID")]
    pub vm_id: Option<u32>,
    /// The VM's power state. Absent while there is no VM.
    pub instance_status: Option<InstanceStatus>,
    /// When `instanceStatus` was seen to change.
    pub instance_status_since: Option<Time>,
    /// The guest's host name and IP addresses.
    #[schemars(length(max = 256))]
    pub addresses: Option<Vec<MachineAddress>>,
    /// The IP address that the guest is expected to keep. For a control plane machine it is the
    /// first that it had, which etcd and its certificates name.
    pub expected_address: Option<String>,
    /// A copy of the claim annotation, which puts that back after a `kubectl replace`.
    pub claim: Option<String>,
}

/// Whether a VM runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
#[schemars(description = "")]
pub enum InstanceStatus {
    /// The guest runs.
    Running,
    /// The VM is off.
    Stopped,
    /// The VM is on, but paused, suspended or halted by an I/O error.
    Paused,
}
