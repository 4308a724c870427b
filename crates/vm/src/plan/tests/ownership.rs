//! Which VMs count as ours, and when one counts as absent.

use super::*;

#[test]
fn no_goal_or_stage_writes_to_a_vm_that_is_not_ours() {
    let (theirs, released) = (LINE.replace("ours", "theirs"), LINE.replace("owner", "released"));
    let others = [
        vec![OTHER_UUID],
        vec![OTHER_STAMP],
        vec![("description", &theirs)],
        vec![("description", &released)],
        vec![("smbios1", "")],
        vec![("smbios1", ""), ("lock", "create")],
    ];
    for (changes, power) in
        others.iter().flat_map(|changes| [(changes, Power::Running), (changes, Power::Stopped)])
    {
        for stage in [Stage::Claimed, Stage::Born, Stage::Started] {
            for goal in [provision(), JOINED, DELETE] {
                let step = plan(&want(stage, goal), &vm(power, changes));
                let harmless = matches!(step, Step::Blocked(_) | Step::Release | Step::Leave(_))
                    || step == delete_seed();
                assert!(harmless, "{changes:?} at {stage:?} gave {step:?}");
            }
        }
    }
}

#[test]
fn a_copy_goes_without_touching_the_originals_seed() {
    assert_eq!(
        plan(&want(Stage::Started, DELETE), &vm(Power::Running, &[OTHER_STAMP])),
        Step::Leave(claim(Stage::Started).vmid)
    );
}

#[test]
fn only_a_quorate_node_of_the_claimed_site_proves_absence() {
    let (here, vmid) = (nothing().site_status, claim(Stage::Claimed).vmid);
    for goal in [provision(), DELETE] {
        let step = |site_status| {
            plan(&want(Stage::Claimed, goal.clone()), &Observed { site_status, ..nothing() })
        };
        assert_eq!(
            step(SiteStatus { quorate: false, ..here }),
            Step::Blocked(BlockReason::NoQuorum)
        );
        assert_eq!(
            step(SiteStatus { site: Fingerprint([2; 32]), ..here }),
            Step::Blocked(BlockReason::WrongSite(vmid))
        );
    }
}

#[test]
fn finding_the_vm_under_a_new_ca_updates_the_claim() {
    let site_status = SiteStatus { site: Fingerprint([2; 32]), quorate: true };
    let seen = Observed { site_status, ..vm(Power::Running, &[]) };
    assert_eq!(recorded(plan(&want(Stage::Started, DELETE), &seen)).site, site_status.site);
}

#[test]
fn an_erased_stamp_is_put_back_once_the_vm_is_unlocked() {
    let want = want(Stage::Started, JOINED);
    let restamp = Params::new().with("description", format!("notes\n\n{LINE}"));
    assert_eq!(
        plan(&want, &vm(Power::Running, &[("description", "notes")])),
        Step::Write(Write::Configure(restamp))
    );
    let in_backup = vm(Power::Running, &[("description", "notes"), ("lock", "backup")]);
    assert!(matches!(plan(&want, &in_backup), Step::Blocked(BlockReason::Locked { .. })));
}

#[test]
fn a_line_of_the_first_release_is_rewritten_and_nothing_else() {
    let old = vm(Power::Running, &[("description", "notes\n\ncapve-owner: ProxmoxMachine/ns/m")]);
    let rewrite = Params::new().with("description", format!("notes\n\n{LINE}"));
    assert_eq!(plan(&want(Stage::Started, JOINED), &old), Step::configure(rewrite));
}

#[test]
fn a_moved_claim_writes_nothing_until_it_has_to_and_then_takes_the_line_first() {
    let moved = |goal| Desired { installation: "new".into(), ..want(Stage::Started, goal) };
    let seen = vm(Power::Running, &[]);
    assert_eq!(
        plan(&moved(Goal::Maintain { joined: false, ha: None, spec: None }), &seen),
        Step::Settled
    );
    let line = LINE.replace("ours", "new");
    assert_eq!(
        plan(&moved(JOINED), &seen),
        Step::configure(Params::new().with("description", &line))
    );
    let taken = vm(Power::Running, &[("description", &line)]);
    assert_eq!(recorded(plan(&moved(JOINED), &taken)).installation, "new");
}
