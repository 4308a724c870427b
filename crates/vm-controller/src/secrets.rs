//! Holds on to the credentials that ProxmoxVMs name. They share one finalizer: a thousand of them
//! may name one Secret.

use std::{collections::HashSet, sync::Arc, time::Duration};

use capve_api::{ProxmoxVM, keys, site::SiteSpec};
use capve_controller::{Context, connection, credentials};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_site::Site;
use futures::{Stream, StreamExt, future::ready, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::reflector::ObjectRef;

const RETRY: Duration = Duration::from_secs(2);

fn finalizer(context: &Context) -> String {
    format!("{}vms{}", keys::CREDENTIALS_FINALIZER_PREFIX, context.scope.suffix())
}

fn named_by(vm: &ProxmoxVM) -> impl Iterator<Item = ObjectRef<Secret>> {
    let references = vm.spec.sites.iter().map(|entry| &entry.site.server_ref.secret_ref);
    references.map(|reference| credentials::target(vm.namespace_name(), reference))
}

/// The site that `spec` names, with its Secret held.
pub async fn connect(
    context: &Context,
    vm: &ProxmoxVM,
    spec: &SiteSpec,
) -> Result<Arc<Site>, ConditionDetail> {
    let secret =
        credentials::find(context, vm.namespace_name(), &spec.server_ref.secret_ref).await?;
    if credentials::hold_by(context, finalizer(context), None, &secret).await.is_err() {
        // VMs that are made together race for it, and the cache may not show the winner yet.
        for secret in secret.reread(&context.client).await?.iter() {
            credentials::hold_by(context, finalizer(context), None, secret).await?;
        }
    }
    let (first, fallbacks) = connection::connect_each(context, spec, &secret)?;
    Ok(first.or_fallback(fallbacks))
}

pub fn triggers(context: &Context) -> impl Stream<Item = ObjectRef<ProxmoxVM>> + Send + use<> {
    context.vms.concerned_by(&context.secrets, |change, vm| {
        named_by(vm).any(|named| named == ObjectRef::from_obj(&*change.object))
    })
}

/// Lets go of each Secret once no ProxmoxVM names it. It never ends.
pub async fn release_unused(context: &Context) {
    let of_vms = context.vms.changes().filter(|change| ready(change.touches(|vm| &vm.spec.sites)));
    let mut occasions =
        stream::select(of_vms.map(drop), context.secrets.changes().map(drop)).ready_chunks(1 << 16);
    while occasions.next().await.is_some() {
        while let Err(error) = sweep(context).await {
            tracing::debug!(%error, "cannot release a Secret; retrying");
            tokio::time::sleep(RETRY).await;
        }
    }
}

async fn sweep(context: &Context) -> kube::Result<()> {
    let finalizer = finalizer(context);
    let held = context.secrets.store.state_filter(|secret| secret.has_finalizer(&finalizer));
    let vms = context.vms.store.state();
    let named: HashSet<_> = vms.iter().flat_map(|vm| named_by(vm)).collect();
    for secret in held.iter().filter(|secret| !named.contains(&ObjectRef::from_obj(&***secret))) {
        secret.set_finalizer(&context.client, &finalizer, false).await?;
    }
    Ok(())
}
