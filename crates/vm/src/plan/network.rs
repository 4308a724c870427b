//! The steps that keep the claim's NICs and addresses true, and no address on two VMs.

use crate::{BlockReason, Claim, Desired, Observed, Stage, Step, Write};

/// The step that records the VM's network, or `None` if the claim already says what the VM has, or
/// is about to be made with.
pub fn record_network(want: &Desired, claim: &Claim, seen: &Observed) -> Option<Step> {
    let vm = want.made_vm(seen.vm.as_ref());
    let nics = match vm {
        Some(vm) => claim.nics_in(want.nics(), &vm.config),
        None => want.planned_nics(),
    };
    let first_boot = want.first_boot_for(&nics, vm);
    let noted = Claim { nics: Some(nics), first_boot, ..claim.clone() };
    if noted == *claim {
        return None;
    }
    // What a VM has is recorded whatever others have. What it is yet to get must be free.
    let is_fact =
        vm.is_some() && (claim.stage == Stage::Started || noted.first_boot == claim.first_boot);
    match &seen.address_conflict {
        Some(conflict) if !is_fact => {
            Some(Step::Blocked(BlockReason::AddressHeld(conflict.clone())))
        }
        _ => Some(Step::Record(noted.into())),
    }
}

/// `step`, unless it would put an address on the network that another VM has.
pub fn unless_address_held(step: Step, want: &Desired, seen: &Observed) -> Step {
    let uses_addresses = match &step {
        Step::Place | Step::Write(Write::Start) => true,
        Step::Write(Write::UploadSeed(_)) => !want.binding.has_run(),
        Step::Write(Write::Configure(change)) => {
            change.iter().any(|(key, _)| key.starts_with("net"))
        }
        _ => false,
    };
    match &seen.address_conflict {
        Some(conflict) if uses_addresses => {
            Step::Blocked(BlockReason::AddressHeld(conflict.clone()))
        }
        _ => step,
    }
}
