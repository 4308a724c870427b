//! Chooses the storages for a VM's disk, image and seed.

use std::{cmp::Reverse, collections::BTreeSet, fmt};

use capve_proxmox::{Content, StorageId};
use serde::{Deserialize, Serialize};

use crate::{CloneMode, Node, Rejection, SourceCopy, Storage};

/// What a storage is needed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Disk,
    Image,
    Seed,
    Snippets,
}

impl Purpose {
    pub const ALL: [Self; 4] = [Self::Disk, Self::Image, Self::Seed, Self::Snippets];

    pub fn content(self) -> Content {
        match self {
            Self::Disk => Content::Images,
            Self::Image => Content::Import,
            Self::Seed => Content::Iso,
            Self::Snippets => Content::Snippets,
        }
    }

    pub fn privileges(self) -> &'static [&'static str] {
        match self {
            Self::Disk => &["Datastore.AllocateSpace"],
            Self::Image => &["Datastore.AllocateTemplate"],
            // A seed holds the cluster's keys: never put one where it cannot be deleted.
            Self::Seed => &["Datastore.AllocateTemplate", "Datastore.Allocate"],
            Self::Snippets => &["Datastore.Allocate"],
        }
    }

    fn check(self, storage: &Storage) -> Result<(), Rejection> {
        let id = storage.id.clone();
        if !storage.content.contains(&self.content()) {
            return Err(Rejection::StorageContent(id, self.content()));
        }
        if let Some(missing) =
            self.privileges().iter().find(|name| !storage.privileges.contains(*name))
        {
            return Err(Rejection::StoragePrivilege(id, missing));
        }
        if !storage.active {
            return Err(Rejection::StorageInactive(id));
        }
        Ok(())
    }

    /// The named storage, or else the usable one with the most free space. Files prefer a shared
    /// storage, where one download serves every node and a seed does not hinder migration.
    pub fn choose(self, named: &Option<StorageId>, node: &Node) -> Result<StorageId, Rejection> {
        if let Some(id) = named {
            let storage = node.storage(id);
            return self
                .check(storage.ok_or_else(|| Rejection::NoSuchStorage(id.clone()))?)
                .map(|()| id.clone());
        }
        let best = (node.storages.iter())
            .filter(|storage| storage.content.contains(&self.content()))
            .max_by_key(|storage| {
                let preferred = storage.shared && self != Self::Disk;
                (self.check(storage).is_ok(), preferred, storage.free_bytes, Reverse(&storage.id))
            })
            .ok_or(Rejection::NoStorageFor(self))?;
        self.check(best).map(|()| best.id.clone())
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "VM disks",
            Self::Image => "cloud images",
            Self::Seed => "cloud-init seeds",
            Self::Snippets => "cloud-init snippets",
        })
    }
}

/// The storages that the user named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StorageWishes {
    pub disk: Option<StorageId>,
    pub image: Option<StorageId>,
    pub seed: Option<StorageId>,
    /// Whether the seed is a set of snippets, and not an ISO.
    pub snippets: bool,
    /// Those of further disks.
    pub data: BTreeSet<StorageId>,
    pub clone_mode: CloneMode,
    /// Where the user's template or volume is. `None` for an image that is downloaded.
    pub copies: Option<Vec<SourceCopy>>,
}

/// The storages that a VM gets. Claims store this type: its serialized form must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storages {
    pub disk: StorageId,
    /// Where the root disk's source is.
    pub image: StorageId,
    pub seed: StorageId,
}

impl StorageWishes {
    pub fn seed_purpose(&self) -> Purpose {
        if self.snippets { Purpose::Snippets } else { Purpose::Seed }
    }

    pub fn resolve(&self, node: &Node) -> Result<Storages, Rejection> {
        let copy =
            self.copies.as_ref().map(|copies| SourceCopy::choose(copies, node)).transpose()?;
        let disk = self.choose_disk(copy.filter(|copy| copy.template.is_some()), node)?;
        for id in &self.data {
            Purpose::Disk.choose(&Some(id.clone()), node)?;
        }
        let image = match copy.map(|copy| &copy.storage) {
            Some(id) if node.storage(id).is_some_and(|storage| !storage.active) => {
                return Err(Rejection::StorageInactive(id.clone()));
            }
            Some(id) => id.clone(),
            None => Purpose::Image.choose(&self.image, node)?,
        };
        Ok(Storages { disk, image, seed: self.seed_purpose().choose(&self.seed, node)? })
    }

    /// Unless the user says otherwise, a template's clone stays on its storage.
    fn choose_disk(
        &self,
        template: Option<&SourceCopy>,
        node: &Node,
    ) -> Result<StorageId, Rejection> {
        let beside_template = template.map(|copy| copy.storage.clone());
        if self.clone_mode != CloneMode::Linked {
            let own = Purpose::Disk.choose(&self.disk.clone().or(beside_template), node);
            return own.or_else(|_| Purpose::Disk.choose(&self.disk, node));
        }
        if let Some(copy) = template.map(SourceCopy::clonable).transpose()?
            && self.disk.as_ref().is_some_and(|named| *named != copy.storage)
        {
            return Err(Rejection::LinkedElsewhere(copy.storage.clone()));
        }
        let named = self.disk.clone().or(beside_template);
        let mut linking = node.clone();
        linking.storages.retain(|storage| self.clone_mode.links_on(storage));
        Purpose::Disk
            .choose(&named, &linking)
            .or_else(|_| Err(Rejection::CannotLink(Purpose::Disk.choose(&named, node)?)))
    }

    /// These wishes, with every gap filled by an earlier choice.
    pub fn or(&self, chosen: &Storages) -> Self {
        let or = |wish: &Option<StorageId>, chosen: &StorageId| {
            Some(wish.as_ref().unwrap_or(chosen).clone())
        };
        Self {
            disk: or(&self.disk, &chosen.disk),
            image: or(&self.image, &chosen.image),
            seed: or(&self.seed, &chosen.seed),
            ..self.clone()
        }
    }
}
