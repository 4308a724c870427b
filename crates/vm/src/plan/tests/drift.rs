//! How a VM is kept as its spec says.

use super::*;

const TWO_CORES: (&str, &str) = ("cores", "2");

#[test]
fn only_what_the_spec_states_is_put_right() {
    let seen = seedless_vm(Power::Running, &[("cores", "4"), ("memory", "1")]);
    let correction = Step::configure(Params::new().with("cores", 2u8));
    assert_eq!(first_action(&kept_as(synced_spec()), &seen), correction);
    let seen = seedless_vm(Power::Running, &[TWO_CORES, ("memory", "1")]);
    assert_eq!(first_action(&kept_as(synced_spec()), &seen), Step::Settled);
}

#[test]
fn a_key_is_recorded_before_it_is_written_and_removed_once_the_spec_drops_it() {
    let with_sockets =
        VmSpec { settings: synced_spec().settings.with("sockets", 2u8), ..synced_spec() };
    let added = Desired { goal: kept_as(with_sockets.clone()).goal, ..kept_as(synced_spec()) };
    let claim = recorded(plan(&added, &seedless_vm(Power::Running, &[TWO_CORES])));
    assert!(claim.managed.unwrap().keys.contains("sockets"));

    let dropped = Desired { goal: kept_as(synced_spec()).goal, ..kept_as(with_sockets) };
    let seen = seedless_vm(Power::Running, &[TWO_CORES, ("sockets", "2")]);
    assert_eq!(
        first_action(&dropped, &seen),
        Step::configure(Params::new().with("delete", "sockets"))
    );
}

#[test]
fn the_policy_report_changes_the_power_and_nothing_else() {
    let want = kept_as(VmSpec { drift: DriftPolicy::Report, ..synced_spec() });
    assert_eq!(first_action(&want, &seedless_vm(Power::Running, &[("cores", "4")])), Step::Settled);
    assert_eq!(
        first_action(&want, &seedless_vm(Power::Stopped, &[("cores", "4")])),
        Step::Write(Write::Start)
    );
}

#[test]
fn a_disk_is_grown_and_never_shrunk() {
    let step = |size: &str| {
        let mut spec = synced_spec();
        spec.root_disk.size = size.parse().unwrap();
        first_action(&kept_as(spec), &seedless_vm(Power::Running, &[TWO_CORES]))
    };
    assert_eq!(step("60G"), Step::Write(Write::Resize(ROOT_DISK.into(), ByteSize::gib(60))));
    assert_eq!(step("40G"), Step::Settled);
}

#[test]
fn a_vm_is_restarted_only_if_allowed_and_only_once() {
    let mut seen = seedless_vm(Power::Running, &[TWO_CORES]);
    seen.vm.as_mut().unwrap().pending = vec!["cores".into()];
    assert_eq!(first_action(&kept_as(synced_spec()), &seen), Step::Settled);
    let allowed = kept_as(VmSpec { may_restart: true, ..synced_spec() });
    assert_eq!(first_action(&allowed, &seen), Step::Write(Write::ShutDown(TEARDOWN.grace)));
    assert_eq!(
        first_action_after(&allowed, &seen, &History { has_restarted: true, ..history() }),
        Step::Settled
    );
}

#[test]
fn a_correction_that_fails_does_not_keep_the_vm_off() {
    let (want, seen) = (kept_as(synced_spec()), seedless_vm(Power::Stopped, &[("cores", "4")]));
    assert!(matches!(first_action(&want, &seen), Step::Write(Write::Configure(_))));
    let failed = History { has_failed_to_correct: true, ..history() };
    assert_eq!(first_action_after(&want, &seen, &failed), Step::Write(Write::Start));
}
