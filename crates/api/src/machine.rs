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
    hardware::Hardware,
    image::Image,
    interface::Interface,
    network::Network,
    options::Options,
    placement::{HighAvailability, Placement},
};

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
#[x_kube(validation = Rule::new("!has(self.options) || !has(self.options.balloon) || has(self.instanceType) || self.options.balloon <= (has(self.hardware) && has(self.hardware.memory) ? self.hardware.memory : 4096)").message("must not exceed hardware.memory").field_path(".options.balloon"))]
#[x_kube(validation = Rule::new("!has(self.options) || !has(self.options.vcpus) || has(self.instanceType) || self.options.vcpus <= (has(self.hardware) && has(self.hardware.cpu) ? self.hardware.cpu : 2) * (has(self.hardware) && has(self.hardware.sockets) ? self.hardware.sockets : 1)").message("must not exceed hardware.cpu times hardware.sockets").field_path(".options.vcpus"))]
#[x_kube(validation = Rule::new("!has(self.networkDevices) || !((has(self.hardware) && has(self.hardware.networkDevice)) || (has(self.network) && has(self.network.ipConfig)))").message("replaces hardware.networkDevice and network.ipConfig; remove those").field_path(".networkDevices"))]
#[x_kube(validation = Rule::new("!has(self.disks) || !has(self.hardware) || !has(self.hardware.disk) || self.disks.all(disk, disk.name != 'root' || !has(disk.size))").message("is shorthand for the size of the disk named root; give only one").field_path(".hardware.disk"))]
pub struct ProxmoxMachineSpec {
    /// `proxmox://<SMBIOS UUID>`. The controller sets it before it creates the VM; it never changes.
    #[serde(rename = "providerID")]
    #[schemars(length(min = 1, max = 512))]
    pub provider_id: Option<String>,
    /// The Proxmox node to create the VM on. Default: the scheduler's choice. `status.node` tells
    /// where the VM is now.
    #[schemars(length(max = 63), regex(pattern = r"^([a-zA-Z0-9][a-zA-Z0-9-]*)?$"))]
    pub node: Option<String>,
    /// The storage for the root disk, unless that names one. Default: the ProxmoxCluster's `diskStorage`.
    #[schemars(length(max = 128), regex(pattern = r"^([a-zA-Z][a-zA-Z0-9._-]*[a-zA-Z0-9])?$"))]
    pub storage: Option<String>,
    /// The VMID to create the VM with; the machine waits while it is taken. Default, and for 0:
    /// the scheduler's choice.
    #[serde(rename = "vmID")]
    #[x_kube(validation = Rule::new("self == 0 || (self >= 100 && self <= 999999999)").message("must be from 100 to 999999999"))]
    #[x_kube(validation = Rule::new("self != 9999").message("9999 owns the volumes of the Proxmox CSI driver; choose another"))]
    pub vm_id: Option<u32>,
    /// Cluster API copies this to the Machine's `spec.failureDomain`. CAPVE never sets it.
    #[schemars(length(max = 256))]
    pub failure_domain: Option<String>,
    /// The nodes that the VM may go to, and the VMs that it is to be with or away from.
    pub placement: Option<Placement>,
    /// Enrolment in Proxmox's HA manager. Default: none.
    pub high_availability: Option<HighAvailability>,
    /// Whether the guest becomes a Node. One that does not, such as a k0s controller, counts as
    /// bootstrapped once cloud-init has finished or the manager's `--bootstrap-timeout` has passed. Default: true.
    pub expect_node: Option<bool>,
    /// The resource pool that the VM joins; it must exist. Default: the ProxmoxCluster's `pool`.
    #[schemars(length(max = 128), regex(pattern = r"^[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}$"))]
    pub pool: Option<String>,
    /// What the root disk is made from.
    pub image: Image,
    /// The ProxmoxInstanceType, in this namespace, that gives what `hardware` and `disks` leave out.
    #[schemars(length(min = 1, max = 253))]
    pub instance_type: Option<String>,
    /// CPU, memory, disk and NIC.
    pub hardware: Option<Hardware>,
    /// The root disk's settings, and further disks from `scsi1` on.
    #[schemars(length(max = 25))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub disks: Option<Vec<Disk>>,
    /// The guest's addresses and resolver. Default: DHCP for IPv4.
    pub network: Option<Network>,
    /// The NICs, from `net0` on. `hardware.networkDevice` and `network.ipConfig` are shorthand for
    /// one that is named `eth0`.
    #[schemars(length(min = 1, max = 16))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub network_devices: Option<Vec<Interface>>,
    /// Public keys for the image's default user; with Ignition, for `core`.
    #[schemars(length(max = 64), inner(length(min = 1, max = 16384)))]
    pub ssh_authorized_keys: Option<Vec<String>>,
    /// Cloud-config of your own.
    pub cloud_init: Option<CloudInit>,
    /// Further Proxmox settings.
    pub options: Option<Options>,
}

/// What was last seen of the VM. All of it can be rebuilt.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxMachineStatus {
    /// `Ready`, `Reconciled`, `AddressesKnown`, `Bootstrapped`, `InFailureDomain`, `HighlyAvailable` and `Paused`.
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
