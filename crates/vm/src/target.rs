//! What a VM that is kept in sync is to be like, and what of it is ours to change.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use capve_proxmox::{ByteSize, Params, Power, PropertyString, StorageId, VolumeId};
use serde::{Deserialize, Serialize};

use crate::{DataDisk, Nic, blueprint::nic_key};

pub const ISO_DRIVE: &str = "ide2";

/// What it does not name is left as it is, unless it named that earlier.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    /// The config keys that need no care of their own.
    pub settings: Params,
    /// Whether one of those stays as it is once it is no longer named.
    pub keeps_dropped_settings: bool,
    pub nics: Vec<Nic>,
    pub disks: Vec<TargetDisk>,
    pub tpm: bool,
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
    /// The keys of the disks that go with the VM.
    pub disks: BTreeSet<String>,
    pub tags: BTreeSet<String>,
    pub smbios: BTreeSet<String>,
}

impl Managed {
    pub(crate) fn and(&self, more: &Self) -> Self {
        Self {
            keys: &self.keys | &more.keys,
            disks: &self.disks | &more.disks,
            tags: &self.tags | &more.tags,
            smbios: &self.smbios | &more.smbios,
        }
    }

    /// Whether a change to the config's `key` may be our doing.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.keys.contains(key) || self.disks.contains(key)
    }
}

impl Target {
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
        let disks = self.disks.iter().filter(|it| it.blank.as_ref().is_none_or(|disk| !disk.keep));
        Managed {
            keys: settings.chain(others).chain((0..self.nics.len()).map(nic_key)).collect(),
            disks: disks.map(|disk| disk.key.clone()).collect(),
            tags: self.tags.clone(),
            smbios: self.smbios.keys().cloned().collect(),
        }
    }
}
