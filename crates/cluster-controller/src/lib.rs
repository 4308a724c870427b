//! Reconciles ProxmoxClusters: holds their credentials, checks their Proxmox, and outlives their machines.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod reconcile;
mod status;

use std::sync::Arc;

use capve_api::ProxmoxCluster;
use capve_controller::{Context, Object, credentials};
use futures::{StreamExt, stream};
use kube::runtime::{Controller, reflector::ObjectRef};

/// Runs until `shutdown`, and then until the reconciles under way have ended.
pub async fn run(
    context: Arc<Context>,
    shutdown: impl Future<Output = ()> + Send + Sync + 'static,
) {
    let own =
        context.proxmox_clusters.changes().map(|change| Ok(ProxmoxCluster::clone(&change.object)));

    let by_cluster = context.clusters.changes().flat_map(|change| {
        let reference = change
            .object
            .spec
            .infrastructure_ref
            .as_ref()
            .filter(|_| change.touches(|cluster| &cluster.spec));
        stream::iter(reference.map(|reference| {
            ObjectRef::new(&reference.name).within(change.object.namespace_name())
        }))
    });
    let store = context.proxmox_clusters.store.clone();
    let by_secret = context.secrets.changes().flat_map(move |change| {
        let secret = ObjectRef::from_obj(&*change.object);
        references(store.state_filter(|user| {
            credentials::target(user.namespace_name(), &user.spec.site.server_ref.secret_ref)
                == secret
        }))
    });
    let store = context.proxmox_clusters.store.clone();
    let by_machine = context.proxmox_machines.changes().flat_map(move |change| {
        let namespace = change.object.namespace_name();
        let waiting = change.removed.then(|| {
            store.state_filter(|cluster| {
                cluster.is_deleting() && cluster.namespace_name() == namespace
            })
        });
        references(waiting.unwrap_or_default())
    });

    Controller::for_stream(own, context.proxmox_clusters.store.clone())
        .reconcile_on(by_cluster)
        .reconcile_on(by_secret)
        .reconcile_on(by_machine)
        .graceful_shutdown_on(shutdown)
        .run(reconcile::reconcile, capve_controller::retry, context)
        .for_each(|_| async {})
        .await;
}

fn references(
    clusters: Vec<Arc<ProxmoxCluster>>,
) -> impl futures::Stream<Item = ObjectRef<ProxmoxCluster>> {
    stream::iter(clusters).map(|cluster| ObjectRef::from_obj(&*cluster))
}
