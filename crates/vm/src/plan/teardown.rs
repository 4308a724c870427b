//! The steps by which an owner parts with its VM.

use capve_proxmox::{Params, Power};

use super::ha::withdraw;
use crate::{Claim, Disposal, Observed, Obstacle, OwnerLine, Step, Teardown, Vm, Write};

/// Leaves the VM as it is, for anyone to adopt. Its line says so, which also ends the deletion.
fn retain(claim: &Claim, seen: &Observed, vm: &Vm) -> Step {
    // A write that lands late could put the owner line back.
    if seen.in_doubt {
        return Step::Blocked(Obstacle::InDoubt);
    }
    let line = OwnerLine { is_released: true, is_adopted: false, ..claim.owner_line() };
    Step::configure(Params::new().with("description", line.written_to(&vm.config)))
}

pub fn tear_down(claim: &Claim, seen: &Observed, vm: &Vm, teardown: &Teardown) -> Step {
    // Proxmox frees the volumes that are named for the VMID. Others, such as CSI volumes, survive.
    let attached = vm.config.drives().filter(|drive| !claim.goes_with_vm(drive) && !drive.is_cdrom);
    let doomed =
        attached.filter_map(|drive| drive.volume).filter(|volume| volume.owner() == Some(vm.vmid));
    let disks: Vec<_> = doomed.map(|volume| volume.to_string()).collect();
    let protected = vm.config.is_set("protection");

    if teardown.disposal == Disposal::Retain {
        retain(claim, seen, vm)
    } else if vm.config.is_set("template") {
        Step::Blocked(Obstacle::Template(vm.vmid))
    } else if !disks.is_empty() && !teardown.destroy_attached_disks {
        Step::Blocked(Obstacle::AttachedDisks { vmid: vm.vmid, disks })
    } else if protected && !teardown.lift_protection {
        Step::Blocked(Obstacle::Protected(vm.vmid))
    } else if let Some(step) = withdraw(claim, seen, false) {
        // Under HA a shutdown is only a request, and one that a resource in error refuses.
        step
    } else if vm.power != Power::Stopped && teardown.disposal == Disposal::DestroyOnceOff {
        Step::Blocked(Obstacle::StillOn(vm.vmid))
    } else if vm.power != Power::Stopped {
        Step::Write(Write::ShutDown(teardown.grace))
    } else if protected {
        Step::configure(Params::new().with("protection", false))
    } else {
        Step::Write(Write::Destroy)
    }
}
