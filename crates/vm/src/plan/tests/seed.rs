//! How a seed is removed.

use super::*;

#[test]
fn a_spent_seed_is_ejected_then_deleted_then_forgotten() {
    let inserted = vm(Power::Running, &[]);
    assert_eq!(
        plan(
            &want(Stage::Started, Goal::Maintain { joined: false, ha: None, spec: None }),
            &inserted
        ),
        Step::Settled
    );
    let want = want(Stage::Started, JOINED);
    assert!(matches!(plan(&want, &inserted), Step::Write(Write::Configure(_))));
    let ejected = vm(Power::Running, &[(SEED_DRIVE, "none,media=cdrom")]);
    assert_eq!(plan(&want, &ejected), delete_seed());
    assert_eq!(
        recorded(plan_after(&want, &ejected, &History { seed: SeedState::Absent, ..history() }))
            .seed,
        None
    );
}

#[test]
fn snippets_are_detached_first_and_then_deleted_on_every_node_that_may_have_them() {
    let claim = upgraded(FORMAT_2);
    let joined =
        Desired { binding: Binding::Claim(claim.clone().into()), ..want(Stage::Started, JOINED) };
    let cicustom = format!("user={}", claim.seed_volumes()[2]);
    let (drive, named) =
        ((SEED_DRIVE, "lvm:vm-120-cloudinit,media=cdrom"), ("cicustom", &*cicustom));
    let ejected = (SEED_DRIVE, "none,media=cdrom");
    let (eject, unname) =
        (Params::new().with(ejected.0, ejected.1), Params::new().with("delete", "cicustom"));
    for (config, change) in [
        (&[drive, named][..], eject.clone().with("delete", "cicustom")),
        (&[drive], eject),
        (&[ejected, named], unname),
    ] {
        assert_eq!(
            plan(&joined, &vm(Power::Running, config)),
            Step::Write(Write::Configure(change))
        );
    }

    let seen = vm(Power::Running, &[ejected]);
    let mut past = history();
    while let Step::Write(Write::DeleteSeed(file)) = plan_after(&joined, &seen, &past) {
        past.seed_files_gone.push(file);
    }
    let gone = past
        .seed_files_gone
        .iter()
        .map(|file| format!("{}.{}", file.node, file.volume.name.rsplit('.').next().unwrap()));
    assert_eq!(
        gone.collect::<Vec<_>>().join(" "),
        "pve1.meta pve1.network pve1.user pve1.draft pve2.meta pve2.network pve2.user pve2.draft"
    );
    assert_eq!(recorded(plan_after(&joined, &seen, &past)).seed, None);
}

#[test]
fn of_a_vm_that_cappx_made_only_the_snippet_with_its_name_is_ours_and_it_stays_attached() {
    let found = Desired {
        binding: Binding::Uuid(claim(Stage::Started).uuid),
        ..want(Stage::Started, JOINED)
    };
    let with = |cicustom| vm(Power::Running, &[(SEED_DRIVE, ""), ("cicustom", cicustom)]);
    assert_eq!(recorded(plan(&found, &with("user=dir:snippets/shared-user.yml"))).seed, None);

    let seen = with("user=dir:snippets/m-user.yml");
    let unlisted = History { seed: SeedState::Unknown, ..history() };
    let claim = recorded(plan(&found, &seen));
    assert_eq!(claim.seed_volumes(), ["dir:snippets/m-user.yml".parse().unwrap()]);
    let claim = Claim { disks: upgraded(FORMAT_1).disks, nics: Some(Vec::new()), ..claim };
    let kept = Desired { binding: Binding::Claim(claim.into()), ..found };
    assert!(matches!(
        plan_after(&kept, &seen, &unlisted),
        Step::Blocked(BlockReason::SnippetMissing(_))
    ));
    assert_eq!(plan(&kept, &seen), Step::Settled);
}
