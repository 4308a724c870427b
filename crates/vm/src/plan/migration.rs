//! The steps that take a VM to another node: a migration, or for one that has never run, a new start.

use std::time::Duration;

use capve_proxmox::Power;

use super::{create::discard, teardown::tear_down};
use crate::{
    Claim, CloneMark, Desired, Disposal, History, Observed, PastTask, Stage, Step, Teardown, Vm,
    Write,
};

/// The tasks that set a VM up, or show its console. None of them runs its guest.
const HARMLESS_TASKS: [&str; 6] =
    ["qmcreate", "qmconfig", "qmmove", "resize", "vncproxy", "termproxy"];

/// The write that carries out the owner's order to migrate. It is sent once for each order.
pub fn migrate(want: &Desired, history: &History, vm: &Vm) -> Option<Step> {
    let order = want.migration.as_ref().filter(|order| order.from == vm.node)?;
    // The target was checked for a VM in that state, and a guest that runs needs more of it.
    let has_started_since = !order.is_live && vm.power != Power::Stopped;
    if history.has_asked_to_migrate || has_started_since {
        return None;
    }
    Some(Step::Write(Write::Migrate { to: order.to.clone(), is_live: order.is_live }))
}

/// Whether the `tasks` of a VM's node, newest first, prove that the VM has never run. The list must
/// reach back to the VM's creation, unless `is_own_claim` shows that to be recent.
pub fn has_never_run(tasks: &[PastTask], is_own_claim: bool) -> bool {
    for task in tasks {
        match task.kind.as_str() {
            "qmcreate" if !task.has_failed => return true,
            // What came before was an earlier VM on this VMID.
            "qmdestroy" if !task.has_failed => break,
            "qmstart" if task.has_failed => {}
            kind if HARMLESS_TASKS.contains(&kind) => {}
            _ => return false,
        }
    }
    is_own_claim
}

/// The next step that removes a new VM from a node where it keeps failing, so that it is placed again.
pub fn relocate(
    want: &Desired,
    claim: &Claim,
    seen: &Observed,
    history: &History,
    vm: &Vm,
) -> Option<Step> {
    let (new_vm, tasks) = (want.goal.new_vm()?, seen.relocation.as_ref()?);
    let is_new = claim.stage < Stage::Started && !claim.adopted && claim.storages.is_some();
    let is_untouched = vm.power == Power::Stopped
        && vm.node == claim.node
        && has_never_run(tasks, history.is_own_claim)
        && !history.has_unconfirmed_write;
    // A kept disk would stay behind.
    if !is_new || !is_untouched || new_vm.spec.disks().any(|disk| disk.keep) {
        return None;
    }
    let teardown = Teardown {
        disposal: Disposal::Destroy,
        grace: Duration::ZERO,
        lift_protection: new_vm.spec.settings.get("protection") == Some("1"),
        destroy_attached_disks: false,
        disks: Vec::new(),
    };
    let is_raw_clone = CloneMark::on(&vm.config).is_some() && vm.config.uuid() != Some(claim.uuid);
    let removal =
        if is_raw_clone { discard(vm) } else { tear_down(claim, seen, history, vm, &teardown) };
    match removal {
        // A VM that is born and then missing is never made again, so the claim goes back first.
        Step::Write(_) if claim.stage == Stage::Born => {
            Some(Step::amend(claim, |claim| claim.stage = Stage::Claimed))
        }
        Step::Write(_) => Some(removal),
        _ => None,
    }
}
