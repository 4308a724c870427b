//! Follows each migration that is ordered until its VM has arrived, or it can no longer take effect.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::conditions::Reason;
use capve_controller::{
    Context,
    migrations::{FailedMigration, Order},
};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{Error, TaskFilter, TaskOutcome};
use capve_site::{Site, with_site_timeout};
use capve_vm::{IN_FLIGHT, Owner};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{orders, owners::Owned, site_search::look_at_all, survey::INVENTORY_TTL};

const INTERVAL: Duration = Duration::from_secs(2);

enum State {
    UnderWay,
    /// There is no sign of it yet, or no longer.
    Awaited,
    Arrived,
    /// The VM is gone, or someone else has moved it.
    Void,
    Failed,
}

/// Looks at the orders for as long as there are any. It never ends.
pub async fn run(context: &Context) {
    loop {
        sleep(INTERVAL).await;
        let mut orders = Vec::from_iter(context.migrations.orders.lock().clone());
        if orders.is_empty() {
            continue;
        }
        orders.sort_by_key(|(_, order)| order.migration.id);
        let (sites, _) = look_at_all(context).await;
        let follows = orders.iter().map(async |(owner, order)| {
            match sites.iter().find(|found| found.identity == order.site) {
                Some(found) => follow(context, &found.site, owner, order).await,
                None if Owned::find(context, owner).is_none() => orders::end(context, owner),
                None => {}
            }
        });
        join_all(follows).await;
    }
}

async fn follow(context: &Context, site: &Arc<Site>, owner: &Owner, order: &Order) {
    let Ok(state) = with_site_timeout(async { Ok(look(site, order).await?) }).await else { return };
    let (vmid, from, to) = (order.vmid, &order.migration.from, &order.migration.to);
    let event = match state {
        State::Awaited => return,
        State::UnderWay => {
            if let Some(order) = context.migrations.orders.lock().get_mut(owner) {
                order.last_activity = Instant::now();
            }
            return;
        }
        State::Arrived => Some(Ok(("Migrated", format!("migrated VM {vmid} from {from} to {to}")))),
        // An earlier manager may never have sent it.
        State::Failed if order.may_send => {
            let cause = explain(site, order).await;
            let failure = FailedMigration {
                vmid,
                target: to.clone(),
                at: Instant::now(),
                cause: cause.clone(),
            };
            order.failure_log.lock().push(failure);
            Some(Err(ConditionDetail::new(Reason::MigrationFailed, cause)))
        }
        State::Failed | State::Void => None,
    };
    orders::end(context, owner);
    if let (Some(event), Some(owned)) = (event, Owned::find(context, owner)) {
        owned.announce(context, event).await;
    }
}

async fn look(site: &Site, order: &Order) -> Result<State, Error> {
    // A task can fail after its VM has moved.
    let max_age = if order.failure.is_some() { Duration::ZERO } else { INVENTORY_TTL };
    let inventory = site.reader.inventory(max_age).await?;
    let Some(vm) = inventory.vms.get(&order.vmid) else { return Ok(State::Void) };
    let from = &order.migration.from;
    if vm.hastate.as_deref() == Some("migrate") && inventory.is_online(from) {
        return Ok(State::UnderWay);
    }
    // The lock outlasts a task whose node has died.
    if vm.lock.as_deref() == Some("migrate") && inventory.is_online(from) {
        let tasks = site.client.tasks(from, TaskFilter::RunningOn(order.vmid)).await?;
        if tasks.iter().any(|task| task.upid.kind == "qmigrate" && task.outcome().is_none()) {
            return Ok(State::UnderWay);
        }
    }
    Ok(if vm.node == order.migration.to {
        State::Arrived
    } else if vm.node != *from {
        State::Void
    } else if order.failure.is_some() || order.last_activity.elapsed() > IN_FLIGHT {
        State::Failed
    } else {
        State::Awaited
    })
}

/// Why a migration has failed, and what it has left on its target.
async fn explain(site: &Site, order: &Order) -> String {
    let (vmid, to) = (order.vmid, &order.migration.to);
    let mut cause = order.failure.clone().or(order.obstacle.clone());
    if cause.is_none() {
        let read =
            site.reader.unresponsive_nodes.ask(&order.migration.from, last_failure(site, order));
        cause = read.await.ok().flatten();
    }
    let cause =
        cause.unwrap_or("the request was lost, or the HA manager has dropped it".to_owned());
    let mut text = format!("VM {vmid} was not migrated to {to}: {cause}");
    for storage in BTreeSet::from_iter(&order.storages) {
        let list = site.reader.unresponsive_nodes.ask(to, site.client.disks_of(to, storage, vmid));
        for (volume, _) in list.await.unwrap_or_default() {
            text += &format!(
                ". {to} is left with {volume}; if that is a copy, remove it there with `pvesm free`"
            );
        }
    }
    text
}

/// The failure of the VM's last migration, which the HA manager may have run.
async fn last_failure(site: &Site, order: &Order) -> Result<Option<String>, Error> {
    let tasks = site.client.tasks(&order.migration.from, TaskFilter::On(order.vmid)).await?;
    let migrations =
        tasks.iter().filter(|task| ["qmigrate", "hamigrate"].contains(&&*task.upid.kind));
    let Some(last) = migrations.max_by_key(|task| task.upid.started) else { return Ok(None) };
    let Some(TaskOutcome::Failed(failure)) = last.outcome() else { return Ok(None) };
    Ok(Some(site.client.explain_failure(&last.upid, &failure).await?.to_string()))
}
