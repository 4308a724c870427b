//! ProxmoxVM.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    image::Image,
    machine::InstanceStatus,
    site::{LABEL_VALUE, SiteSpec, one_server},
    vm_fields::with_vm_fields,
    vm_parts::{Adoption, CopySource, Deletion, Drift, PowerState, Smbios, VmCloudInit, VmDisk},
};

with_vm_fields! {
    /// The VM to make or adopt, and to keep as this says.
    #[skip_serializing_none]
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
    #[serde(rename_all = "camelCase")]
    #[non_exhaustive]
    #[kube(
        group = "infrastructure.cluster.x-k8s.io",
        version = "v1beta1",
        kind = "ProxmoxVM",
        namespaced
    )]
    #[kube(shortname = "pxvm", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
    #[kube(label("clusterctl.cluster.x-k8s.io/move-hierarchy", ""))]
    #[kube(
        status = "ProxmoxVMStatus",
        doc = "A QEMU VM outside any cluster, kept in sync with its spec."
    )]
    #[kube(validation = fixed_with("adopt", "vmID"), validation = fixed_with("image", "sync"), validation = fixed_with("copyOf", "sync"))]
    #[kube(
        printcolumn(name = "Site", type_ = "string", json_path = ".status.site"),
        printcolumn(name = "Node", type_ = "string", json_path = ".status.node"),
        printcolumn(name = "VMID", type_ = "integer", json_path = ".status.vmID"),
        printcolumn(name = "Power", type_ = "string", json_path = ".status.instanceStatus"),
        printcolumn(name = "Sync", type_ = "string", json_path = ".status.sync"),
        printcolumn(name = "Address", type_ = "string", json_path = ".status.addresses[0]"),
        printcolumn(name = "MAC", type_ = "string", json_path = ".status.macAddresses[0]"),
        printcolumn(
            name = "Reason",
            type_ = "string",
            json_path = ".status.conditions[?(@.type=='Ready')].reason"
        ),
        printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
    )]
    #[x_kube(validation = Rule::new("[has(self.image), has(self.copyOf), has(self.adopt)].filter(given, given).size() <= 1").message("takes only one of image, copyOf and adopt"))]
    #[x_kube(validation = Rule::new("!has(self.image) || !has(self.image.byVersion)").message("is for Machines, which have a version").field_path(".image.byVersion"))]
    #[x_kube(validation = Rule::new("!has(self.adopt) || (size(self.sites) == 1 && !has(self.node) && !has(self.vmID) && !has(self.pool) && !has(self.cloudInit))").message("goes with one site, and with no node, vmID, pool or cloudInit").field_path(".adopt"))]
    #[x_kube(validation = Rule::new("has(self.image) || has(self.cloudInit) || !(has(self.sshAuthorizedKeys) || has(self.network) || (has(self.networkDevices) && self.networkDevices.exists(nic, has(nic.ipv4) || has(nic.ipv6) || has(nic.routes) || has(nic.metric) || has(nic.nameServers) || has(nic.searchDomains))))").message("keys and addresses reach a guest through cloud-init; add `cloudInit: {}`, or remove them"))]
    #[x_kube(validation = Rule::new("!has(self.options) || !has(self.options.clusterTags)").message("is for machines; remove it").field_path(".options.clusterTags"))]
    #[x_kube(validation = Rule::new("!has(self.hardware) || !has(self.hardware.pciDevices) || self.hardware.pciDevices.all(device, !has(device.resourceName))").message("resourceName is for machines; remove it").field_path(".hardware.pciDevices"))]
    pub struct ProxmoxVMSpec {
        /// The Proxmox clusters to choose from. Of those where the VM fits, the least loaded is taken.
        /// Keep the entry that the VM is on.
        #[schemars(length(min = 1, max = 16))]
        #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
        pub sites: Vec<NamedSite>,
        /// What the root disk is made from. With none of `image`, `copyOf` and `adopt`, it is blank.
        pub image: Option<Image>,
        /// An ordinary VM whose disks are copied, on its node.
        pub copy_of: Option<CopySource>,
        /// An existing VM to take over. Only what this spec states is then kept in sync.
        pub adopt: Option<Adoption>,
        /// An ISO that Proxmox has, such as `local:iso/debian.iso`, for the CD-ROM drive `ide2`.
        #[schemars(
            length(max = 512),
            regex(pattern = r"^[a-zA-Z][a-zA-Z0-9._-]*:iso/[a-zA-Z0-9_.+-]+$")
        )]
        pub iso: Option<String>,
        /// The root disk's settings, and further disks. A disk is added and grown, and never shrunk or removed.
        #[schemars(length(max = 25))]
        #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
        pub disks: Option<Vec<VmDisk>>,
        /// The names of disks and NICs, and `iso`. Default: `root`, `iso`, and for a blank VM its first NIC.
        #[schemars(length(min = 1, max = 16), inner(length(max = 15)))]
        pub boot_order: Option<Vec<String>>,
        /// What the guest reads as its system information.
        pub smbios: Option<Smbios>,
        /// What cloud-init is given at the first boot. Default: with `image`, the host name and network.
        pub cloud_init: Option<VmCloudInit>,
        /// Whether the VM is kept running, kept off, or left alone. Default: `Running`, and for an
        /// adopted VM `Unmanaged`.
        pub power_state: Option<PowerState>,
        /// What is done when the VM differs from this spec.
        pub drift: Option<Drift>,
        /// What becomes of the VM when this object is deleted.
        pub deletion: Option<Deletion>,
    }
}

