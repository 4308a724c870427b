//! Reconciles ProxmoxVMs: chooses a site for each, and keeps its VM as its spec says.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod abandon;
mod addresses;
mod images;
mod owner;
mod reconcile;
mod secrets;
mod site_selection;
mod status;

use std::sync::Arc;

use capve_controller::{Context, reconciler};

use crate::reconcile::VmReconciler;

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub async fn run(
    context: Arc<Context>,
    shutdown: impl Future<Output = ()> + Send + Sync + 'static,
) {
    let triggers = secrets::triggers(&context);
    tokio::select! {
        () = reconciler::run(context.clone(), VmReconciler, triggers, shutdown) => {}
        () = secrets::release_unused(&context) => {}
        () = images::collect_unused(&context) => {}
    }
}
