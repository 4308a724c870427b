//! Storages and their volumes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;

use super::vm::Config;
use crate::{
    backend::DiskId,
    error::{Result, die},
    profile::{StorageKind, StorageProfile},
};

#[derive(Clone)]
pub enum Volume {
    Disk { id: DiskId, size: u64, owner: u32 },
    File(Bytes),
    Backup(Arc<Backup>),
}

/// An archive that `vzdump` made.
pub struct Backup {
    pub vmid: u32,
    pub config: Config,
    /// The copy of each drive that was included, and its size.
    pub disks: BTreeMap<String, (DiskId, u64)>,
}

impl Volume {
    pub fn size(&self) -> u64 {
        match self {
            Self::Disk { size, .. } => *size,
            Self::File(bytes) => bytes.len() as u64,
            // Simulated disks are all but empty, and an archive leaves out what is.
            Self::Backup(backup) => (1 + backup.disks.len() as u64) << 20,
        }
    }
}

pub struct Storages {
    pub definitions: Vec<StorageProfile>,
    /// Every volume, by node and volume ID. The node is empty on a shared storage.
    pub volumes: BTreeMap<(String, String), Volume>,
    pub hanging: BTreeSet<String>,
    /// The snippet folders that Proxmox has removed and made again, by node and storage.
    pub remade_folders: BTreeSet<(String, String)>,
    disks_made: u64,
}

pub fn storage_of(volid: &str) -> &str {
    volid.split(':').next().unwrap_or_default()
}

/// A disk's format, which on a storage of files is its extension.
pub fn format_of(volid: &str) -> &'static str {
    ["qcow2", "vmdk"]
        .into_iter()
        .find(|format| volid.ends_with(&format!(".{format}")))
        .unwrap_or("raw")
}

pub fn content_of(volid: &str) -> &'static str {
    let folder = volid.split([':', '/']).nth(1);
    ["backup", "iso", "import", "snippets"]
        .into_iter()
        .find(|content| folder == Some(content))
        .unwrap_or("images")
}

impl Storages {
    pub fn new(definitions: Vec<StorageProfile>) -> Self {
        Self {
            definitions,
            volumes: BTreeMap::new(),
            hanging: BTreeSet::new(),
            remade_folders: BTreeSet::new(),
            disks_made: 0,
        }
    }

    pub fn definition(&self, name: &str) -> Result<StorageProfile> {
        match self.definitions.iter().find(|storage| storage.name == name) {
            Some(storage) => Ok(storage.clone()),
            None => die!("storage '{name}' does not exist"),
        }
    }

    /// The definition of a storage, which `node` must be able to use (`storage_check_enabled`).
    pub fn enabled(&self, node: &str, name: &str) -> Result<StorageProfile> {
        let storage = self.definition(name)?;
        if storage.disabled {
            die!("storage '{name}' is disabled");
        }
        if !storage.is_enabled_on(node) {
            die!("storage '{name}' is not available on node '{node}'");
        }
        Ok(storage)
    }

    /// Fails if `storage` reserves what it is asked for, and has less than `size` left.
    pub fn check_room(&self, node: &str, storage: &StorageProfile, size: u64) -> Result<()> {
        if !storage.is_thick() || size <= (storage.size_gib << 30) - self.used_bytes(node, storage)
        {
            return Ok(());
        }
        match storage.kind {
            StorageKind::Zfs => die!("zfs error: out of space"),
            _ => die!("not enough free space"),
        }
    }

    pub fn is_shared(&self, volid: &str) -> bool {
        self.definition(storage_of(volid)).is_ok_and(|storage| storage.is_shared())
    }

    pub fn get(&self, node: &str, volid: &str) -> Result<Volume> {
        self.definition(storage_of(volid))?;
        match self.volumes.get(&self.key(node, volid)) {
            Some(volume) => Ok(volume.clone()),
            None => die!("volume '{volid}' does not exist"),
        }
    }

    pub fn put(&mut self, node: &str, volid: &str, volume: Volume) {
        self.volumes.insert(self.key(node, volid), volume);
    }

    pub fn remove(&mut self, node: &str, volid: &str) -> Option<Volume> {
        self.volumes.remove(&self.key(node, volid))
    }

