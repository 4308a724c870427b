//! Keeps the claim on its owner in two places, which are not lost together. A move or a restore
//! drops the status, and `kubectl replace` drops the annotation.

use capve_api::{ProxmoxMachine, ProxmoxVM, keys, site::SiteSpec};
use capve_diagnosis::ConditionDetail;
use capve_driver::{OwnerError, Report};
use capve_runtime::{Object, is_outdated};
use capve_vm::{
    Binding, Claim, ClaimError, Desired, ExistingVm, Goal, Owner, Stage, provider_id, uuid_for,
    uuid_of_provider_id,
};
use kube::ResourceExt;
use serde_json::json;
use uuid::Uuid;

use crate::{Context, identity};

/// A kind of object that owns a VM.
pub trait OwnerKind: Object {
    const FINALIZER: &str;

    fn claim_in_status(&self) -> Option<&str>;

    /// The UUID of the VM that the spec names.
    fn uuid_in_spec(&self) -> Option<Uuid>;

    /// Whether the provider ID is yet to be written with the claim.
    fn lacks_provider_id(&self) -> bool;

    /// Whether `claim` is for the VM that the spec names.
    fn agrees_with(&self, claim: &Claim) -> bool;

    /// Fills in what a claim in an older format could not hold.
    fn upgrade(&self, _claim: &mut Claim) {}
}

impl OwnerKind for ProxmoxMachine {
    const FINALIZER: &str = keys::MACHINE_FINALIZER;

    fn claim_in_status(&self) -> Option<&str> {
        self.status.as_ref()?.claim.as_deref()
    }

    fn uuid_in_spec(&self) -> Option<Uuid> {
        uuid_of_provider_id(self.spec.provider_id.as_deref()?).ok()
    }

    fn lacks_provider_id(&self) -> bool {
        self.spec.provider_id.is_none()
    }

    fn agrees_with(&self, claim: &Claim) -> bool {
        self.uuid_in_spec() == Some(claim.uuid)
    }
}

impl OwnerKind for ProxmoxVM {
    const FINALIZER: &str = keys::VM_FINALIZER;

    fn claim_in_status(&self) -> Option<&str> {
        self.status.as_ref()?.claim.as_deref()
    }

    fn uuid_in_spec(&self) -> Option<Uuid> {
        None
    }

    fn lacks_provider_id(&self) -> bool {
        false
    }

    fn agrees_with(&self, _: &Claim) -> bool {
        true
    }

    fn upgrade(&self, claim: &mut Claim) {
        if self.spec.adopt.is_some() {
            claim.adopted = true;
            claim.stage = Stage::Started;
        }
        // With no status the object has been restored or moved, and some other UID was the holder.
        let has_seen_vm = self.status.as_ref().is_some_and(|status| status.vm_id.is_some());
        claim.holder = Some(self.uid().filter(|_| has_seen_vm).unwrap_or_default());
    }
}

pub fn owner<K: Object>(object: &K) -> Owner {
    Owner {
        kind: K::kind(&()).into(),
        namespace: object.namespace_name().to_owned(),
        name: object.name_any(),
    }
}

fn in_status(object: &impl OwnerKind) -> Option<Claim> {
    let copy: Claim = object.claim_in_status()?.parse().ok()?;
    (copy.owner == owner(object)).then_some(copy)
}

/// The newer of the object's two copies. A claim counts only on the object that made it.
pub fn stored(object: &impl OwnerKind) -> Result<Option<Claim>, ConditionDetail> {
    let parsed = object.annotations().get(keys::CLAIM).map(|json| json.parse::<Claim>());
    let copy = in_status(object);
    let annotated = match parsed.transpose() {
        Ok(claim) => claim.filter(|it| it.owner == owner(object) && object.agrees_with(it)),
        Err(ClaimError::Damaged(_)) if copy.is_some() => None,
        Err(problem) => {
            return Err(ConditionDetail::invalid(&format!("annotation {}", keys::CLAIM), problem));
        }
    };
    // A manifest can bring any annotation along, but only the controller writes the status.
    Ok(match (annotated, copy) {
        (Some(claim), Some(copy)) if claim.uuid != copy.uuid || claim.revision < copy.revision => {
            Some(copy)
        }
        (annotated, copy) => annotated.or(copy),
    })
}

/// The UUID of the object's VM, by its claim or else by its spec.
pub fn uuid(object: &impl OwnerKind) -> Option<Uuid> {
    stored(object).ok().flatten().map(|claim| claim.uuid).or(object.uuid_in_spec())
}

pub fn of_machine(machine: &ProxmoxMachine) -> Result<Binding, ConditionDetail> {
    let uuid = machine.spec.provider_id.as_deref().map(uuid_of_provider_id).transpose();
    let uuid = uuid.map_err(|problem| ConditionDetail::invalid("spec.providerID", problem))?;
    Ok(match (stored(machine)?, uuid) {
        (Some(claim), _) => Binding::Claim(claim.into()),
        (None, Some(uuid)) => Binding::Uuid(uuid),
        (None, None) => Binding::Nothing,
    })
}

