//! Reconciles ProxmoxMachines: translates them for the planner, and its results back into status.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod abandon;
mod addresses;
mod guest;
mod keeper;
mod makings;
mod reconcile;
mod relatives;
mod status;
mod triggers;
mod whereabouts;

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_api::ProxmoxMachine;
use capve_controller::{Backlog, Change, Context, claim, ipam, keeping};
use capve_site::Driver;
use futures::{
    StreamExt,
    channel::mpsc::{UnboundedSender, unbounded},
};
use kube::{
    ResourceExt,
    runtime::{Controller, reflector::ObjectRef},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::guest::GuestWatch;

struct Machines {
    context: Arc<Context>,
    bootstrap_timeout: Duration,
    backlog: Backlog,
    /// By UID, so that a new object of an old name starts afresh.
    trackers: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Tracker>>>>,
    wake_ups: UnboundedSender<ObjectRef<ProxmoxMachine>>,
}

/// What is remembered of a machine between passes, all of which can be lost.
struct Tracker {
    driver: Driver,
    guest: GuestWatch,
    node_dead_since: Option<Instant>,
}

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub async fn run(
    context: Arc<Context>,
    bootstrap_timeout: Duration,
    shutdown: impl Future<Output = ()> + Send + Sync + 'static,
) {
    let (wake_ups, woken) = unbounded();
    let machines = Arc::new(Machines {
        context: context.clone(),
        bootstrap_timeout,
        backlog: Backlog::default(),
        trackers: Mutex::default(),
        wake_ups,
    });

    // Every claim is in the books before the first machine is placed.
    let changes = context.proxmox_machines.changes();
    context.proxmox_machines.store.state().iter().for_each(|machine| machines.enter_claim(machine));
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
                .for_each(|machine| machines.enter_claim(machine))
        }
    });

    Controller::for_stream(own, context.proxmox_machines.store.clone())
        .reconcile_on(woken)
        .reconcile_on(outdated)
        .reconcile_on(triggers::from_relatives(&context))
        .reconcile_on(ipam::triggers(&context))
        .graceful_shutdown_on(shutdown)
        .run(reconcile::reconcile, capve_controller::retry, machines)
        .for_each(|_| async {})
        .await;
}

impl Machines {
    fn tracker(&self, machine: &ProxmoxMachine) -> Arc<tokio::sync::Mutex<Tracker>> {
        let new_tracker = || {
            let wake = keeping::wake(&self.wake_ups, machine);
            Arc::new(
                Tracker {
                    guest: GuestWatch::new(self.bootstrap_timeout, &wake),
                    driver: Driver::new(wake),
                    node_dead_since: None,
                }
                .into(),
            )
        };
        self.trackers
            .lock()
            .entry(machine.uid().unwrap_or_default())
            .or_insert_with(new_tracker)
            .clone()
    }

    fn follow(&self, change: &Change<ProxmoxMachine>) {
        let replaced = change.before.as_ref().filter(|before| before.uid() != change.object.uid());
        if let Some(gone) = replaced.or(change.removed.then_some(&change.object)) {
            self.trackers.lock().remove(&gone.uid().unwrap_or_default());
            self.context.sites.books().close(&claim::owner(&**gone));
        }
        if !change.removed {
            self.enter_claim(&change.object);
        }
    }

    fn enter_claim(&self, machine: &ProxmoxMachine) {
        let record = claim::read(machine, machine.spec.provider_id.as_deref());
        if let Some(claim) = record.as_ref().ok().and_then(|record| record.claim()) {
            self.context.sites.books().enter(claim, self.context.footprint(machine));
        }
    }
}
