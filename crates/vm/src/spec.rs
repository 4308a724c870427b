//! The one model of a VM, for a machine and for a ProxmoxVM, at its creation and afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use capve_proxmox::{Drive, Params, Power, StorageId, VmConfig, VolumeId, split_tags};

use crate::{Claim, Disk, Managed, Nic, disk::is_copy};

/// The key of the CD-ROM drive for the user's ISO.
pub const ISO_DRIVE: &str = "ide2";

/// What is done about a VM that differs from its spec once it has been set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriftPolicy {
    /// The VM is not compared with its spec again.
    CreateOnly,
    Report,
    Correct,
}

/// What a VM is to be like, with shorthand and defaults resolved. Whatever this does not name is
/// left as it is, unless it was named earlier.
#[derive(Clone, Debug, PartialEq)]
pub struct VmSpec {
    /// Every config key but those that have a field of their own here.
    pub settings: Params,
    /// The keys that the VM has from its template. What `settings` has for one is only a default.
    pub inherited_keys: Vec<&'static str>,
    pub root_disk: Disk,
    /// Whether the root disk stays where its template has it, as the spec names no bus or slot.
    pub inherits_root_key: bool,
    /// Whether the root disk is left as it is, as that of an adopted VM is unless the spec names it.
    pub ignores_root_disk: bool,
    pub data_disks: Vec<Disk>,
    pub nics: Vec<Nic>,
    /// Whether the VM has a TPM. With `None`, it has one if its template does.
    pub tpm: Option<bool>,
    /// Whether Secure Boot is on. With `None`, it is on if it is in the template.
    pub secure_boot: Option<bool>,
    /// The tags as they were written. One entry may hold several.
    pub tags: Vec<String>,
    pub description: Option<String>,
    pub iso: Option<VolumeId>,
    /// The keys of the devices to boot from.
    pub boot_order: Option<Vec<String>>,
    pub smbios: BTreeMap<String, String>,
    /// Whether the VM was adopted. Its settings then stay as they are once they are no longer named,
    /// and its disks need no serial number of ours.
    pub is_adopted: bool,
    pub drift: DriftPolicy,
    /// How often the VM is read for changes by hand.
    pub drift_interval: Duration,
    /// Whether the VM is restarted for a correction that needs it.
    pub may_restart: bool,
    /// The power state to keep the VM in, if any.
    pub power: Option<Power>,
    /// How long the guest has to shut down.
    pub grace: Duration,
}

impl VmSpec {
    /// The spec of a VM that has nothing but `root_disk`, and is set up once.
    pub fn new(root_disk: Disk) -> Self {
        Self {
            settings: Params::new(),
            inherited_keys: Vec::new(),
            root_disk,
            inherits_root_key: false,
            ignores_root_disk: false,
            data_disks: Vec::new(),
            nics: Vec::new(),
            tpm: None,
            secure_boot: None,
            tags: Vec::new(),
            description: None,
            iso: None,
            boot_order: None,
            smbios: BTreeMap::new(),
            is_adopted: false,
            drift: DriftPolicy::CreateOnly,
            drift_interval: Duration::ZERO,
            may_restart: false,
            power: None,
            grace: Duration::ZERO,
        }
    }

    /// The disks that the spec speaks of, the root disk first.
    pub fn disks(&self) -> impl Iterator<Item = &Disk> {
        let root = (!self.ignores_root_disk).then_some(&self.root_disk);
        root.into_iter().chain(&self.data_disks)
    }

    pub(crate) fn corrects(&self) -> bool {
        self.drift == DriftPolicy::Correct
    }

    /// The settings that are kept in sync.
    fn managed_settings(&self) -> Params {
        let mut settings = self.settings.clone();
        for key in &self.inherited_keys {
            settings = settings.without(key);
        }
        // This value asks Proxmox for a random one.
        if settings.get("vmgenid") == Some("1") {
            settings = settings.without("vmgenid");
        }
        settings
    }

