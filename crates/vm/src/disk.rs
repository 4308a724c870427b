//! A VM's disks.

use std::str::FromStr;

use capve_proxmox::{ByteSize, Drive, InvalidValue, PropertyString, StorageId, VolumeId};
use capve_scheduler::VOLUME_OWNER;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::Claim;

/// Where the root disk is, unless a ProxmoxVM says otherwise.
pub const ROOT_DISK: &str = "scsi0";
/// Starts the serial number of each data disk.
const SERIAL: &str = "capve-";

/// The size of the root disk. A disk that is larger already stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskSize {
    Absolute(ByteSize),
    /// On top of the image's own size.
    Extra(ByteSize),
}

impl FromStr for DiskSize {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.strip_prefix('+') {
            Some(extra) => extra.parse().map(Self::Extra),
            None => text.parse().map(Self::Absolute),
        }
    }
}

/// A disk that starts blank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataDisk {
    /// Such as `scsi1`.
    pub key: String,
    pub name: String,
    pub size: ByteSize,
    /// `None` is the root disk's.
    pub storage: Option<StorageId>,
    pub options: PropertyString,
    /// Whether it outlives the VM.
    pub keep: bool,
}

impl DataDisk {
    /// The drive that has `volume`, or that asks for it.
    pub fn drive(&self, volume: &str) -> Result<PropertyString, InvalidValue> {
        let drive = PropertyString::new().with("file", volume)?.and(&self.options);
        drive.with("serial", self.serial())
    }

    pub(crate) fn serial(&self) -> String {
        format!("{SERIAL}{}", self.name)
    }

    /// The drive that asks Proxmox for a disk of the VM's own, which takes a size in GiB.
    pub(crate) fn new_drive(
        &self,
        default: &StorageId,
        uuid: Uuid,
    ) -> Result<PropertyString, InvalidValue> {
        let drive = self.drive(&blank(self.storage.as_ref().unwrap_or(default), self.size))?;
        tied(drive, &self.key, uuid)
    }

    /// A kept disk's name. Proxmox frees what is named for a VM with it, so this is named for none.
    pub fn kept_name(&self, uuid: Uuid) -> String {
        format!("vm-{VOLUME_OWNER}-{SERIAL}{uuid}-{}", self.name)
    }

    /// The UUID of the VM that `volume` was made for, if it is a kept disk.
    pub fn uuid_of_kept(volume: &VolumeId) -> Option<Uuid> {
        let rest = volume.file_name().strip_prefix(&format!("vm-{VOLUME_OWNER}-{SERIAL}"))?;
        rest.get(..uuid::fmt::Hyphenated::LENGTH)?.parse().ok()
    }
}

impl Claim {
    /// Whether `drive` was made to go with the VM. A kept disk was not, wherever it is moved.
    pub(crate) fn goes_with_vm(&self, drive: &Drive) -> bool {
        let Some(managed) = &self.managed else {
            let expected = drive.serial.as_ref().map(|serial| wwn(self.uuid, serial));
            return drive.key == ROOT_DISK || (expected.is_some() && drive.wwn == expected);
        };
        is_copy(drive)
            || managed.disks.get(&drive.key).is_some_and(|it| it.is_none() || *it == drive.serial)
    }
}

/// Whether `copy_of` made it.
pub(crate) fn is_copy(drive: &Drive) -> bool {
    drive.serial == Some(format!("{SERIAL}{}", drive.key))
}

/// What asks Proxmox for a blank disk, whose size it takes in GiB.
pub(crate) fn blank(storage: &StorageId, size: ByteSize) -> String {
    format!("{storage}:{}", size.0.div_ceil(1 << 20) as f64 / 1024.0)
}

/// The drive that asks for a copy of `volume` as the disk `key` of the VM `uuid`.
pub(crate) fn copy_of(
    volume: &VolumeId,
    key: &str,
    storage: &StorageId,
    uuid: Uuid,
) -> Result<PropertyString, InvalidValue> {
    let drive = PropertyString::new().with("file", format!("{storage}:0"))?;
    tied(drive.with("import-from", volume)?.with("serial", format!("{SERIAL}{key}"))?, key, uuid)
}

/// A virtio disk can have no World Wide Name.
fn tied(drive: PropertyString, key: &str, uuid: Uuid) -> Result<PropertyString, InvalidValue> {
    let name = drive.get("serial").filter(|_| !key.starts_with("virtio")).map(|it| wwn(uuid, it));
    drive.with("wwn", name)
}

/// A locally assigned World Wide Name, which ties a disk to one VM through any move.
fn wwn(uuid: Uuid, serial: &str) -> String {
    let digest = hex::encode(Sha256::new().chain_update(uuid).chain_update(serial).finalize());
    format!("0x3{}", &digest[..15])
}
