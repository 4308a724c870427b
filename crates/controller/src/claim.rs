//! Keeps the claim on its owner, in an annotation that moves and restores with it.

use capve_api::{ProxmoxMachine, keys};
use capve_site::KeeperError;
use capve_vm::{Claim, Owner, Record, provider_id, uuid_of_provider_id};
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::{Finding, Object, objects::is_outdated};

pub fn owner<K: Object>(object: &K) -> Owner {
    Owner {
        kind: K::kind(&()).into(),
        namespace: object.namespace_name().to_owned(),
        name: object.name_any(),
    }
}

/// A claim counts only on the object that made it.
pub fn stored(object: &impl Object) -> Result<Option<Claim>, Finding> {
    let claim = object.annotations().get(keys::CLAIM).map(|json| json.parse::<Claim>()).transpose();
    let claim = claim
        .map_err(|problem| Finding::invalid(&format!("annotation {}", keys::CLAIM), problem))?;
    Ok(claim.filter(|claim| claim.owner == owner(object)))
}

/// A machine's claim counts only beside the provider ID that was set with it.
pub fn of_machine(machine: &ProxmoxMachine) -> Result<Record, Finding> {
    let Some(provider_id) = &machine.spec.provider_id else { return Ok(Record::Nothing) };
    let uuid = uuid_of_provider_id(provider_id)
        .map_err(|problem| Finding::invalid("spec.providerID", problem))?;
    let own = stored(machine)?.filter(|claim| claim.uuid == uuid);
    Ok(own.map_or(Record::Uuid(uuid), |claim| Record::Claim(claim.into())))
}

/// Sets the claim, the finalizer and the provider ID in one patch, if the object is still as it was read.
pub async fn write<K: Object>(
    client: &Client,
    object: &K,
    lacks_provider_id: bool,
    finalizer: &str,
    claim: &Claim,
) -> kube::Result<K> {
    let mut patch = json!({"metadata": {"annotations": {keys::CLAIM: claim.to_string()}}});
    if !object.has_finalizer(finalizer) {
        patch["metadata"]["finalizers"] = json!(object.finalizers_with(finalizer, true));
    }
    if lacks_provider_id {
        patch["spec"] = json!({"providerID": provider_id(claim.uuid)});
    }
    object.patch_unchanged(client, patch).await
}

/// A failure to record a claim.
pub fn keeper_error(error: kube::Error) -> KeeperError {
    match is_outdated(&error) {
        true => KeeperError::Stale,
        false => KeeperError::Failed(format!(
            "cannot record the claim: {}",
            Finding::from(error).message
        )),
    }
}
