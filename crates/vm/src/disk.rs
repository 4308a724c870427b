//! A VM's disks.

use std::{ops::Range, str::FromStr};

use capve_proxmox::{
    ByteSize, Drive, InvalidValue, PropertyString, StorageId, StorageKind, VmId, VolumeId,
};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::seed::{SEED_SERIAL, seed_serial};

/// Where the root disk is, unless a ProxmoxVM says otherwise.
pub const ROOT_DISK: &str = "scsi0";
/// Starts the serial number of each data disk.
const SERIAL: &str = "capve-";
/// What a spec calls the root disk.
pub(crate) const ROOT_NAME: &str = "root";
const KEPT_VMIDS: Range<u32> = 900_000_000..999_000_000;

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
    /// `None` is the storage's default.
    pub format: Option<&'static str>,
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

    /// The options that tell it from any other disk.
    pub(crate) fn marks(&self, uuid: Uuid) -> Result<PropertyString, InvalidValue> {
        let marks = PropertyString::new().with("serial", self.serial())?;
        if self.keep { Ok(marks) } else { tied(marks, &self.key, uuid) }
    }

    /// The drive that asks Proxmox for a disk of the VM's own, which takes a size in GiB.
    pub(crate) fn new_drive(
        &self,
        default: &StorageId,
        uuid: Uuid,
    ) -> Result<PropertyString, InvalidValue> {
        let drive = self.drive(&blank(self.storage.as_ref().unwrap_or(default), self.size))?;
        tied(drive.with("format", self.format)?, &self.key, uuid)
    }

    /// The VMIDs that a kept disk of the VM `uuid` may be named for. Proxmox frees what is named for
    /// a VM with it, so they are far from any that a person picks, and differ from VM to VM.
    pub fn kept_owners(uuid: Uuid) -> impl Iterator<Item = VmId> {
        let offset = uuid.as_fields().0 % KEPT_VMIDS.len() as u32;
        (KEPT_VMIDS.start + offset..KEPT_VMIDS.end).filter_map(|number| number.try_into().ok())
    }

    /// A kept disk's name on a storage of `kind`, for one of `kept_owners`.
    pub fn kept_name(&self, owner: VmId, uuid: Uuid, kind: StorageKind) -> String {
        let name = format!("vm-{owner}-{SERIAL}{uuid}-{}", self.name);
        match kind {
            StorageKind::Files => format!("{name}.raw"),
            StorageKind::LvmThin | StorageKind::Snapshots => name,
            // Some plugins, such as LINSTOR's, take no name with free text in it.
            StorageKind::Plain => {
                let [a, b, c, ..] = <[u8; 32]>::from(Sha256::digest(name));
                format!("vm-{owner}-disk-{}", u32::from_be_bytes([0, a, b, c]))
            }
        }
    }

    /// Whether `volume` is this kept disk of the VM `uuid`. The first release named them all for 9999.
    pub fn is_kept_as(&self, volume: &VolumeId, uuid: Uuid) -> bool {
        let Some(owner) = volume.owner() else { return false };
        let kinds = [StorageKind::Files, StorageKind::LvmThin, StorageKind::Plain];
        kinds.into_iter().any(|kind| volume.file_name() == self.kept_name(owner, uuid, kind))
    }

    /// Whether `volume` was made to outlive its VM.
    pub fn is_kept(volume: &VolumeId) -> bool {
        Self::uuid_of_kept(volume).is_some()
            || volume.owner().is_some_and(|owner| KEPT_VMIDS.contains(&owner.get()))
    }

    /// The UUID of the VM that `volume` was made for, if it is a kept disk whose name tells.
    pub fn uuid_of_kept(volume: &VolumeId) -> Option<Uuid> {
        let rest = volume.file_name().strip_prefix(&format!("vm-{}-{SERIAL}", volume.owner()?))?;
        rest.get(..uuid::fmt::Hyphenated::LENGTH)?.parse().ok()
    }
}

/// The root disk's `drive`, with the mark that ties it to the VM `uuid`.
pub(crate) fn marked_root(
    drive: PropertyString,
    key: &str,
    uuid: Uuid,
) -> Result<PropertyString, InvalidValue> {
    match key.starts_with("virtio") {
        true => drive.with("serial", root_serial(uuid)),
        false => drive.with("wwn", wwn(uuid, ROOT_NAME)),
    }
}

fn root_serial(uuid: Uuid) -> String {
    format!("{SERIAL}{}", &wwn(uuid, ROOT_NAME)[4..])
}

/// The name of the disk in `drive`, if its mark ties it to the VM `uuid`.
pub(crate) fn marked_name(drive: &Drive, uuid: Uuid) -> Option<&str> {
    let has_wwn_for = |serial| drive.wwn == Some(wwn(uuid, serial));
    if has_wwn_for(ROOT_NAME) || drive.serial == Some(root_serial(uuid)) {
        return Some(ROOT_NAME);
    }
    if drive.serial == Some(seed_serial(uuid)) {
        return Some(SEED_SERIAL);
    }
    serial_name(drive).filter(|_| drive.serial.as_deref().is_some_and(has_wwn_for))
}

/// The name in a serial number such as `capve-data`, which any of our VMs may have.
pub(crate) fn serial_name(drive: &Drive) -> Option<&str> {
    drive.serial.as_deref()?.strip_prefix(SERIAL)
}

/// Whether it has the marks of `marked_copy`.
pub(crate) fn is_copy(drive: &Drive) -> bool {
    drive.serial == Some(format!("{SERIAL}{}", drive.key))
}

/// Whether it has the marks of `marked_copy` for the VM `uuid`, and not those of its template.
pub(crate) fn is_own_copy(drive: &Drive, uuid: Uuid) -> bool {
    is_copy(drive) && (drive.key.starts_with("virtio") || marked_name(drive, uuid).is_some())
}

/// What asks Proxmox for a blank disk, whose size it takes in GiB.
pub(crate) fn blank(storage: &StorageId, size: ByteSize) -> String {
    format!("{storage}:{}", size.0.div_ceil(1 << 20) as f64 / 1024.0)
}

/// `drive`, with the marks of a copy that is the disk `key` of the VM `uuid`.
pub(crate) fn marked_copy(
    drive: PropertyString,
    key: &str,
    uuid: Uuid,
) -> Result<PropertyString, InvalidValue> {
    tied(drive.with("serial", format!("{SERIAL}{key}"))?, key, uuid)
}

/// Those of a disk's `options` that the bus of `key` has, on a VM with the SCSI `controller`.
pub(crate) fn options_at(
    key: &str,
    controller: Option<&str>,
    options: &PropertyString,
) -> PropertyString {
    match key.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "virtio" => options.clone().without("ssd"),
        "scsi" if controller.is_none_or(|it| it.starts_with("virtio-scsi")) => options.clone(),
        _ => options.clone().without("iothread"),
    }
}

/// The keys of the slots on the same bus as `key`.
pub(crate) fn slots_beside(key: &str) -> impl Iterator<Item = String> {
    let bus = key.trim_end_matches(|c: char| c.is_ascii_digit());
    let slots = match bus {
        "ide" => 4,
        "sata" => 6,
        "virtio" => 16,
        _ => 30,
    };
    (0..slots).map(move |slot| format!("{bus}{slot}"))
}

/// Whether an EFI disk with these options has the keys that turn Secure Boot on.
pub(crate) fn has_secure_boot(efi_disk: &PropertyString) -> bool {
    matches!(efi_disk.get("pre-enrolled-keys"), Some("1" | "on" | "yes" | "true"))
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
