//! The reserve stage: what has been promised, whether or not Proxmox shows it yet.

use std::collections::{BTreeMap, HashMap};

use capve_proxmox::{ByteSize, NodeName, StorageId, VmId};

use crate::{Affinity, Devices, DiskRequest, Placement, Request, Resources};

/// A VM's reservation of a VMID, and of capacity on a node and its storages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub vmid: VmId,
    pub node: NodeName,
    /// The root disk's storage, or `None` for a VM that was found and not placed.
    pub storage: Option<StorageId>,
    pub footprint: Footprint,
}

/// The resources and affinity rules of a VM, which affect the placement of other VMs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub size: Resources,
    pub devices: Devices,
    pub disks: Vec<DiskRequest>,
    pub affinity: Affinity,
}

impl Reservation {
    pub fn new(request: &Request, placement: &Placement) -> Self {
        let Request { size, devices, storages, affinity, .. } = request.clone();
        Self {
            vmid: placement.vmid,
            node: placement.node.clone(),
            storage: Some(placement.storages.disk.clone()),
            footprint: Footprint { size, devices, disks: storages.disks, affinity },
        }
    }

    pub(crate) fn disks(&self) -> impl Iterator<Item = (&StorageId, ByteSize)> {
        let root = self.storage.as_ref();
        self.footprint.disks.iter().filter_map(move |disk| Some((disk.place(root?), disk.size)))
    }
}

/// The reservations of one Proxmox cluster, by owner.
#[derive(Debug, Default)]
pub struct Ledger {
    by_owner: BTreeMap<String, Reservation>,
    /// The owners of each VMID, in order. If two claims name one, the later gets another.
    holders: HashMap<VmId, Vec<String>>,
}

impl Ledger {
    /// Records the reservation of `owner`, replacing any earlier one.
    pub fn reserve(&mut self, owner: &str, reservation: Reservation) {
        self.release(owner);
        let holders = self.holders.entry(reservation.vmid).or_default();
        holders.push(owner.to_owned());
        holders.sort();
        self.by_owner.insert(owner.to_owned(), reservation);
    }

    /// Removes and returns the reservation of `owner`, if any. It is safe to repeat.
    pub fn release(&mut self, owner: &str) -> Option<Reservation> {
        let reservation = self.by_owner.remove(owner)?;
        let mut others = self.holders.remove(&reservation.vmid).unwrap_or_default();
        others.retain(|holder| holder != owner);
        if !others.is_empty() {
            self.holders.insert(reservation.vmid, others);
        }
        Some(reservation)
    }

    pub fn of(&self, owner: &str) -> Option<&Reservation> {
        self.by_owner.get(owner)
    }

    pub fn holds(&self, vmid: VmId) -> bool {
        self.holders.contains_key(&vmid)
    }

    pub fn holders(&self, vmid: VmId) -> impl Iterator<Item = &str> {
        self.holders.get(&vmid).into_iter().flatten().map(String::as_str)
    }

    pub fn by_owner(&self) -> &BTreeMap<String, Reservation> {
        &self.by_owner
    }

    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.by_owner.values()
    }
}
