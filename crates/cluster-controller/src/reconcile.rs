//! One reconcile of a ProxmoxCluster.

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxCluster, ProxmoxMachine, capi::Cluster, conditions::Reason, keys};
use capve_controller::{
    Context, abandoned,
    images::{self, ImageCollector},
    ipam, progress, records,
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Object, is_paused};
use capve_site::Site;
use capve_spec::fields::owner_name;
use capve_vm::Claim;
use kube::{Api, ResourceExt, api::ListParams, runtime::controller::Action};

use crate::{
    Clusters, ObjectState, checks,
    connections::DomainConnections,
    domains,
    endpoint::{self, Endpoint},
    status::{self, CheckResults},
    storage,
};

const RECHECK_HEALTHY: Duration = Duration::from_secs(60);
const RECHECK_FAULTY: Duration = Duration::from_secs(10);

pub async fn reconcile(
    cached: Arc<ProxmoxCluster>,
    clusters: Arc<Clusters>,
) -> kube::Result<Action> {
    clusters.context.measure(&*cached, reconcile_object(&cached, &clusters)).await
}

#[tracing::instrument(name = "ProxmoxCluster", level = "error", skip_all, fields(namespace = cached.metadata.namespace, object = cached.metadata.name))]
async fn reconcile_object(cached: &ProxmoxCluster, clusters: &Clusters) -> kube::Result<Action> {
    let context = &*clusters.context;
    let Some(mut object) = cached.reread(&context.client).await? else {
        return Ok(Action::await_change());
    };
    let managed_elsewhere = [object.annotations(), object.labels()]
        .iter()
        .any(|keys| keys.contains_key(keys::capi::MANAGED_BY));
    let cluster_name = owner_name::<Cluster>(&object).map(String::from);
    let cluster =
        cluster_name.as_ref().and_then(|name| context.clusters.get(object.namespace_name(), name));
    let is_left_alone = managed_elsewhere || object.is_moving();
    let is_paused = is_paused(&object, cluster.as_deref());
    let mut state = clusters.states.lock(&object, ObjectState::new).await;
    let workload = cluster.as_deref().filter(|_| !(is_left_alone || is_paused));
    state.nodes.follow(&clusters.context, &object, workload);
    if is_left_alone {
        return Ok(Action::await_change());
    }
    restore(context, &mut object).await?;
    if is_paused {
        return status::report(context, &object, None).await.map(|_| Action::await_change());
    }

    let is_unused = object.is_deleting()
        && abandoned::read(&object).is_empty()
        && count_machines(context, &object, cluster_name.as_ref()).await? == 0;
    if is_unused && !storage::has_records(&object) {
        return release(context, &object).await;
    }

    let (connections, endpoint) = match cluster {
        Some(cluster) => {
            let connections =
                DomainConnections::open(context, &mut object, &cluster.name_any()).await?;
            (connections, endpoint::fill(context, &mut object).await?)
        }
        None => {
            let message = "waiting for a Cluster whose infrastructureRef names this object";
            let waiting = ConditionDetail::new(Reason::WaitingForOwner, message);
            (DomainConnections::held(&object, waiting), Endpoint::NotFromPool)
        }
    };
    let mut in_the_way = None;
    if is_unused {
        let since = &mut state.storage_blocked_since;
        in_the_way = storage::remove_all(context, &mut object, &connections, since).await?;
        if in_the_way.is_none() {
            return release(context, &object).await;
        }
    }

    let site_of = |claim: &Claim| {
        let connected = connections.of(&claim.domain);
        Some((connected.site_for_cleanup()?.clone(), connected.domain.site.clone()))
    };
    let (abandoned, retry_after) = state.cleanup.advance(context, &mut object, site_of).await?;
    ipam::release_unheld(context, &object).await?;
    let no_storages = state.storage.ensure(context, &mut object, &connections).await?;
    let name = cluster_name.unwrap_or_default();
    let machines = context.proxmox_machines.of_cluster(object.namespace_name(), &name);
    if let (Ok(sites), false) = (connections.sites(), object.is_deleting()) {
        collect_images(context, &mut object, &machines, &sites, &mut state.images).await?;
    }
    let examined = checks::run(context, &object, machines, &connections).await;

    let version = match object.is_deleting() {
        true => Err(in_the_way.unwrap_or(ConditionDetail::new(
            Reason::Deleting,
            "waiting for its ProxmoxMachines and abandoned VMs to go",
        ))),
        false => connections.version(),
    };
    let mut identities = Vec::new();
    let mut failing_node = None;
    for site in connections.sites().unwrap_or_default() {
        identities.extend(site.reader.identity().await);
        if let Some((node, cause)) = site.placer.node_states().failing.first_key_value() {
            failing_node = Some(progress::failing_node(node, cause));
        }
    }
    let orphans = context.orphans.outcome(&identities, object.namespace_name());
    let details = CheckResults {
        orphans: orphans.filter(|_| !identities.is_empty()),
        checks: checks::combine(&examined).map(|checks| [no_storages, checks].concat()),
        domains: domains::publish(&object, &examined),
        nodes: state.nodes.outcome(),
        version,
        failing_node,
        abandoned,
        endpoint,
    };
    let healthy = status::report(context, &object, Some(details)).await?;
    // Clusters on one site are checked at the same moment, and so share its answers.
    let period = if healthy { RECHECK_HEALTHY } else { RECHECK_FAULTY };
    let recheck =
        period - Duration::from_secs(clusters.started.elapsed().as_secs() % period.as_secs());
    Ok(Action::requeue(retry_after.map_or(recheck, |retry_after| retry_after.min(recheck))))
}

/// Puts back the records and the finalizer of a cluster that has been in use, whatever else is wrong with it.
async fn restore(context: &Context, object: &mut ProxmoxCluster) -> kube::Result<()> {
    records::restore(&context.client, object).await?;
    let is_provisioned = object.status.as_ref().is_some_and(|it| it.initialization.is_some());
    if (is_provisioned || !records::of(object).is_empty()) && !object.is_deleting() {
        *object = object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, true).await?;
    }
    Ok(())
}

/// Lets a cluster go that was read before its machines were found to be gone.
async fn release(context: &Context, object: &ProxmoxCluster) -> kube::Result<Action> {
    // A machine writes its record before it goes, so only a read after the count can rule one out.
    let now = object.reread(&context.client).await?;
    if now.is_none_or(|now| now.resource_version() != object.resource_version()) {
        return Ok(Action::requeue(Duration::from_secs(1)));
    }
    ipam::release(context, object, endpoint::address_request(object).as_slice()).await?;
    object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, false).await?;
    Ok(Action::await_change())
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

/// Has `collector` look after the images in the cluster's ledger.
async fn collect_images(
    context: &Context,
    cluster: &mut ProxmoxCluster,
    machines: &[Arc<ProxmoxMachine>],
    sites: &[&Arc<Site>],
    collector: &mut ImageCollector,
) -> kube::Result<()> {
    let mut sources = images::sources_of_machines(context, machines);
    // The last ProxmoxVM on a site takes its own ledger along, so each cluster notes their images too.
    sources.extend(images::sources_of_vms(context, &context.vms.store.state()));
    let installation = context.installation(cluster).to_owned();
    let stored = cluster.annotations().get(keys::IMAGES);
    if let Some(ledger) = collector.advance(context, &installation, stored, &sources, sites).await {
        let changes = [(keys::IMAGES, Some(ledger)), (keys::INSTALLATION, Some(installation))];
        records::write(&context.client, cluster, &changes).await?;
    }
    Ok(())
}
