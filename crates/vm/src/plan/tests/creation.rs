//! How a VM is claimed, made and started.

use super::*;

#[test]
fn the_claim_comes_first_then_the_image_the_seed_and_the_vm() {
    let claimed = want(Stage::Claimed, provision());
    assert_eq!(
        plan(&Desired { binding: Binding::Nothing, ..claimed.clone() }, &nothing()),
        Step::Place
    );
    let bare = History { seed: SeedState::Absent, ..history() };
    assert!(matches!(
        plan_after(&claimed, &nothing(), &History { origin: None, ..bare.clone() }),
        Step::PrepareSource
    ));
    assert_eq!(
        plan_after(&claimed, &nothing(), &bare),
        Step::Write(Write::UploadSeed("pve1".parse().unwrap()))
    );
    assert!(matches!(plan(&claimed, &nothing()), Step::Write(Write::Create(_))));
}

#[test]
fn a_vm_is_marked_born_then_grown_then_started_until_seen_running() {
    let small = vm(Power::Stopped, &[(ROOT_DISK, "lvm:vm-120-disk-0,size=2G")]);
    let (claimed, born) = (want(Stage::Claimed, provision()), want(Stage::Born, provision()));
    let unseen = Binding::Claim(Claim { disks: None, ..claim(Stage::Claimed) }.into());
    let born_small = recorded(plan(&Desired { binding: unseen, ..claimed.clone() }, &small));
    assert_eq!(
        plan(&Desired { binding: Binding::Claim(born_small.into()), ..born.clone() }, &small),
        Step::Write(Write::Resize(ROOT_DISK.into(), ByteSize::gib(50)))
    );
    assert_eq!(recorded(plan(&claimed, &vm(Power::Stopped, &[]))).stage, Stage::Born);
    assert_eq!(plan(&born, &vm(Power::Stopped, &[])), Step::Write(Write::Start));
    assert_eq!(recorded(plan(&born, &vm(Power::Running, &[]))).stage, Stage::Started);
    assert_eq!(plan(&want(Stage::Started, provision()), &vm(Power::Stopped, &[])), Step::Settled);
}

#[test]
fn a_relative_size_is_added_once() {
    let mut new_vm = new_vm();
    new_vm.spec.root_disk.size = "+10G".parse().unwrap();
    let goal = Goal::Provision(new_vm.into());
    let mut want = want(Stage::Claimed, goal);
    for _size_and_birth in 0..2 {
        want.binding = Binding::Claim(recorded(plan(&want, &vm(Power::Stopped, &[]))).into());
    }
    assert_eq!(
        plan(&want, &vm(Power::Stopped, &[])),
        Step::Write(Write::Resize(ROOT_DISK.into(), ByteSize::gib(60)))
    );
    let grown = vm(Power::Stopped, &[(ROOT_DISK, "lvm:vm-120-disk-0,size=60G")]);
    assert_eq!(plan(&want, &grown), Step::Write(Write::Start));
}

#[test]
fn a_born_vm_that_vanishes_is_not_made_again() {
    for seen in [nothing(), vm(Power::Running, &[OTHER_UUID])] {
        assert_eq!(
            plan(&want(Stage::Born, provision()), &seen),
            Step::Blocked(BlockReason::Missing)
        );
        assert_eq!(plan(&want(Stage::Started, JOINED), &seen), Step::Blocked(BlockReason::Missing));
    }
}

#[test]
fn a_claim_moves_off_a_strangers_vmid_only_once_nothing_is_left_or_in_doubt() {
    let (want, taken) = (want(Stage::Claimed, provision()), vm(Power::Running, &[OTHER_UUID]));
    assert_eq!(
        plan_after(&want, &taken, &History { has_unconfirmed_write: true, ..history() }),
        Step::Blocked(BlockReason::UnconfirmedWrite)
    );
    assert_eq!(plan(&want, &taken), delete_seed());
    let address = crate::Address::Ip([192, 0, 2, 5].into());
    let conflict = crate::AddressConflict { address, holder: "another".to_owned() };
    let waiting = Observed { address_conflict: Some(conflict.clone()), ..taken.clone() };
    assert_eq!(plan(&want, &waiting), Step::Blocked(BlockReason::AddressHeld(conflict)));
    assert_eq!(
        plan_after(&want, &taken, &History { seed: SeedState::Absent, ..history() }),
        Step::Place
    );
}

#[test]
fn root_only_keys_are_refused_by_name_before_anything_is_claimed() {
    let settings =
        Params::new().with("hugepages", "2").with("keephugepages", false).with("acpi", true);
    let spec = VmSpec { settings, ..new_vm().spec };
    let goal = Goal::Provision(NewVm { spec, ..new_vm() }.into());
    let want = Desired { binding: Binding::Nothing, ..want(Stage::Claimed, goal) };
    assert_eq!(
        plan(&want, &nothing()),
        Step::Blocked(BlockReason::NeedsRoot(vec!["hugepages".into(), "keephugepages".into()]))
    );
    assert_eq!(plan(&want, &Observed { root: true, ..nothing() }), Step::Place);
}