    /// The volumes of one storage, as `node` sees it.
    pub fn list(&self, node: &str, storage: &str) -> impl Iterator<Item = (&str, &Volume)> {
        let start = self.key(node, &format!("{storage}:"));
        self.volumes
            .range(start.clone()..)
            .take_while(move |((node, volid), _)| *node == start.0 && volid.starts_with(&start.1))
            .map(|((_, volid), volume)| (volid.as_str(), volume))
    }

    /// The space in use, with every disk at its full size, up to the storage's own.
    pub fn used_bytes(&self, node: &str, storage: &StorageProfile) -> u64 {
        let used = self.list(node, &storage.name).map(|(_, volume)| volume.size());
        used.fold(0, u64::saturating_add).min(storage.size_gib << 30)
    }

    /// Makes a disk under the first free name. A linked clone's name starts with its `base`'s.
    pub fn allocate(
        &mut self,
        node: &str,
        storage: &StorageProfile,
        owner: u32,
        size: u64,
        base: Option<&str>,
        format: &str,
    ) -> (String, DiskId, u64) {
        let name = match storage.kind {
            StorageKind::Linstor => format!("pm-{:08x}_{owner}", 0x5eed_0001 + self.disks_made),
            _ => self.free_name(node, storage, owner, base, format),
        };
        self.allocate_named(node, storage, owner, size, &name)
    }

    fn free_name(
        &self,
        node: &str,
        storage: &StorageProfile,
        owner: u32,
        base: Option<&str>,
        format: &str,
    ) -> String {
        let is_free =
            |name: &String| self.list(node, &storage.name).all(|(volid, _)| !volid.contains(name));
        let stem =
            (0..).map(|index| format!("-{owner}-disk-{index}")).find(is_free).unwrap_or_default();
        match (storage.kind.holds_files(), base) {
            (true, None) => format!("{owner}/vm{stem}.{format}"),
            (true, Some(base)) => format!("{base}/{owner}/vm{stem}.qcow2"),
            (false, None) => format!("vm{stem}"),
            (false, Some(base)) => format!("{base}/vm{stem}"),
        }
    }

    /// Names a disk for another VM, and returns its new volume ID (`rename_volume`).
    pub fn rename(&mut self, node: &str, volid: &str, owner: u32) -> Result<String> {
        let storage = self.definition(storage_of(volid))?;
        let Volume::Disk { id, size, .. } = self.get(node, volid)? else {
            die!("Storage does not support moving of this disk to another VM");
        };
        let old_name = &volid[storage.name.len() + 1..];
        let name = if storage.kind == StorageKind::Linstor {
            match old_name.split_once('_').filter(|_| old_name.starts_with("pm-")) {
                Some((resource, _)) => format!("{resource}_{owner}"),
                None => die!("rename_volume only possible for uuid disk names"),
            }
        } else {
            let own_parts = if storage.kind.holds_files() { 2 } else { 1 };
            let base = old_name.rsplitn(own_parts + 1, '/').nth(own_parts);
            self.free_name(node, &storage, owner, base, format_of(volid))
        };
        let renamed = format!("{}:{name}", storage.name);
        self.remove(node, volid);
        self.put(node, &renamed, Volume::Disk { id, size, owner });
        Ok(renamed)
    }

    /// The disks that are named for `vmid`, on every storage as `node` sees it.
    pub fn disks_of(&self, node: &str, vmid: u32) -> Vec<String> {
        let all = self.definitions.iter().flat_map(|storage| self.list(node, &storage.name));
        all.filter(|(_, volume)| matches!(volume, Volume::Disk { owner, .. } if *owner == vmid))
            .map(|(volid, _)| volid.to_owned())
            .collect()
    }

    pub fn new_disk_id(&mut self) -> DiskId {
        self.disks_made += 1;
        DiskId(self.disks_made)
    }

    pub fn allocate_named(
        &mut self,
        node: &str,
        storage: &StorageProfile,
        owner: u32,
        size: u64,
        name: &str,
    ) -> (String, DiskId, u64) {
        let (volid, id) = (format!("{}:{name}", storage.name), self.new_disk_id());
        let size = size.next_multiple_of(storage.kind.granularity());
        self.put(node, &volid, Volume::Disk { id, size, owner });
        (volid, id, size)
    }

    pub fn key(&self, node: &str, volid: &str) -> (String, String) {
        (if self.is_shared(volid) { String::new() } else { node.to_owned() }, volid.to_owned())
    }
}
