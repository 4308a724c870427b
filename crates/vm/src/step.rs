//! The planner's output.

use std::time::Duration;

use capve_proxmox::{ByteSize, HaChange, NodeName, Params, StorageId, VmId};

use crate::{Claim, DataDisk, SeedFile};

/// The annotation that the messages name.
const EXISTING_VM: &str = "infrastructure.cluster.x-k8s.io/existing-vm";

/// The one thing to do next.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Have the scheduler choose, and record that as the claim.
    Place,
    /// Write this claim to the owner.
    Record(Box<Claim>),
    /// Get the root disk's source ready for the claimed node, and say how the VM can be made from it.
    PrepareSource,
    Write(Write),
    /// Two writes of which neither needs the other. The second is left out if the first cannot be sent.
    Both(Box<[Write; 2]>),
    /// Nothing more is owed: the owner may go.
    Release,
    /// The owner may go, and leaves this VM, which is not proven to be its own.
    Leave(VmId),
    Blocked(Obstacle),
    Settled,
}

impl Step {
    /// Records `claim` with `change` made to it.
    pub(crate) fn amend(claim: &Claim, change: impl FnOnce(&mut Claim)) -> Self {
        let mut claim = claim.clone();
        change(&mut claim);
        Self::Record(claim.into())
    }

    pub(crate) fn configure(change: Params) -> Self {
        Self::Write(Write::Configure(change))
    }
}

/// A change to Proxmox.
#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    /// To this node.
    UploadSeed(NodeName),
    DeleteSeed(SeedFile),
    Create(Params),
    /// Of the template `source`, which is on `node`.
    Clone {
        node: NodeName,
        source: VmId,
        params: Params,
    },
    /// Give a clone its identity and its hardware.
    Fit(Params),
    /// Give a VM that is set up a seed disk.
    ImportSeed(Params),
    /// The disk with this key, to this storage.
    MoveDisk(String, StorageId),
    /// Make the disk unless it exists, and attach it.
    AttachKept(Box<DataDisk>),
    Configure(Params),
    /// The disk with this key.
    Resize(String, ByteSize),
    Start,
    ChangeHa(HaChange),
    ShutDown(Duration),
    Destroy,
}

impl Write {
    /// Those that it changes in the config of a VM that is set up.
    pub fn keys(&self) -> Option<Vec<String>> {
        let of_pair = |(key, value): (&str, &str)| {
            Vec::from_iter(if key == "delete" { value } else { key }.split(',').map(String::from))
        };
        match self {
            Self::Configure(change) => Some(change.iter().flat_map(of_pair).collect()),
            Self::Resize(key, _) => Some(vec![key.clone()]),
            Self::AttachKept(disk) => Some(vec![disk.key.clone()]),
            _ => None,
        }
    }
}

/// Why nothing can be done just now. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "VM {vmid} is locked ({lock}); if no task holds the lock, run `qm unlock {vmid}` on {node}"
    )]
    Locked { vmid: VmId, node: NodeName, lock: String },
    #[error(
        "VM {vmid} is being made or destroyed (lock {lock}); if no task on {node} is doing that, run `qm unlock {vmid}` and `qm destroy {vmid} --destroy-unreferenced-disks` there"
    )]
    Unfinished { vmid: VmId, node: NodeName, lock: String },
    #[error("VMs {} all look like this object's; remove the copies, or change their names, notes and SMBIOS UUIDs", .0.iter().map(VmId::to_string).collect::<Vec<_>>().join(", "))]
    Ambiguous(Vec<VmId>),
    #[error("waiting until an earlier request to Proxmox can no longer take effect")]
    InDoubt,
    #[error(
        "the VM is gone and is never made again; restore it without \"Unique\", or delete the Machine to have it replaced"
    )]
    Missing,
    #[error(
        "VM {vmid} belongs to {owner}, so it is left alone; delete this object, which looks like a copy"
    )]
    OwnedByAnother { vmid: VmId, owner: String },
    #[error(
        "VM {vmid} was made for {owner}, and nothing proves that this is that object; annotate it with {EXISTING_VM}=take-over to take the VM, or with {EXISTING_VM}=ignore to make a new one"
    )]
    Namesake { vmid: VmId, owner: String },
    #[error(
        "VM {vmid} {why}, so it is left alone; annotate this object with {EXISTING_VM}=take-over to take the VM back, or delete it, which leaves the VM"
    )]
    Disowned { vmid: VmId, why: String },
    #[error(
        "VM {vmid} on {node} may be this object's, and cannot be read just now; wait for it, or annotate the object with {EXISTING_VM}=ignore to make a new VM"
    )]
    MayExist { vmid: VmId, node: NodeName },
    #[error(
        "the endpoint leads to another Proxmox cluster than the one that has VM {0}; point it back, or restore the failure domain that the VM was made in. If its CA was made anew after the VM had gone, annotate the object with infrastructure.cluster.x-k8s.io/abandon=true and delete it"
    )]
    WrongSite(VmId),
    #[error("the Proxmox node at the endpoint has no quorum, so its answers prove nothing")]
    NoQuorum,
    #[error("Proxmox takes {} only from root@pam with its password, not from a token; remove the options or use that login", .0.join(", "))]
    NeedsRoot(Vec<String>),
    #[error("VM {0} has been protected in Proxmox; turn its protection off to let it be destroyed")]
    Protected(VmId),
    #[error("VM {0} has been made a template; destroy it in Proxmox once it is no longer needed")]
    Template(VmId),
    #[error("destroying VM {vmid} would destroy {}, which was attached or detached by hand, or is not proven to be its own; move or remove that, or annotate the object with infrastructure.cluster.x-k8s.io/destroy-attached-disks=true", .disks.join(", "))]
    AttachedDisks { vmid: VmId, disks: Vec<String> },
    #[error("destroying VM {vmid} would destroy {}, which the spec keeps; reassign that to another VM in Proxmox, or remove `keep`", .disks.join(", "))]
    KeptDisks { vmid: VmId, disks: Vec<String> },
    #[error("the VM cannot start without {}, which is not listed on {}; copy it there, or add `--snippet-storage {}` to `capve role`", .0.volume, .0.node, .0.volume.storage)]
    SnippetMissing(SeedFile),
    #[error("the HA manager's config cannot be read: {0}")]
    HaUnread(String),
    #[error("Proxmox has no {kind} named {name}; make it, or correct highAvailability")]
    HaRuleMissing { kind: &'static str, name: String },
    #[error("the VM cannot be adopted: {0}")]
    NotAdoptable(String),
    #[error("VM {0} is on; shut it down, or set deletion.shutDown to true")]
    StillOn(VmId),
    #[error("the VM cannot be set up: {0}")]
    Malformed(String),
}
