//! Reconciles ProxmoxNodeMaintenances and ProxmoxRebalances, and watches where VMs are.
//!
//! The scheduler chooses each move and the planner judges it. This crate reads what those need,
//! orders the migration, and follows it. The reconcile of the VM's owner sends it.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod drain;
mod failing;
mod follow;
mod inspection;
mod maintenance;
mod orders;
mod owners;
mod rebalance;
mod replacement;
mod site_search;
mod spread;
mod survey;

use std::sync::Arc;

use capve_api::{ProxmoxNodeMaintenance, ProxmoxRebalance};
use capve_controller::Context;
use capve_runtime::{Cache, Object, ObjectStates, Running, Shutdown};
use futures::{StreamExt, future::ready};
use kube::runtime::{Controller, controller::Action};
use tokio::sync::OwnedMutexGuard;

use crate::survey::Run;

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be
/// filled. Cordons and reservations are in force when this returns, before any VM is placed.
pub fn start(context: Arc<Context>, shutdown: Shutdown) -> Running {
    maintenance::enter_cordons(&context);
    let maintenances = context.node_maintenances.store.state();
    let rebalances = context.rebalances.store.state();
    let of_drains = maintenances.iter().filter_map(|it| it.status.as_ref()?.guests.as_ref());
    let of_rebalances = rebalances.iter().filter_map(|it| it.status.as_ref()?.guests.as_ref());
    for guest in of_drains.chain(of_rebalances).flatten() {
        orders::inherit(&context, guest);
    }

    Box::pin(async move {
        let controllers = futures::future::join(
            run::<ProxmoxNodeMaintenance, _>(
                &context,
                &context.node_maintenances,
                maintenance::reconcile,
                shutdown.clone(),
            ),
            run::<ProxmoxRebalance, _>(
                &context,
                &context.rebalances,
                rebalance::reconcile,
                shutdown,
            ),
        );
        tokio::select! {
            biased;
            _ = controllers => {}
            () = follow::run(&context) => {}
            () = failing::run(&context) => {}
            () = spread::watch(&context) => {}
        }
    })
}

/// Reconciles each object of `cache` when it comes, and when its spec or annotations change.
async fn run<K: Object, F: Future<Output = kube::Result<Action>> + Send + 'static>(
    context: &Arc<Context>,
    cache: &Cache<K>,
    reconcile: fn(Arc<Context>, K, OwnedMutexGuard<Run>) -> F,
    shutdown: Shutdown,
) {
    let runs = Arc::new(ObjectStates::<K, Run>::new().0);
    let changed = cache.changes().filter_map({
        let (context, runs) = (context.clone(), runs.clone());
        move |change| {
            runs.forget(&change);
            maintenance::enter_cordons(&context);
            let is_new =
                change.touches(|it| (&it.meta().uid, it.meta().generation, &it.meta().annotations));
            ready(is_new.then(|| Ok(K::clone(&change.object))))
        }
    });
    let reconcile = move |cached: Arc<K>, context: Arc<Context>| {
        let runs = runs.clone();
        async move {
            let work = async {
                let object = cached.reread(&context.client).await?;
                let Some(object) = object.filter(|it| !it.is_deleting()) else {
                    return Ok(Action::await_change());
                };
                let mut run = runs.lock(&object, |_| Run::default()).await;
                run.follow_generation(object.meta().generation);
                reconcile(context.clone(), object, run).await
            };
            context.measure(&*cached, work).await
        }
    };
    Controller::for_stream(changed, cache.store.clone())
        .graceful_shutdown_on(shutdown)
        .run(
            reconcile,
            |object, error, context| context.retries.after_failure(&*object, error),
            context.clone(),
        )
        .for_each(|_| async {})
        .await;
}
