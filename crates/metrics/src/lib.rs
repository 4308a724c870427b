//! Every Prometheus metric of the manager. Users rely on their names and labels.
//!
//! This crate is internal to CAPVE and offers no stable interface.

use std::time::Duration;

use prometheus_client::{
    encoding::prometheus_text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A metric with `N` labels.
pub struct Labelled<M, const N: usize> {
    keys: [&'static str; N],
    series: Family<Vec<(&'static str, String)>, M>,
}

impl<M: Clone, const N: usize> Labelled<M, N> {
    fn register(
        registry: &mut Registry,
        name: &str,
        keys: [&'static str; N],
        help: &str,
        new: fn() -> M,
    ) -> Self
    where
        Family<Vec<(&'static str, String)>, M>: Metric,
    {
        let series = Family::new_with_constructor(new);
        registry.register(name, help, series.clone());
        Self { keys, series }
    }

    /// Each value must be from a small set, or name an object that exists.
    pub fn with(&self, values: [&str; N]) -> M {
        self.series
            .get_or_create_owned(&self.keys.into_iter().zip(values.map(String::from)).collect())
    }
}

impl<const N: usize> Labelled<Histogram, N> {
    pub fn observe(&self, values: [&str; N], time: Duration) {
        self.with(values).observe(time.as_secs_f64());
    }
}

/// A histogram from 10 ms to 41 s, which is past a request's time limit.
fn short_times() -> Histogram {
    Histogram::new(exponential_buckets(0.01, 4.0, 7))
}

/// A histogram from half a second to 17 minutes.
fn long_times() -> Histogram {
    Histogram::new(exponential_buckets(0.5, 2.0, 12))
}

fn text(registry: &Registry) -> String {
    let mut text = String::new();
    encode(&mut text, registry).map(|()| text).unwrap_or_default()
}

/// What one manager has done since its start.
pub struct Metrics {
    pub leader: Gauge,
    pub reconciles: Labelled<Counter, 2>,
    pub reconcile_time: Labelled<Histogram, 1>,
    pub errors: Labelled<Counter, 2>,
    pub requests: Labelled<Counter, 3>,
    pub request_time: Labelled<Histogram, 2>,
    pub task_time: Labelled<Histogram, 2>,
    pub provision_time: Labelled<Histogram, 1>,
    registry: Registry,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("capve");
        let leader = Gauge::default();
        let all = &mut registry;
        all.register("leader", "Whether this manager is the one that acts", leader.clone());
        Self {
            leader,
            reconciles: Labelled::register(
                all,
                "reconciles",
                ["kind", "result"],
                "Passes over an object",
                Counter::default,
            ),
            reconcile_time: Labelled::register(
                all,
                "reconcile_duration_seconds",
                ["kind"],
                "How long passes took",
                short_times,
            ),
            errors: Labelled::register(
                all,
                "errors",
                ["kind", "reason"],
                "Faults that were reported on an object",
                Counter::default,
            ),
            requests: Labelled::register(
                all,
                "proxmox_requests",
                ["method", "route", "code"],
                "Requests to Proxmox",
                Counter::default,
            ),
            request_time: Labelled::register(
                all,
                "proxmox_request_duration_seconds",
                ["method", "route"],
                "How long requests to Proxmox took",
                short_times,
            ),
            task_time: Labelled::register(
                all,
                "proxmox_task_duration_seconds",
                ["type", "result"],
                "How long Proxmox tasks were waited for",
                long_times,
            ),
            provision_time: Labelled::register(
                all,
                "provision_duration_seconds",
                ["kind"],
                "The time from a claim until its VM was provisioned",
                long_times,
            ),
            registry,
        }
    }
}

impl Metrics {
    pub fn render(&self) -> String {
        text(&self.registry)
    }
}

/// How objects stand. It is made anew for each scrape, so a series goes with its object.
pub struct ObjectGauges {
    pub machines: Labelled<Gauge, 3>,
    pub faults: Labelled<Gauge, 3>,
    pub vm_power: Labelled<Gauge, 3>,
    pub vm_sync: Labelled<Gauge, 3>,
    pub orphans: Labelled<Gauge, 1>,
    pub misplaced: Labelled<Gauge, 2>,
    registry: Registry,
}

impl Default for ObjectGauges {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("capve");
        let help = "VMs, seeds and disks of this installation that no object names";
        let orphans = Labelled::register(&mut registry, "orphans", ["kind"], help, Gauge::default);
        let help = "VMs that share a node with their control plane, or break a required rule";
        let misplaced = Labelled::register(
            &mut registry,
            "misplaced_vms",
            ["namespace", "cluster"],
            help,
            Gauge::default,
        );
        let mut gauge =
            |name, keys, help| Labelled::register(&mut registry, name, keys, help, Gauge::default);
        Self {
            orphans,
            misplaced,
            machines: gauge("machines", ["namespace", "cluster", "state"], "ProxmoxMachines"),
            faults: gauge(
                "faulty_objects",
                ["namespace", "kind", "reason"],
                "Objects that have a fault now",
            ),
            vm_power: gauge(
                "vm_power",
                ["namespace", "name", "state"],
                "The power state of a ProxmoxVM",
            ),
            vm_sync: gauge(
                "vm_sync",
                ["namespace", "name", "state"],
                "The sync state of a ProxmoxVM",
            ),
            registry,
        }
    }
}

impl ObjectGauges {
    pub fn render(&self) -> String {
        text(&self.registry)
    }
}