/// What the user wants done about a VM that is not proven to be the object's.
pub fn existing_vm(object: &impl Object) -> Result<ExistingVm, ConditionDetail> {
    let Some(value) = object.annotations().get(keys::EXISTING_VM) else {
        return Ok(ExistingVm::Wait);
    };
    match value.to_lowercase().replace([' ', '-', '_'], "").as_str() {
        "takeover" => Ok(ExistingVm::TakeOver),
        "ignore" => Ok(ExistingVm::Ignore),
        _ if value.is_empty() || object.is_deleting() => Ok(ExistingVm::Wait),
        _ => Err(ConditionDetail::invalid(
            &format!("annotation {}", keys::EXISTING_VM),
            "it must be take-over or ignore",
        )),
    }
}

/// What `object` asks of the driver on `site`, as far as that is the same for every kind.
pub fn desired(
    context: &Context,
    object: &impl Object,
    site: &SiteSpec,
    binding: Binding,
    mut goal: Goal,
) -> Result<Desired, ConditionDetail> {
    let uid = object.uid().unwrap_or_default();
    let order = context.migrations.of(&owner(object));
    if let (Goal::Maintain { ha: Some(ha), .. }, Some(order)) = (&mut goal, &order) {
        ha.moving_to = Some(order.migration.to.clone());
    }
    let migration = order.filter(|order| order.may_send).map(|order| order.migration);
    let installation = &context.scope.installation;
    let own_uuid = uuid_for(installation, &uid);
    let want = Desired {
        existing_vm: existing_vm(object)?,
        migration,
        concurrency: capve_spec::site::concurrency(site),
        ..Desired::new(owner(object), uid, installation, binding, goal)
    };
    identity::restrict(context, site, Some(own_uuid), want)
}

/// Removes a request to take a VM over, once the object has its VM. Left in place, it would take
/// the VM from whoever is given it next.
pub async fn finish_take_over<K: Object>(
    context: &Context,
    object: &mut K,
    report: &Report,
) -> kube::Result<()> {
    if report.vm.is_some() && existing_vm(object) == Ok(ExistingVm::TakeOver) {
        let patch = json!({"metadata": {"annotations": {keys::EXISTING_VM: null}}});
        *object = object.patch_unchanged(&context.client, patch).await?;
    }
    Ok(())
}

/// Puts back the finalizer and either copy of the claim, and brings an older claim up to date.
/// Every reconcile begins with this, whatever else is wrong with the object.
pub async fn restore<K: OwnerKind>(context: &Context, object: &mut K) -> kube::Result<()> {
    let mut claim = match stored(object) {
        Ok(Some(claim)) => claim,
        Ok(None) if object.uuid_in_spec().is_none() => return Ok(()),
        _ if object.is_deleting() => return Ok(()),
        _ => {
            *object = object.set_finalizer(&context.client, K::FINALIZER, true).await?;
            return Ok(());
        }
    };
    if claim.installation.is_empty() {
        claim.installation = context.scope.installation.clone();
        object.upgrade(&mut claim);
    }
    write_annotation(context, object, &claim).await?;
    write_status(context, object, &claim).await
}

/// Stores a changed claim, if the object is still as it was read.
pub async fn write<K: OwnerKind>(
    context: &Context,
    object: &mut K,
    claim: &Claim,
) -> Result<(), OwnerError> {
    write_annotation(context, object, claim).await.map_err(owner_error)?;
    write_status(context, object, claim).await.map_err(owner_error)
}

/// Sets the claim, the finalizer and the provider ID in one patch, unless they are as they should be.
pub async fn write_annotation<K: OwnerKind>(
    context: &Context,
    object: &mut K,
    claim: &Claim,
) -> kube::Result<()> {
    let text = claim.to_string();
    let mut patch = json!({});
    if object.annotations().get(keys::CLAIM) != Some(&text) {
        patch["metadata"]["annotations"] = json!({keys::CLAIM: text});
    }
    if !object.has_finalizer(K::FINALIZER) && !object.is_deleting() {
        patch["metadata"]["finalizers"] = json!(object.finalizers_with(K::FINALIZER, true));
    }
    if object.lacks_provider_id() {
        patch["spec"] = json!({"providerID": provider_id(claim.uuid)});
    }
    if patch != json!({}) {
        *object = object.patch_unchanged(&context.client, patch).await?;
    }
    Ok(())
}

async fn write_status<K: OwnerKind>(
    context: &Context,
    object: &mut K,
    claim: &Claim,
) -> kube::Result<()> {
    if !in_status(object).is_some_and(|copy| claim.is_covered_by(&copy)) {
        let status = json!({"claim": claim.to_string()});
        *object = object.patch_status_unchanged(&context.client, status).await?;
    }
    Ok(())
}

/// The copy to put in a status that is about to be written anyway.
pub fn for_status(object: &impl OwnerKind) -> Option<String> {
    match stored(object) {
        Ok(Some(claim)) => Some(claim.to_string()),
        _ => object.claim_in_status().map(String::from),
    }
}

/// A failure to record a claim.
pub fn owner_error(error: kube::Error) -> OwnerError {
    match is_outdated(&error) {
        true => OwnerError::Conflict,
        false => OwnerError::Failed(format!(
            "cannot record the claim: {}",
            ConditionDetail::from(error).message
        )),
    }
}
