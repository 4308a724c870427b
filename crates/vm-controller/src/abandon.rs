//! Lets a ProxmoxVM go whose VM cannot be reached just now. Another ProxmoxVM, `abandoned-<UUID>`,
//! keeps the record and the way to the site, disposes of the VM once it can, and then goes too.

use std::sync::Arc;

use capve_api::{ProxmoxVM, conditions::Reason, keys, vm::ProxmoxVMSpec};
use capve_controller::{
    Context,
    abandoned::{self, Abandoned},
    claim,
    cleanup::Cleanup,
    ipam, records,
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::CommonSpec;
use capve_vm::{Claim, Disposal};
use kube::ResourceExt;
use serde_json::json;

use crate::site_selection;

const NAME_PREFIX: &str = "abandoned-";

/// Whether `object` stands for an abandoned VM. It makes none, whatever becomes of its record.
pub fn is_abandonment_record(object: &ProxmoxVM) -> bool {
    let name = object.name_any();
    name.strip_prefix(NAME_PREFIX).is_some_and(|rest| uuid::Uuid::try_parse(rest).is_ok())
}

/// Makes the object that keeps the record. The finalizer may go only after this has succeeded.
/// `object` is as it is to be read.
pub async fn hand_over(context: &Arc<Context>, object: &ProxmoxVM) -> kube::Result<()> {
    let Ok(Some(claim)) = claim::stored(object) else {
        let text = "released with no claim, so nothing will destroy its VM if it has one";
        context.warn(object, &ConditionDetail::new(Reason::VMAbandoned, text)).await;
        return Ok(());
    };
    let reported = object.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let addresses = reported.flat_map(|text| text.parse()).collect();
    let record = Abandoned::new(claim, capve_spec::vm::teardown(object), addresses);

    let mut spec = ProxmoxVMSpec::default();
    spec.sites = object.spec.sites.clone();
    let mut record_owner = ProxmoxVM::new(&format!("{NAME_PREFIX}{}", record.claim.uuid), spec);
    record_owner.metadata.namespace = object.namespace();
    record_owner.finalizers_mut().push(keys::VM_FINALIZER.to_owned());
    record_owner.annotations_mut().insert(record.key(), json!(record).to_string());
    if let Some(filter) = object.labels().get(keys::capi::WATCH_FILTER) {
        record_owner.labels_mut().insert(keys::capi::WATCH_FILTER.to_owned(), filter.clone());
    }
    match object.api(&context.client).create(&Default::default(), &record_owner).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            // The object may have been restored and edited since that record was written.
            record_owner = object.api(&context.client).get(&record_owner.name_any()).await?;
            record.store(&context.client, &mut record_owner, true).await?;
        }
        Err(kube::Error::Api(status)) if status.message.contains("is being terminated") => {
            let text = "released with no record, as its namespace is going; destroy its VM by hand";
            context.warn(object, &ConditionDetail::new(Reason::VMAbandoned, text)).await;
            return Ok(());
        }
        made => record_owner = made?,
    }
    abandoned::hold_at_once(context, &record_owner, &record);
    let requests = CommonSpec::of_vm(&object.spec).address_requests();
    let heir = (record.disposal != Disposal::Retain).then_some(&record_owner);
    ipam::hand_over(context, object, &requests, heir, &record.claim.uuid.to_string()).await?;
    let vmid = record.claim.vmid;
    let name = record_owner.name_any();
    let text =
        format!("released; ProxmoxVM {name} deals with VM {vmid} as soon as that is possible");
    context.warn(object, &ConditionDetail::new(Reason::VMAbandoned, text)).await;
    Ok(())
}

/// Works on the record that `record_owner` has, and deletes it once there is none. Until then it returns
/// what is left.
pub async fn advance(
    context: &Context,
    record_owner: &mut ProxmoxVM,
    cleanup: &mut Cleanup,
) -> kube::Result<Option<ConditionDetail>> {
    records::restore(&context.client, record_owner).await?;
    let mut site = None;
    if let Some(record) = abandoned::enter(context, record_owner).first() {
        if !record_owner.is_deleting() {
            *record_owner =
                record_owner.set_finalizer(&context.client, keys::VM_FINALIZER, true).await?;
        }
        match site_selection::of_claim(context, record_owner, &record.claim).await {
            Ok(selected) => site = Some((selected.site, selected.entry.site.clone())),
            Err(detail) => return Ok(Some(detail)),
        }
    }
    let (left, _) = cleanup.advance(context, record_owner, |_: &Claim| site.clone()).await?;
    if left.is_none() {
        ipam::release(context, record_owner, &[]).await?;
        record_owner
            .api(&context.client)
            .delete(&record_owner.name_any(), &Default::default())
            .await?;
        if let Some(going) = record_owner.reread(&context.client).await?
            && abandoned::read(&going).is_empty()
        {
            going.set_finalizer(&context.client, keys::VM_FINALIZER, false).await?;
        }
    }
    Ok(left)
}
