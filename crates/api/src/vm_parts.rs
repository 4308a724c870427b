//! The parts of a ProxmoxVM's spec that a machine does not have.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{cloud_init::UserData, disk::Disk};

/// A disk, and where it is attached.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
#[x_kube(validation = Rule::new("self.name == 'root' || has(self.slot)").message("is needed, so that the disk stays the same one when the list changes").field_path(".slot"))]
#[x_kube(validation = Rule::new("(has(self.bus) ? self.bus : 'scsi') == (has(oldSelf.bus) ? oldSelf.bus : 'scsi') && (has(self.slot) ? self.slot : 0) == (has(oldSelf.slot) ? oldSelf.slot : 0)").message("a disk keeps its bus and slot; to follow one that was moved in Proxmox, remove its entry and add it again"))]
pub struct VmDisk {
    /// The disk.
    #[serde(flatten)]
    pub disk: Disk,
    /// The kind of controller that the disk is attached to. Default: `scsi`.
    pub bus: Option<Bus>,
    /// The disk's number on the bus. Default for the root disk: 0.
    #[schemars(range(max = 29))]
    pub slot: Option<u8>,
}

/// A kind of disk controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Bus {
    Scsi,
    Virtio,
    Sata,
    Ide,
}

/// The VM to copy. It must match every field that is set.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
#[x_kube(validation = Rule::new("has(self.name) || has(self.vmID)").message("needs a name or a vmID"))]
pub struct CopySource {
    /// The name of the VM to copy.
    #[schemars(length(min = 1, max = 256))]
    pub name: Option<String>,
    /// The VMID of the VM to copy.
    #[serde(rename = "vmID")]
    #[schemars(range(min = 100, max = 999999999))]
    pub vm_id: Option<u32>,
}

/// The VM to take over. Both its VMID and name must match, so that one typo selects no other VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct Adoption {
    /// The VMID of the VM to take over.
    #[serde(rename = "vmID")]
    #[schemars(range(min = 100, max = 999999999))]
    pub vm_id: u32,
    /// The name of the VM to take over. The VM keeps it.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
}

/// SMBIOS type 1 strings. The controller sets the UUID.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct Smbios {
    /// The manufacturer.
    #[schemars(length(min = 1, max = 256))]
    pub manufacturer: Option<String>,
    /// The product's name.
    #[schemars(length(min = 1, max = 256))]
    pub product: Option<String>,
    /// The product's version.
    #[schemars(length(min = 1, max = 256))]
    pub version: Option<String>,
    /// The serial number.
    #[schemars(length(min = 1, max = 256))]
    pub serial: Option<String>,
    /// The stock keeping unit.
    #[schemars(length(min = 1, max = 256))]
    pub sku: Option<String>,
    /// The product's family.
    #[schemars(length(min = 1, max = 256))]
    pub family: Option<String>,
}

/// A VM's cloud-init data.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!(has(self.userData) && has(self.secretRef))").message("takes userData or secretRef, not both"))]
pub struct VmCloudInit {
    /// Cloud-config that is merged in before the user data.
    pub user: Option<UserData>,
    /// The user data: cloud-config, a script, or an Ignition config. Anyone who can read this
    /// object can read it.
    #[schemars(length(min = 1, max = 262144))]
    pub user_data: Option<String>,
    /// The Secret, in this namespace, that has the user data.
    pub secret_ref: Option<SecretKey>,
}

/// One value of a Secret.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct SecretKey {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253), regex(pattern = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub name: String,
    /// The key in the Secret. Default: `value`.
    #[schemars(length(min = 1, max = 253))]
    pub key: Option<String>,
}

/// Whether a VM is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum PowerState {
    /// The VM is started whenever it is off.
    Running,
    /// The VM is shut down whenever it is on.
    Stopped,
    /// The VM is neither started nor shut down.
    Unmanaged,
}

/// What is done when a VM differs from its spec.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Drift {
    /// Whether a difference is corrected, or only reported in the status. Default: `Correct`.
    pub policy: Option<DriftPolicy>,
    /// Whether a VM that is to be `Running` is shut down and started for a correction that needs
    /// it. Default: false.
    pub allow_restart: Option<bool>,
    /// How often the VM is checked for manual changes, such as `1m`. Default: `5m`.
    #[schemars(length(max = 16), regex(pattern = r"^([0-9]+h)?([0-9]+m)?([0-9]+s)?$"))]
    #[x_kube(validation = Rule::new("duration(self) >= duration('10s') && duration(self) <= duration('6h')").message("must be from 10s to 6h"))]
    pub interval: Option<String>,
}

/// Whether a difference between a VM and its spec is corrected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum DriftPolicy {
    /// The VM is changed to match its spec.
    Correct,
    /// The difference is only reported in the status.
    Report,
}

/// What becomes of a VM when its object is deleted.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Deletion {
    /// Whether the VM is destroyed with its disks, or kept. Default: `Destroy`, and for an adopted
    /// VM `Retain`.
    pub policy: Option<DeletionPolicy>,
    /// Whether a VM that runs is shut down to be destroyed. If not, the deletion waits until
    /// someone else has done that. Default: true.
    pub shut_down: Option<bool>,
}

/// Whether a VM is destroyed when its object is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum DeletionPolicy {
    /// The VM is destroyed with its disks.
    Destroy,
    /// The VM is kept. Only the line in its notes that names its owner is removed.
    Retain,
}
