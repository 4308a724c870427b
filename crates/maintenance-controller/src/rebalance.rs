//! One reconcile of a ProxmoxRebalance. It moves one VM at a time, and plans anew after each.

use std::{collections::BTreeMap, sync::Arc};

use capve_api::{
    ProxmoxRebalance,
    conditions::{ConditionType, Reason},
    maintenance::{Guest, GuestState},
};
use capve_controller::{Conditions, Context};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{GuestEntry, NodeName, VmId};
use capve_runtime::is_paused;
use capve_scheduler::{MovableVm, Rejection};
use capve_site::Cordon;
use kube::{ResourceExt, runtime::controller::Action};
use tokio::sync::OwnedMutexGuard;

use crate::{
    maintenance::{WHILE_BUSY, WHILE_IDLE, staying},
    orders,
    owners::{self, Owned},
    site_search::{self, FoundSite},
    survey::{Hold, Run, Survey},
};

/// How often a plan is made again after its VMs were inspected, before the reconcile reports.
const ROUNDS: usize = 10;

pub async fn reconcile(
    context: Arc<Context>,
    object: ProxmoxRebalance,
    mut run: OwnedMutexGuard<Run>,
) -> kube::Result<Action> {
    let context = &*context;
    if has_ended(&object) {
        return Ok(Action::await_change());
    }
    let is_dry_run = object.spec.dry_run == Some(true);
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(is_paused(&object, None));

    let wanted =
        Cordon { name: object.name_any(), node: String::new(), site: object.spec.site.clone() };
    let looked = async {
        if is_paused(&object, None) {
            return Err(ConditionDetail::new(Reason::Paused, ""));
        }
        let found = site_search::find(context, &wanted, status.site.as_deref()).await?;
        Ok((plan(context, &mut run, &found).await?, found))
    };
    let mut begun = Vec::new();
    let mut changed = Vec::new();
    let mut pause = WHILE_IDLE;
    match looked.await {
        Err(detail) => conditions.set_unknown(ConditionType::Balanced, &detail),
        Ok((mut plan, found)) => {
            if !is_dry_run
                && let Some((listed, owned, target)) = plan.moves.first()
                && run.has_inspected(listed, true)
                && orders::prepare(context, &run, &owned.claim, target, 1)
                && let Some(guest) = plan.guests.iter_mut().find(|it| it.vm_id == listed.vmid.get())
            {
                guest.state = GuestState::Migrating;
                begun.push(owned.claim.owner.clone());
            }
            let detail =
                match plan.guests.iter().filter(|it| it.state != GuestState::Staying).count() {
                    0 => staying(Reason::MigrationBlocked, plan.guests.iter()),
                    _ if is_dry_run => {
                        Some(ConditionDetail::new(Reason::DryRun, "nothing is moved"))
                    }
                    1 => Some(ConditionDetail::new(Reason::Migrating, "1 VM is yet to move")),
                    count => Some(ConditionDetail::new(
                        Reason::Migrating,
                        format_args!("{count} VMs are yet to move"),
                    )),
                };
            if conditions.set_unless(ConditionType::Balanced, detail.as_ref()) && !is_dry_run {
                changed.extend(detail);
            }
            status.site = Some(found.name);
            status.remaining = Some(plan.guests.len() as u32);
            status.guests = Some(plan.guests);
            pause = WHILE_BUSY;
        }
    }
    status.conditions = conditions.into_list();
    let stored = context.report(&object, &object.status, &status, changed).await;
    orders::release(context, &begun, stored.is_ok());
    stored.map(|()| Action::requeue(pause))
}

/// Whether this generation has done all that it could. Nothing then moves until it is asked again.
fn has_ended(object: &ProxmoxRebalance) -> bool {
    let balanced = object
        .status
        .as_ref()
        .and_then(|it| Conditions::find(&it.conditions, ConditionType::Balanced));
    balanced.is_some_and(|it| {
        it.observed_generation == object.metadata.generation
            && it.status != "Unknown"
            && it.reason != Reason::Migrating.to_string()
    })
}

