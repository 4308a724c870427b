//! What the HA manager does by itself (`PVE::HA::Manager`).

use std::time::Duration;

use super::migration;
use crate::{
    Simulator,
    api::qemu::power,
    model::{State, ha::sid},
};

pub const ROUND: Duration = Duration::from_secs(10);
/// How long the lock of a node that has gone lasts. By then its watchdog has reset it.
const FENCE: Duration = Duration::from_secs(120);

/// Runs one round, which fences, moves and starts. A migration is ordered in one round, started in
/// the next, and seen to have ended in the first after its task.
pub async fn work(simulator: &Simulator) {
    let managed: Vec<_> = {
        let mut state = simulator.state.lock();
        if !state.is_quorate() || state.ha.resources.0.is_empty() {
            return;
        }
        state.ha.known_nodes = state.nodes.len();
        state.vms.keys().copied().filter(|vmid| state.ha.manages(*vmid)).collect()
    };
    migration::collect_results(&mut simulator.state.lock());
    for vmid in &managed {
        migration::start(simulator, *vmid);
        note_maintenance(&mut simulator.state.lock(), *vmid);
    }
    migration::take_requests(&mut simulator.state.lock(), simulator.profile.release);
    for vmid in managed {
        let lost = lost_node(&simulator.state.lock(), vmid);
        if let Some(node) = &lost {
            simulator.cut_power(node).await;
            recover(&mut simulator.state.lock(), vmid);
        } else {
            place(&mut simulator.state.lock(), vmid);
        }
        keep_running(simulator, vmid);
    }
}

fn lost_node(state: &State, vmid: u32) -> Option<String> {
    let node = state.node(&state.vms.get(&vmid)?.node).ok()?;
    (!node.online && node.changed.elapsed() >= FENCE).then(|| node.profile.name.clone())
}

/// Moves only the config of a lost node's VM, or has it wait for a node (`next_state_recovery`).
fn recover(state: &mut State, vmid: u32) {
    let target = state.select_node(vmid).map(String::from);
    let service = state.ha.service(vmid);
    (service.migration, service.awaits_recovery) = (None, target.is_none());
    if let Some((vm, target)) = state.vms.get_mut(&vmid).zip(target) {
        vm.config.retain(|key, value| key != "lock" || value != "migrate");
        vm.node = target;
    }
}

/// Remembers the node in maintenance that a started resource is on, so that it goes back later,
/// and forgets it once the resource is there and the maintenance is over (`next_state_started`).
fn note_maintenance(state: &mut State, vmid: u32) {
    let Some(node) = state.vms.get(&vmid).map(|vm| vm.node.clone()) else { return };
    if state.ha.state(&sid(vmid)) != Some("started") {
        return;
    }
    if state.node(&node).is_ok_and(|node| node.maintenance) {
        state.ha.service(vmid).maintenance_node = Some(node);
    } else {
        state.ha.service(vmid).maintenance_node.take_if(|fallback| *fallback == node);
    }
}

/// Orders a started resource to the node that it belongs on. One whose migration failed is
/// ordered again, without end. A stopped one stays where it is (`next_state_started`).
fn place(state: &mut State, vmid: u32) -> Option<()> {
    state.ha.service(vmid).awaits_recovery = false;
    state.ha.state(&sid(vmid)).filter(|it| *it == "started")?;
    let own = state.vms.get(&vmid)?.node.clone();
    let target = state.select_node(vmid).filter(|target| *target != own)?.to_owned();
    // Going back, or on to a third node, ends the wish to go back.
    state.ha.service(vmid).maintenance_node.take_if(|fallback| *fallback != own);
    migration::order(state, vmid, &target);
    Some(())
}

/// Starts a VM that is wanted started, and gives up after a few tries.
pub fn keep_running(simulator: &Simulator, vmid: u32) {
    let node = {
        let mut state = simulator.state.lock();
        let Some(vm) = state.vms.get(&vmid) else { return };
        let (node, is_running) = (vm.node.clone(), vm.is_running());
        if is_running {
            state.ha.failed_starts.remove(&sid(vmid));
        }
        let is_up = state.node(&node).is_ok_and(|node| node.online);
        if is_running || !is_up || state.ha.state(&sid(vmid)) != Some("started") {
            return;
        }
        *state.ha.failed_starts.entry(sid(vmid)).or_default() += 1;
        node
    };
    power::start_unasked(simulator, &node, vmid);
}
