//! One pass over a ProxmoxCluster.

use std::{iter::once, sync::Arc, time::Duration};

use capve_api::{ProxmoxCluster, ProxmoxMachine, capi::Cluster, conditions::Reason, keys};
use capve_controller::{
    Context, Finding, Object, abandoned, credentials, ipam, is_paused, owner_name, site_spec,
};
use capve_preflight::{Check, Status, check_version};
use capve_proxmox::Version;
use capve_site::Site;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, api::ListParams, runtime::controller::Action};

use crate::{
    Clusters, checks,
    endpoint::{self, Endpoint},
    status::{self, Findings},
    storage,
};

const RECHECK_HEALTHY: Duration = Duration::from_secs(60);
const RECHECK_FAULTY: Duration = Duration::from_secs(10);

#[tracing::instrument(name = "ProxmoxCluster", level = "error", skip_all, fields(namespace = cached.metadata.namespace, object = cached.metadata.name))]
pub async fn reconcile(
    cached: Arc<ProxmoxCluster>,
    clusters: Arc<Clusters>,
) -> kube::Result<Action> {
    let context = &*clusters.context;
    let Some(mut object) = cached.reread(&context.client).await? else {
        return Ok(Action::await_change());
    };
    let managed_elsewhere = [object.annotations(), object.labels()]
        .iter()
        .any(|keys| keys.contains_key(keys::capi::MANAGED_BY));
    if managed_elsewhere || object.is_moving() {
        return Ok(Action::await_change());
    }

    let cluster_name = owner_name::<Cluster>(&object).map(String::from);
    let cluster =
        cluster_name.as_ref().and_then(|name| context.clusters.get(object.namespace_name(), name));
    if is_paused(&object, cluster.as_deref()) {
        return status::report(context, &object, None).await.map(|_| Action::await_change());
    }

    let is_unused = object.is_deleting()
        && abandoned::read(&object).is_empty()
        && count_machines(context, &object, cluster_name.as_ref()).await? == 0;
    if is_unused && !storage::has_records(&object) {
        return release(context, &object).await;
    }

    let (connected, endpoint) = match cluster {
        Some(cluster) => {
            let connected = take_on(context, &mut object, &cluster).await?;
            (connected, endpoint::fill(context, &mut object).await?)
        }
        None => {
            let message = "waiting for a Cluster whose infrastructureRef names this object";
            (Err(Finding::new(Reason::WaitingForOwner, message)), Endpoint::NotFromPool)
        }
    };
    let site = connected.as_ref().map(|(site, _)| site).map_err(Finding::clone);
    let tracker = clusters.tracker(&object);
    let mut tracker = tracker.lock().await;
    let mut in_the_way = None;
    if is_unused {
        in_the_way = storage::remove_all(
            context,
            &mut object,
            site.clone().map(|site| &**site),
            &mut tracker.storage_hindered_since,
        )
        .await?;
        if in_the_way.is_none() {
            return release(context, &object).await;
        }
    }

    let (abandoned, retry_after) = tracker.cleanup.advance(context, &mut object, site.ok()).await?;
    ipam::release_unheld(context, &object).await?;
    let checks = match &connected {
        Ok((site, version)) => {
            let no_storage = tracker.storage.ensure(context, &mut object, site).await?;
            let machines = context.proxmox_machines.store.state_filter(|machine| {
                machine.namespace_name() == object.namespace_name()
                    && machine.labels().get(keys::capi::CLUSTER_NAME) == cluster_name.as_ref()
            });
            if !object.is_deleting() {
                tracker.images.advance(context, &mut object, &machines, site).await?;
            }
            let checks = checks::run(context, &object, machines, site, version).await;
            checks.map(|checks| no_storage.into_iter().chain(checks).collect())
        }
        Err(finding) => Err(finding.clone()),
    };

    let version = match connected {
        _ if object.is_deleting() => Err(in_the_way.unwrap_or(Finding::new(
            Reason::Deleting,
            "waiting for its ProxmoxMachines and abandoned VMs to go",
        ))),
        connected => connected.map(|(_, version)| version),
    };
    let healthy =
        status::report(context, &object, Some(Findings { version, checks, abandoned, endpoint }))
            .await?;
    let recheck = if healthy { RECHECK_HEALTHY } else { RECHECK_FAULTY };
    Ok(Action::requeue(retry_after.map_or(recheck, |retry_after| retry_after.min(recheck))))
}

