//! The planner's output.

use std::time::Duration;

use capve_proxmox::{ByteSize, HaChange, NodeName, Params, StorageId, VmConfig, VmId};

use crate::{
    AddressConflict, Claim, Disk, QuotaExcess, QuotaRequest, Refusal, SeedFile, drift::contrast,
};

/// The annotation that the messages name.
const EXISTING_VM: &str = "infrastructure.cluster.x-k8s.io/existing-vm";

/// The one thing to do next.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Read this, and plan again.
    Read(Read),
    /// Ask for a share of the namespace's quota, and plan again with the answer.
    RequestQuota(QuotaRequest),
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
    Blocked(BlockReason),
    Settled,
}

/// A read that the planner needs before it can decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// The VM, with nothing assumed.
    Vm,
    /// The site's identity and quorum, and the other VMIDs that the VM may have gone to.
    Absence,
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
    /// Upload the seed to this node.
    UploadSeed(NodeName),
    DeleteSeed(SeedFile),
    Create(Params),
    /// Clone the template `source`, which is on `node`.
    Clone {
        node: NodeName,
        source: VmId,
        params: Params,
    },
    /// Give a clone its identity and its hardware.
    ConfigureClone(Params),
    /// Give a VM that is set up a seed disk.
    ImportSeed(Params),
    /// The disk with this key, to this storage.
    MoveDisk {
        key: String,
        to: StorageId,
        format: Option<&'static str>,
    },
    /// Make the disk unless it exists, and attach it.
    AttachKept(Box<Disk>),
    Configure(Params),
    /// The disk with this key.
    Resize(String, ByteSize),
    Start,
    Migrate {
        to: NodeName,
        is_live: bool,
    },
    ChangeHa(HaChange),
    ShutDown(Duration),
    Destroy,
}

impl Write {
    /// What it changes in the `config` of a VM that is set up: each key, with both values.
    pub fn changes(&self, config: &VmConfig) -> Vec<String> {
        let change = |key: &str, value: &str| {
            let (present, wanted) = contrast(key, config.get(key).unwrap_or_default(), value);
            format!("{key} from {present} to {wanted}")
        };
        match self {
            Self::Configure(params) => {
                let deleted = params.get("delete").into_iter().flat_map(|keys| keys.split(','));
                let set = params.iter().filter(|(key, _)| *key != "delete");
                set.chain(deleted.map(|key| (key, "")))
                    .map(|(key, value)| change(key, value))
                    .collect()
            }
            Self::Resize(key, size) => {
                let present = config.drive(key).and_then(|drive| drive.size).unwrap_or_default();
                vec![format!("{key} from {present} to {size}")]
            }
            Self::AttachKept(disk) => {
                vec![change(&disk.key, &format!("the kept disk {}", disk.name))]
            }
            _ => Vec::new(),
        }
    }
}

