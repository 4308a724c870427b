//! Holds back the steps that an owner's identity does not allow.

use crate::{
    BlockReason, Claim, Desired, DriftPolicy, Goal, History, Identity, NewVm, Observed, OwnerLine,
    QuotaRequest, Refusal, Restrictions, Stage, Step, Usage, Vm, Write,
};

/// The step that `next` gives for `want`, or what takes its place if the identity does not allow it.
pub fn within_restrictions(
    want: &Desired,
    seen: &Observed,
    history: &History,
    next: impl Fn(&Desired) -> Step,
) -> Step {
    let step = next(want);
    let Some(restrictions) = &want.restrictions else { return step };
    let claim = want.binding.claim();
    if let (Step::Write(Write::DeleteSeed(_)), Some(claim)) = (&step, claim)
        && restrictions.is_seed_anothers
        && want.made_vm(seen.vm.as_ref()).is_none()
    {
        return Step::amend(claim, |claim| claim.seed = None);
    }
    if let (Step::Record(_), None, Some(vm)) = (&step, claim, &seen.vm) {
        return hold_adoption(want, restrictions, vm, history).unwrap_or(step);
    }
    if want.is_deleting() || !adds_or_changes(&step) {
        return step;
    }
    if let Goal::Provision(new_vm) = &want.goal
        && claim.is_none_or(|claim| claim.stage < Stage::Started)
    {
        return hold_creation(want, new_vm, restrictions, seen, history).unwrap_or(step);
    }
    let step = match hold_correction(want, restrictions, seen, history) {
        // All that is no correction goes on, such as a start or the removal of the seed.
        Some(Step::Blocked(block_reason)) => match next(&without_corrections(want, restrictions)) {
            Step::Settled => Step::Blocked(block_reason),
            other => other,
        },
        held => held.unwrap_or(step),
    };
    match (&step, &restrictions.ha_refusal) {
        // A drain is an administrator's doing.
        (Step::Write(Write::ChangeHa(_)), Some(refusal)) if want.migration.is_none() => {
            Step::Blocked(BlockReason::Refused(refusal.clone()))
        }
        _ => step,
    }
}

/// What must come before an owner with no claim gets `vm`, if anything.
fn hold_adoption(
    want: &Desired,
    restrictions: &Restrictions,
    vm: &Vm,
    history: &History,
) -> Option<Step> {
    // The namespace has that one already.
    let line = OwnerLine::of(&vm.config);
    if want.is_made_for_it(&vm.config)
        || line.is_some_and(|it| it.is_of_namespace(&want.owner.namespace))
    {
        return None;
    }
    match &restrictions.refusal {
        _ if want.is_deleting() => None,
        Some(refusal) => Some(Step::Blocked(BlockReason::Refused(refusal.clone()))),
        None => ask_for_quota(
            restrictions,
            history,
            Usage::of_config(&vm.config),
            history.granted_quota,
        ),
    }
}

fn adds_or_changes(step: &Step) -> bool {
    match step {
        Step::Write(Write::DeleteSeed(_) | Write::Destroy | Write::Migrate { .. }) => false,
        Step::Place | Step::PrepareSource | Step::Write(_) | Step::Both(_) => true,
        _ => false,
    }
}

/// What must come before a VM is made or set up, if anything.
fn hold_creation(
    want: &Desired,
    new_vm: &NewVm,
    restrictions: &Restrictions,
    seen: &Observed,
    history: &History,
) -> Option<Step> {
    if let Some(refusal) = &restrictions.refusal {
        return Some(Step::Blocked(BlockReason::Refused(refusal.clone())));
    }
    let claim = want.binding.claim();
    if claim.is_some_and(|claim| !is_proven(want, claim, restrictions, seen)) {
        return Some(Step::Blocked(BlockReason::ClaimUnproven));
    }
    // Only the VM tells how large its image or template is.
    let wanted = match claim.zip(want.made_vm(seen.vm.as_ref())) {
        Some((claim, vm)) => Usage::after(&new_vm.spec, claim, &vm.config, true),
        None => Usage::of_spec(&new_vm.spec),
    };
    ask_for_quota(restrictions, history, wanted, history.granted_quota)
}

/// Whether the claim's UUID is the owner's. Seeds and kept disks are named for it, so a VM that
/// was made with another's UUID would get theirs.
fn is_proven(want: &Desired, claim: &Claim, restrictions: &Restrictions, seen: &Observed) -> bool {
    let has_vm =
        (seen.vm.as_ref()).is_some_and(|vm| want.identify(claim, &vm.config) == Identity::Ours);
    has_vm || (restrictions.own_uuid == Some(claim.uuid) && !restrictions.is_seed_anothers)
}

/// What must come before a VM that is set up is brought into line with its spec, if anything.
fn hold_correction(
    want: &Desired,
    restrictions: &Restrictions,
    seen: &Observed,
    history: &History,
) -> Option<Step> {
    let spec = want.synced_spec()?;
    if let Some(refusal) = &restrictions.refusal {
        return Some(Step::Blocked(BlockReason::Refused(refusal.clone())));
    }
    let vm = want.made_vm(seen.vm.as_ref()).filter(|_| spec.corrects())?;
    let wanted = Usage::after(spec, want.binding.claim()?, &vm.config, false);
    let held = Usage::of_config(&vm.config).max(history.granted_quota);
    ask_for_quota(restrictions, history, wanted, held)
}

fn ask_for_quota(
    restrictions: &Restrictions,
    history: &History,
    wanted: Usage,
    held: Usage,
) -> Option<Step> {
    if restrictions.quota.is_none() || held.covers(wanted) {
        return None;
    }
    Some(match &history.quota_excess {
        Some(excess) => Step::Blocked(BlockReason::OverQuota(excess.clone())),
        None => Step::RequestQuota(QuotaRequest { wanted, held }),
    })
}

/// `want`, with a spec that is only compared. A namespace with no access has no say in the power.
fn without_corrections(want: &Desired, restrictions: &Restrictions) -> Desired {
    let mut want = want.clone();
    let spec = match &mut want.goal {
        Goal::Provision(new_vm) => Some(&mut new_vm.spec),
        Goal::Maintain { spec, .. } => spec.as_deref_mut(),
        Goal::Delete(_) => None,
    };
    if let Some(spec) = spec {
        spec.drift = DriftPolicy::Report;
        if matches!(restrictions.refusal, Some(Refusal::NamespaceNotAllowed(_))) {
            spec.power = None;
        }
    }
    want
}
