//! The reserve stage: what has been promised, whether or not Proxmox shows it yet.

use std::collections::BTreeMap;

use capve_proxmox::{NodeName, VmId};

use crate::{Devices, Request, Resources};

/// A VM's hold on a VMID and on room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub vmid: VmId,
    pub node: NodeName,
    pub footprint: Footprint,
}

/// What a VM means to the placement of others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub size: Resources,
    pub devices: Devices,
    /// `None` also for a VM that is on its way out, and so no reason to avoid its node.
    pub group: Option<String>,
}

impl From<&Request> for Footprint {
    fn from(request: &Request) -> Self {
        Self { size: request.size, devices: request.devices.clone(), group: request.group.clone() }
    }
}

/// The reservations of one Proxmox cluster, by owner.
#[derive(Debug, Default)]
pub struct Ledger(BTreeMap<String, Reservation>);

impl Ledger {
    /// Replaces any earlier reservation of `owner`.
    pub fn reserve(&mut self, owner: &str, reservation: Reservation) {
        self.0.insert(owner.to_owned(), reservation);
    }

    /// Safe to repeat.
    pub fn release(&mut self, owner: &str) -> Option<Reservation> {
        self.0.remove(owner)
    }

    pub fn holds(&self, vmid: VmId) -> bool {
        self.0.values().any(|reservation| reservation.vmid == vmid)
    }

    /// The reservations of everyone but `owner`.
    pub fn others(&self, owner: &str) -> impl Iterator<Item = &Reservation> {
        self.0
            .iter()
            .filter(move |(holder, _)| *holder != owner)
            .map(|(_, reservation)| reservation)
    }
}