/// Sets the finalizer, holds the credentials, and connects with them.
async fn take_on(
    context: &Context,
    object: &mut ProxmoxCluster,
    cluster: &Cluster,
) -> kube::Result<Result<(Arc<Site>, Version), Finding>> {
    let reference = &object.spec.site.server_ref.secret_ref;
    let target = credentials::target(object.namespace_name(), reference);
    let secret = match credentials::find(context, object.namespace_name(), reference).await {
        Ok(secret) => secret,
        Err(finding) => return Ok(Err(finding)),
    };
    if !object.is_deleting() {
        *object = object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, true).await?;
    }
    credentials::hold(context, object, &cluster.name_any(), &secret).await?;
    credentials::release(context, object, Some(&target)).await?;
    Ok(connect(context, object, &secret).await)
}

/// Lets a cluster go that was read before its machines were found to be gone.
async fn release(context: &Context, object: &ProxmoxCluster) -> kube::Result<Action> {
    // A machine writes its record before it goes, so only a read after the count can rule one out.
    let now = object.reread(&context.client).await?;
    if now.is_none_or(|now| now.resource_version() != object.resource_version()) {
        return Ok(Action::requeue(Duration::from_secs(1)));
    }
    let target =
        credentials::target(object.namespace_name(), &object.spec.site.server_ref.secret_ref);
    ipam::release(context, object, endpoint::wish(object).as_slice()).await?;
    credentials::release(context, object, Some(&target)).await?;
    credentials::release_one(context, object, &target).await?;
    object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, false).await?;
    Ok(Action::await_change())
}

/// Tries the endpoint that is the best bet, and then each in turn. If none answers, the finding is
/// always the first one's, so that it does not change from pass to pass.
async fn connect(
    context: &Context,
    object: &ProxmoxCluster,
    secret: &Secret,
) -> Result<(Arc<Site>, Version), Finding> {
    let (first, fallbacks) = site_spec::connect_each(context, &object.spec.site, secret)?;
    let best = first.clone().or_fallback(fallbacks.clone());
    let (mut result, others) =
        (ask_version(best.clone()).await, once(first.clone()).chain(fallbacks));
    for site in others.filter(|site| !Arc::ptr_eq(site, &best)) {
        if result.is_ok() {
            break;
        }
        let is_first = Arc::ptr_eq(&site, &first);
        let next = ask_version(site).await;
        if next.is_ok() || is_first {
            result = next;
        }
    }
    result
}

async fn ask_version(site: Arc<Site>) -> Result<(Arc<Site>, Version), Finding> {
    let version = site.version().await.map_err(|error| Finding::from(&error))?;
    Check::finding([&check_version(&version)], Status::Failed).map_or(Ok((site, version)), Err)
}

/// Asks the API server: the cache leaves out machines that another manager handles.
async fn count_machines(
    context: &Context,
    object: &ProxmoxCluster,
    cluster_name: Option<&String>,
) -> kube::Result<usize> {
    // Deleting a Cluster without its dependents strips the owner, and leaves the label.
    let Some(name) = cluster_name.or(object.labels().get(keys::capi::CLUSTER_NAME)) else {
        return Ok(0);
    };
    let machines =
        Api::<ProxmoxMachine>::namespaced(context.client.clone(), object.namespace_name());
    let of_cluster = ListParams::default().labels(&format!("{}={name}", keys::capi::CLUSTER_NAME));
    Ok(machines.list_metadata(&of_cluster).await?.items.len())
}
