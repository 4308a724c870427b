//! Migrations of managed VMs, from the request to the task (`Manager.pm`, `LRM.pm`).

use serde_json::Value;

use super::Call;
use crate::{
    Release, Simulator,
    api::qemu::migrate,
    error::die,
    model::{
        State,
        ha::{Migration, sid},
        ha_placement::Blocker,
    },
};

/// How many migrations HA runs from one node at a time: the datacenter's `max_workers`.
const MAX_WORKERS: usize = 4;

/// Files a request, in a task that ends `OK` unless `ha-manager` itself sees a hindrance
/// (`CLI/ha_manager.pm`). Every parameter but the target is lost.
pub fn request(call: Call) -> Value {
    let vmid = call.vmid();
    call.fork("hamigrate", vmid, move |call| async move {
        let (sid, target) = (sid(vmid), call.text("target"));
        call.print(format!("Requesting HA migration for VM {vmid} to node {target}"));
        let complaints = complaints(&call);
        if !complaints.is_empty() {
            complaints.into_iter().for_each(|line| call.print(line));
            die!("command 'ha-manager migrate {sid} {target}' failed: exit code 255");
        }
        call.state().ha.service(vmid).requested = Some(target.to_owned());
        Ok(0)
    })
}

/// The lines that `ha-manager migrate` fails with, if it does.
fn complaints(call: &Call) -> Vec<String> {
    let (state, sid, target) = (call.state(), sid(call.vmid()), call.text("target"));
    if let Err(error) = state.ha.check_not_failed(&sid) {
        return vec![error.message];
    }
    let blockers = state.blockers(call.vmid(), target);
    if call.is_v8() || blockers.is_empty() {
        return Vec::new();
    }
    let causes = blockers.into_iter().map(|blocker| match blocker {
        Blocker::NodeAffinity => format!("- resource '{sid}' not allowed on target node '{target}'"),
        Blocker::ResourceAffinity(other) => format!(
            "- resource '{other}' on target node '{target}' in negative affinity with resource '{sid}'"
        ),
    });
    let heading = format!("cannot migrate resource '{sid}' to node '{target}':");
    [heading].into_iter().chain(causes).collect()
}

/// Takes every request, for its VM and those that must be with it. One that cannot be met is
/// dropped, with a word only in the system's log (`update_crm_commands`).
pub fn take_requests(state: &mut State, release: Release) {
    for vmid in Vec::from_iter(state.ha.services.keys().copied()) {
        let Some(target) = state.ha.service(vmid).requested.take() else { continue };
        let is_blocked = release == Release::V9 && !state.blockers(vmid, &target).is_empty();
        if is_blocked || !state.takes_resources(&target) {
            continue;
        }
        for member in [vmid].into_iter().chain(state.partners(vmid, "positive")) {
            order(state, member, &target);
        }
    }
}

/// Puts a resource in the state `migrate`, unless it is so already, or at `target`.
pub fn order(state: &mut State, vmid: u32, target: &str) {
    let Some(node) = state.vms.get(&vmid).map(|vm| vm.node.clone()) else { return };
    let is_settled = matches!(state.ha.state(&sid(vmid)), Some("started" | "stopped" | "disabled"));
    if is_settled && node != target && state.node(&node).is_ok_and(|node| node.online) {
        let migration = Migration { source: node, target: target.to_owned(), task: None };
        state.ha.service(vmid).migration = Some(migration);
    }
}

/// Ends the state `migrate` where the task has ended, however it did. A failed migration that was
/// requested is not tried again (`next_state_migrate_relocate`).
pub fn collect_results(state: &mut State) {
    let tasks = &state.tasks;
    let has_ended =
        |upid: &String| tasks.iter().rev().any(|task| task.ended.is_some() && task.upid() == *upid);
    for service in state.ha.services.values_mut() {
        service.migration.take_if(|migration| migration.task.as_ref().is_some_and(has_ended));
    }
}

/// Starts the VM's ordered migration once its node has a free worker. It is live, forced, and with
/// local disks (`Resources/PVEVM.pm`).
pub fn start(simulator: &Simulator, vmid: u32) {
    let Some(Migration { source, target, .. }) = due(&simulator.state.lock(), vmid) else { return };
    let mut call = Call::by_root(simulator, &source, vmid);
    call.values.insert("target".into(), target);
    for flag in ["online", "force", "with-local-disks"] {
        call.values.insert(flag.into(), "1".into());
    }
    let upid = migrate::start(call).ok().and_then(|upid| upid.as_str().map(String::from));
    let mut state = simulator.state.lock();
    let migration = &mut state.ha.service(vmid).migration;
    // A refusal, as of a locked VM, leaves no task.
    *migration = migration.take().zip(upid).map(|(it, upid)| Migration { task: Some(upid), ..it });
}

/// The VM's migration, if it has no task yet and can have one now.
fn due(state: &State, vmid: u32) -> Option<Migration> {
    let migration = state.ha.services.get(&vmid)?.migration.clone()?;
    let all = state.ha.services.values().filter_map(|service| service.migration.as_ref());
    let busy = all.filter(|other| other.source == migration.source && other.task.is_some()).count();
    let is_up = state.node(&migration.source).ok()?.online;
    (migration.task.is_none() && is_up && busy < MAX_WORKERS).then_some(migration)
}
