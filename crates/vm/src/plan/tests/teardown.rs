//! What a deletion destroys, and what holds it.

use super::*;

#[test]
fn deletion_shuts_down_destroys_removes_the_seed_and_only_then_lets_go() {
    let want = want(Stage::Started, DELETE);
    assert_eq!(plan(&want, &vm(Power::Paused, &[])), Step::Write(Write::ShutDown(TEARDOWN.grace)));
    assert_eq!(plan(&want, &vm(Power::Stopped, &[])), Step::Write(Write::Destroy));
    assert_eq!(plan(&want, &nothing()), delete_seed());
    let clean = History { seed: SeedState::Absent, ..history() };
    assert_eq!(
        plan_after(&want, &nothing(), &History { has_unconfirmed_write: true, ..clean.clone() }),
        Step::Blocked(BlockReason::UnconfirmedWrite)
    );
    assert_eq!(plan_after(&want, &nothing(), &clean), Step::Release);
}

#[test]
fn a_disk_attached_by_hand_blocks_deletion_and_a_csi_volume_does_not() {
    let step = |teardown, disk| {
        plan(&want(Stage::Started, Goal::Delete(teardown)), &vm(Power::Stopped, &[disk]))
    };
    for disk in [
        ("scsi1", "lvm:vm-120-disk-1,size=1G"),
        ("unused0", "lvm:vm-120-disk-1"),
        ("scsi1", "drbd:pm-5eed0005_120,size=1G"),
        ("scsi1", "plugin:a-name-that-tells-nothing,size=1G"),
        ("scsi0", "lvm:vm-120-disk-1,size=1G"),
    ] {
        assert!(matches!(step(TEARDOWN, disk), Step::Blocked(BlockReason::Disks { .. })));
        assert_eq!(
            step(Teardown { destroy_attached_disks: true, ..TEARDOWN }, disk),
            Step::Write(Write::Destroy)
        );
    }
    assert_eq!(step(TEARDOWN, ("scsi1", "lvm:vm-9999-pvc-1,size=1G")), Step::Write(Write::Destroy));
}

#[test]
fn only_protection_that_we_set_is_lifted() {
    let protected = vm(Power::Stopped, &[("protection", "1")]);
    assert!(matches!(
        plan(&want(Stage::Started, DELETE), &protected),
        Step::Blocked(BlockReason::Protected(_))
    ));
    let ours = Goal::Delete(Teardown { lift_protection: true, ..TEARDOWN });
    let lift = Step::Write(Write::Configure(Params::new().with("protection", false)));
    assert_eq!(plan(&want(Stage::Started, ours), &protected), lift);
}

fn root_entry(keep: bool) -> Vec<DiskEntry> {
    vec![DiskEntry { name: "root".into(), key: Some(ROOT_DISK.into()), keep }]
}

#[test]
fn a_disk_that_the_spec_keeps_holds_the_deletion_whatever_else_is_allowed() {
    let teardown = Teardown { disks: root_entry(true), destroy_attached_disks: true, ..TEARDOWN };
    let step = plan(&want(Stage::Started, Goal::Delete(teardown)), &vm(Power::Running, &[]));
    let Step::Blocked(BlockReason::Disks { kept, .. }) = step else { panic!("{step:?}") };
    assert_eq!(kept, ["lvm:vm-120-disk-0"]);
}

#[test]
fn an_adopted_vms_disk_goes_only_if_the_spec_lists_it() {
    let step = |disks| {
        let binding = Binding::Claim(Claim { adopted: true, ..claim(Stage::Started) }.into());
        let want = Desired {
            binding,
            ..want(Stage::Started, Goal::Delete(Teardown { disks, ..TEARDOWN }))
        };
        plan(&want, &vm(Power::Stopped, &[]))
    };
    assert!(matches!(step(Vec::new()), Step::Blocked(BlockReason::Disks { .. })));
    assert_eq!(step(root_entry(false)), Step::Write(Write::Destroy));
}

#[test]
fn a_retained_vm_only_gets_a_line_that_releases_it() {
    let want =
        want(Stage::Started, Goal::Delete(Teardown { disposal: Disposal::Retain, ..TEARDOWN }));
    let released = LINE.replace("owner", "released");
    assert_eq!(
        plan(&want, &vm(Power::Running, &[])),
        Step::configure(Params::new().with("description", &released))
    );
    let after = plan(&want, &vm(Power::Running, &[("description", &released)]));
    assert!(matches!(after, Step::Release | Step::Leave(_)), "{after:?}");
}

#[test]
fn a_vm_that_others_are_to_shut_down_is_waited_for() {
    let want = want(
        Stage::Started,
        Goal::Delete(Teardown { disposal: Disposal::DestroyOnceOff, ..TEARDOWN }),
    );
    assert!(matches!(
        plan(&want, &vm(Power::Running, &[])),
        Step::Blocked(BlockReason::StillOn(_))
    ));
    assert_eq!(plan(&want, &vm(Power::Stopped, &[])), Step::Write(Write::Destroy));
}

#[test]
fn an_owner_is_abandoned_on_request_once_stuck_and_unasked_only_for_a_dead_node() {
    let limit = Duration::from_secs(600);
    let states = [
        DeletionState::from(&BlockReason::UnconfirmedWrite),
        DeletionState::from(&BlockReason::StillOn(claim(Stage::Started).vmid)),
        DeletionState::NodeDown(limit / 2),
        DeletionState::NodeDown(limit),
    ];
    let abandons =
        |is_requested, after| states.map(|it| AbandonPolicy { is_requested, after }.abandons(it));
    assert_eq!(abandons(false, None), [false; 4]);
    assert_eq!(abandons(true, None), [false, true, true, true]);
    assert_eq!(abandons(false, Some(limit)), [false, false, false, true]);
}

#[test]
fn a_silent_node_holds_a_lost_request_for_a_while_and_a_running_task_for_as_long_as_it_runs() {
    let tasks = [FileTasks::None, FileTasks::Unknown, FileTasks::Running];
    let after = |seconds| tasks.map(|it| can_still_land(Duration::from_secs(seconds), it));
    assert_eq!((after(0), after(3600)), ([false, true, true], [false, false, true]));
}

#[test]
fn capmoxs_seed_is_deleted_while_its_vm_still_holds_the_vmid_and_no_other_iso_is() {
    let want = want(Stage::Started, DELETE);
    let with_iso = |power, name| vm(power, &[("ide0", &format!("local:iso/{name},media=cdrom"))]);
    let running = with_iso(Power::Running, "user-data-120.iso");
    assert_eq!(plan(&want, &running), Step::Write(Write::ShutDown(TEARDOWN.grace)));
    let stopped = with_iso(Power::Stopped, "user-data-120.iso");
    let Step::Write(Write::DeleteSeed(file)) = plan(&want, &stopped) else { panic!() };
    assert_eq!(file.volume.to_string(), "local:iso/user-data-120.iso");
    let deleted = History { seed_files_gone: vec![file], ..history() };
    assert_eq!(plan_after(&want, &stopped, &deleted), Step::Write(Write::Destroy));
    let of_another = with_iso(Power::Stopped, "user-data-121.iso");
    assert_eq!(plan(&want, &of_another), Step::Write(Write::Destroy));
}
