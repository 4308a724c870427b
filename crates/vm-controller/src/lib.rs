//! Reconciles ProxmoxVMs: chooses a site for each, and keeps its VM as its spec says.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod abandon;
mod addresses;
mod build;
mod images;
mod owner;
mod reconcile;
mod site_selection;
mod status;

use std::sync::Arc;

use capve_controller::{Context, builds, credentials, identity, ipam, reconciler};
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
        let by_builder = context.vms.concerned_by(&context.vms, |change, vm| {
            vm.spec.image.as_ref().is_some_and(|image| image.preparation.is_some())
                && builds::concerns(change, vm)
        });
        let triggers = stream::select_all([
            by_secret.boxed(),
            by_identity.boxed(),
            by_builder.boxed(),
            ipam::triggers(&context).boxed(),
        ]);
        tokio::select! {
            () = reconciler::run(context.clone(), VmReconciler, triggers, shutdown) => {}
            () = images::collect_unused(&context) => {}
        }
    })
}
