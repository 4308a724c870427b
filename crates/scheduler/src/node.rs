//! What the scheduler knows of each node.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use capve_proxmox::{Arch, ByteSize, Content, NodeName, StorageId, StorageKind, VmId};

use crate::{Affinity, Devices, Footprint, Rejection, Reservation, Resources, Set};

/// A Proxmox cluster as it stands, reservations included.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub nodes: Vec<Node>,
    /// The VMIDs that are in use, reserved or lately freed.
    pub taken: HashSet<VmId>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: NodeName,
    /// Why the node cannot take any VM just now.
    pub unavailable: Option<Rejection>,
    /// Whether our work keeps failing there. Such a node is taken only if no other fits.
    pub is_failing: bool,
    pub arch: Arch,
    pub capacity: Resources,
    pub load: Load,
    pub storages: Vec<Storage>,
    /// The disabled storages, which Proxmox does not list among a node's storages.
    pub disabled_storages: Vec<StorageId>,
    /// The node's PCI devices. They are counted only if a request asks for some.
    pub devices: Devices,
    /// The node's bridges, or `None` until they are fetched, which is only for the winning node.
    pub bridges: Option<BTreeSet<String>>,
}

/// The combined load of a node's guests and reservations.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub committed: Resources,
    /// The number of guests in each set, by generation.
    sets: BTreeMap<String, BTreeMap<String, usize>>,
    /// The number of guests with each tag.
    members: BTreeMap<String, usize>,
    /// The number of guests that have a required anti-affinity rule against each group.
    required_anti_affinity: BTreeMap<String, usize>,
    whole_devices: Devices,
    /// The PCI mappings of which the node's guests share a device.
    shared_devices: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub struct Storage {
    pub id: StorageId,
    pub active: bool,
    pub shared: bool,
    pub kind: StorageKind,
    /// Whether a disk takes its whole size as soon as it is made.
    pub is_thick: bool,
    pub content: BTreeSet<Content>,
    /// The free space, or `None` if the storage tells no size.
    pub free_bytes: Option<u64>,
    /// The full size of the reserved disks that the storage's free space does not count yet.
    pub promised_bytes: u64,
    /// The privileges of [`crate::Purpose::privileges`] that the credentials hold on the storage.
    pub privileges: BTreeSet<&'static str>,
}

impl Snapshot {
    /// Counts a VM that is yet to be made.
    pub fn admit(&mut self, reservation: &Reservation) {
        self.taken.insert(reservation.vmid);
        self.promise_disks(reservation);
        let hosts = self.nodes.iter_mut().filter(|node| node.name == reservation.node);
        hosts.for_each(|node| node.load.add(&reservation.footprint));
    }

    /// Counts a VM on `node` that is moving there with `volumes`.
    pub fn admit_move(
        &mut self,
        node: &NodeName,
        footprint: &Footprint,
        volumes: &[(StorageId, ByteSize)],
    ) {
        let Some(node) = self.nodes.iter_mut().find(|it| it.name == *node) else { return };
        node.load.add(footprint);
        for (id, size) in volumes {
            for storage in node.storages.iter_mut().filter(|it| it.id == *id && !it.shared) {
                storage.promised_bytes = storage.promised_bytes.saturating_add(size.0);
            }
        }
    }

    /// Stops counting a VM on `node`.
    pub fn evict(&mut self, node: &NodeName, footprint: &Footprint) {
        if let Some(node) = self.nodes.iter_mut().find(|it| it.name == *node) {
            node.load.remove(footprint);
        }
    }

    /// Reserves space for the disks of `reservation`, which their storage does not count yet.
    pub fn promise_disks(&mut self, reservation: &Reservation) {
        for (id, size) in reservation.disks() {
            for Node { name, storages, .. } in &mut self.nodes {
                let is_it =
                    |it: &&mut Storage| it.id == *id && (it.shared || *name == reservation.node);
                for storage in storages.iter_mut().filter(is_it) {
                    storage.promised_bytes = storage.promised_bytes.saturating_add(size.0);
                }
            }
        }
    }
}

