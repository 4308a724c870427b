//! Decides the next step.

mod abandonment;
mod adoption;
mod assumptions;
mod build;
mod create;
mod ha;
mod hidden;
mod images;
mod migration;
mod network;
mod ownership;
mod replacement;
mod restrictions;
mod seed;
mod sync;
mod teardown;
#[cfg(test)]
mod tests;
mod unconfirmed;

use capve_proxmox::{Params, Power};

use self::{
    adoption::without_claim,
    assumptions::unless_assumed,
    create::{create_vm, discard, finish_clone},
    ha::{maintain_ha, under_ha, withdraw},
    hidden::check_stranger,
    migration::{migrate, relocate},
    network::{record_network, unless_address_held},
    ownership::{disowned, follow_restore, maintain_owner_line, write_owner_line},
    restrictions::within_restrictions,
    seed::{maintain_seed, remove_seed, retire_seed, store_seed, with_seed},
    sync::{correct, keep_in_sync, record_managed},
    teardown::tear_down,
};
use crate::{
    BlockReason, Claim, CloneMark, Desired, DiskSize, Evidence, Goal, History, Identity, NewVm,
    Observed, Read, SeedForm, Stage, Step, Vm, VmSpec, Write,
};

pub use self::{
    abandonment::{AbandonPolicy, DeletionState},
    build::{Build, BuildFailure, BuildPhase, BuildStep, ObservedBuild, Verdict, plan_build},
    create::first_claim,
    images::{BaseStep, BaseUse, ImageLedger, may_collect_base, plan_base},
    migration::has_never_run,
    replacement::{Replacement, ReplacementRefusal},
    unconfirmed::{FileTasks, IN_FLIGHT, can_still_land},
};

/// The next step towards `want`.
///
/// A VM is written to only if `seen` shows it to be ours. Its absence counts only on the word of a
/// quorate node of the claimed site.
pub fn plan(want: &Desired, evidence: &Evidence, history: &History) -> Step {
    let seen = evidence.observed();
    let next = |want: &Desired| {
        let step = match want.binding.claim() {
            Some(claim) => with_claim(want, claim, seen, history),
            None => without_claim(want, seen),
        };
        unless_address_held(step, want, seen)
    };
    unless_assumed(within_restrictions(want, seen, history, next), evidence)
}

fn with_claim(want: &Desired, claim: &Claim, seen: &Observed, history: &History) -> Step {
    if let (Stage::Claimed, Goal::Provision(_), Some(spec)) =
        (claim.stage, &want.goal, want.synced_spec())
        && let Some(step) = record_managed(spec, claim)
    {
        return step;
    }
    let (Some(vm), None) = (&seen.vm, &seen.hidden) else {
        return without_vm(want, claim, seen, history);
    };
    let step = match want.identify(claim, &vm.config) {
        Identity::Ours => with_vm(want, claim, seen, history, vm),
        Identity::Disowned(line) => disowned(want, claim, vm, Some(line)),
        Identity::Unmarked => disowned(want, claim, vm, None),
        Identity::Stranger => return without_vm(want, claim, seen, history),
        // It is being restored, and must not be taken for a remnant.
        Identity::Unknown { lock } if claim.stage > Stage::Claimed && lock != "destroyed" => {
            Step::Blocked(BlockReason::Locked { vmid: vm.vmid, node: vm.node.clone(), lock })
        }
        Identity::Unknown { lock } => {
            Step::Blocked(BlockReason::Unfinished { vmid: vm.vmid, node: vm.node.clone(), lock })
        }
    };
    match (&step, vm.config.get("lock")) {
        (Step::Write(Write::Destroy), Some("suspended")) => step,
        (Step::Write(_), Some("suspended")) => Step::Blocked(BlockReason::Hibernated(vm.vmid)),
        (Step::Write(_), Some(lock)) => Step::Blocked(BlockReason::Locked {
            vmid: vm.vmid,
            node: vm.node.clone(),
            lock: lock.to_owned(),
        }),
        _ => step,
    }
}

