//! Reconciles ProxmoxMachines: translates them for the planner, and its results back into status.
//! Their templates get their capacity.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod abandon;
mod addresses;
mod guest;
mod owner;
mod reconcile;
mod related;
mod seed;
mod status;
mod templates;
mod topology;
mod triggers;

use std::{sync::Arc, time::Duration};

use capve_api::ProxmoxMachine;
use capve_controller::{Change, Context, LowPriorityLimiter, ObjectStates, claim, ipam};
use capve_site::{Driver, Wake};
use futures::{FutureExt, StreamExt};
use kube::runtime::Controller;
use tokio::time::Instant;

use crate::{guest::GuestWatch, seed::BootstrapCache};

struct Machines {
    context: Arc<Context>,
    bootstrap_timeout: Duration,
    low_priority: LowPriorityLimiter,
    states: ObjectStates<ProxmoxMachine, ObjectState>,
}

struct ObjectState {
    driver: Driver,
    guest: GuestWatch,
    node_dead_since: Option<Instant>,
    /// Empty once the VM has run.
    bootstrap: BootstrapCache,
    /// The object's `resourceVersion` when the driver last stopped.
    driven_version: Option<String>,
}

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub async fn run(
    context: Arc<Context>,
    bootstrap_timeout: Duration,
    shutdown: impl Future<Output = ()> + Send + Sync + 'static,
) {
    let (states, woken) = ObjectStates::new();
    let machines = Arc::new(Machines {
        context: context.clone(),
        bootstrap_timeout,
        low_priority: LowPriorityLimiter::default(),
        states,
    });

    // Every claim is among the reservations before the first machine is placed.
    let changes = context.proxmox_machines.changes();
    context
        .proxmox_machines
        .store
        .state()
        .iter()
        .for_each(|machine| machines.reserve_for_claim(machine));
    let own = changes.map({
        let machines = machines.clone();
        move |change| {
            machines.follow(&change);
            Ok(ProxmoxMachine::clone(&change.object))
        }
    });

    let outdated = triggers::outdated(&context).inspect({
        let machines = machines.clone();
        move |key| {
            machines
                .context
                .proxmox_machines
                .store
                .get(key)
                .iter()
                .for_each(|machine| machines.reserve_for_claim(machine))
        }
    });

    let shutdown = shutdown.shared();
    let reconciles = Controller::for_stream(own, context.proxmox_machines.store.clone())
        .reconcile_on(woken)
        .reconcile_on(outdated)
        .reconcile_on(triggers::from_related_objects(&context))
        .reconcile_on(ipam::triggers(&context))
        .graceful_shutdown_on(shutdown.clone())
        .run(
            reconcile::reconcile,
            |object, error, machines| machines.context.retry(&*object, error),
            machines,
        )
        .for_each(|_| async {});
    tokio::join!(reconciles, templates::run(context.clone(), shutdown));
}

impl Machines {
    fn new_state(&self, wake: Wake) -> ObjectState {
        ObjectState {
            guest: GuestWatch::new(self.bootstrap_timeout, &wake),
            driver: Driver::new(wake),
            node_dead_since: None,
            bootstrap: BootstrapCache::default(),
            driven_version: None,
        }
    }

    fn follow(&self, change: &Change<ProxmoxMachine>) {
        if let Some(gone) = self.states.forget(change) {
            self.context.sites.reservations().remove(&claim::owner(gone));
        }
        if !change.removed {
            self.reserve_for_claim(&change.object);
        }
    }

    fn reserve_for_claim(&self, machine: &ProxmoxMachine) {
        let binding = claim::of_machine(machine);
        if let Some(claim) = binding.as_ref().ok().and_then(|binding| binding.claim()) {
            self.context.sites.reservations().insert(claim, self.context.footprint(machine));
        }
    }
}
