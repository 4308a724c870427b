//! Lets a machine go whose VM cannot be destroyed just now, and leaves that to its ProxmoxCluster.

use std::sync::Arc;

use capve_api::{ProxmoxCluster, ProxmoxMachine, conditions::Reason};
use capve_controller::{
    Context,
    abandoned::{self, Abandoned},
    claim, ipam,
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::CommonSpec;
use capve_vm::Binding;
use kube::ResourceExt;

use crate::addresses;

/// Writes the record, and passes the addresses on. The machine's finalizer may go only after this has succeeded.
pub async fn hand_over(
    context: &Arc<Context>,
    object: &ProxmoxMachine,
    cluster: &ProxmoxCluster,
) -> kube::Result<()> {
    let Ok(Binding::Claim(claim)) = claim::of_machine(object) else {
        let text = "released with no claim, so nothing will destroy its VM if it has one";
        context.warn(object, &ConditionDetail::new(Reason::VMAbandoned, text)).await;
        return Ok(());
    };
    let given =
        CommonSpec::of_machine(&object.spec).network(&Default::default()).unwrap_or_default();
    let addresses = given.static_addresses().chain(addresses::reported(object)).collect();
    let teardown = capve_spec::machine::teardown(object, context.instance_type(object).as_deref());
    let record = Abandoned::new(*claim, teardown, addresses);
    let mut current = cluster.api(&context.client).get(&cluster.name_any()).await?;
    record.store(&context.client, &mut current, true).await?;
    abandoned::hold_at_once(context, &current, &record);
    let address_requests = CommonSpec::of_machine(&object.spec).address_requests();
    let uuid = record.claim.uuid.to_string();
    ipam::hand_over(context, object, &address_requests, Some(&current), &uuid).await?;
    let text = format!(
        "released {}; its VM {} is destroyed as soon as that is possible",
        object.name_any(),
        record.claim.vmid
    );
    context.warn(&current, &ConditionDetail::new(Reason::VMAbandoned, text)).await;
    Ok(())
}
