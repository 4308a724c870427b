//! What the HA manager does by itself (`PVE::HA::Manager`).

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Simulator,
    api::qemu::power,
    model::{
        State,
        ha::{self, sid},
    },
};

pub const ROUND: Duration = Duration::from_secs(10);
/// How long the lock of a node that has gone lasts. By then its watchdog has reset it.
const FENCE: Duration = Duration::from_secs(120);

/// Runs one round, which fences, moves and starts.
pub async fn work(simulator: &Simulator) {
    let managed: Vec<_> = {
        let mut state = simulator.state.lock();
        if !state.is_quorate() || state.ha.resources.0.is_empty() {
            return;
        }
        state.ha.known_nodes = state.nodes.len();
        state.vms.keys().copied().filter(|vmid| state.ha.manages(*vmid)).collect()
    };
    for vmid in managed {
        let lost = lost_node(&simulator.state.lock(), vmid);
        if let Some(node) = &lost {
            simulator.cut_power(node).await;
        }
        relocate(&mut simulator.state.lock(), vmid, lost.is_some());
        keep_running(simulator, vmid);
    }
}

fn lost_node(state: &State, vmid: u32) -> Option<String> {
    let node = state.node(&state.vms.get(&vmid)?.node).ok()?;
    (!node.online && node.changed.elapsed() >= FENCE).then(|| node.profile.name.clone())
}

/// A lost node's VM has only its config moved. Any other is migrated, if it has nothing local but
/// disks of its own.
fn relocate(state: &mut State, vmid: u32, is_lost: bool) -> Option<()> {
    let (vm, target) = (state.vms.get(&vmid)?, best_node(state, vmid, is_lost)?);
    let source = vm.node.clone();
    let drives = vm.drives();
    let volumes = drives.iter().filter_map(|(_, drive)| drive.volid());
    let local = Vec::from_iter(volumes.filter(|volid| !state.storages.is_shared(volid)));
    if !is_lost {
        let own = state.storages.disks_of(&source, vmid);
        let can_be_copied =
            |volid: &&str| own.iter().any(|it| it == volid) && !volid.contains("base-");
        if !(vm.is_running() && state.node(&source).ok()?.online && local.iter().all(can_be_copied))
        {
            return None;
        }
        for volid in local {
            let volume = state.storages.remove(&source, volid)?;
            state.storages.put(&target, volid, volume);
        }
    }
    state.vms.get_mut(&vmid)?.node = target;
    Some(())
}

/// The node that the VM is to go to, unless it may stay (`select_service_node`).
fn best_node(state: &State, vmid: u32, is_lost: bool) -> Option<String> {
    let (own, sid) = (&state.vms.get(&vmid)?.node, sid(vmid));
    let hosts = |affinity| {
        let partners = state.ha.partners(&sid, affinity);
        let vms = state.vms.iter().filter(|(other, _)| partners.contains(&ha::sid(**other)));
        Vec::from_iter(vms.map(|(_, other)| &other.node))
    };
    let (shunned, sought) = (hosts("negative"), hosts("positive"));
    let mut allowed = BTreeMap::new();
    for node in state.nodes.iter().filter(|node| node.online && !node.maintenance) {
        let name = &node.profile.name;
        let priority = state.ha.priority(&sid, name).filter(|_| !shunned.contains(&name));
        allowed.extend(priority.map(|priority| (name, priority)));
    }
    let highest = *allowed.values().max()?;
    let may_stay = allowed.get(own).is_some_and(|it| *it == highest || !state.ha.fails_back(&sid));
    if may_stay && !is_lost {
        return None;
    }
    let load = |name: &str| {
        state.vms.iter().filter(|(id, it)| it.node == name && state.ha.manages(**id)).count()
    };
    allowed.retain(|_, priority| *priority == highest);
    allowed.into_keys().min_by_key(|name| (!sought.contains(name), load(name))).cloned()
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
