//! Lets a ProxmoxVM go whose VM cannot be reached just now. Another ProxmoxVM, `abandoned-<UUID>`,
//! keeps the record and the way to the site, disposes of the VM once it can, and then goes too.

use std::sync::Arc;

use capve_api::{ProxmoxVM, conditions::Reason, keys, vm::ProxmoxVMSpec};
use capve_controller::{
    Context, Finding, Object,
    abandoned::{self, Abandoned},
    claim,
    cleanup::Cleanup,
    records, site_spec, translate,
};
use capve_vm::Claim;
use kube::ResourceExt;
use serde_json::json;

use crate::home;

const NAME_PREFIX: &str = "abandoned-";

/// Whether `object` stands for an abandoned VM. It makes none, whatever becomes of its record.
pub fn is_record_keeper(object: &ProxmoxVM) -> bool {
    let name = object.name_any();
    name.strip_prefix(NAME_PREFIX).is_some_and(|rest| uuid::Uuid::try_parse(rest).is_ok())
}

/// Makes the object that keeps the record. The finalizer may go only after this has succeeded.
/// `object` is as it is to be read.
pub async fn hand_over(context: &Arc<Context>, object: &ProxmoxVM) -> kube::Result<()> {
    let Ok(Some(claim)) = claim::stored(object) else {
        let text = "released with no claim, so nothing will destroy its VM if it has one";
        context.warn(object, &Finding::new(Reason::VMAbandoned, text)).await;
        return Ok(());
    };
    let reported = object.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let addresses = reported.flat_map(|text| text.parse()).collect();
    let record = Abandoned::new(claim, translate::vm::teardown(object), addresses);

    let mut spec = ProxmoxVMSpec::default();
    spec.sites = object.spec.sites.clone();
    let mut keeper = ProxmoxVM::new(&format!("{NAME_PREFIX}{}", record.claim.uuid), spec);
    keeper.metadata.namespace = object.namespace();
    keeper.finalizers_mut().push(keys::VM_FINALIZER.to_owned());
    keeper.annotations_mut().insert(record.key(), json!(record).to_string());
    if let Some(filter) = object.labels().get(keys::capi::WATCH_FILTER) {
        keeper.labels_mut().insert(keys::capi::WATCH_FILTER.to_owned(), filter.clone());
    }
    match object.api(&context.client).create(&Default::default(), &keeper).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => {
            // The object may have been restored and edited since that record was written.
            keeper = object.api(&context.client).get(&keeper.name_any()).await?;
            record.store(&context.client, &mut keeper, true).await?;
        }
        Err(kube::Error::Api(status)) if status.message.contains("is being terminated") => {
            let text = "released with no record, as its namespace is going; destroy its VM by hand";
            context.warn(object, &Finding::new(Reason::VMAbandoned, text)).await;
            return Ok(());
        }
        made => drop(made?),
    }
    abandoned::hold_at_once(context, &keeper, &record);
    let (vmid, name) = (record.claim.vmid, keeper.name_any());
    let text =
        format!("released; ProxmoxVM {name} deals with VM {vmid} as soon as that is possible");
    context.warn(object, &Finding::new(Reason::VMAbandoned, text)).await;
    Ok(())
}

/// Works on the record that `keeper` has, and deletes it once there is none. Until then it returns
/// what is left.
pub async fn advance(
    context: &Context,
    keeper: &mut ProxmoxVM,
    cleanup: &mut Cleanup,
) -> kube::Result<Option<Finding>> {
    records::restore(&context.client, keeper).await?;
    let mut site = None;
    if let Some(record) = abandoned::enter(context, keeper).first() {
        if !keeper.is_deleting() {
            *keeper = keeper.set_finalizer(&context.client, keys::VM_FINALIZER, true).await?;
        }
        match home::of_claim(context, keeper, &record.claim).await {
            Ok(home) => site = Some((home.site, site_spec::concurrency(&home.entry.site))),
            Err(finding) => return Ok(Some(finding)),
        }
    }
    let (left, _) = cleanup.advance(context, keeper, |_: &Claim| site.clone()).await?;
    if left.is_none() {
        keeper.api(&context.client).delete(&keeper.name_any(), &Default::default()).await?;
        if let Some(going) = keeper.reread(&context.client).await?
            && abandoned::read(&going).is_empty()
        {
            going.set_finalizer(&context.client, keys::VM_FINALIZER, false).await?;
        }
    }
    Ok(left)
}
