//! One reconcile of a ProxmoxNodeMaintenance.

use std::{sync::Arc, time::Duration};

use capve_api::{
    ProxmoxNodeMaintenance,
    conditions::{ConditionType, Reason},
    maintenance::{Guest, GuestState, ProxmoxNodeMaintenanceStatus},
};
use capve_controller::{Conditions, Context};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::NodeName;
use capve_runtime::{Object, is_paused};
use capve_site::{Cordon, reader::Inventory};
use kube::{ResourceExt, runtime::controller::Action};
use tokio::sync::OwnedMutexGuard;

use crate::{
    drain::{self, DrainPlan},
    orders, replacement,
    site_search::{self, FoundSite},
    survey::Run,
};

pub const WHILE_BUSY: Duration = Duration::from_secs(2);
pub const WHILE_IDLE: Duration = Duration::from_secs(10);
/// How many guests a condition names.
const NAMED: usize = 5;

fn cordon(object: &ProxmoxNodeMaintenance) -> Cordon {
    Cordon {
        name: object.name_any(),
        node: object.spec.node.clone(),
        site: object.spec.site.clone(),
    }
}

/// Closes the nodes that the objects name, and opens all others.
pub fn enter_cordons(context: &Context) {
    let in_force = context
        .node_maintenances
        .store
        .state_filter(|it| it.spec.dry_run != Some(true) && !it.is_deleting());
    context.sites.node_states().set_cordons(in_force.iter().map(|it| cordon(it)).collect());
}

pub async fn reconcile(
    context: Arc<Context>,
    object: ProxmoxNodeMaintenance,
    mut run: OwnedMutexGuard<Run>,
) -> kube::Result<Action> {
    let context = &*context;
    let is_dry_run = object.spec.dry_run == Some(true);
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(is_paused(&object, None));
    if is_paused(&object, None) {
        // What it said may no longer be true.
        conditions
            .set_unknown(ConditionType::SafeToReboot, &ConditionDetail::new(Reason::Paused, ""));
        status.conditions = conditions.into_list();
        return context
            .report(&object, &object.status, &status, Vec::new())
            .await
            .map(|()| Action::await_change());
    }

    let drains = object.spec.drain == Some(true);
    let limit = object.spec.parallel_migrations.map_or(orders::DEFAULT_LIMIT, usize::from);
    let looked = async {
        let found = site_search::find(context, &cordon(&object), status.site.as_deref()).await?;
        let node = found.node_of(&cordon(&object)).cloned();
        let node = node.ok_or_else(|| ConditionDetail::invalid("spec.node", "it is empty"))?;
        let plan = drain::plan(context, &mut run, &found, &node, drains, limit).await?;
        Ok::<_, ConditionDetail>((found, node, plan))
    };
    let (found, node, mut plan) = match looked.await {
        Ok(looked) => looked,
        Err(detail) => return report_failure(context, &object, status, conditions, detail).await,
    };

    // Each order is in the status before it is sent, so that the next manager knows of it.
    let begun = if is_dry_run { Vec::new() } else { plan.begin_migrations(context, &run, limit) };
    let replaced = replacement::advance(context, &object, &found, &mut plan, &mut run).await;
    let replaced = replaced.inspect_err(|_| orders::release(context, &begun, false))?;
    status.replacement = replaced.record.clone();
    status.site = Some(found.name.clone());
    let guests = Vec::from_iter(plan.guests.values().cloned());
    status.remaining = Some(guests.iter().filter(|guest| guest.owner.is_some()).count() as u32);
    let work = work_left(&guests, &status);

    let mut details = vec![
        (
            ConditionType::Cordoned,
            is_dry_run.then(|| ConditionDetail::new(Reason::DryRun, "the node stays open")),
        ),
        (ConditionType::SafeToReboot, work.clone().or_else(|| reboot_risk(&found, &plan, &node))),
    ];
    if drains {
        let ours = guests.iter().filter(|guest| guest.owner.is_some());
        details.push((
            ConditionType::Drained,
            work.clone().or_else(|| staying(Reason::MigrationBlocked, ours)),
        ));
    } else {
        conditions.remove(ConditionType::Drained);
    }
    details.retain(|(kind, detail)| conditions.set_unless(*kind, detail.as_ref()) && !is_dry_run);
    status.conditions = conditions.into_list();
    status.guests = Some(guests);
    let changed = details.into_iter().filter_map(|(_, detail)| detail).collect();
    let stored = context.report(&object, &object.status, &status, changed).await;
    orders::release(context, &begun, stored.is_ok());
    stored?;
    replaced.delete_machine(context, &object).await?;
    Ok(match work {
        _ if is_dry_run => Action::await_change(),
        Some(_) => Action::requeue(WHILE_BUSY),
        None => Action::requeue(WHILE_IDLE),
    })
}

