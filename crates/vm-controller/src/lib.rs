//! Reconciles ProxmoxVMs: chooses a site for each, and keeps its VM as its spec says.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod abandon;
mod addresses;
mod images;
mod owner;
mod reconcile;
mod site_selection;
mod status;

use std::sync::Arc;

use capve_controller::{Context, credentials, identity, ipam, reconciler};
use capve_runtime::{Running, Shutdown};
use futures::{StreamExt, stream};
use kube::runtime::reflector::ObjectRef;

use crate::reconcile::VmReconciler;

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub fn run(context: Arc<Context>, shutdown: Shutdown) -> Running {
    Box::pin(async move {
        let by_secret = context.vms.concerned_by(&context.secrets, |change, vm| {
            credentials::targets(vm).contains(&ObjectRef::from_obj(&*change.object))
        });
        let by_identity =
            identity::concerned_users(&context, &context.vms).map(|vm| ObjectRef::from_obj(&*vm));
        let triggers =
            stream::select(stream::select(by_secret, by_identity), ipam::triggers(&context));
        tokio::select! {
            () = reconciler::run(context.clone(), VmReconciler, triggers, shutdown) => {}
            () = images::collect_unused(&context) => {}
        }
    })
}
