//! What a new VM takes from the user's template, so that it is the guest that they built.

use capve_proxmox::{InvalidValue, Params, PropertyString, VmConfig, VolumeId};
use uuid::Uuid;

use crate::{disk::marked_copy, nic::model_of, seed::is_seed_disk};

/// The settings that a guest may need in order to boot and work. A VM takes each from its template,
/// unless its spec states it.
pub const INHERITED_KEYS: [&str; 9] =
    ["acpi", "bios", "cpu", "kvm", "localtime", "machine", "ostype", "scsihw", "vga"];

/// What Proxmox maintains itself, or gives each clone anew.
const OWN_KEYS: [&str; 8] =
    ["boot", "description", "digest", "lock", "meta", "name", "smbios1", "vmgenid"];

/// What a template or an ordinary VM passes on, besides the contents of its root disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inherited {
    pub settings: Params,
    /// Where the root disk is. A guest may lack the driver for any other bus.
    pub root_key: Option<String>,
    pub nic_model: Option<String>,
    /// The template's other disks, and those for UEFI's variables and the TPM.
    pub disks: Vec<InheritedDisk>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InheritedDisk {
    pub key: String,
    pub volume: VolumeId,
    /// The disk's options, without those that name or mark the volume.
    pub options: PropertyString,
}

impl InheritedDisk {
    fn at(key: &str, config: &VmConfig) -> Option<Self> {
        let drive = PropertyString::parse(config.get(key)?, "file");
        let volume = drive.get("file")?.parse().ok()?;
        let options = ["file", "format", "serial", "size", "wwn"]
            .into_iter()
            .fold(drive, |all, it| all.without(it));
        Some(Self { key: key.to_owned(), volume, options })
    }

    /// The drive `key` of the VM `uuid`, which has `file` with this disk's options.
    pub(crate) fn drive(
        &self,
        file: PropertyString,
        key: &str,
        uuid: Uuid,
    ) -> Result<PropertyString, InvalidValue> {
        let drive = file.and(&self.options);
        if self.is_state() { Ok(drive) } else { marked_copy(drive, key, uuid) }
    }

    /// Whether it holds the state of the firmware or the TPM, and is no disk to the guest.
    pub(crate) fn is_state(&self) -> bool {
        ["efidisk0", "tpmstate0"].contains(&self.key.as_str())
    }
}

impl Inherited {
    pub fn of(config: &VmConfig) -> Self {
        let mut settings = Params::new();
        // Unlike a cloud image, Windows has no use for a serial console.
        if config.get("ostype").is_some_and(|system| system.starts_with('w')) {
            settings = settings.with("vga", "std");
        }
        // Our seed and data disks are on SCSI, and a guest may have no driver for a controller that
        // it has not used. To the guest, both virtio controllers are the same as ours.
        let uses_scsi = config.drives().any(|it| it.is_disk() && it.key.starts_with("scsi"));
        let is_virtio = config.get("scsihw").is_some_and(|it| it.starts_with("virtio-scsi"));
        for key in INHERITED_KEYS {
            if key != "scsihw" || (uses_scsi && !is_virtio) {
                settings = settings.with(key, config.get(key));
            }
        }
        let root = config.boot_disk();
        let root_volume = root.as_ref().and_then(|root| root.volume.clone());
        let others = config
            .drives()
            .filter(|it| it.is_disk() && !is_seed_disk(it) && it.volume != root_volume);
        let keys = others.map(|drive| drive.key).chain(["efidisk0", "tpmstate0"].map(String::from));
        Self {
            settings,
            root_key: root.map(|root| root.key),
            nic_model: config
                .get("net0")
                .and_then(|nic| model_of(&PropertyString::parse(nic, "model"))),
            disks: keys.filter_map(|key| InheritedDisk::at(&key, config)).collect(),
        }
    }
}

/// The keys that a clone gets from a template with `config`, and that are then kept or removed.
pub fn copied_keys(config: &VmConfig) -> impl Iterator<Item = (&str, &str)> {
    config.iter().filter(|(key, _)| !OWN_KEYS.contains(key))
}