    /// Each tag in lower case, as Proxmox compares them.
    pub(crate) fn tag_set(&self) -> BTreeSet<String> {
        self.tags.iter().flat_map(|tags| split_tags(tags)).map(str::to_lowercase).collect()
    }

    pub(crate) fn has_uefi(&self) -> bool {
        self.settings.get("bios") == Some("ovmf")
    }

    /// The drives that ask for new disks for UEFI's variables and the TPM. Proxmox ignores their size.
    pub(crate) fn state_disks(&self, storage: &StorageId) -> Params {
        let keys = u8::from(self.secure_boot == Some(true));
        let efi = format!("{storage}:1,efitype=4m,pre-enrolled-keys={keys}");
        let tpm = format!("{storage}:1,version=v2.0");
        Params::new()
            .with("efidisk0", self.has_uefi().then_some(efi))
            .with("tpmstate0", (self.tpm == Some(true)).then_some(tpm))
    }

    /// Drops the options that each disk's bus lacks, on a VM with the SCSI `controller`.
    pub(crate) fn drop_unsupported_disk_options(&mut self, controller: Option<&str>) {
        self.root_disk.drop_unsupported_options(controller);
        for disk in &mut self.data_disks {
            disk.drop_unsupported_options(controller);
        }
    }

    /// This spec as it is compared with the claim's VM: with only the settings that are kept in sync,
    /// and with the slots that its NICs and its root disk really have.
    pub fn bound_to(&self, claim: &Claim, config: &VmConfig) -> Self {
        let mut bound = self.clone();
        bound.settings = self.managed_settings();
        bound.nics = claim.bind_nics(&self.nics, config);
        if self.inherits_root_key
            && let Some(key) = claim.root_disk_in(config)
        {
            bound.root_disk.key = key;
        }
        for key in bound.boot_order.iter_mut().flatten() {
            if let Some(index) = self.nics.iter().position(|nic| nic.key() == *key) {
                *key = bound.nics[index].key();
            } else if *key == self.root_disk.key {
                *key = bound.root_disk.key.clone();
            }
        }
        if !self.is_adopted {
            let controller = bound.settings.get("scsihw").or(config.get("scsihw"));
            let controller = controller.map(String::from);
            bound.drop_unsupported_disk_options(controller.as_deref());
        }
        bound
    }

    /// The serial number that `disk` is known by. With none, whatever is in its slot is meant.
    fn serial_of(&self, disk: &Disk) -> Option<String> {
        (!disk.is_root() && !self.is_adopted).then(|| disk.serial())
    }

    /// Whether `drive`, which is in `disk`'s slot, has that disk.
    pub(crate) fn is_meant(&self, disk: &Disk, drive: &Drive, claim: &Claim) -> bool {
        let is_marked = self.serial_of(disk).is_none_or(|serial| drive.serial == Some(serial));
        is_marked || is_copy(drive) || disk.has_lost_its_marks(drive, claim)
    }

    /// The parts of the config that this spec names.
    pub(crate) fn managed(&self) -> Managed {
        let mut managed = Managed {
            keys: self.managed_settings().iter().map(|(key, _)| key.to_owned()).collect(),
            tags: self.tag_set(),
            smbios: self.smbios.keys().cloned().collect(),
            ..Managed::default()
        };
        for (key, is_named) in [
            (ISO_DRIVE, self.iso.is_some()),
            ("boot", self.boot_order.is_some()),
            ("smbios1", !self.smbios.is_empty()),
            ("description", self.description.is_some()),
            ("tpmstate0", self.tpm == Some(true)),
        ] {
            if is_named {
                managed.keys.insert(key.to_owned());
            }
        }
        managed.keys.extend(self.nics.iter().map(Nic::key));
        for disk in self.disks() {
            // A root disk that may be in any slot is known by its mark alone.
            let has_no_slot = disk.is_root() && self.inherits_root_key;
            if !disk.keep && !has_no_slot {
                managed.disks.insert(disk.key.clone(), self.serial_of(disk));
            }
        }
        managed
    }
}
