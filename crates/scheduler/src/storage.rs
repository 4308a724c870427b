//! Chooses the storages for a VM's disk, image and seed.

use std::{cmp::Reverse, collections::BTreeSet, fmt};

use capve_proxmox::{ByteSize, Content, StorageId, StorageKind};
use serde::{Deserialize, Serialize};

use crate::{CloneMode, Limits, Node, Rejection, SourceCopy, Storage, request::scaled};

/// What a storage is needed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Disk,
    Image,
    Seed,
    Snippets,
    /// The file that a seed disk is imported from.
    SeedDisk,
}

impl Purpose {
    pub const ALL: [Self; 5] =
        [Self::Disk, Self::Image, Self::Seed, Self::Snippets, Self::SeedDisk];

    pub fn content(self) -> Content {
        match self {
            Self::Disk => Content::Images,
            Self::Image | Self::SeedDisk => Content::Import,
            Self::Seed => Content::Iso,
            Self::Snippets => Content::Snippets,
        }
    }

    pub fn privileges(self) -> &'static [&'static str] {
        match self {
            Self::Disk => &["Datastore.AllocateSpace"],
            Self::Image => &["Datastore.AllocateTemplate"],
            // A seed holds the cluster's keys: never put one where it cannot be deleted.
            Self::Seed | Self::SeedDisk => &["Datastore.AllocateTemplate", "Datastore.Allocate"],
            Self::Snippets => &["Datastore.Allocate"],
        }
    }

    /// The free space that this purpose needs. An image's size is not known before its download.
    fn least_room(self) -> u64 {
        match self {
            Self::Disk => 0,
            Self::Image => 1 << 30,
            Self::Seed | Self::Snippets | Self::SeedDisk => 4 << 20,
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
        check_room(storage, self.least_room(), storage.free_bytes)
    }

    /// The named storage, or else the usable one with the most free space. Files prefer a shared
    /// storage, where one download serves every node and a seed does not hinder migration.
    pub fn choose(self, named: &Option<StorageId>, node: &Node) -> Result<StorageId, Rejection> {
        self.choose_among(named, node, self != Self::Disk, |_| Ok(()))
    }

    fn choose_among(
        self,
        named: &Option<StorageId>,
        node: &Node,
        prefers_shared: bool,
        suits: impl Fn(&Storage) -> Result<(), Rejection>,
    ) -> Result<StorageId, Rejection> {
        let check = |storage: &Storage| self.check(storage).and_then(|()| suits(storage));
        let best = match named {
            Some(id) => node.named_storage(id)?,
            None => (node.storages.iter())
                .filter(|storage| storage.content.contains(&self.content()))
                .max_by_key(|storage| {
                    let is_allowed =
                        !matches!(suits(storage), Err(Rejection::StorageNotAllowed(_)));
                    let usable = (is_allowed, check(storage).is_ok(), self.check(storage).is_ok());
                    let preferred = storage.shared && prefers_shared;
                    (usable, preferred, storage.free_bytes, Reverse(&storage.id))
                })
                .ok_or(Rejection::NoStorageFor(self))?,
        };
        check(best).map(|()| best.id.clone())
    }
}

fn check_room(storage: &Storage, wanted: u64, room: Option<u64>) -> Result<(), Rejection> {
    room.filter(|room| *room < wanted).map_or(Ok(()), |room| {
        let wanted_mib = wanted.div_ceil(1 << 20);
        let room_mib = room >> 20;
        Err(Rejection::StorageFull { storage: storage.id.clone(), wanted_mib, room_mib })
    })
}

impl Storage {
    /// Checks that a VM which has `size` on this storage of another node can come here.
    pub(crate) fn check_move(&self, size: ByteSize, limits: &Limits) -> Result<(), Rejection> {
        if !self.active {
            return Err(Rejection::StorageInactive(self.id.clone()));
        }
        if self.shared {
            return Ok(());
        }
        check_room(self, size.0, self.room_for_disks(limits))
    }

    /// The total size that new disks may have. A thin disk takes only what is written to it.
    fn room_for_disks(&self, limits: &Limits) -> Option<u64> {
        let ratio = if self.is_thick { 1.0 } else { limits.storage_overcommit };
        Some(scaled(self.free_bytes?, ratio).saturating_sub(self.promised_bytes))
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "VM disks",
            Self::Image => "cloud images",
            Self::Seed | Self::SeedDisk => "cloud-init seeds",
            Self::Snippets => "cloud-init snippets",
        })
    }
}

/// A disk that needs room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskRequest {
    /// The disk's storage, or `None` for that of the root disk.
    pub storage: Option<StorageId>,
    pub size: ByteSize,
    /// Whether the disk's format, such as qcow2, needs a file-based storage.
    pub needs_file: bool,
}

impl DiskRequest {
    pub(crate) fn place<'a>(&'a self, root: &'a StorageId) -> &'a StorageId {
        self.storage.as_ref().unwrap_or(root)
    }
}

