//! What is known of a VM from Proxmox.

use capve_proxmox::{ByteSize, Fingerprint, NodeName, Power, StorageId, VmConfig, VmId, VolumeId};

use crate::{AddressConflict, HaView};

/// A picture of a VM, and whether all of it was read just now.
#[derive(Clone, Debug, PartialEq)]
pub enum Evidence {
    Read(Observed),
    /// A read was left out, to spare a call. The planner asks for it if its step could do harm
    /// were an assumption wrong.
    Assumed(Observed, Vec<Assumption>),
}

/// Something that was true a moment ago, and is taken to be so still.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assumption {
    /// Nothing has the claimed VMID.
    VmidIsFree,
    /// The VM is off. Its config has been read.
    VmIsOff,
    /// The VM runs. Its config has been read.
    VmRuns,
    /// The VM is as it was before the claim was last written.
    VmIsUnchanged,
}

impl Evidence {
    pub fn observed(&self) -> &Observed {
        match self {
            Self::Read(seen) | Self::Assumed(seen, _) => seen,
        }
    }

    pub fn observed_mut(&mut self) -> &mut Observed {
        match self {
            Self::Read(seen) | Self::Assumed(seen, _) => seen,
        }
    }

    pub fn assumes(&self, assumption: Assumption) -> bool {
        matches!(self, Self::Assumed(_, all) if all.contains(&assumption))
    }

    /// This evidence with one more assumption.
    pub fn assuming(self, assumption: Assumption) -> Self {
        match self {
            Self::Read(seen) => Self::Assumed(seen, vec![assumption]),
            Self::Assumed(seen, earlier) => {
                Self::Assumed(seen, [earlier, vec![assumption]].concat())
            }
        }
    }
}

/// What Proxmox shows, while no task of ours was known to run on the VM.
#[derive(Clone, Debug, PartialEq)]
pub struct Observed {
    /// The VM on the claimed VMID; with no claim, the one that a search found. `None` is a positive
    /// answer that there is none, never a failed read.
    pub vm: Option<Vm>,
    /// A guest that the credentials may not see, on the claimed VMID or on the one that the owner's
    /// VM would have. With a claim, `vm` then stands for it, and has an empty config.
    pub hidden: Option<HiddenGuest>,
    /// Further VMs that the search could not tell from that one.
    pub lookalikes: Vec<VmId>,
    /// A VM that the search could not read, and that may be the owner's.
    pub unread: Option<(VmId, NodeName)>,
    /// The further look that the planner asks for before it takes a VM to be gone.
    pub absence: Option<AbsenceCheck>,
    /// Another owner whose claim names the VM that is to be adopted.
    pub claimant: Option<String>,
    /// The volumes that moves of the VM's disks seem to have left behind, and that no other VM has,
    /// each with its real size. They are read for a deletion.
    pub spare_volumes: Vec<(VolumeId, ByteSize)>,
    /// An address that the VM is to have, and that another of ours has.
    pub address_conflict: Option<AddressConflict>,
    pub site_status: SiteStatus,
    /// A storage of the VM's node that can take the file of a seed disk, if the seed is to give way
    /// to one.
    pub seed_disk_storage: Option<StorageId>,
    /// Whether the claimed node, storages and VMID still suit a VM that is not made yet.
    pub placement_holds: bool,
    /// The tasks that the claimed node has run on the VMID, newest first. They are read only if a new
    /// VM keeps failing there, and another node could take it.
    pub relocation: Option<Vec<PastTask>>,
    /// The HA manager's config, or why that cannot be read, if the claim is enrolled.
    pub ha: Option<Result<HaView, String>>,
    /// Whether the credentials are real root's.
    pub root: bool,
}

impl Observed {
    /// A site on which nothing has been found so far.
    pub fn of_site(site_status: SiteStatus, root: bool) -> Self {
        Self {
            vm: None,
            hidden: None,
            lookalikes: Vec::new(),
            unread: None,
            absence: None,
            claimant: None,
            spare_volumes: Vec::new(),
            address_conflict: None,
            site_status,
            seed_disk_storage: None,
            placement_holds: true,
            relocation: None,
            ha: None,
            root,
        }
    }
}

/// What a search for a VM that is not on its VMID has found. The site's status is read afresh with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AbsenceCheck {
    /// The other VMs that the claim's UUID and owner line prove to be its own, as they do after a
    /// restore.
    pub restored: Vec<VmId>,
    /// Where the VM of an unborn claim from a backup is, if the claim moved on after that was
    /// taken.
    pub made_elsewhere: Option<(VmId, NodeName)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    pub vmid: VmId,
    pub node: NodeName,
    /// The VM's config, which is empty for a container.
    pub config: VmConfig,
    pub power: Power,
    /// The keys whose changes wait for its next start. They are read only if it is kept in sync.
    pub pending: Vec<String>,
}

impl Vm {
    /// A guest whose config cannot be read as a VM's: a container, or one that is hidden.
    pub fn unreadable(vmid: VmId, node: NodeName) -> Self {
        Self { vmid, node, config: VmConfig::default(), power: Power::Stopped, pending: Vec::new() }
    }
}

/// A guest of which only the VMID is known. To a token for a pool, that is any guest outside the
/// pool, and a VM that is still being made.
#[derive(Clone, Debug, PartialEq)]
pub struct HiddenGuest {
    pub vmid: VmId,
    /// The tasks that all nodes have run on the VMID, newest first. It is empty if they were not read.
    pub tasks: Vec<PastTask>,
}

/// The Proxmox cluster that answered, and whether it has quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteStatus {
    pub site: Fingerprint,
    pub quorate: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PastTask {
    /// The task's kind, such as `qmstart`.
    pub kind: String,
    pub has_failed: bool,
    /// Whether the user of our credentials started it.
    pub is_ours: bool,
}
