//! Reconciles ProxmoxMachines: translates them for the planner, and its results back into status.
//! Their templates get their capacity.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod abandon;
mod addresses;
mod ahead;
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

use capve_controller::{
    Context, ipam,
    reconciler::{self, KindReconciler},
};
use capve_runtime::{Running, Shutdown};
use futures::{StreamExt, stream};

use crate::reconcile::MachineReconciler;

/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub fn run(context: Arc<Context>, bootstrap_timeout: Duration, shutdown: Shutdown) -> Running {
    Box::pin(async move {
        let outdated = triggers::outdated(&context).inspect({
            let context = context.clone();
            move |key| {
                if let Some(machine) = context.proxmox_machines.store.get(key) {
                    MachineReconciler::reserve(&context, &machine);
                }
            }
        });
        let triggers = stream::select_all([
            outdated.boxed(),
            triggers::from_related_objects(&context).boxed(),
            ipam::triggers(&context).boxed(),
        ]);
        let machines = MachineReconciler { bootstrap_timeout };
        tokio::join!(
            reconciler::run(context.clone(), machines, triggers, shutdown.clone()),
            templates::run(context, shutdown),
        );
    })
}