/// The rule that fixes a field which says where the VM came from. Until the status has `sign`, a mistake can be put right.
fn fixed_with(field: &str, sign: &str) -> kube::core::Rule {
    let rule = format!(
        "!has(oldSelf.status) || !has(oldSelf.status.{sign}) || (has(self.spec.{field}) ? has(oldSelf.spec.{field}) && self.spec.{field} == oldSelf.spec.{field} : !has(oldSelf.spec.{field}))"
    );
    kube::core::Rule::new(rule)
        .message("cannot change once there is a VM; make a new ProxmoxVM")
        .field_path(format!(".spec.{field}"))
}

/// A Proxmox cluster, and where things go on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!has(self.region)").message("is for the Nodes of a cluster; remove it").field_path(".region"))]
#[x_kube(validation = Rule::new("!has(self.bootstrapDelivery) || self.bootstrapDelivery != 'Snippets' || (has(self.storage) && has(self.storage.name) && !has(self.storage.path))").message("needs the name of a storage that exists, and no path").field_path(".storage"))]
#[x_kube(validation = one_server())]
pub struct NamedSite {
    /// The site's name, which the status shows.
    #[schemars(length(max = 63), regex(pattern = LABEL_VALUE))]
    pub name: String,
    /// The site fields.
    #[serde(flatten)]
    pub site: SiteSpec,
}

/// What was last seen of the VM.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxVMStatus {
    /// `Ready`, `Reconciled`, `InSync`, `AddressesKnown`, `WellPlaced`, `HighlyAvailable` and `Paused`.
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The `metadata.generation` that the controller has last worked from.
    pub observed_generation: Option<i64>,
    /// The entry of `sites` that has the VM.
    pub site: Option<String>,
    /// The Proxmox node that has the VM.
    pub node: Option<String>,
    /// The VM's number.
    #[serde(rename = "vmID")]
    pub vm_id: Option<u32>,
    /// The VM's power state. Absent while there is no VM.
    pub instance_status: Option<InstanceStatus>,
    /// How the VM's config stands to the spec. Absent until there has been a VM.
    pub sync: Option<SyncState>,
    /// The keys of its config that differ from the spec, and the fields whose edits cannot reach it.
    pub out_of_sync: Option<Vec<String>>,
    /// The keys whose changes take effect when it is next started.
    pub pending_restart: Option<Vec<String>>,
    /// The MAC addresses of its NICs, from `net0` on.
    pub mac_addresses: Option<Vec<String>>,
    /// The guest's IP addresses: those that it was given, and those that its agent reports.
    #[schemars(length(max = 256))]
    pub addresses: Option<Vec<String>>,
    /// A copy of the claim annotation, which puts that back after a `kubectl replace`.
    pub claim: Option<String>,
    /// A copy of the annotation that records an abandoned VM, on the object that keeps that.
    pub records: Option<BTreeMap<String, String>>,
}

/// How a VM's config stands to its spec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum SyncState {
    /// The VM is as the spec says.
    InSync,
    /// The VM differs in the keys of `outOfSync`.
    OutOfSync,
    /// The VM is as the spec says once it has been restarted.
    PendingRestart,
}
