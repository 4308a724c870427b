//! When an owner may go before its VM has been dealt with. A record then takes its place.

use std::time::Duration;

use crate::BlockReason;

/// When the user wants an owner to be released.
#[derive(Clone, Copy, Debug, Default)]
pub struct AbandonPolicy {
    /// Whether the owner is to go as soon as its deletion is stuck.
    pub is_requested: bool,
    /// How long a deletion waits for the VM's node, or `None` for ever.
    pub after: Option<Duration>,
}

/// How a deletion stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeletionState {
    /// It ends by itself.
    Proceeding,
    /// Something has failed, or waits for someone to act.
    Stuck,
    /// The VM's node has not answered for this long, while the rest of Proxmox has.
    NodeDown(Duration),
}

impl AbandonPolicy {
    pub fn abandons(&self, state: DeletionState) -> bool {
        match state {
            DeletionState::Proceeding => false,
            DeletionState::Stuck => self.is_requested,
            DeletionState::NodeDown(waited) => {
                self.is_requested || self.after.is_some_and(|after| waited >= after)
            }
        }
    }
}

impl From<&BlockReason> for DeletionState {
    fn from(block_reason: &BlockReason) -> Self {
        match block_reason {
            BlockReason::UnconfirmedWrite | BlockReason::HaStarting(_) => Self::Proceeding,
            _ => Self::Stuck,
        }
    }
}
