//! Lets a machine go whose VM cannot be destroyed just now, and leaves that to its ProxmoxCluster.

use capve_api::{
    ProxmoxCluster, ProxmoxMachine,
    conditions::{ConditionType, Reason},
    keys,
};
use capve_controller::{Conditions, Context, Finding, Object, abandoned::Abandoned, claim};
use capve_vm::Record;
use jiff::SignedDuration;
use kube::ResourceExt;

use crate::{guest, translate};

/// Whether a machine whose pass ended in `fault` is to be abandoned.
pub fn is_due(object: &ProxmoxMachine, cluster: &ProxmoxCluster, fault: &Finding) -> bool {
    let Some(deleted) = &object.metadata.deletion_timestamp else { return false };
    let patience =
        cluster.spec.abandon_after.as_ref().and_then(|text| text.parse::<SignedDuration>().ok());
    // With the site itself answering, it is the VM's node that does not.
    let ready = cluster
        .status
        .as_ref()
        .and_then(|status| Conditions::find(&status.conditions, ConditionType::Ready));
    let node_is_dead = fault.reason == Reason::ProxmoxUnreachable
        && ready.is_some_and(|ready| ready.status == "True");
    object.annotations().get(keys::ABANDON).is_some_and(|value| value == "true")
        || (node_is_dead
            && patience
                .is_some_and(|patience| Conditions::now().0.duration_since(deleted.0) >= patience))
}

/// Writes the record. The machine's finalizer may go only after this has succeeded.
pub async fn hand_over(
    context: &Context,
    object: &ProxmoxMachine,
    cluster: &ProxmoxCluster,
) -> kube::Result<()> {
    let Ok(Record::Claim(claim)) = claim::read(object, object.spec.provider_id.as_deref()) else {
        let text = "released with no claim, so nothing will destroy its VM if it has one";
        context.warn(object, &Finding::new(Reason::VMAbandoned, text)).await;
        return Ok(());
    };
    let mut addresses: Vec<_> = translate::network(&object.spec)
        .unwrap_or_default()
        .static_addresses()
        .chain(guest::reported_addresses(object))
        .collect();
    addresses.sort();
    addresses.dedup();
    let teardown = translate::teardown(object);
    let record = Abandoned {
        claim: *claim,
        addresses,
        lift_protection: teardown.lift_protection,
        destroy_attached_disks: teardown.destroy_attached_disks,
    };
    let current = cluster.api(&context.client).get(&cluster.name_any()).await?;
    record.store(&context.client, &current, true).await?;
    let text = format!(
        "released {}; its VM {} is destroyed as soon as that is possible",
        object.name_any(),
        record.claim.vmid
    );
    context.warn(&current, &Finding::new(Reason::VMAbandoned, text)).await;
    Ok(())
}
