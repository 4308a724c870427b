//! The record of which parts of a VM's config are ours to change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What a spec has named, and so is to go when it no longer does. It is recorded before it is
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
