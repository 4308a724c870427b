//! The steps for an owner that has no claim.

use capve_proxmox::Power;

use super::{keep_off, needs_root};
use crate::{
    Base, Claim, CloneMark, Desired, Goal, Identity, Observed, Obstacle, Owner, Record, Stage,
    Step, Vm,
};

/// Adopts the VM that a search found, or starts afresh if there never was one.
pub fn without_claim(want: &Desired, seen: &Observed) -> Step {
    if let Record::Adoptee { name, .. } = &want.record
        && let Some(step) = refusal(want, seen, name)
    {
        return step;
    }
    let is_asked_for = matches!(want.record, Record::Adoptee { .. });
    let found = seen.vm.as_ref().and_then(|vm| Some((vm, Identity::uuid_of(&vm.config)?))).filter(
        |(vm, uuid)| match want.record {
            Record::Uuid(recorded) => *uuid == recorded,
            _ => is_asked_for || want.owner.is_stamped_on(&vm.config),
        },
    );
    let Some((vm, uuid)) = found else {
        return match (&want.goal, &want.record) {
            _ if !seen.standing.quorate => Step::Blocked(Obstacle::NoQuorum),
            (Goal::Delete(_), _) => Step::Release,
            (Goal::Provision(blueprint), Record::Nothing) => {
                needs_root(blueprint, seen).unwrap_or(Step::Place)
            }
            _ => Step::Blocked(Obstacle::Missing),
        };
    };

    if !seen.lookalikes.is_empty() {
        return Step::Blocked(Obstacle::Ambiguous([&[vm.vmid], &seen.lookalikes[..]].concat()));
    }
    match Identity::of(&vm.config, &want.owner, uuid) {
        Identity::OwnedBy(owner) => return keep_off(want, vm, owner),
        Identity::Ours { stamped }
            if stamped || is_asked_for || vm.config.get("name") == Some(&want.owner.name) => {}
        _ => {
            return keep_off(
                want,
                vm,
                format!("whoever named it {}", vm.config.get("name").unwrap_or("nothing")),
            );
        }
    }
    let mut claim = Claim {
        owner: want.owner.clone(),
        uuid,
        site: seen.standing.site,
        node: vm.node.clone(),
        vmid: vm.vmid,
        stage: Stage::Started,
        storages: None,
        seed: None,
        disk_bytes: None,
        domain: want.domain.clone(),
        enrolled: want.may_be_enrolled,
        managed: want.target.as_ref().map(|_| Default::default()),
        revision: 0,
        adopted: is_asked_for,
    };
    claim.seed = claim.seed_found_in(&vm.config, want.seed_removable);
    // With no provider ID, nothing says that it ever ran.
    let is_past_set_up =
        want.target.as_ref().is_some_and(|it| !it.corrects || vm.power != Power::Stopped);
    if claim.seed.is_some() && want.record == Record::Nothing && !is_past_set_up {
        claim.stage = Stage::Born;
    }
    if CloneMark::on(&vm.config).is_some() {
        claim.stage = Stage::Claimed;
    }
    Step::Record(claim.into())
}

/// Why the VM that the owner has asked for by VMID and `name` is not to be its own.
fn refusal(want: &Desired, seen: &Observed, name: &str) -> Option<Step> {
    let refuse = |why: String| Some(Step::Blocked(Obstacle::NotAdoptable(why)));
    let stamp = seen.vm.as_ref().and_then(|vm| Owner::stamped_on(&vm.config));
    match (&seen.vm, stamp.or(seen.claimant.as_deref())) {
        _ if stamp == Some(&want.owner.to_string()) => None,
        _ if matches!(want.goal, Goal::Delete(_)) => Some(Step::Release),
        (None, _) => refuse("the credentials see no VM with that VMID; correct adopt.vmID".into()),
        (Some(Vm { config, .. }), None) => match config.get("name") {
            found if found != Some(name) => refuse(format!(
                "it is named {}, not {name}; correct adopt",
                found.unwrap_or("nothing")
            )),
            _ if config.is_set("template") || Base::stamped_on(config).is_some() => {
                refuse("it is a template; name it in image.template instead".into())
            }
            _ if config.uuid().is_none() => {
                refuse("it has no SMBIOS UUID to be known by; give it one in its options".into())
            }
            _ => None,
        },
        (Some(_), Some(owner)) => {
            refuse(format!("it belongs to {owner}; delete that with the policy Retain"))
        }
    }
}
