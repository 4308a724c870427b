//! How a clone becomes what its spec says.

use super::*;

const UUID: &str = "0b5f6e0a-1111-4222-8333-444455556666";

/// A clone of the base with the key `base`, before it has been configured.
fn fresh_clone(power: Power, changes: &[(&str, &str)]) -> Observed {
    let notes = format!("{LINE}\ncapve-clone: {UUID} base");
    let smbios = format!("{},sku=base", OTHER_UUID.1);
    let config = [("description", &*notes), ("smbios1", &*smbios), (SEED_DRIVE, "")];
    vm(power, &[&config, changes].concat())
}

#[test]
fn a_clone_is_marked_as_ours_by_the_request_that_makes_it() {
    let (node, source) = ("pve2".parse().unwrap(), "900".parse().unwrap());
    let origin =
        Origin::Clone { node, vmid: source, full: false, format: None, key: Some("base".into()) };
    let ready = History { origin: Some(origin), ..history() };
    let Step::Write(Write::Clone { params, .. }) =
        plan_after(&want(Stage::Claimed, provision()), &nothing(), &ready)
    else {
        panic!("nothing is cloned");
    };
    assert_eq!(params.get("description"), Some(&*format!("{LINE}\ncapve-clone: {UUID} base")));
    assert_eq!((params.get("full"), params.get("target")), (Some("0"), Some("pve1")));
}

#[test]
fn a_clone_keeps_its_mark_until_it_was_seen_to_be_configured() {
    let want = want(Stage::Claimed, provision());
    let own_uuid = format!("uuid={UUID}");
    let half_done = fresh_clone(Power::Stopped, &[("smbios1", &own_uuid)]);
    for seen in [fresh_clone(Power::Stopped, &[]), half_done.clone()] {
        assert!(matches!(first_action(&want, &seen), Step::Write(Write::ConfigureClone(_))));
    }
    let done = History { is_clone_configured: true, ..history() };
    assert_eq!(
        first_action_after(&want, &half_done, &done),
        Step::configure(Params::new().with("description", LINE))
    );
}

#[test]
fn a_clone_of_another_source_is_destroyed_before_it_starts() {
    let seen = fresh_clone(Power::Stopped, &[OTHER_UUID]);
    assert_eq!(
        first_action(&want(Stage::Claimed, provision()), &seen),
        Step::Write(Write::Destroy)
    );
}

#[test]
fn a_clone_that_someone_started_too_early_is_never_used() {
    let want = want(Stage::Claimed, provision());
    let notes = format!("{LINE}\ncapve-clone: {UUID} spoilt");
    assert_eq!(
        first_action(&want, &fresh_clone(Power::Running, &[])),
        Step::configure(Params::new().with("description", &notes))
    );
    let spoilt = |power| first_action(&want, &fresh_clone(power, &[("description", &notes)]));
    assert_eq!(spoilt(Power::Running), Step::Write(Write::ShutDown(Duration::ZERO)));
    assert_eq!(spoilt(Power::Stopped), Step::Write(Write::Destroy));
}

#[test]
fn a_clone_mark_on_a_vm_that_has_been_born_destroys_nothing() {
    let seen = fresh_clone(Power::Stopped, &[OTHER_UUID]);
    for stage in [Stage::Born, Stage::Started] {
        for goal in [provision(), JOINED] {
            assert_ne!(first_action(&want(stage, goal), &seen), Step::Write(Write::Destroy));
        }
    }
}

/// The first step for a new clone of a user's template with `settings`.
fn first_step_with(settings: &[(&str, &str)], form: SeedForm) -> Step {
    let notes = format!("{LINE}\ncapve-clone: {UUID}");
    let seen = fresh_clone(Power::Stopped, &[&[("description", &*notes)], settings].concat());
    let mut claim = claim(Stage::Claimed);
    claim.seed.as_mut().unwrap().form = form;
    let want =
        Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Claimed, provision()) };
    first_action(&want, &seen)
}

const CLOUD_INIT_DRIVE: (&str, &str) = ("ide2", "lvm:vm-120-cloudinit,media=cdrom");

#[test]
fn a_plain_template_is_stripped_by_the_request_that_configures_its_clone() {
    let step = first_step_with(&[CLOUD_INIT_DRIVE, ("nameserver", "192.0.2.1")], SeedForm::Iso);
    let Step::Write(Write::ConfigureClone(config)) = step else { panic!("{step:?}") };
    assert_eq!(config.get("delete"), Some("ide2,nameserver"));
}

#[test]
fn what_could_clash_with_the_clones_own_config_is_stripped_first() {
    for (setting, form) in [
        (("cipassword", "x"), SeedForm::Iso),
        (("sshkeys", "x"), SeedForm::Iso),
        (("balloon", "8192"), SeedForm::Iso),
        (("scsi1", "none,media=cdrom"), SeedForm::Iso),
        (("unused0", "lvm:vm-120-disk-7"), SeedForm::Iso),
        (CLOUD_INIT_DRIVE, SeedForm::Snippets),
    ] {
        let Step::Write(Write::Configure(change)) =
            first_step_with(&[setting, ("onboot", "1")], form)
        else {
            panic!("{setting:?} is not stripped first");
        };
        assert!(change.get("delete").unwrap().split(',').any(|key| key == setting.0));
    }
}
