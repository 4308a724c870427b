//! When the planner asks for another read.

use super::*;

fn assuming(assumption: Assumption, want: &Desired, seen: Observed) -> Step {
    crate::plan(want, &Evidence::Read(seen).assuming(assumption), &history())
}

#[test]
fn nothing_is_destroyed_stopped_or_released_on_an_assumption() {
    let deleting = want(Stage::Started, DELETE);
    for assumption in
        [Assumption::VmidIsFree, Assumption::VmIsOff, Assumption::VmRuns, Assumption::VmIsUnchanged]
    {
        for seen in [vm(Power::Stopped, &[]), vm(Power::Running, &[]), nothing()] {
            assert!(matches!(plan(&deleting, &seen), Step::Write(_)));
            assert_eq!(assuming(assumption, &deleting, seen), Step::Read(Read::Vm));
        }
    }
}

#[test]
fn a_vm_is_made_and_started_with_no_read_in_between() {
    let created = assuming(Assumption::VmidIsFree, &want(Stage::Claimed, provision()), nothing());
    assert!(matches!(created, Step::Write(Write::Create(_))));
    let (born, off) = (want(Stage::Born, provision()), vm(Power::Stopped, &[]));
    assert_eq!(assuming(Assumption::VmIsOff, &born, off.clone()), Step::Write(Write::Start));
    assert_eq!(assuming(Assumption::VmIsUnchanged, &born, off), Step::Read(Read::Vm));
}

#[test]
fn absence_is_checked_before_anything_but_a_create_of_our_own() {
    let unchecked = Observed { absence: None, ..nothing() };
    let claimed = want(Stage::Claimed, provision());
    assert!(matches!(plan(&claimed, &unchecked), Step::Write(Write::Create(_))));

    let no_claim = Desired { binding: Binding::Nothing, ..want(Stage::Claimed, DELETE) };
    let misplaced = Observed { placement_holds: false, ..unchecked.clone() };
    for step in [
        plan(&want(Stage::Started, DELETE), &unchecked),
        plan(&want(Stage::Started, JOINED), &unchecked),
        plan(&no_claim, &unchecked),
        plan(&claimed, &misplaced),
        plan_after(&claimed, &unchecked, &History { is_own_claim: false, ..history() }),
    ] {
        assert_eq!(step, Step::Read(Read::Absence));
    }
}
