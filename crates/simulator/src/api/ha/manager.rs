//! What the HA manager does by itself (`PVE::HA::Manager`). It knows nothing of storage.

use std::time::Duration;

use crate::{
    Simulator,
    api::qemu::power,
    model::{
        Node, State,
        ha::{self, sid},
        vm::Drive,
    },
};

pub const ROUND: Duration = Duration::from_secs(10);
/// How long the lock of a node that has gone lasts. By then its watchdog has reset it.
const FENCE: Duration = Duration::from_secs(120);

/// One round: fences, moves and starts.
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

/// A lost node's VM has only its config moved. Any other is migrated, if it has nothing local.
fn relocate(state: &mut State, vmid: u32, is_lost: bool) -> Option<()> {
    let (vm, sid) = (state.vms.get(&vmid)?, sid(vmid));
    let bound = state.ha.nodes_of(&sid);
    let hosts = |affinity| {
        let partners = state.ha.partners(&sid, affinity);
        let vms = state.vms.iter().filter(|(other, _)| partners.contains(&ha::sid(**other)));
        Vec::from_iter(vms.map(|(_, other)| &other.node))
    };
    let (shunned, sought) = (hosts("negative"), hosts("positive"));
    let is_listed = |name: &String| bound.as_ref().is_none_or(|(nodes, _)| nodes.contains(name));
    let is_strict = bound.as_ref().is_some_and(|(_, strict)| *strict);
    let may_have_it = |node: &&Node| {
        let name = &node.profile.name;
        node.online
            && !node.maintenance
            && !shunned.contains(&name)
            && (is_listed(name) || !is_strict)
    };
    let own = state.node(&vm.node).ok()?;
    let is_shared =
        |(_, drive): &(_, Drive)| drive.volid().is_none_or(|it| state.storages.is_shared(it));
    let migrates =
        own.online && !may_have_it(&own) && vm.is_running() && vm.drives().iter().all(is_shared);
    let load = |name: &str| {
        state.vms.iter().filter(|(id, it)| it.node == name && state.ha.manages(**id)).count()
    };
    let names = state.nodes.iter().filter(may_have_it).map(|node| &node.profile.name);
    let best = names.min_by_key(|name| (!is_listed(name), !sought.contains(name), load(name)));
    let target = best.filter(|_| is_lost || migrates)?.clone();
    state.vms.get_mut(&vmid)?.node = target;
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
