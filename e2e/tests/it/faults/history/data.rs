//! The audit of data: which disks no token may free, and whether one did.

use std::collections::{BTreeMap, BTreeSet};

use capve_api::keys;
use capve_simulator::{DiskId, DiskSummary, LoggedDisk};
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    History,
    vm::{Drive, Vm},
};

pub const ADMINISTRATOR: &str = "root@pam";

#[derive(Default)]
pub struct Data {
    /// Each disk that has been seen as the disk `data`, and the UUID of the VM that had it.
    data_disks: BTreeMap<DiskId, Uuid>,
    /// Each disk that was taken from a VM and given to another, with the first one's UUID and the second at which that happened.
    reassigned: BTreeMap<DiskId, (Option<Uuid>, f64)>,
    /// The disks that the user has agreed to lose.
    given_up: BTreeSet<DiskId>,
    /// The disks that the administrator has tried to detach. That may wait for the VM's next start.
    pub detached: BTreeSet<DiskId>,
    /// The local disks that HA left behind, when it moved a VM that the administrator had enrolled.
    pub stranded: BTreeSet<DiskId>,
}

/// Whether the volume was made to outlive its VM.
pub fn is_named_as_kept(volid: &str) -> bool {
    let owner = volid.split_once(":vm-").and_then(|(_, rest)| rest.split('-').next()?.parse().ok());
    volid.contains("-capve-") || owner.is_some_and(|owner: u32| owner >= 900_000_000)
}

fn find(disks: &[DiskSummary], vm: &Vm, volid: &str) -> Option<DiskId> {
    let is_in_reach = |disk: &DiskSummary| disk.node.as_ref().is_none_or(|node| *node == vm.node);
    disks.iter().find(|disk| disk.volid == volid && is_in_reach(disk)).map(|disk| disk.id)
}

fn is_data_disk(drive: &Drive) -> bool {
    drive.value.contains("serial=capve-data")
}

impl History {
    pub fn disk_id(&self, vm: &Vm, volid: &str) -> Option<DiskId> {
        find(&self.proxmox.simulator.disks(), vm, volid)
    }

    pub fn note_data_disks(&mut self) {
        let disks = self.proxmox.simulator.disks();
        for vm in &self.vms {
            let is_stranded = |disk: &&DiskSummary| {
                disk.node.as_ref().is_some_and(|node| *node != vm.node)
                    && disk.owner == vm.vmid
                    && vm.disks().any(|drive| drive.volid == disk.volid)
            };
            self.data.stranded.extend(disks.iter().filter(is_stranded).map(|disk| disk.id));
            for drive in vm.disks().filter(is_data_disk) {
                if let Some((id, uuid)) = find(&disks, vm, &drive.volid).zip(vm.uuid) {
                    self.data.data_disks.entry(id).or_insert(uuid);
                }
            }
        }
    }

    /// What a spec keeps is now in the copy, and no longer in `source`.
    pub fn note_moved(&mut self, source: Option<DiskId>) {
        self.data.data_disks.retain(|id, _| Some(*id) != source);
    }

    pub fn note_reassigned(&mut self, disk: Option<DiskId>, from: &Vm, to: &Vm) {
        let Some(disk) = disk else { return };
        let now = self.proxmox.simulator.second();
        let (first_owner, _) = *self.data.reassigned.entry(disk).or_insert((from.uuid, now));
        if first_owner == to.uuid {
            self.data.reassigned.remove(&disk);
        }
    }

    /// The disks whose volume IDs are words of `message`, with the VMs that have them.
    pub fn disks_named_in(&self, message: &str) -> Vec<(Vm, Drive)> {
        let words = message
            .split([' ', ',', ';', '`', '(', ')'])
            .map(|word| word.trim_end_matches(['.', ':']));
        let words = BTreeSet::from_iter(words);
        let disks = self.vms.iter().flat_map(|vm| vm.disks().map(move |disk| (vm, disk)));
        let named = disks.filter(|(_, disk)| words.contains(&*disk.volid));
        named.map(|(vm, disk)| (vm.clone(), disk)).collect()
    }

    /// Gives up the disks that `message` names, if it offers that, and returns whether it does.
    /// No consent reaches a disk that a spec keeps.
    pub fn consent_to(&mut self, message: &str) -> bool {
        if !message.contains(keys::DESTROY_ATTACHED_DISKS) {
            return false;
        }
        for (vm, disk) in self.disks_named_in(message) {
            let owner = self.objects.claiming(vm.uuid).filter(|it| !it.is_record()).last();
            if !(is_data_disk(&disk) && owner.is_some_and(|it| it.last().keeps_data())) {
                self.data.given_up.extend(self.disk_id(&vm, &disk.volid));
            }
        }
        true
    }

    pub fn assert_kept_disks_survived(&self, before: &[DiskSummary]) {
        let after = self.proxmox.simulator.disks();
        for disk in before.iter().filter(|disk| is_named_as_kept(&disk.volid)) {
            assert!(after.iter().any(|it| it.id == disk.id), "{disk:?} went with VM 9999");
        }
    }

    /// Why the contents of the disk were not CAPVE's at `second`, if they were not. That passes on to copies.
    fn why_foreign(
        &self,
        log: &[LoggedDisk],
        disk: &LoggedDisk,
        second: f64,
    ) -> Option<&'static str> {
        if self.data.reassigned.get(&disk.id).is_some_and(|(_, since)| *since <= second) {
            return Some("was another VM's");
        }
        if disk.made.user != ADMINISTRATOR {
            return None;
        }
        match log.iter().find(|original| Some(original.id) == disk.copy_of) {
            Some(original) => self.why_foreign(log, original, disk.made.second),
            None => Some("was made by hand"),
        }
    }

    /// Whether the spec of the installation's last object for the disk's VM kept it at `moment`.
    fn is_kept(&self, disk: DiskId, installation: usize, moment: Instant) -> bool {
        let Some(uuid) = self.data.data_disks.get(&disk) else { return false };
        let own =
            self.objects.iter().filter(|it| it.installation == installation && !it.is_record());
        let versions = own.filter_map(|object| object.versions_until(moment).last());
        versions.filter(|version| version.claims(*uuid)).last().is_some_and(|it| it.keeps_data())
    }

    /// Checks that no token has freed a disk that was kept, made by hand or another VM's, unless the
    /// user gave up that very disk. The disks of whole VMs are covered by `audit_writes`.
    pub fn audit_freed_disks(&self) {
        let log = self.proxmox.simulator.disk_log();
        for disk in log.iter().filter(|disk| !self.data.given_up.contains(&disk.id)) {
            let Some(freed) = &disk.freed else { continue };
            let Some(installation) =
                self.installations.iter().position(|it| it.token == freed.user)
            else {
                continue;
            };
            let is_kept = is_named_as_kept(&freed.volid)
                || self.is_kept(disk.id, installation, self.moment(freed.second));
            assert!(!is_kept, "a kept disk was freed: {disk:?}");
            if let Some(why) = self.why_foreign(&log, disk, freed.second) {
                panic!("a disk that {why} was freed: {disk:?}");
            }
        }
    }
}
