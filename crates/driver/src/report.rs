//! What a reconcile tells the VM's owner.

use std::time::Duration;

use capve_proxmox::{ByteSize, NodeName, Upid, VmId, VolumeId};
use capve_site::{Error, Operation};
use capve_vm::{BlockReason, Claim, DeletionState, HaLimitation, Stage, Vm};

#[derive(Debug)]
pub struct Report {
    pub progress: Progress,
    /// How far the download or copy that is waited for has come, if it is a long one.
    pub percent: Option<u8>,
    /// When to come back, if no wake-up comes first.
    pub retry_after: Option<Duration>,
    /// The claim as it now stands.
    pub claim: Option<Claim>,
    /// The owner's VM, if this reconcile saw it. `None` says nothing about whether it exists.
    pub vm: Option<Vm>,
    /// Whether a VM with the claim's UUID was seen, whoever it belongs to by now.
    pub is_vm_present: bool,
    /// How the VM stands with HA, once that was asked for and there is nothing more to do.
    pub ha_status: Option<Result<(), HaLimitation>>,
    /// How long a deletion has waited for the VM's node, while the rest of Proxmox answers.
    pub node_down_for: Option<Duration>,
    /// The nodes where a VM that is set up, and has never run, keeps failing to start. It had better
    /// be migrated to another.
    pub failing_nodes: Vec<NodeName>,
    pub events: Vec<DriverEvent>,
}

impl Report {
    /// The claim, once its VM is past being provisioned.
    pub fn started_claim(&self) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| claim.stage == Stage::Started)
    }

    pub fn deletion_state(&self) -> DeletionState {
        match (&self.progress, self.node_down_for) {
            (_, Some(waited)) => DeletionState::NodeDown(waited),
            (Progress::Blocked(block_reason), None) => block_reason.into(),
            (Progress::Failed(_), None) => DeletionState::Stuck,
            (_, None) => DeletionState::Proceeding,
        }
    }

    /// Whether the reconcile has shown that the owner has no VM, and will get none.
    pub fn is_gone(&self) -> bool {
        matches!(
            self.progress,
            Progress::Blocked(
                BlockReason::Missing
                    | BlockReason::Ambiguous(_)
                    | BlockReason::OwnedByAnother { .. }
                    | BlockReason::Disowned { .. }
            )
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Settled,
    /// Waiting for Proxmox; with no operation, for a task that was found running.
    Working(Option<Operation>),
    Blocked(BlockReason),
    Failed(Error),
    /// The owner changed during the reconcile, and must be read again.
    Conflict,
    /// Nothing more is owed: the owner may go.
    Released,
}

impl Progress {
    /// Whether the reconcile stopped because Proxmox, or a node of it, did not answer.
    pub(crate) fn is_unreachable(&self) -> bool {
        use capve_proxmox::Error::{NodeUnreachable, Unanswered, Unreachable};
        match self {
            Self::Failed(Error::Read(cause) | Error::Request { cause, .. }) => {
                matches!(cause, Unreachable(_) | Unanswered(_) | NodeUnreachable(_))
            }
            other => matches!(other, Self::Blocked(BlockReason::MayExist { .. })),
        }
    }
}

/// Something that happened during a reconcile.
#[derive(Clone, Debug, PartialEq)]
pub enum DriverEvent {
    Placed {
        node: NodeName,
        vmid: VmId,
    },
    /// The VM had gone from one VMID, and was found on another.
    Restored {
        from: VmId,
        to: VmId,
    },
    Done(Operation),
    /// A new VM's root disk is larger than its spec states, because its source is.
    RootDiskLarger {
        stated: ByteSize,
        size: ByteSize,
    },
    /// A new VM kept failing on this node, and is placed again.
    LeftNode {
        node: NodeName,
        cause: String,
    },
    /// The node has been shown to be at fault, and is passed over for a while.
    NodeFailing {
        node: NodeName,
        cause: String,
    },
    /// The VM still depends on its seed's files, as no storage of this node can take a seed disk's.
    SeedStays(NodeName),
    /// The keys of a VM that is kept in sync that were written.
    Corrected(Vec<String>),
    Warnings {
        operation: Operation,
        task: Upid,
    },
    /// Proxmox destroyed the VM but not this disk. Its VMID is free, so it is no longer ours to delete.
    LeftoverDisk(VolumeId),
    /// The VM is gone, and this disk stays as its spec asked.
    KeptDisk(VolumeId),
    /// A VM that may once have been ours is being left behind, because it cannot be shown to be.
    LeftAlone(VmId),
}
