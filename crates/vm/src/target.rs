//! What a VM that is kept in sync is to be like, and what of it is ours to change.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use capve_proxmox::{
    ByteSize, Drive, Params, Power, PropertyString, StorageId, VmConfig, VolumeId,
};
use serde::{Deserialize, Serialize};

use crate::{
    Claim, DataDisk, Nic,
    disk::{is_copy, options_at},
};

pub const ISO_DRIVE: &str = "ide2";

/// What it does not name is left as it is, unless it named that earlier.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    /// The config keys that need no care of their own.
    pub settings: Params,
    /// If so, a setting stays as it is once it is no longer named, and disks need no serial of ours.
    pub is_adopted: bool,
    /// The keys that the VM has from its template. They stay as they are.
    pub inherited_keys: Vec<&'static str>,
    /// Whether the root disk is meant wherever its template had it.
    pub inherits_root_key: bool,
    pub nics: Vec<Nic>,
    pub disks: Vec<TargetDisk>,
    pub tpm: bool,
    pub secure_boot: Option<bool>,
    pub iso: Option<VolumeId>,
    /// Config keys.
    pub boot_order: Option<Vec<String>>,
    /// In lower case.
    pub tags: BTreeSet<String>,
    pub description: Option<String>,
    pub smbios: BTreeMap<String, String>,
    pub power: Option<Power>,
    /// How long the guest has to shut down.
    pub grace: Duration,
    pub corrects: bool,
    pub may_restart: bool,
    /// How often the VM is read.
    pub interval: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TargetDisk {
    pub key: String,
    /// Each of these counts only if it is given.
    pub size: Option<ByteSize>,
    pub storage: Option<StorageId>,
    pub format: Option<&'static str>,
    pub options: PropertyString,
    /// How to make it. `None` for the root disk, which a blank one could not replace.
    pub blank: Option<DataDisk>,
}

/// What a target has named, and so is to go when it no longer does. It is recorded before it is
/// written. Claims store this type: its serialized form must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Managed {
    /// Config keys, but for disks.
    pub keys: BTreeSet<String>,
    /// The keys of the disks that go with the VM, each with the serial that tells it from a stranger's.
    pub disks: BTreeMap<String, Option<String>>,
    /// The keys of the data disks, kept or not, that have been attached. One that is gone may be
    /// another VM's now, and no blank disk takes its place.
    pub kept: BTreeSet<String>,
    pub tags: BTreeSet<String>,
    pub smbios: BTreeSet<String>,
}

impl Managed {
    pub(crate) fn and(&self, more: &Self) -> Self {
        Self {
            keys: &self.keys | &more.keys,
            disks: self.disks.clone().into_iter().chain(more.disks.clone()).collect(),
            kept: &self.kept | &more.kept,
            tags: &self.tags | &more.tags,
            smbios: &self.smbios | &more.smbios,
        }
    }

    /// Whether a change to the config's `key` may be our doing.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.keys.contains(key) || self.disks.contains_key(key) || self.kept.contains(key)
    }
}

impl TargetDisk {
    /// Whether `drive` has this disk with no serial number, as when someone has attached it again.
    pub(crate) fn has_lost_its_marks(&self, drive: &Drive, claim: &Claim) -> bool {
        let (Some(blank), Some(volume), None) = (&self.blank, &drive.volume, &drive.serial) else {
            return false;
        };
        let mut own = claim.disks.iter().flatten();
        blank.is_kept_as(volume, claim.uuid)
            || own.any(|it| it.name == blank.name && it.is_in(drive))
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.blank.as_ref().is_some_and(|disk| disk.keep)
    }
}

impl Target {
    /// This target for the claim's VM, whose NICs may be in other slots than their places in the spec.
    pub fn bound_to(&self, claim: &Claim, config: &VmConfig) -> Self {
        let mut bound = Self { nics: claim.bind_nics(&self.nics, config), ..self.clone() };
        for key in bound.boot_order.iter_mut().flatten() {
            if let Some(index) = self.nics.iter().position(|nic| nic.key() == *key) {
                *key = bound.nics[index].key();
            }
        }
        let root_key = claim.root_disk_in(config).filter(|_| self.inherits_root_key);
        let controller = self.settings.get("scsihw").or(config.get("scsihw"));
        for disk in bound.disks.iter_mut().filter(|_| !self.is_adopted) {
            if let Some(key) = root_key.as_ref().filter(|_| disk.blank.is_none()) {
                for listed in bound.boot_order.iter_mut().flatten().filter(|it| **it == disk.key) {
                    *listed = key.clone();
                }
                disk.key = key.clone();
            }
            disk.options = options_at(&disk.key, controller, &disk.options);
            if let Some(blank) = &mut disk.blank {
                blank.options = options_at(&disk.key, controller, &blank.options);
            }
        }
        bound
    }

    /// `None` if whatever is in its slot is meant.
    pub(crate) fn serial_of(&self, disk: &TargetDisk) -> Option<String> {
        disk.blank.as_ref().filter(|_| !self.is_adopted).map(DataDisk::serial)
    }

    /// Whether `drive`, which is in `disk`'s slot, has that disk.
    pub(crate) fn is_meant(&self, disk: &TargetDisk, drive: &Drive, claim: &Claim) -> bool {
        let is_marked = self.serial_of(disk).is_none_or(|serial| drive.serial == Some(serial));
        is_marked || is_copy(drive) || disk.has_lost_its_marks(drive, claim)
    }

    pub(crate) fn managed(&self) -> Managed {
        let settings = self.settings.iter().map(|(key, _)| key.to_owned());
        let others = [
            (ISO_DRIVE, self.iso.is_some()),
            ("boot", self.boot_order.is_some()),
            ("smbios1", !self.smbios.is_empty()),
            ("description", self.description.is_some()),
            ("tpmstate0", self.tpm),
        ];
        let others = others.into_iter().filter(|(_, is)| *is).map(|(key, _)| key.to_owned());
        // A root disk that may be in any slot is known by its mark alone.
        let has_no_slot = |disk: &TargetDisk| self.inherits_root_key && disk.blank.is_none();
        let disks = self.disks.iter().filter(|disk| !disk.is_kept() && !has_no_slot(disk));
        Managed {
            keys: settings.chain(others).chain(self.nics.iter().map(Nic::key)).collect(),
            disks: disks.map(|disk| (disk.key.clone(), self.serial_of(disk))).collect(),
            kept: BTreeSet::new(),
            tags: self.tags.clone(),
            smbios: self.smbios.keys().cloned().collect(),
        }
    }
}
