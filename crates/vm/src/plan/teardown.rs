//! The steps by which an owner parts with its VM.

use capve_proxmox::{ByteSize, Drive, Params, Power, VolumeId};

use super::{ha::withdraw, seed::remove_seed};
use crate::{
    BlockReason, Claim, DiskEntry, Disposal, History, Observed, OwnDisk, OwnerLine, SeedForm, Step,
    Teardown, Vm, Write, capmox_seed,
    disk::{marked_name, serial_name},
};

/// Leaves the VM as it is, for anyone to adopt. Its line says so, which also ends the deletion.
fn retain(claim: &Claim, history: &History, vm: &Vm) -> Step {
    // A write that lands late could put the owner line back.
    if history.has_unconfirmed_write {
        return Step::Blocked(BlockReason::UnconfirmedWrite);
    }
    // A seed disk's file is of no use to the VM, and no one would delete it later.
    if claim.seed_form() == Some(SeedForm::Disk) {
        return remove_seed(claim, history)
            .unwrap_or_else(|| Step::amend(claim, |claim| claim.seed = None));
    }
    let line =
        OwnerLine { is_released: true, is_adopted: false, ..claim.owner_line_for(&vm.config) };
    Step::configure(Params::new().with("description", line.written_to(&vm.config)))
}

/// What destroying a VM would mean for one of its drives.
#[derive(PartialEq)]
enum DiskOutcome {
    /// The disk survives, or is the VM's to lose.
    Harmless,
    LostThoughKept,
    LostUnproven,
}

/// Judges each drive of a VM that is to be destroyed.
struct DiskCheck<'a> {
    claim: &'a Claim,
    seen: &'a Observed,
    vm: &'a Vm,
    teardown: &'a Teardown,
    own: Vec<OwnDisk>,
}

impl DiskCheck<'_> {
    fn volumes_with(&self, outcome: DiskOutcome) -> Vec<String> {
        let drives = self.vm.config.drives().filter(|drive| self.outcome_of(drive) == outcome);
        drives.filter_map(|drive| drive.volume).map(|volume| volume.to_string()).collect()
    }

    fn outcome_of(&self, drive: &Drive) -> DiskOutcome {
        let Some(volume) = &drive.volume else { return DiskOutcome::Harmless };
        // Proxmox frees the volumes that are named for the VMID. Others, such as CSI volumes, survive.
        if drive.is_cdrom || volume.owner().is_some_and(|owner| owner != self.vm.vmid) {
            return DiskOutcome::Harmless;
        }
        let is_source = |disk: &OwnDisk| disk.sources.iter().any(|(source, _)| source == volume);
        let record =
            self.own.iter().find(|disk| disk.volume.as_ref() == Some(volume) || is_source(disk));
        let is_for_drive = |entry: &&DiskEntry| {
            entry.key.as_ref() == Some(&drive.key)
                || serial_name(drive) == Some(&entry.name)
                || record.is_some_and(|disk| {
                    disk.name == entry.name || entry.key.as_ref() == Some(&disk.key)
                })
        };
        let entries = Vec::from_iter(self.teardown.disks.iter().filter(is_for_drive));
        if entries.iter().any(|entry| entry.keep) {
            return DiskOutcome::LostThoughKept;
        }
        let is_marked = marked_name(drive, self.claim.uuid).is_some();
        let is_proven = match record {
            // Of an adopted VM's disks, only those go that we made or that the spec lists.
            Some(_) if self.claim.adopted && entries.is_empty() && !is_marked => false,
            Some(disk) => disk.is_in(drive) || self.is_spare_source(disk, volume),
            None => self.claim.adopted && !entries.is_empty() && !self.has_record_at(&drive.key),
        };
        if is_proven || self.teardown.destroy_attached_disks {
            DiskOutcome::Harmless
        } else {
            DiskOutcome::LostUnproven
        }
    }

    /// Whether `volume` is what a move of `disk` left behind, and no later volume of that name.
    fn is_spare_source(&self, disk: &OwnDisk, volume: &VolumeId) -> bool {
        let size_in = |list: &[(VolumeId, ByteSize)]| {
            list.iter().find(|(listed, _)| listed == volume).map(|(_, size)| *size)
        };
        match (size_in(&disk.sources), size_in(&self.seen.spare_volumes)) {
            (Some(recorded), Some(real)) => recorded.is_about(real),
            _ => false,
        }
    }

    fn has_record_at(&self, key: &str) -> bool {
        self.own.iter().any(|disk| disk.name == key)
    }
}

pub fn tear_down(
    claim: &Claim,
    seen: &Observed,
    history: &History,
    vm: &Vm,
    teardown: &Teardown,
) -> Step {
    let check = DiskCheck { claim, seen, vm, teardown, own: claim.own_disks(&vm.config) };
    let kept = check.volumes_with(DiskOutcome::LostThoughKept);
    let unproven = check.volumes_with(DiskOutcome::LostUnproven);
    let protected = vm.config.is_set("protection");
    // A ProxmoxVM's ISO is the user's, whatever its name.
    let seed = capmox_seed(vm).filter(|_| claim.managed.is_none());

    if teardown.disposal == Disposal::Retain {
        retain(claim, history, vm)
    } else if vm.config.is_set("template") {
        Step::Blocked(BlockReason::Template(vm.vmid))
    } else if !(kept.is_empty() && unproven.is_empty()) {
        Step::Blocked(BlockReason::Disks { vmid: vm.vmid, kept, unproven })
    } else if protected && !teardown.lift_protection {
        Step::Blocked(BlockReason::Protected(vm.vmid))
    } else if let Some(step) = withdraw(claim, seen, false) {
        // Under HA a shutdown is only a request, and one that a resource in error refuses.
        step
    } else if vm.power != Power::Stopped && teardown.disposal == Disposal::DestroyOnceOff {
        Step::Blocked(BlockReason::StillOn(vm.vmid))
    } else if vm.power != Power::Stopped {
        Step::Write(Write::ShutDown(teardown.grace))
    } else if protected {
        Step::configure(Params::new().with("protection", false))
    } else if let Some(file) = seed.filter(|file| !history.seed_files_gone.contains(file)) {
        // Once the VM is gone, another may get its VMID, and a seed of that name.
        Step::Write(Write::DeleteSeed(file))
    } else {
        Step::Write(Write::Destroy)
    }
}