/// The storages that the user named, and what goes on them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StorageRequest {
    pub disk: Option<StorageId>,
    pub image: Option<StorageId>,
    pub seed: Option<StorageId>,
    /// Whether the seed is a set of snippets, and not an ISO.
    pub snippets: bool,
    /// Whether the VM has no seed, and (`is_blank`) no image. The disk's storage then stands in.
    pub is_seedless: bool,
    pub is_blank: bool,
    pub disks: Vec<DiskRequest>,
    /// The only storages that an administrator allows disks on.
    pub allowed_for_disks: Option<BTreeSet<StorageId>>,
    /// Whether the VM is to be able to start on another node.
    pub fails_over: bool,
    pub clone_mode: CloneMode,
    /// The copies of the user's template or volume, or `None` for an image that is downloaded.
    pub copies: Option<Vec<SourceCopy>>,
}

/// The storages that a VM gets. Claims store this type: its serialized form must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storages {
    pub disk: StorageId,
    /// The storage of the image, template or volume that the root disk is made from.
    pub image: StorageId,
    pub seed: StorageId,
}

impl StorageRequest {
    pub fn seed_purpose(&self) -> Purpose {
        if self.snippets { Purpose::Snippets } else { Purpose::Seed }
    }

    pub(crate) fn resolve(&self, node: &Node, limits: &Limits) -> Result<Storages, Rejection> {
        let copy =
            self.copies.as_ref().map(|copies| SourceCopy::choose(copies, node)).transpose()?;
        let disk = self.choose_disk(copy.filter(|copy| copy.template.is_some()), node, limits)?;
        for named in self.disks.iter().map(|data| &data.storage).filter(|id| id.is_some()) {
            let fit = |storage: &Storage| self.fit(storage, &disk, ByteSize(0), limits);
            Purpose::Disk.choose_among(named, node, false, fit)?;
        }
        let image = match copy.map(|copy| &copy.storage) {
            Some(id) if node.storage(id).is_some_and(|storage| !storage.active) => {
                return Err(Rejection::StorageInactive(id.clone()));
            }
            Some(id) => id.clone(),
            None if self.is_blank => disk.clone(),
            None => Purpose::Image.choose(&self.image, node)?,
        };
        if self.is_seedless {
            return Ok(Storages { seed: disk.clone(), disk, image });
        }
        let seed = self.seed_purpose().choose(&self.seed, node)?;
        Ok(Storages { disk, image, seed })
    }

    /// Whether `storage` has room for `inherited` and its share of the disks, if the root disk is on `root`.
    fn fit(
        &self,
        storage: &Storage,
        root: &StorageId,
        inherited: ByteSize,
        limits: &Limits,
    ) -> Result<(), Rejection> {
        let share = self.disks.iter().filter(|disk| *disk.place(root) == storage.id);
        if share.clone().any(|disk| disk.needs_file) && storage.kind != StorageKind::Files {
            return Err(Rejection::OnlyRawDisks(storage.id.clone()));
        }
        let wanted = share.map(|disk| disk.size.0).fold(inherited.0, u64::saturating_add);
        check_room(storage, wanted, storage.room_for_disks(limits))
    }

    /// Chooses the root disk's storage. By default, a template's clone stays on the template's.
    fn choose_disk(
        &self,
        template: Option<&SourceCopy>,
        node: &Node,
        limits: &Limits,
    ) -> Result<StorageId, Rejection> {
        let inherited = template.map(|copy| copy.other_disks).unwrap_or_default();
        let choose = |named: &Option<StorageId>| {
            Purpose::Disk.choose_among(named, node, self.fails_over, |storage| {
                if self.allowed_for_disks.as_ref().is_some_and(|all| !all.contains(&storage.id)) {
                    return Err(Rejection::StorageNotAllowed(storage.id.clone()));
                }
                if self.clone_mode == CloneMode::Linked && !self.clone_mode.links_on(storage) {
                    return Err(Rejection::CannotLink(storage.id.clone()));
                }
                self.fit(storage, &storage.id, inherited, limits)
            })
        };
        let or_beside = |template: Option<&SourceCopy>| {
            self.disk.clone().or(template.map(|copy| copy.storage.clone()))
        };
        if self.clone_mode != CloneMode::Linked {
            let template = template.filter(|copy| copy.is_shared || !self.fails_over);
            return choose(&or_beside(template)).or_else(|_| choose(&self.disk));
        }
        if let Some(copy) = template.map(SourceCopy::clonable).transpose()?
            && self.disk.as_ref().is_some_and(|named| *named != copy.storage)
        {
            return Err(Rejection::LinkedElsewhere(copy.storage.clone()));
        }
        choose(&or_beside(template))
    }

    /// This request, with each storage that it does not name taken from an earlier choice.
    pub fn or(&self, chosen: &Storages) -> Self {
        let or = |named: &Option<StorageId>, chosen: &StorageId| {
            Some(named.as_ref().unwrap_or(chosen).clone())
        };
        Self {
            disk: or(&self.disk, &chosen.disk),
            image: or(&self.image, &chosen.image),
            seed: or(&self.seed, &chosen.seed),
            ..self.clone()
        }
    }
}
