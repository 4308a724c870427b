//! Why a node, or every node, cannot take a VM.

use std::fmt;

use capve_proxmox::{Arch, Content, NodeName, StorageId};

use crate::Purpose;

/// Why a node cannot take the VM.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("offline")]
    Offline,
    #[error("in HA maintenance")]
    Maintenance,
    #[error("cordoned by ProxmoxNodeMaintenance {0}")]
    Cordoned(String),
    #[error("work keeps failing there")]
    Failing,
    /// An obstacle to one VM's migration, in words.
    #[error("{0}")]
    Barred(String),
    #[error(
        "sends no figures, as when its pvestatd hangs on a storage; run `systemctl restart pvestatd` there"
    )]
    NoFigures,
    #[error("is an {0} host, and options.arch does not say {0}")]
    OtherArch(Arch),
    #[error("does not answer ({0})")]
    Silent(String),
    #[error("its capacity is hidden; grant Sys.Audit on /nodes")]
    CapacityHidden,
    #[error("not the node asked for ({0})")]
    NotNamed(NodeName),
    #[error("not in {0}")]
    NotListed(String),
    #[error("has no member of the affinity group {0}")]
    NoMember(String),
    #[error("has a member of the anti-affinity group {0}")]
    HasMember(String),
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
    #[error("storage {0} is disabled; enable it with `pvesm set {0} --disable 0`")]
    StorageDisabled(StorageId),
    #[error("storage {0} holds only raw disks; name a storage of files, or remove `format`")]
    OnlyRawDisks(StorageId),
    #[error("storage {0} is not among those that the identity allows")]
    StorageNotAllowed(StorageId),
    #[error("storage {0} is not active")]
    StorageInactive(StorageId),
    #[error("storage {0} does not allow the content type {1}; enable it or name another storage")]
    StorageContent(StorageId, Content),
    #[error("the credentials lack {1} on /storage/{0}")]
    StoragePrivilege(StorageId, &'static str),
    #[error("storage {storage} has room for {room_mib} MiB, not {wanted_mib} MiB")]
    StorageFull { storage: StorageId, wanted_mib: u64, room_mib: u64 },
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

impl Rejection {
    /// Whether this rejection rules the node out altogether, so that nothing else about it matters.
    pub fn is_exclusion(&self) -> bool {
        matches!(
            self,
            Self::Offline
                | Self::Maintenance
                | Self::Cordoned(_)
                | Self::OtherArch(_)
                | Self::NotNamed(_)
                | Self::NotListed(_)
                | Self::NoMatch(_)
        )
    }

    /// Whether this is how a node looks that is restarting.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Offline | Self::NoFigures | Self::Silent(_) | Self::StorageInactive(_))
    }

    pub fn is_about_storage(&self) -> bool {
        matches!(
            self,
            Self::NoSuchStorage(_)
                | Self::StorageDisabled(_)
                | Self::OnlyRawDisks(_)
                | Self::StorageNotAllowed(_)
                | Self::StorageInactive(_)
                | Self::StorageContent(..)
                | Self::StoragePrivilege(..)
                | Self::StorageFull { .. }
                | Self::NoStorageFor(_)
                | Self::CannotLink(_)
                | Self::LinkedElsewhere(_)
        )
    }
}

/// Nodes, each with why it cannot take a VM.
pub(crate) type Rejections = Vec<(NodeName, Rejection)>;

/// Why a VM cannot be placed just now.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoFit {
    #[error("no node fits: {}", ByReason(.0))]
    Node(Vec<(NodeName, Rejection)>),
    #[error("no free VMID {0}; a freed one is not reused for 10 minutes, and 9999 never is")]
    VmId(String),
}

impl NoFit {
    pub fn by_reason(rejections: &[(NodeName, Rejection)]) -> impl fmt::Display {
        ByReason(rejections)
    }
}

/// Lists nodes that were rejected for the same reason together.
struct ByReason<'a>(&'a [(NodeName, Rejection)]);

impl fmt::Display for ByReason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups: Vec<(Vec<&str>, &Rejection)> = Vec::new();
        for (node, rejection) in self.0 {
            match groups.iter_mut().find(|(_, reason)| *reason == rejection) {
                Some((nodes, _)) => nodes.push(node.as_str()),
                None => groups.push((vec![node.as_str()], rejection)),
            }
        }
        let groups: Vec<_> = groups
            .iter()
            .map(|(nodes, reason)| format!("[{}] {reason}", nodes.join(", ")))
            .collect();
        f.write_str(&groups.join(". "))
    }
}
