use std::time::Duration;

use capve_proxmox::{ByteSize, Fingerprint, HaChange, HaConfig, HaResource, HaTable, Params};

use super::*;
use crate::{
    Binding, Disk, Disposal, ExistingVm, HaView, Origin, ROOT_DISK, SEED_DRIVE, SeedFile,
    SeedState, SiteStatus, Source, Teardown,
    claim::tests::{FORMAT_1, FORMAT_2},
};

const SEED: &str = "local:iso/capve-seed-0b5f6e0a-1111-4222-8333-444455556666.iso";
const LINE: &str =
    "capve-owner: ProxmoxMachine/ns/m installation=ours uuid=0b5f6e0a-1111-4222-8333-444455556666";
const OTHER_UUID: (&str, &str) = ("smbios1", "uuid=99999999-1111-4222-8333-444455556666");
const OTHER_STAMP: (&str, &str) = ("description", "capve-owner: ProxmoxMachine/ns/original");
const TEARDOWN: Teardown = Teardown {
    disposal: Disposal::Destroy,
    grace: Duration::from_secs(60),
    lift_protection: false,
    destroy_attached_disks: false,
    disks: Vec::new(),
};
const DELETE: Goal = Goal::Delete(TEARDOWN);
const JOINED: Goal = Goal::Maintain { joined: true, ha: None, spec: None };

fn claim(stage: Stage) -> Claim {
    Claim { stage, disk_bytes: None, ..upgraded(FORMAT_1) }
}

/// A claim of an earlier format, after the first look at its VM.
fn upgraded(stored: &str) -> Claim {
    let claim = Claim { installation: "ours".into(), ..stored.parse().unwrap() };
    let config = [(ROOT_DISK, "lvm:vm-120-disk-0,size=50G")].into_iter().collect();
    Claim { disks: Some(claim.own_disks(&config)), nics: Some(Vec::new()), ..claim }
}

fn new_vm() -> NewVm {
    let root_disk = Disk {
        name: "root".into(),
        key: ROOT_DISK.into(),
        size: "50G".parse().unwrap(),
        storage: None,
        options: Vec::new(),
        format: None,
        keep: false,
    };
    NewVm {
        spec: VmSpec::new(root_disk),
        request: Default::default(),
        source: Source::volume("local:import/a.raw".parse().unwrap(), 0),
        installation: String::new(),
        own_tags: Vec::new(),
        pool: None,
        ha: None,
        seed_digest: 0,
    }
}

fn provision() -> Goal {
    Goal::Provision(new_vm().into())
}

fn want(stage: Stage, goal: Goal) -> Desired {
    Desired {
        owner: claim(stage).owner,
        uid: "uid".into(),
        installation: "ours".into(),
        existing_vm: ExistingVm::Wait,
        binding: Binding::Claim(claim(stage).into()),
        goal,
        seed_removable: true,
        domain: None,
        may_be_enrolled: false,
        concurrency: Default::default(),
        first_boot: None,
    }
}

fn nothing() -> Observed {
    Observed {
        vm: None,
        lookalikes: Vec::new(),
        unread: None,
        restored: Vec::new(),
        made_elsewhere: None,
        address_conflict: None,
        spare_volumes: Vec::new(),
        site_status: SiteStatus { site: claim(Stage::Claimed).site, quorate: true },
        seed: SeedState::Stored,
        seed_files_gone: Vec::new(),
        origin: Some(Origin::Import {
            volume: "local:import/a.raw".parse().unwrap(),
            format: None,
            inherited: Default::default(),
        }),
        has_booted: false,
        seed_disk_storage: None,
        is_clone_configured: false,
        has_restarted: false,
        has_failed_to_correct: false,
        claimant: None,
        has_unconfirmed_write: false,
        has_write_in_flight: false,
        placement_holds: true,
        ha: None,
        root: false,
    }
}

/// Our VM, complete, with `changes` made to its config. An empty value removes the key.
fn vm(power: Power, changes: &[(&str, &str)]) -> Observed {
    let seed = format!("{SEED},media=cdrom");
    let mut config = std::collections::BTreeMap::from([
        ("name", "m"),
        ("smbios1", "uuid=0b5f6e0a-1111-4222-8333-444455556666"),
        ("description", LINE),
        (ROOT_DISK, "lvm:vm-120-disk-0,size=50G"),
        (SEED_DRIVE, &seed),
    ]);
    config.extend(changes.iter().copied());
    let Claim { vmid, node, .. } = claim(Stage::Claimed);
    let config = config.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    Observed { vm: Some(Vm { vmid, node, config, power, pending: Vec::new() }), ..nothing() }
}

