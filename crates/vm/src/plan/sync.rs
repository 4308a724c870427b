//! The steps that keep a VM as its target says.

use capve_proxmox::{Params, Power};

use crate::{Claim, Managed, Observed, Stage, Step, Target, Vm, Write, drift::Fix};

fn record(claim: &Claim, managed: Managed) -> Option<Step> {
    let has_changed = claim.managed.as_ref() != Some(&managed);
    has_changed.then(|| Step::amend(claim, |claim| claim.managed = Some(managed)))
}

/// Notes what is about to be written as ours, so that it can be taken away again.
pub fn record_managed(target: &Target, claim: &Claim) -> Option<Step> {
    let mut managed = claim.managed.clone().unwrap_or_default();
    if target.corrects || claim.stage < Stage::Started {
        managed = managed.and(&target.managed());
    }
    // A disk that is now to be kept no longer goes with the VM.
    managed.disks.retain(|key, _| !target.disks.iter().any(|it| it.key == *key && it.is_kept()));
    record(claim, managed)
}

/// `None` once nothing is left that can be put right.
pub fn correct(target: &Target, claim: &Claim, seen: &Observed, vm: &Vm) -> Option<Step> {
    let differences = target.differences(claim, vm, seen.root);
    let (mut change, mut deleted, mut later) = (Params::new(), Vec::new(), None);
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
    let write = (change != Params::new()).then_some(Write::Configure(change)).or(later);
    write.map(Step::Write).or_else(|| record(claim, target.still_managed(claim, vm, &differences)))
}

pub fn keep_in_sync(target: &Target, claim: &Claim, seen: &Observed, vm: &Vm) -> Option<Step> {
    let shut_down = Step::Write(Write::ShutDown(target.grace));
    if target.power == Some(Power::Stopped) && vm.power != Power::Stopped {
        return Some(shut_down);
    }
    let may_restart = target.corrects && target.may_restart && !seen.has_restarted;
    let correction = target.corrects.then(|| correct(target, claim, seen, vm)).flatten();
    let start = Some(Step::Write(Write::Start));
    match (target.power, vm.power) {
        // A correction that keeps failing must not keep the VM off.
        (Some(Power::Running), Power::Stopped) if seen.has_failed_to_correct => start,
        (Some(Power::Running), Power::Stopped) => correction.or(start),
        (Some(Power::Running), Power::Running) if may_restart => {
            correction.or((!target.pending(claim, vm).is_empty()).then_some(shut_down))
        }
        _ => correction,
    }
}
