//! The steps that keep a VM as its spec says.

use capve_proxmox::{Params, Power};

use crate::{Claim, History, Managed, Observed, Stage, Step, Vm, VmSpec, Write, drift::Fix};

fn record(claim: &Claim, managed: Managed) -> Option<Step> {
    let has_changed = claim.managed.as_ref() != Some(&managed);
    has_changed.then(|| Step::amend(claim, |claim| claim.managed = Some(managed)))
}

/// Notes what is about to be written as ours, so that it can be taken away again.
pub fn record_managed(spec: &VmSpec, claim: &Claim) -> Option<Step> {
    let mut managed = claim.managed.clone().unwrap_or_default();
    if spec.corrects() || claim.stage < Stage::Started {
        managed = managed.and(&spec.managed());
    }
    // A disk that is now to be kept no longer goes with the VM.
    managed.disks.retain(|key, _| !spec.disks().any(|disk| disk.key == *key && disk.keep));
    record(claim, managed)
}

/// The next correction, or `None` once nothing is left that can be put right.
pub fn correct(spec: &VmSpec, claim: &Claim, seen: &Observed, vm: &Vm) -> Option<Step> {
    let differences = spec.differences(claim, vm, seen.root);
    let mut change = Params::new();
    let mut deleted = Vec::new();
    let mut later = None;
    for difference in &differences {
        let key = difference.key.clone();
        let alone = match &difference.fix {
            Fix::Set(value) if Params::new().with(key.clone(), value).make_disks() => {
                Some(Write::Configure(Params::new().with(key, value)))
            }
            Fix::Set(value) => {
                change = change.with(key, value);
                None
            }
            Fix::Delete => {
                deleted.push(key);
                None
            }
            Fix::Grow(size) => Some(Write::Resize(key, *size)),
            Fix::AttachKept(disk) => Some(Write::AttachKept(disk.clone())),
            Fix::ByHand(_) => None,
        };
        later = later.or(alone);
    }
    // Disks come last: a storage that is full must not hold up the rest.
    let change = change.with("delete", (!deleted.is_empty()).then(|| deleted.join(",")));
    if change != Params::new() {
        return Some(Step::configure(change));
    }
    match later {
        Some(write) => Some(Step::Write(write)),
        None => record(claim, spec.still_managed(claim, vm, &differences)),
    }
}

pub fn keep_in_sync(
    spec: &VmSpec,
    claim: &Claim,
    seen: &Observed,
    history: &History,
    vm: &Vm,
) -> Option<Step> {
    let shut_down = Step::Write(Write::ShutDown(spec.grace));
    if spec.power == Some(Power::Stopped) && vm.power != Power::Stopped {
        return Some(shut_down);
    }
    let may_restart = spec.corrects() && spec.may_restart && !history.has_restarted;
    let correction = if spec.corrects() { correct(spec, claim, seen, vm) } else { None };
    let start = Some(Step::Write(Write::Start));
    match (spec.power, vm.power) {
        // A correction that keeps failing must not keep the VM off.
        (Some(Power::Running), Power::Stopped) if history.has_failed_to_correct => start,
        (Some(Power::Running), Power::Stopped) => correction.or(start),
        (Some(Power::Running), Power::Running)
            if may_restart && !spec.pending(claim, vm).is_empty() =>
        {
            correction.or(Some(shut_down))
        }
        _ => correction,
    }
}
