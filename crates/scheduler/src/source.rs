//! Which copy of a template or volume a node can use, and whether its VM is a linked clone.

use capve_proxmox::{ByteSize, NodeName, StorageId, StorageKind, VmId};

use crate::{Node, Rejection, Storage};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CloneMode {
    #[default]
    Auto,
    Linked,
    Full,
}

impl CloneMode {
    /// Whether a disk on `storage` is to be a linked clone. Proxmox does not migrate one that needs
    /// a base on local storage.
    pub fn links_on(self, storage: &Storage) -> bool {
        match (self, storage.kind) {
            (Self::Full, _) | (_, StorageKind::Plain) => false,
            (Self::Linked, _) | (_, StorageKind::LvmThin) => true,
            (Self::Auto, _) => storage.shared,
        }
    }
}

/// One copy of a template or volume that the user has made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceCopy {
    pub node: NodeName,
    /// The storage of the volume, or of the template's boot disk.
    pub storage: StorageId,
    /// Whether the whole copy is on shared storage.
    pub is_shared: bool,
    /// The template's VMID, or `None` for a volume.
    pub template: Option<VmId>,
    /// Why a template cannot be cloned. Its disk can still be copied on its own node.
    pub clone_blocker: Option<String>,
    /// A template's `cpu`, which its VMs inherit.
    pub cpu: Option<String>,
    /// The size of a template's other disks, whose copies go where the root disk does.
    pub other_disks: ByteSize,
    /// The size of all disks of a template or VM, or zero for a volume.
    pub size: ByteSize,
    /// The CPUs and memory of a template or VM.
    pub hardware: Option<SourceHardware>,
}

/// The CPUs and memory that a template has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceHardware {
    pub cores: u32,
    pub sockets: u32,
    pub memory_mib: u32,
}

impl SourceCopy {
    /// The node's own copy, or else the first that it can reach.
    pub fn choose<'a>(copies: &'a [Self], node: &Node) -> Result<&'a Self, Rejection> {
        if let Some(own) = copies.iter().find(|copy| copy.node == node.name) {
            return Ok(own);
        }
        let reachable =
            copies.iter().filter(|copy| copy.is_shared && node.storage(&copy.storage).is_some());
        let best = reachable.min_by_key(|copy| copy.clone_blocker.is_some());
        best.ok_or(Rejection::NoSource)?.clonable()
    }

    pub(crate) fn clonable(&self) -> Result<&Self, Rejection> {
        self.clone_blocker.clone().map_or(Ok(self), |why| Err(Rejection::NotClonable(why)))
    }
}
