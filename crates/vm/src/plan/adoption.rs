//! The steps for an owner that has no claim.

use capve_proxmox::Power;

use super::{needs_root, ownership::leave_alone};
use crate::{
    Base, Binding, BlockReason, Claim, CloneMark, Desired, ExistingVm, Goal, Identity, Observed,
    OwnerLine, Read, Stage, Step, Vm,
};

/// Claims the VM that a search found if that is proven or asked for, or starts afresh if there is none.
pub fn without_claim(want: &Desired, seen: &Observed) -> Step {
    let Some(vm) = &seen.vm else { return without_vm(want, seen) };
    if !seen.lookalikes.is_empty() {
        if want.is_deleting() && Identity::uuid_of(&vm.config) != Some(want.uuid()) {
            return Step::Leave(vm.vmid);
        }
        return Step::Blocked(BlockReason::Ambiguous([&[vm.vmid], &seen.lookalikes[..]].concat()));
    }
    let line = OwnerLine::of(&vm.config);
    let has_own_uuid = Identity::uuid_of(&vm.config) == Some(want.uuid());
    let may_take = match want.may_adopt() || (has_own_uuid && want.is_made_for_it(&vm.config)) {
        true => Ok(()),
        false => Err(BlockReason::AdoptionNotAllowed(vm.vmid)),
    };
    let refusal = match &want.binding {
        Binding::Adoptee { name, .. } => may_take.and(check_adoptee(want, seen, vm, name)),
        _ if has_own_uuid => check_own(want, vm).and(may_take),
        _ => check_namesake(want, vm).and(may_take),
    };
    if let Err(block_reason) = refusal {
        return leave_alone(want, vm, block_reason);
    }
    let Some(uuid) = Identity::uuid_of(&vm.config) else {
        let why = "it has no SMBIOS UUID to be known by; give it one in its options";
        return leave_alone(want, vm, BlockReason::NotAdoptable(why.into()));
    };

    let is_adoptee = matches!(want.binding, Binding::Adoptee { .. });
    // A UUID that the object recorded, as a provider ID is, has moved here with its installation.
    let recorded_installation = line.as_ref().and_then(|line| line.installation.clone());
    let mut claim = Claim {
        stage: Stage::Started,
        enrolled: want.may_be_enrolled,
        adopted: is_adoptee || line.is_some_and(|line| line.is_adopted),
        ..Claim::new(want, uuid, seen.site_status.site, vm.node.clone(), vm.vmid)
    };
    if let (Binding::Uuid(_), Some(installation)) = (&want.binding, recorded_installation) {
        claim.installation = installation;
    }
    claim.seed = claim.seed_found_in(&vm.config, want.seed_removable);
    // With no provider ID, nothing says that a VM which is off was ever set up.
    let may_be_unfinished = match want.synced_spec() {
        Some(spec) => has_own_uuid && spec.corrects() && vm.power == Power::Stopped,
        None => {
            let may_never_have_run = has_own_uuid || vm.power == Power::Stopped;
            want.binding == Binding::Nothing && claim.seed.is_some() && may_never_have_run
        }
    };
    if has_own_uuid && CloneMark::on(&vm.config).is_some() {
        claim.stage = Stage::Claimed;
    } else if may_be_unfinished {
        claim.stage = Stage::Born;
    }
    Step::Record(claim.into())
}