/// Why nothing can be done just now. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockReason {
    #[error(
        "VM {vmid} is locked ({lock}); if no task holds the lock, run `qm unlock {vmid}` on {node}"
    )]
    Locked { vmid: VmId, node: NodeName, lock: String },
    #[error("VM {0} is hibernated, and Proxmox allows no change to it; resume it")]
    Hibernated(VmId),
    #[error(
        "VM {vmid} is being made or destroyed (lock {lock}); if no task on {node} is doing that, run `qm unlock {vmid}` and `qm destroy {vmid} --destroy-unreferenced-disks` there"
    )]
    Unfinished { vmid: VmId, node: NodeName, lock: String },
    #[error("VMs {} all look like this object's; remove the copies, or change their names, notes and SMBIOS UUIDs", .0.iter().map(VmId::to_string).collect::<Vec<_>>().join(", "))]
    Ambiguous(Vec<VmId>),
    #[error("waiting until an earlier request to Proxmox can no longer take effect")]
    UnconfirmedWrite,
    #[error(
        "the VM is gone and is never made again; restore it without \"Unique\", or delete the Machine to have it replaced"
    )]
    Missing,
    #[error(
        "VM {vmid} belongs to {owner}, so it is left alone; delete this object, which looks like a copy"
    )]
    OwnedByAnother { vmid: VmId, owner: String },
    #[error(
        "VM {vmid} was made for {owner}, and nothing proves that this is that object; annotate it with {EXISTING_VM}=take-over to take the VM, or with {EXISTING_VM}=ignore to make a new one beside it, which needs other addresses"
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
        "VM {0} may be this object's, and the credentials may not see it; add it to their pool, or if it is another's, annotate the object with {EXISTING_VM}=ignore to make a new VM"
    )]
    MayBeHidden(VmId),
    #[error(
        "VM {0} exists, and the credentials may not see it; unless it is still being made, add it to their pool. If it is no longer this object's, annotate the object with infrastructure.cluster.x-k8s.io/abandon=true and delete it"
    )]
    Hidden(VmId),
    #[error(
        "the endpoint leads to another Proxmox cluster than the one that has VM {0}; point it back, or restore the failure domain that the VM was made in. If its CA was made anew after the VM had gone, annotate the object with infrastructure.cluster.x-k8s.io/abandon=true and delete it"
    )]
    WrongSite(VmId),
    #[error("the Proxmox node at the endpoint has no quorum, so its answers prove nothing")]
    NoQuorum,
    #[error("Proxmox takes {} only from root@pam with its password, not from a token; remove the options or use that login", .0.join(", "))]
    NeedsRoot(Vec<String>),
    #[error(
        "VM {0} has been protected in Proxmox; turn its protection off, there and in options.protection, to let it be destroyed"
    )]
    Protected(VmId),
    #[error("VM {0} has been made a template; destroy it in Proxmox once it is no longer needed")]
    Template(VmId),
    #[error("destroying VM {vmid} would destroy {}", describe_disks(.kept, .unproven))]
    Disks { vmid: VmId, kept: Vec<String>, unproven: Vec<String> },
    #[error("the VM cannot start without {}, which is not listed on {}; copy it there, or add `--snippet-storage {}` to `capve role`", .0.volume, .0.node, .0.volume.storage)]
    SnippetMissing(SeedFile),
    #[error("the HA manager's config cannot be read: {0}")]
    HaUnread(String),
    #[error("Proxmox has no {kind} named {name}; make it, or correct highAvailability")]
    HaRuleMissing { kind: &'static str, name: String },
    #[error("waiting for the HA manager to start VM {0}; if this lasts, see its state under HA")]
    HaStarting(VmId),
    #[error("the VM cannot be adopted: {0}")]
    NotAdoptable(String),
    #[error("VM {0} is on; shut it down, or set deletion.shutDown to true")]
    StillOn(VmId),
    #[error("the {} is taken by {}", .0.address, .0.holder)]
    AddressHeld(AddressConflict),
    #[error("the VM cannot be set up: {0}")]
    Malformed(String),
    #[error(transparent)]
    Refused(Refusal),
    #[error("{0}; delete or shrink a VM, or ask an administrator to raise the quota")]
    OverQuota(QuotaExcess),
    #[error(
        "the identity does not allow taking over VM {0}; ask an administrator to set bounds.allowAdoption, or delete this object, which leaves the VM"
    )]
    AdoptionNotAllowed(VmId),
    #[error(
        "the claim is from another object, as after a move or a restore, and no VM proves it; delete the Machine, or delete this object and apply it anew without the claim annotation"
    )]
    ClaimUnproven,
}

fn describe_disks(kept: &[String], unproven: &[String]) -> String {
    let mut parts = Vec::new();
    if !kept.is_empty() {
        parts.push(format!(
            "{}, which the spec keeps; reassign that to another VM in Proxmox, or remove `keep`",
            kept.join(", ")
        ));
    }
    if !unproven.is_empty() {
        parts.push(format!("{}, which was attached or detached by hand, or is not proven to be its own; move or remove that, list it in the disks of an adopted VM, or annotate the object with infrastructure.cluster.x-k8s.io/destroy-attached-disks=true", unproven.join(", ")));
    }
    parts.join(". It would also destroy ")
}
