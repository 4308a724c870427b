//! Turns the inventory and the reservations into the scheduler's view of the site.

use std::collections::{BTreeSet, HashMap, HashSet};

use capve_proxmox::{
    ByteSize, GuestEntry, NodeEntry, NodeName, Permissions, Power, StorageConfig, StorageEntry,
    StorageKind, VmId, split_tags,
};
use capve_scheduler::{
    Devices, Footprint, Load, Node, Purpose, Rejection, Reservation, Resources, Snapshot, Storage,
};

use crate::{node_states::SiteNodeStates, reader::Inventory, reservations::SiteReservations};

/// Every node, as if it had no guests.
pub fn nodes(inventory: &Inventory, held: &Permissions, states: &SiteNodeStates) -> Vec<Node> {
    inventory.nodes.iter().map(|entry| node(entry, inventory, held, states)).collect()
}

pub fn node(
    entry: &NodeEntry,
    inventory: &Inventory,
    held: &Permissions,
    states: &SiteNodeStates,
) -> Node {
    let storages = inventory.storages.iter().filter(|storage| storage.node == entry.node);
    Node {
        name: entry.node.clone(),
        unavailable: match (entry.is_online(), entry.cpus) {
            _ if let Some(cordon) = states.cordon_of(&entry.node) => {
                Some(Rejection::Cordoned(cordon.name.clone()))
            }
            (false, _) => Some(Rejection::Offline),
            _ if entry.is_in_maintenance() => Some(Rejection::Maintenance),
            _ if !entry.has_figures() => Some(Rejection::NoFigures),
            (true, 0) => Some(Rejection::CapacityHidden),
            (true, _) => None,
        },
        is_failing: states.failing.contains_key(&entry.node),
        arch: entry.arch,
        disabled_storages: inventory.storages_that(|config| config.is_disabled).cloned().collect(),
        capacity: Resources { cpus: entry.cpus, memory: ByteSize(entry.memory_bytes) },
        load: Load::default(),
        storages: storages.map(|entry| storage(entry, inventory, held)).collect(),
        devices: Devices::new(),
        bridges: None,
    }
}

fn storage(entry: &StorageEntry, inventory: &Inventory, held: &Permissions) -> Storage {
    let path = format!("/storage/{}", entry.storage);
    let needed = Purpose::ALL.iter().flat_map(|purpose| purpose.privileges()).copied();
    Storage {
        id: entry.storage.clone(),
        active: entry.is_active(),
        shared: entry.shared,
        kind: entry.kind,
        is_thick: entry.kind == StorageKind::Plain
            || inventory.storages_that(StorageConfig::is_thick_zfs).any(|id| *id == entry.storage),
        content: entry.content(),
        free_bytes: entry.free_bytes(),
        promised_bytes: 0,
        privileges: needed.filter(|privilege| held.allows(&path, privilege)).collect(),
    }
}

/// What a VM of ours takes. It may have been grown or tagged by hand, or its instance type be gone.
pub fn footprint(reservation: &Reservation, vm: &GuestEntry) -> Footprint {
    let mut footprint = reservation.footprint.clone();
    footprint.size.cpus = footprint.size.cpus.max(vm.cpus);
    footprint.size.memory = footprint.size.memory.max(ByteSize(vm.memory_bytes));
    footprint.affinity.tags.extend(tags(vm));
    footprint
}

pub fn tags(guest: &GuestEntry) -> impl Iterator<Item = String> {
    guest.tags.iter().flat_map(|tags| split_tags(tags)).map(str::to_lowercase)
}