impl Load {
    pub fn add(&mut self, Footprint { size, devices, affinity, .. }: &Footprint) {
        let Affinity { set, tags, .. } = affinity;
        self.committed = self.committed + *size;
        self.take_devices(devices);
        if let Some(Set { name, generation, .. }) = set.clone() {
            *self.sets.entry(name).or_default().entry(generation).or_default() += 1;
        }
        tags.iter().for_each(|tag| self.add_member(tag));
        for group in affinity.required_anti_affinity() {
            *self.required_anti_affinity.entry(group.clone()).or_default() += 1;
        }
    }

    /// Undoes `add`, but for devices: a VM that has any does not move while it runs.
    pub fn remove(&mut self, Footprint { size, affinity, .. }: &Footprint) {
        fn count_down(counts: &mut BTreeMap<String, usize>, key: &str) {
            if let Some(count) = counts.get_mut(key) {
                *count = count.saturating_sub(1);
            }
        }
        self.committed.cpus = self.committed.cpus.saturating_sub(size.cpus);
        self.committed.memory.0 = self.committed.memory.0.saturating_sub(size.memory.0);
        if let Some(set) = &affinity.set
            && let Some(generations) = self.sets.get_mut(&set.name)
        {
            count_down(generations, &set.generation);
        }
        for tag in &affinity.tags {
            count_down(&mut self.members, tag);
        }
        for group in affinity.required_anti_affinity() {
            count_down(&mut self.required_anti_affinity, group);
        }
    }

    pub fn add_member(&mut self, group: &str) {
        *self.members.entry(group.to_owned()).or_default() += 1;
    }

    pub fn take_devices(&mut self, devices: &Devices) {
        for (mapping, count) in devices {
            *self.whole_devices.entry(mapping.clone()).or_default() += count;
            if *count == 0 {
                self.shared_devices.insert(mapping.clone());
            }
        }
    }

    pub fn members(&self, group: &str) -> usize {
        self.members.get(group).copied().unwrap_or(0)
    }

    pub(crate) fn shuns(&self, group: &str) -> bool {
        self.required_anti_affinity.get(group).is_some_and(|count| *count > 0)
    }

    /// The number of the node's guests in `set`: those of the same generation, and those of any.
    pub(crate) fn peers(&self, set: &Set) -> [usize; 2] {
        let Some(generations) = self.sets.get(&set.name) else { return [0, 0] };
        [generations.get(&set.generation).copied().unwrap_or(0), generations.values().sum()]
    }
}

impl Node {
    /// How crowded the node is for a set of which it has `peers`. No node counts as less crowded
    /// than another by its size before each has two, so that none gets three of five.
    pub(crate) fn crowding(&self, peers: usize) -> (usize, f64) {
        const EVEN_UP_TO: usize = 2;
        match peers {
            ..EVEN_UP_TO => (peers, 0.0),
            _ => (EVEN_UP_TO, peers as f64 / self.capacity.cpus as f64),
        }
    }

    pub fn storage(&self, id: &StorageId) -> Option<&Storage> {
        self.storages.iter().find(|storage| storage.id == *id)
    }

    /// The storage `id`, or why the node has none of that name.
    pub fn named_storage(&self, id: &StorageId) -> Result<&Storage, Rejection> {
        self.storage(id).ok_or_else(|| match self.disabled_storages.contains(id) {
            true => Rejection::StorageDisabled(id.clone()),
            false => Rejection::NoSuchStorage(id.clone()),
        })
    }

    pub(crate) fn check_devices(&self, wanted: &Devices) -> Result<(), Rejection> {
        wanted.iter().try_for_each(|(mapping, count)| {
            let [all, taken] = [&self.devices, &self.load.whole_devices]
                .map(|of| of.get(mapping).copied().unwrap_or(0));
            let shared = usize::from(*count == 0 || self.load.shared_devices.contains(mapping));
            match all {
                0 => Err(Rejection::NoDevice(mapping.clone())),
                _ if taken + shared + count > all => Err(Rejection::DevicesTaken(mapping.clone())),
                _ => Ok(()),
            }
        })
    }
}
