//! Gives and withdraws orders to migrate, each with room reserved on its target.

use std::sync::atomic::{AtomicU64, Ordering};

use capve_api::maintenance::{Guest, GuestState};
use capve_controller::{Context, migrations::Order};
use capve_proxmox::{Fingerprint, NodeName};
use capve_site::MoveReservation;
use capve_vm::{Claim, Migration, Owner};
use tokio::time::Instant;

use crate::{owners::Owned, survey::Run};

/// How many migrations run at once at a site, unless a drain says otherwise.
pub const DEFAULT_LIMIT: usize = 2;

fn order(claim: &Claim, from: NodeName, to: NodeName) -> Order {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    Order {
        migration: Migration {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            from,
            to,
            is_live: false,
        },
        site: claim.site,
        vmid: claim.vmid,
        storages: Vec::new(),
        may_send: false,
        last_activity: Instant::now(),
        failure: None,
        obstacle: None,
        failure_log: Default::default(),
    }
}

/// Reserves room for a move of the claim's VM, which `run` has inspected, unless the site has
/// `limit` moves already. Nothing is sent before `release`.
pub fn prepare(
    context: &Context,
    run: &Run,
    claim: &Claim,
    target: &NodeName,
    limit: usize,
) -> bool {
    let Some(findings) = run.findings(claim.vmid) else { return false };
    let mobility = &findings.mobility;
    let mut orders = context.migrations.orders.lock();
    if orders.contains_key(&claim.owner)
        || orders.values().filter(|it| it.site == claim.site).count() >= limit
    {
        return false;
    }
    let volumes = mobility.volumes();
    let mut order = order(claim, mobility.vm.node.clone(), target.clone());
    order.migration.is_live = mobility.is_live();
    order.storages =
        volumes.iter().filter(|(_, size)| size.0 > 0).map(|(id, _)| id.clone()).collect();
    order.failure_log = run.failures.clone();
    orders.insert(claim.owner.clone(), order);
    let reservation = MoveReservation { target: target.clone(), volumes };
    context.sites.reservations().set_move(claim.site, claim.vmid, Some(reservation));
    true
}

/// Lets `owners` send their orders if the status that names those was `stored`. If not, they are withdrawn.
pub fn release(context: &Context, owners: &[Owner], stored: bool) {
    for owner in owners {
        if !stored {
            end(context, owner);
        } else if let Some(order) = context.migrations.orders.lock().get_mut(owner) {
            order.may_send = true;
            context.wake_ups.wake(owner);
        }
    }
}

pub fn end(context: &Context, owner: &Owner) {
    let order = context.migrations.orders.lock().remove(owner);
    if let Some(order) = order {
        context.sites.reservations().set_move(order.site, order.vmid, None);
        context.wake_ups.wake(owner);
    }
}

/// Waits for a migration that a status shows, and that an earlier manager may have sent.
pub fn inherit(context: &Context, guest: &Guest) -> Option<()> {
    let target: NodeName =
        guest.target.as_ref().filter(|_| guest.state == GuestState::Migrating)?.parse().ok()?;
    let claim = Owned::find(context, &guest.owner.as_ref()?.parse().ok()?)?.claim;
    let order = order(&claim, guest.node.parse().ok()?, target.clone());
    context.migrations.orders.lock().insert(claim.owner.clone(), order);
    let disks = claim.disks.iter().flatten();
    let volumes =
        disks.filter_map(|disk| Some((disk.volume.clone()?.storage, disk.size))).collect();
    context.sites.reservations().set_move(
        claim.site,
        claim.vmid,
        Some(MoveReservation { target, volumes }),
    );
    Some(())
}

/// The number of migrations that are ordered at `site`.
pub fn count(context: &Context, site: Fingerprint) -> usize {
    context.migrations.orders.lock().values().filter(|order| order.site == site).count()
}

/// Shows `target` in the entry of a guest that is `Queued` or `Migrating`.
pub fn show_in(guest: &mut Guest, state: GuestState, target: &NodeName) {
    guest.state = state;
    guest.target = Some(target.to_string());
}