fn recorded(step: Step) -> Claim {
    match step {
        Step::Record(claim) => *claim,
        other => panic!("{other:?} records nothing"),
    }
}

fn delete_seed() -> Step {
    Step::Write(Write::DeleteSeed(SeedFile {
        node: "pve1".parse().unwrap(),
        volume: SEED.parse().unwrap(),
    }))
}

#[test]
fn the_claim_comes_first_then_the_image_the_seed_and_the_vm() {
    let claimed = want(Stage::Claimed, provision());
    assert_eq!(
        plan(&Desired { binding: Binding::Nothing, ..claimed.clone() }, &nothing()),
        Step::Place
    );
    let bare = Observed { seed: SeedState::Absent, ..nothing() };
    assert!(matches!(
        plan(&claimed, &Observed { origin: None, ..bare.clone() }),
        Step::PrepareSource
    ));
    assert_eq!(plan(&claimed, &bare), Step::Write(Write::UploadSeed("pve1".parse().unwrap())));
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
fn a_claim_moves_off_a_strangers_vmid_only_once_nothing_is_left_or_in_doubt() {
    let (want, taken) = (want(Stage::Claimed, provision()), vm(Power::Running, &[OTHER_UUID]));
    assert_eq!(
        plan(&want, &Observed { has_unconfirmed_write: true, ..taken.clone() }),
        Step::Blocked(BlockReason::UnconfirmedWrite)
    );
    assert_eq!(plan(&want, &taken), delete_seed());
    let address = crate::Address::Ip([192, 0, 2, 5].into());
    let conflict = crate::AddressConflict { address, holder: "another".to_owned() };
    let waiting = Observed { address_conflict: Some(conflict.clone()), ..taken.clone() };
    assert_eq!(plan(&want, &waiting), Step::Blocked(BlockReason::AddressHeld(conflict)));
    assert_eq!(plan(&want, &Observed { seed: SeedState::Absent, ..taken }), Step::Place);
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
fn deletion_shuts_down_destroys_removes_the_seed_and_only_then_lets_go() {
    let want = want(Stage::Started, DELETE);
    assert_eq!(plan(&want, &vm(Power::Paused, &[])), Step::Write(Write::ShutDown(TEARDOWN.grace)));
    assert_eq!(plan(&want, &vm(Power::Stopped, &[])), Step::Write(Write::Destroy));
    assert_eq!(plan(&want, &nothing()), delete_seed());
    let clean = Observed { seed: SeedState::Absent, ..nothing() };
    assert_eq!(
        plan(&want, &Observed { has_unconfirmed_write: true, ..clean.clone() }),
        Step::Blocked(BlockReason::UnconfirmedWrite)
    );
    assert_eq!(plan(&want, &clean), Step::Release);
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
    assert_eq!(recorded(plan(&want, &Observed { seed: SeedState::Absent, ..ejected })).seed, None);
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
fn a_provider_id_adopts_an_unstamped_vm_only_under_its_own_name() {
    let want = Desired {
        binding: Binding::Uuid(claim(Stage::Claimed).uuid),
        ..want(Stage::Started, JOINED)
    };
    assert_eq!(
        recorded(plan(&want, &vm(Power::Stopped, &[("description", "")]))).stage,
        Stage::Started
    );
    assert!(recorded(plan(&want, &vm(Power::Running, &[]))).seed.unwrap().removable);
    let twins = Observed { lookalikes: vec!["121".parse().unwrap()], ..vm(Power::Running, &[]) };
    assert!(matches!(plan(&want, &twins), Step::Blocked(BlockReason::Ambiguous(_))));
    let renamed = vm(Power::Running, &[("description", ""), ("name", "database")]);
    assert!(matches!(plan(&want, &renamed), Step::Blocked(BlockReason::OwnedByAnother { .. })));
    assert_eq!(plan(&want, &nothing()), Step::Blocked(BlockReason::Missing));
}

#[test]
fn a_namesake_is_taken_only_when_the_user_asks() {
    let want = Desired { binding: Binding::Nothing, ..want(Stage::Claimed, provision()) };
    let seen = vm(Power::Running, &[]);
    assert!(matches!(plan(&want, &seen), Step::Blocked(BlockReason::Namesake { .. })));
    let asked = Desired { existing_vm: ExistingVm::TakeOver, ..want };
    let taken = recorded(plan(&asked, &seen));
    assert_eq!((taken.uuid, taken.seed), (claim(Stage::Born).uuid, claim(Stage::Born).seed));
    assert!(matches!(plan(&Desired { goal: DELETE, ..asked }, &seen), Step::Leave(_)));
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

    let mut seen = vm(Power::Running, &[ejected]);
    while let Step::Write(Write::DeleteSeed(file)) = plan(&joined, &seen) {
        seen.seed_files_gone.push(file);
    }
    let gone = seen
        .seed_files_gone
        .iter()
        .map(|file| format!("{}.{}", file.node, file.volume.name.rsplit('.').next().unwrap()));
    assert_eq!(
        gone.collect::<Vec<_>>().join(" "),
        "pve1.meta pve1.network pve1.user pve1.draft pve2.meta pve2.network pve2.user pve2.draft"
    );
    assert_eq!(recorded(plan(&joined, &seen)).seed, None);
}

#[test]
fn of_a_vm_that_cappx_made_only_the_snippet_with_its_name_is_ours_and_it_stays_attached() {
    let found = Desired {
        binding: Binding::Uuid(claim(Stage::Started).uuid),
        ..want(Stage::Started, JOINED)
    };
    let with = |cicustom| vm(Power::Running, &[(SEED_DRIVE, ""), ("cicustom", cicustom)]);
    assert_eq!(recorded(plan(&found, &with("user=dir:snippets/shared-user.yml"))).seed, None);

    let seen = Observed { seed: SeedState::Unknown, ..with("user=dir:snippets/m-user.yml") };
    let claim = recorded(plan(&found, &seen));
    assert_eq!(claim.seed_volumes(), ["dir:snippets/m-user.yml".parse().unwrap()]);
    let claim = Claim { disks: upgraded(FORMAT_1).disks, nics: Some(Vec::new()), ..claim };
    let kept = Desired { binding: Binding::Claim(claim.into()), ..found };
    assert!(matches!(plan(&kept, &seen), Step::Blocked(BlockReason::SnippetMissing(_))));
    assert_eq!(plan(&kept, &Observed { seed: SeedState::Stored, ..seen }), Step::Settled);
}

#[test]
fn once_the_vm_is_not_ours_only_an_unused_rule_with_our_uuid_is_removed() {
    let claim = Claim { enrolled: true, seed: None, ..claim(Stage::Started) };
    let name = claim.ha_name();
    let want = Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Started, DELETE) };
    let rule = serde_json::json!({"rule": name, "nodes": "pve1", "resources": "vm:120"});
    let removal = Step::Write(Write::ChangeHa(HaChange::Remove(HaTable::Rules, name.clone())));
    for (comment, expected) in
        [(None, removal), (Some("theirs"), Step::Release), (Some(&name), Step::Release)]
    {
        let resource = |comment: &str| HaResource {
            sid: "vm:120".into(),
            comment: comment.into(),
            ..HaResource::default()
        };
        let config = HaConfig {
            resources: Vec::from_iter(comment.map(resource)),
            has_rules: true,
            rules: vec![serde_json::from_value(rule.clone()).unwrap()],
        };
        let ha = Some(Ok(HaView { config: config.into(), ..HaView::default() }));
        assert_eq!(plan(&want, &Observed { ha, ..vm(Power::Running, &[OTHER_UUID]) }), expected);
    }
}

#[test]
fn a_resource_that_outlived_our_vm_is_removed() {
    let claim = Claim { enrolled: true, seed: None, ..claim(Stage::Started) };
    let resource =
        HaResource { sid: "vm:120".into(), comment: claim.ha_name(), ..HaResource::default() };
    let want = Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Started, DELETE) };
    let config = HaConfig { resources: vec![resource], ..HaConfig::default() };
    let ha = Some(Ok(HaView { config: config.into(), ..HaView::default() }));
    let removal = HaChange::Remove(HaTable::Resources, "vm:120".into());
    assert_eq!(plan(&want, &Observed { ha, ..nothing() }), Step::Write(Write::ChangeHa(removal)));
}

#[test]
fn a_failover_is_kept_to_the_nodes_that_have_the_vms_shared_storage() {
    let nodes = |list: &str| list.split(',').map(|name| name.parse().unwrap()).collect();
    let view = HaView {
        nodes: nodes("pve1,pve2,pve3"),
        shared_storages: [("lvm".parse().unwrap(), nodes("pve1,pve2"))].into(),
        ..HaView::default()
    };
    let (vm, wanted) =
        (vm(Power::Running, &[(SEED_DRIVE, "")]).vm.unwrap(), crate::HaSpec::default());
    let restriction = wanted.restriction(&claim(Stage::Started), &vm, &view);
    assert_eq!(restriction, crate::ha::HaNodeRestriction::Own(nodes("pve1,pve2")));
}