/// The claimed VMID is free, a stranger's, or that of a guest that cannot be seen.
fn without_vm(want: &Desired, claim: &Claim, seen: &Observed, history: &History) -> Step {
    if seen.site_status.site != claim.site {
        return Step::Blocked(BlockReason::WrongSite(claim.vmid));
    }
    if !seen.site_status.quorate {
        return Step::Blocked(BlockReason::NoQuorum);
    }
    if let Some(guest) = &seen.hidden
        && let Err(block_reason) = check_stranger(claim, guest, history)
    {
        return Step::Blocked(block_reason);
    }
    let new_vm = match &want.goal {
        Goal::Provision(new_vm) if claim.stage == Stage::Claimed => Some(new_vm),
        _ => None,
    };
    let storages =
        claim.storages.as_ref().filter(|_| new_vm.is_some_and(|it| may_stay(it, claim, seen)));
    // A create on a VMID that has been taken only fails. Every other step here rests on the VM's absence.
    if seen.absence.is_none() && !(storages.is_some() && history.is_own_claim) {
        return Step::Read(Read::Absence);
    }
    let absence = seen.absence.clone().unwrap_or_default();
    if let Some((vmid, node)) = absence.made_elsewhere {
        return Step::amend(claim, |claim| (claim.vmid, claim.node) = (vmid, node));
    }
    if want.is_deleting() {
        let step = remove_seed(claim, history).or_else(|| withdraw(claim, seen, seen.vm.is_some()));
        return step.unwrap_or(Step::Release);
    }
    let Some(new_vm) = new_vm else { return follow_restore(claim, seen, &absence.restored) };
    if let Some(blocked) = needs_root(new_vm, seen) {
        return blocked;
    }
    let Some(storages) = storages else {
        // Only a claim that can move needs its seed gone. A wait writes nothing.
        return match unless_address_held(Step::Place, want, seen) {
            Step::Place => remove_seed(claim, history).unwrap_or(Step::Place),
            blocked => blocked,
        };
    };
    let Some(origin) = &history.origin else { return Step::PrepareSource };
    record_network(want, claim, seen).unwrap_or_else(|| {
        with_seed(create_vm(new_vm, claim, storages, origin), claim, seen, history)
    })
}

/// Whether a VM that is not made yet can still be made where its claim says.
fn may_stay(new_vm: &NewVm, claim: &Claim, seen: &Observed) -> bool {
    seen.vm.is_none()
        && seen.placement_holds
        && seen.relocation.is_none()
        && claim.seed_form().map(SeedForm::is_snippet)
            == new_vm.seed_form().map(SeedForm::is_snippet)
}

fn with_vm(want: &Desired, claim: &Claim, seen: &Observed, history: &History, vm: &Vm) -> Step {
    // Finding the VM proves the site, even under a new CA. Its absence must be provable later.
    if seen.site_status.site != claim.site {
        return Step::amend(claim, |claim| claim.site = seen.site_status.site);
    }
    if let Some(step) = relocate(want, claim, seen, history, vm) {
        return step;
    }
    let is_unborn = claim.stage == Stage::Claimed && !claim.adopted;
    match (&want.goal, CloneMark::on(&vm.config).filter(|_| is_unborn)) {
        (Goal::Delete(_), Some(_)) if vm.config.uuid() != Some(claim.uuid) => return discard(vm),
        (Goal::Delete(teardown), _) => return tear_down(claim, seen, history, vm, teardown),
        (Goal::Provision(new_vm), Some(mark)) => {
            return record_network(want, claim, seen)
                .unwrap_or_else(|| finish_clone(new_vm, claim, seen, history, vm, &mark));
        }
        // It has just been found, and its owner is yet to say what it should be.
        (Goal::Maintain { .. }, Some(_)) => return Step::Blocked(BlockReason::UnconfirmedWrite),
        (_, None) => {}
    }
    // The line has the addresses that the claim records, so it comes second.
    if let Some(step) =
        record_network(want, claim, seen).or_else(|| maintain_owner_line(want, claim, vm))
    {
        return step;
    }
    // A VM that is being set up has its disks recorded with each new stage.
    let disks = Some(claim.own_disks(&vm.config));
    if claim.stage == Stage::Started && disks != claim.disks {
        return Step::amend(claim, |claim| claim.disks = disks);
    }
    match maintain_vm(want, claim, seen, history, vm) {
        // If the installation that the object came from still has it too, that one now stands back.
        Step::Write(_) if claim.installation != want.installation => {
            write_owner_line(want, claim, vm)
        }
        step => step,
    }
}

/// The next step for a VM that is ours, and is to stay.
fn maintain_vm(want: &Desired, claim: &Claim, seen: &Observed, history: &History, vm: &Vm) -> Step {
    let spec = want.synced_spec().map(|spec| spec.bound_to(claim, &vm.config));
    let spec = spec.as_ref();
    if let Some(step) = spec.and_then(|spec| record_managed(spec, claim)) {
        return step;
    }
    if let Goal::Maintain { ha, .. } = &want.goal
        && let Some(step) = migrate(want, history, vm)
    {
        // Our own HA rules make way first.
        return maintain_ha(ha.as_deref(), claim, seen, vm).unwrap_or(step);
    }
    let maintain = || {
        let step = spec.and_then(|spec| keep_in_sync(spec, claim, seen, history, vm));
        match (step, &want.goal) {
            (Some(step), _) => Some(under_ha(step, claim, seen)),
            (None, Goal::Maintain { ha, .. }) => maintain_ha(ha.as_deref(), claim, seen, vm),
            (None, _) => None,
        }
    };
    let keep = || maintain_seed(claim, seen, history, vm);
    let retire = || retire_seed(want, claim, seen, history, vm);
    let step = match &want.goal {
        Goal::Provision(new_vm) if claim.stage < Stage::Started => {
            return bring_up(new_vm, spec, claim, seen, history, vm);
        }
        // A seed disk's file is in nothing's way, so it waits for all else.
        _ if claim.seed_form() == Some(SeedForm::Disk) => maintain().or_else(retire),
        _ => retire().or_else(keep).or_else(maintain),
    };
    step.unwrap_or(Step::Settled)
}

