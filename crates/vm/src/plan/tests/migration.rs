//! The steps that take a VM to another node.

use super::*;
use crate::Migration;

fn ordered(from: &str, is_live: bool) -> Desired {
    let migration =
        Migration { id: 0, from: from.parse().unwrap(), to: "pve9".parse().unwrap(), is_live };
    let claim = Claim { seed: None, ..claim(Stage::Started) };
    Desired {
        migration: Some(migration),
        binding: Binding::Claim(claim.into()),
        ..want(Stage::Started, JOINED)
    }
}

fn is_migration(step: &Step) -> bool {
    matches!(step, Step::Write(Write::Migrate { .. }))
}

#[test]
fn an_order_is_sent_once_for_our_own_vm_as_it_was_checked() {
    let running = seedless_vm(Power::Running, &[]);
    assert!(is_migration(&first_action(&ordered("pve1", true), &running)));

    let asked = History { has_asked_to_migrate: true, ..history() };
    for (why, step) in [
        ("it was sent", first_action_after(&ordered("pve1", true), &running, &asked)),
        ("it has been moved", first_action(&ordered("pve2", true), &running)),
        ("it has been started", first_action(&ordered("pve1", false), &running)),
        (
            "it is a stranger",
            first_action(&ordered("pve1", true), &seedless_vm(Power::Running, &[OTHER_UUID])),
        ),
        (
            "it is another's",
            first_action(&ordered("pve1", true), &seedless_vm(Power::Running, &[OTHER_STAMP])),
        ),
    ] {
        assert!(!is_migration(&step), "{why}");
    }
}

#[test]
fn a_migration_needs_a_fresh_read() {
    let seen = Evidence::Assumed(seedless_vm(Power::Running, &[]), vec![Assumption::VmIsUnchanged]);
    assert!(!is_migration(&super::super::plan(&ordered("pve1", true), &seen, &history())));
}

#[test]
fn only_a_whole_list_of_harmless_tasks_proves_that_a_vm_has_never_run() {
    for (kinds, is_own_claim, expected) in [
        ("qmstart! qmstart! resize qmcreate", false, true),
        ("qmstart! qmcreate qmdestroy qmstart", false, true),
        ("qmstart! qmconfig", true, true),
        ("qmstart! qmconfig", false, false),
        ("qmstart! qmstop qmstart qmcreate", true, false),
        ("qmstart! qmrestore qmcreate", true, false),
        ("qmstart! qmigrate qmcreate", true, false),
    ] {
        assert_eq!(has_never_run(&tasks(kinds), is_own_claim), expected, "{kinds}");
    }
}

#[test]
fn a_vm_that_keeps_failing_is_destroyed_only_if_it_has_never_run() {
    let steps = |stage, power, kinds: &str| {
        let seen = Observed { relocation: Some(tasks(kinds)), ..vm(power, &[]) };
        first_action(&want(stage, provision()), &seen)
    };
    let destroys = |step: Step| matches!(step, Step::Write(Write::Destroy));
    assert_eq!(
        steps(Stage::Born, Power::Stopped, "qmstart! qmcreate"),
        Step::Write(Write::Destroy)
    );
    assert!(!destroys(steps(Stage::Born, Power::Stopped, "qmstart! qmstart qmcreate")));
    assert!(!destroys(steps(Stage::Born, Power::Running, "qmstart! qmcreate")));
    assert!(!destroys(steps(Stage::Started, Power::Stopped, "qmstart! qmcreate")));
}
