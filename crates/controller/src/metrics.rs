//! Counts objects for a scrape.

use std::collections::BTreeSet;

use capve_api::{
    ProxmoxMachine,
    conditions::{ConditionType, Reason},
    keys,
    machine::InstanceStatus,
    vm::SyncState,
};
use capve_diagnosis::ConditionDetail;
use capve_metrics::ObjectGauges;
use capve_runtime::Object;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;

use crate::{Conditions, Context};

const POWER_STATES: [(InstanceStatus, &str); 3] = [
    (InstanceStatus::Running, "running"),
    (InstanceStatus::Stopped, "stopped"),
    (InstanceStatus::Paused, "paused"),
];
const SYNC_STATES: [(SyncState, &str); 3] = [
    (SyncState::InSync, "InSync"),
    (SyncState::OutOfSync, "OutOfSync"),
    (SyncState::PendingRestart, "PendingRestart"),
];

/// The metrics in Prometheus's text format. Only the leader tells of objects, so that sums are
/// right.
pub fn scrape(context: &Context) -> String {
    let metrics = context.sites.metrics();
    let objects = (metrics.leader.get() == 1).then(|| object_gauges(context).render());
    metrics.render() + &objects.unwrap_or_default()
}

fn object_gauges(context: &Context) -> ObjectGauges {
    let gauges = ObjectGauges::default();
    for (kind, count) in context.orphans.counts() {
        gauges.orphans.with([kind]).set(count);
    }
    for cluster in context.proxmox_clusters.store.state() {
        count_faults(
            &gauges,
            &*cluster,
            cluster.status.as_ref().and_then(|it| it.conditions.as_deref()),
        );
    }
    for machine in context.proxmox_machines.store.state() {
        count_faults(
            &gauges,
            &*machine,
            machine.status.as_ref().and_then(|it| it.conditions.as_deref()),
        );
        let cluster = machine.labels().get(keys::capi::CLUSTER_NAME).map_or("", String::as_str);
        gauges.machines.with([machine.namespace_name(), cluster, state(&machine)]).inc();
        let is_misplaced = machine.status.as_ref().is_some_and(|it| is_misplaced(&it.conditions));
        gauges.misplaced.with([machine.namespace_name(), cluster]).inc_by(is_misplaced.into());
    }
    for vm in context.vms.store.state() {
        let status = vm.status.clone().unwrap_or_default();
        let name = vm.name_any();
        count_faults(&gauges, &*vm, status.conditions.as_deref());
        gauges
            .misplaced
            .with([vm.namespace_name(), ""])
            .inc_by(is_misplaced(&status.conditions).into());
        for (state, label) in POWER_STATES {
            gauges
                .vm_power
                .with([vm.namespace_name(), &name, label])
                .set((status.instance_status == Some(state)).into());
        }
        for (state, label) in SYNC_STATES {
            gauges
                .vm_sync
                .with([vm.namespace_name(), &name, label])
                .set((status.sync == Some(state)).into());
        }
    }
    gauges
}

fn is_misplaced(conditions: &Option<Vec<Condition>>) -> bool {
    Conditions::find(conditions, ConditionType::WellPlaced).is_some_and(|it| it.status == "False")
}

fn state(machine: &ProxmoxMachine) -> &'static str {
    let status = machine.status.as_ref().filter(|status| status.initialization.is_some());
    match status.map(|status| status.instance_status) {
        _ if machine.is_deleting() => "deleting",
        None => "provisioning",
        Some(power) => POWER_STATES
            .into_iter()
            .find(|(it, _)| Some(*it) == power)
            .map_or("missing", |(_, label)| label),
    }
}

fn count_faults<K: Object>(gauges: &ObjectGauges, object: &K, conditions: Option<&[Condition]>) {
    let unmet = conditions.into_iter().flatten().filter(|it| it.status == "False");
    for name in BTreeSet::from_iter(unmet.map(|condition| &condition.reason)) {
        let reason = name.parse::<Reason>().ok().filter(|reason| *reason != Reason::NotPaused);
        if reason.is_some_and(|reason| ConditionDetail::new(reason, "").is_fault()) {
            gauges.faults.with([object.namespace_name(), &K::kind(&()), name]).inc();
        }
    }
}