fn bring_up(
    new_vm: &NewVm,
    spec: Option<&VmSpec>,
    claim: &Claim,
    seen: &Observed,
    history: &History,
    vm: &Vm,
) -> Step {
    let root_disk = &new_vm.spec.root_disk;
    let inherited = claim.root_disk_in(&vm.config).filter(|_| new_vm.spec.inherits_root_key);
    let root = inherited.as_ref().unwrap_or(&root_disk.key);
    let enter = |stage| {
        let disks = Some(claim.own_disks(&vm.config));
        Step::amend(claim, |claim| (claim.stage, claim.disks) = (stage, disks))
    };
    // A claim that was restored or rebuilt can be far behind its VM, whose root disk may have moved
    // since. Whatever has taken its place is not ours to grow.
    let is_replaced = claim.stage == Stage::Born && vm.config.get(root).is_some();
    if (vm.power == Power::Running || is_replaced)
        && claim.root_disk_in(&vm.config).as_ref() != Some(root)
    {
        return enter(Stage::Started);
    }
    let size = match vm.config.drive(root).map(|disk| disk.size) {
        Some(Some(size)) => size,
        Some(None) => {
            let vmid = vm.vmid;
            let node = &vm.node;
            return Step::Blocked(BlockReason::Malformed(format!(
                "Proxmox has no size on record for its disk {root}; run `qm disk rescan --vmid {vmid}` on {node}"
            )));
        }
        None => {
            let problem = format!("it has no disk {root}; delete the object");
            return Step::Blocked(BlockReason::Malformed(problem));
        }
    };
    let wanted = match (root_disk.size, claim.disk_bytes) {
        (DiskSize::Absolute(wanted) | DiskSize::Default(wanted), _)
        | (DiskSize::Extra(_), Some(wanted)) => wanted,
        (DiskSize::Extra(extra), None) if claim.stage == Stage::Claimed => {
            return Step::amend(claim, |claim| claim.disk_bytes = Some(size.saturating_add(extra)));
        }
        // An adopted VM may have been grown already.
        (DiskSize::Extra(_), None) => size,
    };

    let unattached = new_vm.spec.data_disks.iter().find(|disk| {
        disk.keep && claim.stage == Stage::Claimed && vm.config.get(&disk.key).is_none()
    });

    let is_new = claim.stage == Stage::Claimed && !claim.adopted && spec.is_none();
    let tags = new_vm.tags().filter(|_| is_new && vm.config.get("tags").is_none());

    if let Some(disk) = unattached {
        Step::Write(Write::AttachKept(disk.clone().into()))
    } else if let Some(tags) = tags {
        Step::configure(Params::new().with("tags", tags))
    } else if claim.stage == Stage::Claimed && !history.has_write_in_flight {
        enter(Stage::Born)
    } else if size < wanted {
        Step::Write(Write::Resize(root.clone(), wanted))
    } else if let Some(spec) = spec.filter(|_| claim.stage == Stage::Born) {
        // Whatever its policy, it begins as its spec says. Its power is then the spec's concern.
        (correct(spec, claim, seen, vm).or_else(|| store_seed(claim, seen, history)))
            .unwrap_or_else(|| enter(Stage::Started))
    } else if vm.power == Power::Running {
        enter(Stage::Started)
    } else if claim.stage == Stage::Claimed {
        // Were the VM destroyed meanwhile, a create that arrives late would make it a second time.
        Step::Blocked(BlockReason::UnconfirmedWrite)
    } else if vm.power == Power::Paused {
        // Someone else's doing, and theirs to undo.
        Step::Settled
    } else {
        store_seed(claim, seen, history).unwrap_or(Step::Write(Write::Start))
    }
}

fn needs_root(new_vm: &NewVm, seen: &Observed) -> Option<Step> {
    let keys = new_vm.spec.settings.root_only_keys();
    (!seen.root && !keys.is_empty()).then_some(Step::Blocked(BlockReason::NeedsRoot(keys)))
}