#[derive(Default)]
struct Plan {
    /// Every VM that is moving, is to move, or should and cannot.
    guests: Vec<Guest>,
    moves: Vec<(GuestEntry, Owned, NodeName)>,
    stuck: Vec<(GuestEntry, Owned)>,
}

/// The plan, with every VM in it inspected. Others cost no call.
async fn plan(
    context: &Context,
    run: &mut Run,
    found: &FoundSite,
) -> Result<Plan, ConditionDetail> {
    let owners = owners::at_site(context, found.identity, |_, _| true);
    let mut plan = Plan::default();
    for _ in 0..ROUNDS {
        let survey = Survey::take(found).await?;
        plan = Plan::new(context, run, &survey, &owners);
        let is_idle = orders::count(context, found.identity) == 0;
        let moves = plan
            .moves
            .iter()
            .enumerate()
            .map(|(at, (listed, owned, _))| (listed, owned, at == 0 && is_idle));
        let stuck = plan.stuck.iter().map(|(listed, owned)| (listed, owned, false));
        let due = moves.chain(stuck).filter(|(listed, owned, is_next)| {
            !run.has_inspected(listed, *is_next)
                && run.check_listing(context, &survey, listed, owned).is_ok()
        });
        let due = Vec::from_iter(due.map(|(listed, owned, _)| (listed.clone(), owned.clone())));
        if due.is_empty() {
            break;
        }
        run.inspect(context, due).await;
    }
    Ok(plan)
}

impl Plan {
    fn new(context: &Context, run: &Run, survey: &Survey, owners: &BTreeMap<VmId, Owned>) -> Self {
        let mut plan = Self::default();
        let mut snapshot = survey.snapshot.clone();
        let mut subjects = Vec::new();
        let mut vms = Vec::new();
        for (vmid, owned) in owners {
            let (Some(listed), Some(footprint)) =
                (survey.inventory.vms.get(vmid), survey.footprints.get(vmid))
            else {
                continue;
            };
            if let Some(order) = context.migrations.of(&owned.claim.owner) {
                // The snapshot has it on both nodes.
                if listed.node != order.migration.to {
                    snapshot.evict(&listed.node, footprint);
                }
                let mut guest = survey.entry(listed, Some(owned));
                guest.node = order.migration.from.to_string();
                orders::show_in(&mut guest, GuestState::Migrating, &order.migration.to);
                plan.guests.push(guest);
                continue;
            }
            match run.movable(context, survey, listed, owned) {
                Ok(vm) => {
                    subjects.push((listed, owned, None));
                    vms.push(vm);
                }
                Err(Hold::Stranger) => {}
                // It is planned too, so that the status can say if it is in a wrong place.
                Err(hold) => {
                    let Ok((_, rules)) = owned.rules(context) else { continue };
                    let nowhere =
                        snapshot.nodes.iter().map(|it| (it.name.clone(), Rejection::Failing));
                    subjects.push((listed, owned, Some(hold)));
                    vms.push(MovableVm {
                        node: listed.node.clone(),
                        footprint: footprint.clone(),
                        constraints: rules.constraints,
                        limits: rules.limits,
                        volumes: Vec::new(),
                        barred: nowhere.collect(),
                    });
                }
            }
        }
        let rebalance = context.sites.scheduler().plan_rebalance(snapshot, &vms);
        for (index, target) in rebalance.moves {
            let (listed, owned, _) = subjects[index];
            let mut guest = survey.entry(listed, Some(owned));
            orders::show_in(&mut guest, GuestState::Queued, &target);
            plan.guests.push(guest);
            plan.moves.push((listed.clone(), owned.clone(), target));
        }
        for (index, no_fit) in rebalance.stuck {
            let (listed, owned, hold) = subjects[index].clone();
            let mut guest = survey.entry(listed, Some(owned));
            hold.unwrap_or_else(|| Hold::of_no_fit(&no_fit)).show_in(&mut guest);
            plan.guests.push(guest);
            plan.stuck.push((listed.clone(), owned.clone()));
        }
        plan
    }
}