/// Our own VMs count from their claim on, running or not. Other guests take room while they run.
pub fn snapshot(
    nodes: Vec<Node>,
    inventory: &Inventory,
    held: &Permissions,
    reserved: &SiteReservations,
    abandoned: &[VmId],
) -> Snapshot {
    let places: HashMap<_, _> = nodes.iter().map(|node| node.name.clone()).zip(0..).collect();
    let mut snapshot = Snapshot { nodes, taken: HashSet::new() };
    let mut hidden_load = if held.sees_all_vms() { HashMap::new() } else { hidden_load(inventory) };
    for (owner, reservation) in reserved.ledger().by_owner() {
        let Some(vm) = inventory.vms.get(&reservation.vmid) else {
            match hidden_load.get_mut(&reservation.node).filter(|_| reserved.is_set_up(owner)) {
                // It is in another pool. The figures of its node and its storages count it already.
                Some(hidden) => {
                    *hidden = hidden.saturating_sub(reservation.footprint.size);
                    snapshot.taken.insert(reservation.vmid);
                    let host = places.get(&reservation.node);
                    host.inspect(|at| snapshot.nodes[**at].load.add(&reservation.footprint));
                }
                None => snapshot.admit(reservation),
            }
            continue;
        };
        snapshot.taken.insert(vm.vmid);
        // A storage's figures are sampled with its node's VMs.
        if vm.power() != Some(Power::Running) && inventory.is_online(&vm.node) {
            snapshot.promise_disks(reservation);
        }
        let footprint = footprint(reservation, vm);
        if let Some(moving) = reserved.move_of(vm.vmid).filter(|it| it.target != vm.node) {
            snapshot.admit_move(&moving.target, &footprint, &moving.volumes);
        }
        places.get(&vm.node).inspect(|at| snapshot.nodes[**at].load.add(&footprint));
    }
    for guest in inventory.guests() {
        let is_new = snapshot.taken.insert(guest.vmid);
        let Some(at) = places.get(&guest.node).filter(|_| is_new) else { continue };
        let load = &mut snapshot.nodes[*at].load;
        if guest.power().is_some_and(|power| power != Power::Stopped) {
            let size = Resources { cpus: guest.cpus, memory: ByteSize(guest.memory_bytes) };
            load.committed = load.committed + size;
        }
        if !guest.template && !abandoned.contains(&guest.vmid) {
            BTreeSet::from_iter(tags(guest)).iter().for_each(|tag| load.add_member(tag));
        }
    }
    for node in &mut snapshot.nodes {
        let hidden = hidden_load.get(&node.name).copied().unwrap_or_default();
        node.load.committed = node.load.committed + hidden;
    }
    snapshot.taken.extend(reserved.lately_freed_vmids().chain(abandoned.iter().copied()));
    snapshot
}

/// The memory and the whole CPUs in use on each node that no listed guest accounts for: those of the
/// guests which the credentials may not see, and the host's own.
fn hidden_load(inventory: &Inventory) -> HashMap<&NodeName, Resources> {
    let mut in_use = HashMap::new();
    for node in &inventory.nodes {
        in_use.insert(&node.node, (node.cpu_load * node.cpus as f64, node.used_bytes));
    }
    for guest in inventory.guests() {
        if let Some((cpus, bytes)) = in_use.get_mut(&guest.node) {
            *cpus -= guest.cpu_load * guest.cpus as f64;
            *bytes = u64::saturating_sub(*bytes, guest.used_bytes());
        }
    }
    let whole =
        |(cpus, bytes): (f64, u64)| Resources { cpus: cpus as u64, memory: ByteSize(bytes) };
    in_use.into_iter().map(|(node, load)| (node, whole(load))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_load_that_no_listed_guest_explains_is_hidden_guests() {
        let resources = json!([
            {"type": "node", "node": "busy", "maxcpu": 64, "cpu": 0.5, "mem": 10},
            {"type": "qemu", "vmid": 100, "node": "busy", "maxcpu": 8, "cpu": "0.25", "mem": 4},
            {"type": "node", "node": "idle", "maxcpu": 64, "cpu": 0.01},
            {"type": "lxc", "vmid": 101, "node": "idle", "maxcpu": 8, "cpu": 1, "mem": 4},
        ]);
        let resources = serde_json::from_value(resources).unwrap();
        let inventory = Inventory::new(tokio::time::Instant::now(), resources, Default::default());
        let of = |node: &str| hidden_load(&inventory)[&node.parse::<NodeName>().unwrap()];
        assert_eq!(of("busy"), Resources { cpus: 30, memory: ByteSize(6) });
        assert_eq!(of("idle"), Resources::default());
    }
}
