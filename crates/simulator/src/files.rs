//! Snippets, which reach a node through its file system and not through the API.

use std::{
    fs, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use bytes::Bytes;

use crate::{
    Simulator, StorageProfile,
    model::storage::{Volume, content_of, storage_of},
};

/// The address of the node at `index`.
pub(crate) fn node_address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + index as u32)
}

impl Simulator {
    /// The address that the cluster lists for a node. It is on loopback, as a client may dial it.
    pub fn address_of(&self, node: &str) -> Option<Ipv4Addr> {
        self.profile.nodes.iter().position(|known| known.name == node).map(node_address)
    }

    /// The node at `address`, if it is up.
    pub fn node_at(&self, address: Ipv4Addr) -> Option<String> {
        let state = self.state.lock();
        let mut names =
            state.nodes.iter().filter(|node| node.online).map(|node| &node.profile.name);
        names.find(|name| self.address_of(name) == Some(address)).cloned()
    }

    /// The storage whose snippets are in `folder`.
    pub fn storage_at(&self, folder: &str) -> Option<String> {
        let state = self.state.lock();
        let mut storages = state.storages.definitions.iter();
        let found = storages.find(|storage| storage.snippet_folder().as_deref() == Some(folder));
        found.map(|storage| storage.name.clone())
    }

    /// Writes a file as someone on the node would, or with `None` deletes it.
    pub fn set_file(&self, node: &str, volid: &str, bytes: Option<Bytes>) {
        match bytes {
            Some(bytes) => self.state.lock().storages.put(node, volid, Volume::File(bytes)),
            None => drop(self.remove_volume(node, volid)),
        }
    }

    /// Whether the storage's snippet folder has been made anew, so that only root may write to it.
    pub fn has_remade_folder(&self, node: &str, storage: &str) -> bool {
        let storages = &self.state.lock().storages;
        storages.remade_folders.contains(&storages.key(node, storage))
    }

    /// Remakes a snippet folder that a deletion has emptied. `Plugin::free_image` removes it, and the
    /// storage's next activation makes it again, with root for its owner.
    pub(crate) fn remake_if_empty(&self, node: &str, storage: &StorageProfile) {
        let real = self.real_snippets(storage);
        let storages = &mut self.state.lock().storages;
        let is_empty = match real {
            Some(folder) => fs::remove_dir(&folder).and_then(|()| fs::create_dir(&folder)).is_ok(),
            None => {
                storages.list(node, &storage.name).all(|(volid, _)| content_of(volid) != "snippets")
            }
        };
        if is_empty {
            let key = storages.key(node, &storage.name);
            storages.remade_folders.insert(key);
        }
    }

    /// Has each storage whose path is below `folder` keep its snippets there, where a real SSH
    /// server can write them. That one directory stands in for every node's.
    pub fn use_real_folder(&self, folder: &Path) {
        let _ = self.real_folder.set(folder.to_owned());
    }

    fn real_snippets(&self, storage: &StorageProfile) -> Option<PathBuf> {
        let folder = PathBuf::from(storage.snippet_folder()?);
        (folder.starts_with(self.real_folder.get()?) && !storage.path.contains(".."))
            .then_some(folder)
    }

    pub(crate) fn make_folders(&self, storage: &StorageProfile) -> io::Result<()> {
        self.real_snippets(storage).map_or(Ok(()), fs::create_dir_all)
    }

    pub(crate) fn read_real_files(&self) {
        if self.real_folder.get().is_none() {
            return;
        }
        let storages = &mut self.state.lock().storages;
        for storage in storages.definitions.clone() {
            let Some(folder) = self.real_snippets(&storage) else { continue };
            let prefix = format!("{}:snippets/", storage.name);
            storages.volumes.retain(|(_, volid), _| !volid.starts_with(&prefix));
            for file in fs::read_dir(folder).into_iter().flatten().flatten() {
                let Ok(bytes) = fs::read(file.path()).map(Bytes::from) else { continue };
                let volid = format!("{prefix}{}", file.file_name().display());
                for node in &self.profile.nodes {
                    storages.put(&node.name, &volid, Volume::File(bytes.clone()));
                }
            }
        }
    }

    pub(crate) fn remove_volume(&self, node: &str, volid: &str) -> Option<Volume> {
        let storages = &mut self.state.lock().storages;
        let removed = storages.remove(node, volid)?;
        let folder =
            storages.definition(storage_of(volid)).ok().and_then(|of| self.real_snippets(&of));
        if let Some((folder, (_, name))) = folder.zip(volid.split_once(":snippets/")) {
            let _ = fs::remove_file(folder.join(name));
        }
        Some(removed)
    }
}