/// Writes that the node was not seen. The list of guests stays, as it has the migrations under way.
async fn report_failure(
    context: &Context,
    object: &ProxmoxNodeMaintenance,
    mut status: ProxmoxNodeMaintenanceStatus,
    mut conditions: Conditions,
    detail: ConditionDetail,
) -> kube::Result<Action> {
    let mut changed = Vec::new();
    if [Reason::SiteUnknown, Reason::SiteAmbiguous].contains(&detail.reason) {
        if conditions.set_false(ConditionType::Cordoned, &detail) {
            changed.push(detail.clone());
        }
    } else if status.site.is_none() {
        conditions.set_unknown(ConditionType::Cordoned, &detail);
    }
    conditions.set_unknown(ConditionType::SafeToReboot, &detail);
    if object.spec.drain == Some(true) {
        conditions.set_unknown(ConditionType::Drained, &detail);
    }
    status.conditions = conditions.into_list();
    context.report(object, &object.status, &status, changed).await?;
    Ok(Action::requeue(WHILE_IDLE))
}

fn work_left(guests: &[Guest], status: &ProxmoxNodeMaintenanceStatus) -> Option<ConditionDetail> {
    let going = guests.iter().filter(|guest| guest.state != GuestState::Staying).count();
    let message = match (going, &status.replacement) {
        (0, None) => return None,
        (0, Some(replaced)) => format!("waiting for the successor of Machine {}", replaced.name),
        (1, _) => "1 VM is yet to leave".to_owned(),
        _ => format!("{going} VMs are yet to leave"),
    };
    Some(ConditionDetail::new(Reason::Migrating, message))
}

/// The detail that names `guests` and why each stays, if there are any.
pub fn staying<'a>(
    reason: Reason,
    guests: impl Iterator<Item = &'a Guest>,
) -> Option<ConditionDetail> {
    let describe = |guest: &Guest| {
        format!("VM {} stays, as {}", guest.vm_id, guest.message.as_deref().unwrap_or_default())
    };
    let mut texts = Vec::from_iter(guests.map(describe));
    if texts.is_empty() {
        return None;
    }
    if texts.len() > NAMED {
        texts.truncate(NAMED);
        texts.push("status.guests has the others".to_owned());
    }
    Some(ConditionDetail::new(reason, texts.join(". ")))
}

/// Why the node is not safe to reboot, once nothing more is leaving it.
fn reboot_risk(found: &FoundSite, plan: &DrainPlan, node: &NodeName) -> Option<ConditionDetail> {
    let inventory = &plan.survey.inventory;
    if !inventory.is_online(node) {
        return Some(ConditionDetail::new(Reason::NodeOffline, format_args!("{node} is offline")));
    }
    if !found.sees_all_guests {
        let message = "guests that the credentials may not see could run there; grant VM.Audit on /vms, as `capve role --see-all-vms` does";
        return Some(ConditionDetail::new(Reason::PermissionDenied, message));
    }
    quorum_risk(inventory, node)
        .or_else(|| staying(Reason::GuestsRunning, plan.guests.values().filter(|it| it.running)))
}

/// With every node online, a reboot is as safe as it ever gets, even in a cluster of two.
fn quorum_risk(inventory: &Inventory, node: &NodeName) -> Option<ConditionDetail> {
    let offline = inventory.nodes.iter().find(|entry| !entry.is_online())?;
    let left = inventory.online_nodes().filter(|other| *other != node).count();
    if 2 * left > inventory.nodes.len() {
        return None;
    }
    let message =
        format!("{} is offline, and the cluster would lose its quorum; wait for it", offline.node);
    Some(ConditionDetail::new(Reason::QuorumAtRisk, message))
}
