//! Measures reconciles, and counts objects for a scrape.

use std::collections::BTreeSet;

use capve_api::{ProxmoxMachine, conditions::Reason, keys, machine::InstanceStatus, vm::SyncState};
use capve_metrics::ObjectGauges;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{ResourceExt, runtime::controller::Action};
use tokio::time::Instant;

use crate::{ConditionDetail, Context, Object, objects::is_outdated};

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

impl Context {
    pub async fn measure<K: Object>(
        &self,
        object: &K,
        reconcile: impl Future<Output = kube::Result<Action>>,
    ) -> kube::Result<Action> {
        let (start, kind, metrics) = (Instant::now(), K::kind(&()), self.sites.metrics());
        let result = reconcile.await;
        if result.is_ok() {
            self.failures.reset(object);
        }
        let outcome = match &result {
            Ok(_) => "ok",
            Err(error) if is_outdated(error) => "conflict",
            Err(_) => "error",
        };
        metrics.reconciles.with([&kind, outcome]).inc();
        metrics.reconcile_time.observe([&kind], start.elapsed());
        result
    }

    /// The metrics in Prometheus's text format. Only the leader tells of objects, so that sums are
    /// right.
    pub fn scrape(&self) -> String {
        let metrics = self.sites.metrics();
        let objects = (metrics.leader.get() == 1).then(|| self.object_gauges().render());
        metrics.render() + &objects.unwrap_or_default()
    }

    fn object_gauges(&self) -> ObjectGauges {
        let gauges = ObjectGauges::default();
        for (kind, count) in self.orphans.counts() {
            gauges.orphans.with([kind]).set(count);
        }
        for cluster in self.proxmox_clusters.store.state() {
            count_faults(
                &gauges,
                &*cluster,
                cluster.status.as_ref().and_then(|it| it.conditions.as_deref()),
            );
        }
        for machine in self.proxmox_machines.store.state() {
            count_faults(
                &gauges,
                &*machine,
                machine.status.as_ref().and_then(|it| it.conditions.as_deref()),
            );
            let cluster = machine.labels().get(keys::capi::CLUSTER_NAME).map_or("", String::as_str);
            gauges.machines.with([machine.namespace_name(), cluster, state(&machine)]).inc();
        }
        for vm in self.vms.store.state() {
            let (status, name) = (vm.status.clone().unwrap_or_default(), vm.name_any());
            count_faults(&gauges, &*vm, status.conditions.as_deref());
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
