//! A guest on the claimed VMID that the credentials may not see.

use super::*;
use crate::HiddenGuest;

fn hidden(kinds: &str) -> Observed {
    let Claim { vmid, node, .. } = claim(Stage::Claimed);
    let hidden = Some(HiddenGuest { vmid, tasks: tasks(kinds) });
    Observed { vm: Some(Vm::unreadable(vmid, node)), hidden, ..nothing() }
}

fn seedless() -> History {
    History { seed: SeedState::Absent, ..history() }
}

#[test]
fn a_claim_moves_or_goes_only_if_the_tasks_prove_the_guest_anothers() {
    for (kinds, moves, goes) in [
        ("", false, false),
        ("qmstart qmcreate", false, false),
        ("qmcreate! ~qmcreate", true, false),
        ("~qmstart ~qmcreate ~qmdestroy qmstart", true, true),
        ("~vzcreate qmdestroy", true, true),
        // The claim was made with another user's token.
        ("qmstart ~qmcreate", true, false),
        ("~qmrestore ~qmdestroy qmcreate", false, false),
        ("~qmcreate! qmcreate", false, false),
        // A clone has followed, which may be ours.
        ("~qmdestroy ~qmcreate qmdestroy", false, false),
    ] {
        let or_blocked = |is_proven, step| match is_proven {
            true => step,
            false => Step::Blocked(BlockReason::Hidden(claim(Stage::Claimed).vmid)),
        };
        let step = |stage, goal| plan_after(&want(stage, goal), &hidden(kinds), &seedless());
        assert_eq!(step(Stage::Claimed, provision()), or_blocked(moves, Step::Place), "{kinds}");
        assert_eq!(step(Stage::Started, DELETE), or_blocked(goes, Step::Release), "{kinds}");
    }
}

#[test]
fn a_claim_that_is_known_to_have_no_vm_moves_once_nothing_can_land() {
    let want = want(Stage::Claimed, provision());
    let without_vm = History { has_no_vm: true, ..seedless() };
    assert_eq!(plan_after(&want, &hidden(""), &without_vm), Step::Place);
    assert_eq!(
        plan_after(&want, &hidden(""), &History { has_unconfirmed_write: true, ..without_vm }),
        Step::Blocked(BlockReason::UnconfirmedWrite)
    );
}
