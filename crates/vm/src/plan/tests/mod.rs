//! The planner's tests, and the VM, claim and spec that they share.

mod adoption;
mod assumptions;
mod clones;
mod creation;
mod drift;
mod ha;
mod hidden;
mod migration;
mod ownership;
mod restrictions;
mod seed;
mod teardown;

use std::time::Duration;

use capve_proxmox::{ByteSize, Fingerprint, HaChange, HaConfig, HaResource, HaTable, Params};

use super::*;
use crate::{
    AbsenceCheck, Assumption, Binding, Disk, DiskEntry, Disposal, DriftPolicy, ExistingVm, HaSpec,
    HaView, Origin, PastTask, ROOT_DISK, SEED_DRIVE, SeedFile, SeedState, SiteStatus, Source,
    Teardown,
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
        migration: None,
        restrictions: None,
    }
}

fn nothing() -> Observed {
    let site_status = SiteStatus { site: claim(Stage::Claimed).site, quorate: true };
    Observed { absence: Some(AbsenceCheck::default()), ..Observed::of_site(site_status, false) }
}

/// The history of a VM whose source and seed are ready, and for which nothing has failed.
fn history() -> History {
    History {
        is_own_claim: true,
        has_no_vm: false,
        seed: SeedState::Stored,
        seed_files_gone: Vec::new(),
        origin: Some(Origin::Import {
            volume: "local:import/a.raw".parse().unwrap(),
            format: None,
            inherited: Default::default(),
        }),
        has_booted: false,
        is_clone_configured: false,
        has_restarted: false,
        has_failed_to_correct: false,
        has_unconfirmed_write: false,
        has_write_in_flight: false,
        has_asked_to_migrate: false,
        granted_quota: Default::default(),
        quota_excess: None,
    }
}

/// Tasks by their kinds, newest first. One that has failed ends in `!`, and another user's starts with `~`.
fn tasks(kinds: &str) -> Vec<PastTask> {
    let task = |kind: &str| PastTask {
        kind: kind.trim_matches(['!', '~']).to_owned(),
        has_failed: kind.ends_with('!'),
        is_ours: !kind.starts_with('~'),
    };
    kinds.split_whitespace().map(task).collect()
}

fn plan(want: &Desired, seen: &Observed) -> Step {
    plan_after(want, seen, &history())
}

fn plan_after(want: &Desired, seen: &Observed, history: &History) -> Step {
    super::plan(want, &Evidence::Read(seen.clone()), history)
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

fn seedless_vm(power: Power, changes: &[(&str, &str)]) -> Observed {
    vm(power, &[&[(SEED_DRIVE, "")], changes].concat())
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

/// A spec of two cores that is kept in sync, and whose VM is kept running.
fn synced_spec() -> VmSpec {
    VmSpec {
        settings: Params::new().with("cores", 2u8),
        drift: DriftPolicy::Correct,
        power: Some(Power::Running),
        grace: TEARDOWN.grace,
        ..new_vm().spec
    }
}

/// What the owner of a VM with no seed wants, once its claim has recorded what `spec` manages.
fn kept_as(spec: VmSpec) -> Desired {
    let claim = Claim { seed: None, managed: Some(spec.managed()), ..claim(Stage::Started) };
    let goal = Goal::Maintain { joined: false, ha: None, spec: Some(spec.into()) };
    Desired { binding: Binding::Claim(claim.into()), ..want(Stage::Started, goal) }
}

/// The first step that does not merely amend the claim.
fn first_action(want: &Desired, seen: &Observed) -> Step {
    first_action_after(want, seen, &history())
}

fn first_action_after(want: &Desired, seen: &Observed, history: &History) -> Step {
    let mut want = want.clone();
    for _ in 0..5 {
        match plan_after(&want, seen, history) {
            Step::Record(claim) => want.binding = Binding::Claim(claim),
            step => return step,
        }
    }
    panic!("the claim never settles: {:?}", want.binding);
}
