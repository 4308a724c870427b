//! Reconciles ProxmoxClusters: holds their credentials, checks their Proxmox, provides their
//! endpoint, failure domains and snippet storage, labels their Nodes, removes their unused images,
//! outlives their machines, and destroys the VMs that those had to abandon.
//! It also reconciles ProxmoxClusterIdentities, which share the checks.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod checks;
mod connections;
mod domains;
mod endpoint;
mod identities;
mod nodes;
mod reconcile;
mod status;
mod storage;

use std::sync::Arc;

use capve_api::ProxmoxCluster;
use capve_controller::{
    Context, abandoned, cleanup::Cleanup, credentials, identity, images::ImageCollector, ipam,
};
use capve_runtime::{Object, ObjectStates, Running, Shutdown};
use capve_site::Wake;
use futures::{StreamExt, stream};
use kube::runtime::{Controller, reflector::ObjectRef};
use tokio::time::Instant;

use crate::{nodes::Labeller, storage::StorageCreator};

pub use crate::identities::run_identities;

struct Clusters {
    context: Arc<Context>,
    started: Instant,
    states: ObjectStates<ProxmoxCluster, ObjectState>,
}

struct ObjectState {
    cleanup: Cleanup,
    images: ImageCollector,
    nodes: Labeller,
    storage: StorageCreator,
    storage_blocked_since: Option<Instant>,
}

impl ObjectState {
    fn new(wake: Wake) -> Self {
        Self {
            cleanup: Cleanup::new(wake.clone()),
            nodes: Labeller::new(wake),
            images: ImageCollector::default(),
            storage: StorageCreator::default(),
            storage_blocked_since: None,
        }
    }
}

/// Runs until `shutdown`, and then until the reconciles under way have ended.
pub fn run(context: Arc<Context>, shutdown: Shutdown) -> Running {
    Box::pin(async move {
        let (states, woken) = ObjectStates::new();
        let clusters =
            Arc::new(Clusters { context: context.clone(), started: Instant::now(), states });
        let own = context.proxmox_clusters.changes().map({
            let clusters = clusters.clone();
            move |change| {
                if let Some(gone) = clusters.states.forget(&change) {
                    abandoned::forget(&clusters.context, gone);
                }
                if !change.removed {
                    abandoned::enter(&clusters.context, &*change.object);
                }
                Ok(ProxmoxCluster::clone(&change.object))
            }
        });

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
        let by_secret = context.proxmox_clusters.concerned_by(&context.secrets, |change, user| {
            credentials::targets(user).contains(&ObjectRef::from_obj(&*change.object))
        });
        let by_identity = identity::concerned_users(&context, &context.proxmox_clusters)
            .map(|cluster| ObjectRef::from_obj(&*cluster));
        let by_machine =
            context.proxmox_clusters.concerned_by(&context.proxmox_machines, |change, cluster| {
                change.removed
                    && cluster.is_deleting()
                    && cluster.namespace_name() == change.object.namespace_name()
            });

        Controller::for_stream(own, context.proxmox_clusters.store.clone())
            .reconcile_on(woken)
            .reconcile_on(by_cluster)
            .reconcile_on(by_secret)
            .reconcile_on(by_identity)
            .reconcile_on(by_machine)
            .reconcile_on(ipam::triggers(&context))
            .graceful_shutdown_on(shutdown)
            .run(
                reconcile::reconcile,
                |object, error, clusters| clusters.context.retries.after_failure(&*object, error),
                clusters,
            )
            .for_each(|_| async {})
            .await;
    })
}
