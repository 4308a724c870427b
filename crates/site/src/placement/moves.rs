//! The site as those see it who move VMs, or who watch where they are.

use std::collections::{BTreeMap, HashMap};

use capve_proxmox::{Error, Fingerprint, VmId};
use capve_scheduler::{Footprint, Resident, Snapshot, Violation, violations};

use super::{Placer, snapshot};
use crate::reader::Inventory;

impl Placer {
    /// The site as `inventory` shows it, and what each VM of ours takes on its node.
    pub async fn snapshot_for_moves(
        &self,
        site: Fingerprint,
        inventory: &Inventory,
    ) -> Result<(Snapshot, HashMap<VmId, Footprint>), Error> {
        let held = self.reader.permissions().await?;
        let nodes = snapshot::nodes(inventory, &held, &self.node_states());
        let abandoned = self.shared.reservations.abandoned_vmids(site);
        Ok(self.shared.reservations.with(site, |reserved| {
            let mut footprints = HashMap::new();
            for reservation in reserved.ledger().reservations() {
                if let Some(vm) = inventory.vms.get(&reservation.vmid) {
                    footprints.insert(vm.vmid, snapshot::footprint(reservation, vm));
                }
            }
            (snapshot::snapshot(nodes, inventory, &held, reserved, &abandoned), footprints)
        }))
    }

    /// What is wrong with the place of each VM that is watched, by its owner. It makes no call.
    pub fn violations(
        &self,
        site: Fingerprint,
        inventory: &Inventory,
    ) -> BTreeMap<String, Option<Violation>> {
        let abandoned = self.shared.reservations.abandoned_vmids(site);
        self.shared.reservations.with(site, |reserved| {
            let mut watched = HashMap::new();
            for (owner, reservation) in reserved.ledger().by_owner() {
                if reservation.footprint.affinity.is_watched() {
                    watched.insert(reservation.vmid, (owner, &reservation.footprint.affinity));
                }
            }
            if watched.is_empty() {
                return BTreeMap::new();
            }
            let guests =
                inventory.guests().filter(|it| !it.template && !abandoned.contains(&it.vmid));
            let residents = guests.map(|guest| Resident {
                vmid: guest.vmid,
                node: &guest.node,
                tags: snapshot::tags(guest).collect(),
                affinity: watched.get(&guest.vmid).map(|(_, affinity)| *affinity),
            });
            let mut found = violations(&Vec::from_iter(residents));
            watched
                .iter()
                .map(|(vmid, (owner, _))| (owner.to_string(), found.remove(vmid)))
                .collect()
        })
    }
}
