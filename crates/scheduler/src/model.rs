//! What the scheduler is asked, and what it knows of each node.

use std::collections::{BTreeMap, BTreeSet};

use capve_proxmox::{ByteSize, Content, NodeName, StorageId, StorageKind};

use crate::{Purpose, StorageWishes, Wishes};

/// The VM to place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub size: Resources,
    pub bridges: BTreeSet<String>,
    /// For each PCI mapping, how many of its devices the VM takes whole. With none, it shares one.
    pub devices: Devices,
    pub storages: StorageWishes,
    pub wishes: Wishes,
    /// VMs of one group spread over the nodes.
    pub group: Option<String>,
}

/// A number for each PCI mapping.
pub type Devices = BTreeMap<String, usize>;

#[derive(Clone, Debug, Default)]
pub struct TakenDevices {
    whole: Devices,
    /// The mappings of which VMs share a device.
    shared: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub cpus: u64,
    pub memory: ByteSize,
}

impl std::ops::Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_add(other.cpus),
            memory: self.memory.saturating_add(other.memory),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: NodeName,
    /// Why the node cannot take any VM just now.
    pub unavailable: Option<Rejection>,
    pub capacity: Resources,
    /// What guests and reservations already take.
    pub committed: Resources,
    /// How many VMs of the request's group it has.
    pub peers: usize,
    pub storages: Vec<Storage>,
    /// Both are empty unless a request has asked for devices.
    pub devices: Devices,
    pub devices_taken: TakenDevices,
    /// `None` until the node has been asked. Asking is left for the node that wins.
    pub bridges: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug)]
pub struct Storage {
    pub id: StorageId,
    pub active: bool,
    pub shared: bool,
    pub kind: StorageKind,
    pub content: BTreeSet<Content>,
    pub free_bytes: u64,
    /// Which of [`Purpose::privileges`] the credentials hold on it.
    pub privileges: BTreeSet<&'static str>,
}

/// Why a node cannot take the VM.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("offline")]
    Offline,
    #[error("does not answer ({0})")]
    Silent(String),
    #[error("its capacity is hidden; grant Sys.Audit on /nodes")]
    CapacityHidden,
    #[error("not the node asked for ({0})")]
    NotNamed(NodeName),
    #[error("does not match the node regex {0}")]
    NoMatch(String),
    #[error("has {has} CPUs, and one VM cannot have more")]
    TooFewCpus { has: u64 },
    #[error("{wanted} more vCPUs would exceed {limit} ({committed} are taken)")]
    CpuOvercommit { wanted: u64, committed: u64, limit: u64 },
    #[error("has {free_mib} MiB of memory left, not {wanted_mib} MiB")]
    MemoryOvercommit { wanted_mib: u64, free_mib: u64 },
    #[error("has no bridge {0}, or the credentials lack SDN.Use on it")]
    NoBridge(String),
    #[error("has no storage {0}, or the credentials lack Datastore.Audit on it")]
    NoSuchStorage(StorageId),
    #[error("storage {0} is not active")]
    StorageInactive(StorageId),
    #[error("storage {0} does not allow the content type {1}; enable it or name another storage")]
    StorageContent(StorageId, Content),
    #[error("the credentials lack {1} on /storage/{0}")]
    StoragePrivilege(StorageId, &'static str),
    #[error("no storage with Datastore.Audit allows the content type {} for {}", .0.content(), .0)]
    NoStorageFor(Purpose),
    #[error("has no device of the PCI mapping {0}, or the credentials lack Mapping.Use on it")]
    NoDevice(String),
    #[error("has too few free devices of the PCI mapping {0}")]
    DevicesTaken(String),
    #[error(
        "has no copy of the template or volume, and none is wholly on a storage that it shares"
    )]
    NoSource,
    #[error("the template cannot be cloned: {0}")]
    NotClonable(String),
    #[error("storage {0} cannot make linked clones; name another, or set cloneMode to Auto")]
    CannotLink(StorageId),
    #[error(
        "a linked clone stays on its template's storage {0}; name that, or set cloneMode to Auto"
    )]
    LinkedElsewhere(StorageId),
}

impl Node {
    pub fn storage(&self, id: &StorageId) -> Option<&Storage> {
        self.storages.iter().find(|storage| storage.id == *id)
    }

    pub fn take_devices(&mut self, devices: &Devices) {
        for (mapping, count) in devices {
            *self.devices_taken.whole.entry(mapping.clone()).or_default() += count;
            self.devices_taken.shared.extend((*count == 0).then(|| mapping.clone()));
        }
    }

    pub(crate) fn check_devices(&self, wanted: &Devices) -> Result<(), Rejection> {
        wanted.iter().try_for_each(|(mapping, count)| {
            let [all, taken] = [&self.devices, &self.devices_taken.whole]
                .map(|of| of.get(mapping).copied().unwrap_or(0));
            let shared = usize::from(*count == 0 || self.devices_taken.shared.contains(mapping));
            match all {
                0 => Err(Rejection::NoDevice(mapping.clone())),
                _ if taken + shared + count > all => Err(Rejection::DevicesTaken(mapping.clone())),
                _ => Ok(()),
            }
        })
    }
}

impl Rejection {
    pub fn is_about_storage(&self) -> bool {
        matches!(
            self,
            Self::NoSuchStorage(_)
                | Self::StorageInactive(_)
                | Self::StorageContent(..)
                | Self::StoragePrivilege(..)
                | Self::NoStorageFor(_)
                | Self::CannotLink(_)
                | Self::LinkedElsewhere(_)
        )
    }
}
