//! A VM's disks.

use std::{ops::Range, str::FromStr};

use capve_proxmox::{
    ByteSize, Drive, InvalidValue, PropertyString, StorageId, StorageKind, VmId, VolumeId,
};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{
    Claim,
    seed::{SEED_SERIAL, seed_serial},
};

/// Where the root disk is, unless a ProxmoxVM says otherwise.
pub const ROOT_DISK: &str = "scsi0";
/// Starts the serial number of each data disk.
const SERIAL: &str = "capve-";
/// What a spec calls the root disk.
pub(crate) const ROOT_NAME: &str = "root";
const KEPT_VMIDS: Range<u32> = 900_000_000..999_000_000;
/// The VMIDs that all kept disks of one resource pool are named for.
const POOL_VMIDS: Range<u32> = KEPT_VMIDS.end..1_000_000_000;

/// The size of a disk. A disk that is larger already stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskSize {
    Absolute(ByteSize),
    /// What is added, once, to the size of the root disk's source.
    Extra(ByteSize),
    /// The size of a new root disk whose spec states none.
    Default(ByteSize),
}

impl DiskSize {
    /// The size to find room for. That of a source, which `Extra` adds to, is not known.
    pub fn bytes(self) -> ByteSize {
        let (Self::Absolute(size) | Self::Extra(size) | Self::Default(size)) = self;
        size
    }

    /// The size that an existing disk is to have, if the spec states one.
    pub(crate) fn stated(self) -> Option<ByteSize> {
        match self {
            Self::Absolute(size) => Some(size),
            Self::Extra(_) | Self::Default(_) => None,
        }
    }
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

/// One option of a drive, such as `cache`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskOption {
    pub name: &'static str,
    /// The value that the spec states.
    pub stated: Option<String>,
    /// The value that is written for a disk of ours if the spec states none.
    pub default: Option<&'static str>,
    /// The value that Proxmox assumes if the drive has none.
    pub proxmox_default: &'static str,
}

/// A disk as a spec describes it. The root disk is made from the source, and any other starts blank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub name: String,
    /// The disk's key in the config, such as `scsi1`.
    pub key: String,
    pub size: DiskSize,
    /// The disk's storage. With none, the root disk goes where it is placed, and any other beside
    /// that.
    pub storage: Option<StorageId>,
    pub options: Vec<DiskOption>,
    /// The disk's format. With none, it has that of its source, or else the storage's default.
    pub format: Option<&'static str>,
    /// Whether it outlives the VM.
    pub keep: bool,
}

impl Disk {
    pub fn is_root(&self) -> bool {
        self.name == ROOT_NAME
    }

    /// Drops the options that the disk's bus lacks, on a VM with the SCSI `controller`.
    pub fn drop_unsupported_options(&mut self, controller: Option<&str>) {
        let lacked = match self.key.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "virtio" => "ssd",
            "scsi" if controller.is_none_or(|name| name.starts_with("virtio-scsi")) => return,
            _ => "iothread",
        };
        self.options.retain(|option| option.name != lacked);
    }

    /// The drive that has `file`, with the options that a new disk gets.
    pub(crate) fn with_options(
        &self,
        file: PropertyString,
    ) -> Result<PropertyString, InvalidValue> {
        let mut drive = file;
        for option in &self.options {
            drive = drive.with(option.name, option.stated.as_deref().or(option.default))?;
        }
        Ok(drive)
    }

    /// The drive of a data disk that has `volume`, or that asks for it.
    pub fn drive(&self, volume: &str) -> Result<PropertyString, InvalidValue> {
        self.with_options(PropertyString::new().with("file", volume)?)?
            .with("serial", self.serial())
    }

    /// Whether `drive` has this data disk with no serial number, as when someone has attached it again.
    pub(crate) fn has_lost_its_marks(&self, drive: &Drive, claim: &Claim) -> bool {
        let Some(volume) = &drive.volume else { return false };
        if self.is_root() || drive.serial.is_some() {
            return false;
        }
        let mut recorded = claim.disks.iter().flatten();
        self.is_kept_as(volume, claim.uuid)
            || recorded.any(|disk| disk.name == self.name && disk.is_in(drive))
    }

    pub(crate) fn serial(&self) -> String {
        Self::serial_for(&self.name)
    }

    /// The serial number of the data disk `name`.
    pub fn serial_for(name: &str) -> String {
        format!("{SERIAL}{name}")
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
        let drive =
            self.drive(&blank(self.storage.as_ref().unwrap_or(default), self.size.bytes()))?;
        tied(drive.with("format", self.format)?, &self.key, uuid)
    }

    /// The VMIDs that a kept disk of the VM `uuid` may be named for. Proxmox frees what is named for
    /// a VM with it, so they are far from any that a person picks, and differ from VM to VM.
    pub fn kept_owners(uuid: Uuid) -> impl Iterator<Item = VmId> {
        let offset = uuid.as_fields().0 % KEPT_VMIDS.len() as u32;
        (KEPT_VMIDS.start + offset..KEPT_VMIDS.end).filter_map(|number| number.try_into().ok())
    }

    /// The VMID that a token for `pool` names all its kept disks for. Proxmox lets it list and attach
    /// only the disks of a VMID that it has a right on, which `capve role` grants beforehand.
    pub fn kept_owner_in(pool: &str) -> Option<VmId> {
        let [a, b, c, ..] = <[u8; 32]>::from(Sha256::digest(pool));
        let offset = u32::from_be_bytes([0, a, b, c]) % POOL_VMIDS.len() as u32;
        (POOL_VMIDS.start + offset).try_into().ok()
    }

    /// A kept disk's name on a storage of `kind`, for one of `kept_owners` or for `kept_owner_in`.
    pub fn kept_name(&self, owner: VmId, uuid: Uuid, kind: StorageKind) -> String {
        let name = format!("vm-{owner}-{SERIAL}{uuid}-{}", self.name);
        match kind {
            StorageKind::Files => format!("{name}.raw"),
            StorageKind::LvmThin | StorageKind::Snapshots => name,
            // Some plugins, such as LINSTOR's, take no name with free text in it.
            StorageKind::Plain => {
                // Where many VMs share the VMID, the number alone must tell their disks apart.
                let length = if POOL_VMIDS.contains(&owner.get()) { 7 } else { 3 };
                let digest = Sha256::digest(name);
                let number =
                    digest[..length].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
                format!("vm-{owner}-disk-{number}")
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
            || volume.owner().is_some_and(|owner| owner.get() >= KEPT_VMIDS.start)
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
