//! Whether a guest that the credentials may not see is the claim's VM.

use crate::{BlockReason, Claim, HiddenGuest, History, PastTask, Stage};

/// The tasks that make a new guest on their VMID.
const CREATIONS: [&str; 3] = ["qmcreate", "vzcreate", "vzrestore"];
/// The other tasks after which a VMID has another guest, or none. What is restored may be ours.
const REPLACEMENTS: [&str; 3] = ["qmrestore", "qmdestroy", "vzdestroy"];

/// Passes if the guest on the claimed VMID is proven to be a stranger's.
pub fn check_stranger(
    claim: &Claim,
    guest: &HiddenGuest,
    history: &History,
) -> Result<(), BlockReason> {
    if claim.stage == Stage::Claimed && history.has_unconfirmed_write {
        Err(BlockReason::UnconfirmedWrite)
    } else if history.has_no_vm || was_made_by_another(claim, &guest.tasks) {
        Ok(())
    } else {
        Err(BlockReason::Hidden(guest.vmid))
    }
}

/// Whether the `tasks` on a VMID, newest first, show that another user has made the guest on it.
/// A clone leaves no such trace, as its task is filed under its source.
fn was_made_by_another(claim: &Claim, tasks: &[PastTask]) -> bool {
    let mut tasks = tasks.iter().filter(|task| !task.has_failed);
    let origin = tasks.find(|task| {
        CREATIONS.contains(&task.kind.as_str()) || REPLACEMENTS.contains(&task.kind.as_str())
    });
    if !origin.is_some_and(|task| CREATIONS.contains(&task.kind.as_str()) && !task.is_ours) {
        return false;
    }
    // That user may be one whose token the claim had before, unless we worked on an earlier guest.
    claim.stage == Stage::Claimed || tasks.any(|earlier| earlier.is_ours)
}
