//! The steps that keep a claim and its VM's owner line in agreement.

use capve_proxmox::{Params, VmId};

use super::ha::withdraw;
use crate::{BlockReason, Claim, Desired, ExistingVm, Observed, OwnerLine, Step, Vm};

/// Writes the owner line, in this installation's name.
pub fn write_owner_line(want: &Desired, claim: &Claim, vm: &Vm) -> Step {
    let mut line = claim.owner_line_for(&vm.config);
    line.installation = Some(want.installation.clone());
    Step::configure(Params::new().with("description", line.written_to(&vm.config)))
}

/// The step that makes the owner line of our VM agree with the claim, or `None` once it does.
pub fn maintain_owner_line(want: &Desired, claim: &Claim, vm: &Vm) -> Option<Step> {
    let line = OwnerLine::of(&vm.config);
    if line.as_ref().is_some_and(|line| line.installation.as_ref() == Some(&want.installation))
        && claim.installation != want.installation
    {
        return Some(Step::amend(claim, |claim| claim.installation = want.installation.clone()));
    }
    if claim.holder.as_ref().is_some_and(|holder| *holder != want.uid) {
        return Some(Step::amend(claim, |claim| claim.holder = Some(want.uid.clone())));
    }
    (line != Some(claim.owner_line_for(&vm.config))).then(|| write_owner_line(want, claim, vm))
}

/// The step for a VM that has the claim's UUID, and a `line` that disowns it or none that can be
/// trusted.
pub fn disowned(want: &Desired, claim: &Claim, vm: &Vm, line: Option<OwnerLine>) -> Step {
    let is_being_adopted = claim.adopted
        && claim.holder.as_ref() == Some(&want.uid)
        && line.as_ref().is_some_and(|line| line.is_released);
    // Whatever an identity allows, it is no way to a VM that another namespace has.
    if let Some(line) = line.as_ref().filter(|line| !line.is_released)
        && want.restrictions.is_some()
        && !line.is_of_namespace(&want.owner.namespace)
    {
        let owned = BlockReason::OwnedByAnother { vmid: vm.vmid, owner: line.describe_owner() };
        return leave_alone(want, vm, owned);
    }
    let why = match line {
        Some(line) if line.is_released && want.is_deleting() => return Step::Release,
        Some(line) if line.is_released => format!("was released by {}", line.describe_owner()),
        Some(line) => format!("belongs to {}", line.describe_owner()),
        None => "has no owner line, and may have been released since this object was saved".into(),
    };
    if (is_being_adopted || want.existing_vm == ExistingVm::TakeOver) && !want.is_deleting() {
        return match want.may_adopt() {
            true => write_owner_line(want, claim, vm),
            false => Step::Blocked(BlockReason::AdoptionNotAllowed(vm.vmid)),
        };
    }
    leave_alone(want, vm, BlockReason::Disowned { vmid: vm.vmid, why })
}

/// Leaves a VM alone. Its real owner shares the UUID, and so the seed's name: that stays too.
pub fn leave_alone(want: &Desired, vm: &Vm, block_reason: BlockReason) -> Step {
    if want.is_deleting() { Step::Leave(vm.vmid) } else { Step::Blocked(block_reason) }
}

/// The step for a VM that has run, and has gone from its VMID. The claim follows it to where it was
/// restored.
pub fn follow_restore(claim: &Claim, seen: &Observed, restored: &[VmId]) -> Step {
    match restored {
        [] => Step::Blocked(BlockReason::Missing),
        [vmid] => withdraw(claim, seen, seen.vm.is_some())
            .unwrap_or_else(|| Step::amend(claim, |claim| claim.vmid = *vmid)),
        several => Step::Blocked(BlockReason::Ambiguous(several.to_vec())),
    }
}