fn without_vm(want: &Desired, seen: &Observed) -> Step {
    let is_new = want.binding == Binding::Nothing && matches!(want.goal, Goal::Provision(_));
    if !is_new && seen.absence.is_none() {
        return Step::Read(Read::Absence);
    }
    if !seen.site_status.quorate {
        return Step::Blocked(BlockReason::NoQuorum);
    }
    if let Some((vmid, node)) = seen.unread.clone()
        && want.existing_vm != ExistingVm::Ignore
    {
        return Step::Blocked(BlockReason::MayExist { vmid, node });
    }
    if let Some(guest) = seen.hidden.as_ref().filter(|_| want.existing_vm != ExistingVm::Ignore) {
        return match want.is_deleting() {
            true => Step::Leave(guest.vmid),
            false => Step::Blocked(BlockReason::MayBeHidden(guest.vmid)),
        };
    }
    match (&want.goal, &want.binding) {
        (Goal::Delete(_), _) => Step::Release,
        (_, Binding::Adoptee { .. }) => Step::Blocked(BlockReason::NotAdoptable(
            "the credentials see no VM with that VMID; correct adopt.vmID, or add the VM to their pool".into(),
        )),
        (Goal::Provision(new_vm), Binding::Nothing) => {
            needs_root(new_vm, seen).unwrap_or(Step::Place)
        }
        _ => Step::Blocked(BlockReason::Missing),
    }
}

/// Checks a VM that has the owner's UUID. A copy of a machine has that too, and another name.
fn check_own(want: &Desired, vm: &Vm) -> Result<(), BlockReason> {
    let name = vm.config.get("name").unwrap_or("nothing");
    let owner = match OwnerLine::of(&vm.config) {
        Some(line) if line.owner == want.owner.to_string() => return Ok(()),
        Some(line) => line.describe_owner(),
        None if name == want.owner.name || want.binding == Binding::Nothing => return Ok(()),
        None => format!("whoever named it {name}"),
    };
    Err(BlockReason::OwnedByAnother { vmid: vm.vmid, owner })
}

/// Checks a VM that has nothing of the owner's but its name in the owner line.
fn check_namesake(want: &Desired, vm: &Vm) -> Result<(), BlockReason> {
    if want.existing_vm != ExistingVm::TakeOver || want.is_deleting() {
        let owner = OwnerLine::of(&vm.config).map(|line| line.describe_owner());
        return Err(BlockReason::Namesake {
            vmid: vm.vmid,
            owner: owner.unwrap_or("an object of this name".to_owned()),
        });
    }
    check_ordinary(vm)
}

/// Checks the VM that the owner has asked for by VMID and `name`.
fn check_adoptee(want: &Desired, seen: &Observed, vm: &Vm, name: &str) -> Result<(), BlockReason> {
    let refuse = |why: String| Err(BlockReason::NotAdoptable(why));
    let line = OwnerLine::of(&vm.config).filter(|line| !line.is_released);
    if let Some(line) = line.as_ref().filter(|line| line.owner == want.owner.to_string()) {
        if line.installation.as_ref() == Some(&want.installation) && line.is_adopted {
            return Ok(());
        }
        if want.existing_vm != ExistingVm::TakeOver || want.is_deleting() {
            let why = format!("belongs to {}", line.describe_owner());
            return Err(BlockReason::Disowned { vmid: vm.vmid, why });
        }
        return check_ordinary(vm);
    }
    if let Some(owner) = line.map(|line| line.describe_owner()).or(seen.claimant.clone()) {
        return refuse(format!(
            "it belongs to {owner}; delete that with the policy Retain, or if it is gone, take its line out of the VM's notes"
        ));
    }
    let found = vm.config.get("name").unwrap_or("nothing");
    if found != name {
        return refuse(format!("it is named {found}, not {name}; correct adopt"));
    }
    if want.is_deleting() {
        return refuse("the object is being deleted".into());
    }
    check_ordinary(vm)
}

/// Refuses what is no VM to be looked after.
fn check_ordinary(vm: &Vm) -> Result<(), BlockReason> {
    let why = if vm.config.is_set("template") || Base::stamped_on(&vm.config).is_some() {
        "it is a template; name it in image.template instead"
    } else if CloneMark::on(&vm.config).is_some() {
        "its notes end in a capve-clone line, as those of an unfinished clone do; remove that line if the VM is worth keeping"
    } else {
        return Ok(());
    };
    Err(BlockReason::NotAdoptable(why.into()))
}
