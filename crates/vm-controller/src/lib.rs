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

use capve_api::ProxmoxVM;
use capve_controller::{
    Change, Context, LowPriorityLimiter, ObjectStates, abandoned, claim, cleanup::Cleanup,
};
use capve_site::{Driver, Wake};
use futures::StreamExt;
use kube::runtime::Controller;

use crate::addresses::AddressWatch;

struct Vms {
    context: Arc<Context>,
    low_priority: LowPriorityLimiter,
    states: ObjectStates<ProxmoxVM, ObjectState>,
}

struct ObjectState {
    driver: Driver,
    addresses: AddressWatch,
    cleanup: Cleanup,
}

impl ObjectState {
    fn new(wake: Wake) -> Self {
        Self {
            addresses: AddressWatch::new(wake.clone()),
            cleanup: Cleanup::new(wake.clone()),
            driver: Driver::new(wake),
        }
    }
}

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub async fn run(
    context: Arc<Context>,
    shutdown: impl Future<Output = ()> + Send + Sync + 'static,
) {
    let (states, woken) = ObjectStates::new();
    let vms = Arc::new(Vms {
        context: context.clone(),
        low_priority: LowPriorityLimiter::default(),
        states,
    });

    // Every claim is among the reservations before the first VM is placed.
    let changes = context.vms.changes();
    context.vms.store.state().iter().for_each(|vm| vms.reserve_for_claim(vm));
    let own = changes.map({
        let vms = vms.clone();
        move |change| {
            vms.follow(&change);
            Ok(ProxmoxVM::clone(&change.object))
        }
    });

    let reconciles = Controller::for_stream(own, context.vms.store.clone())
        .reconcile_on(woken)
        .reconcile_on(secrets::triggers(&context))
        .graceful_shutdown_on(shutdown)
        .run(reconcile::reconcile, |object, error, vms| vms.context.retry(&*object, error), vms)
        .for_each(|_| async {});
    tokio::select! {
        () = reconciles => {}
        () = secrets::release_unused(&context) => {}
        () = images::collect_unused(&context) => {}
    }
}

impl Vms {
    fn follow(&self, change: &Change<ProxmoxVM>) {
        if let Some(gone) = self.states.forget(change) {
            self.context.sites.reservations().remove(&claim::owner(gone));
            if abandon::is_abandonment_record(gone) {
                abandoned::forget(&self.context, gone);
            }
        }
        if !change.removed {
            self.reserve_for_claim(&change.object);
        }
    }

    fn reserve_for_claim(&self, vm: &ProxmoxVM) {
        if abandon::is_abandonment_record(vm) {
            abandoned::enter(&self.context, vm);
        }
        if let Ok(Some(claim)) = claim::stored(vm) {
            self.context.sites.reservations().insert(&claim, capve_spec::vm::footprint(vm));
        }
    }
}
