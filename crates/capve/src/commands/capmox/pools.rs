//! The address pools of CAPMOX's clusters, and those that its machines name.

use serde_json::{Value, json};

use super::{
    fields::{pruned, text},
    lookup::Objects,
};
use crate::commands::manifest::objects::{items, name};

const GROUP: &str = "ipam.cluster.x-k8s.io";
const KIND: &str = "InClusterIPPool";
/// What CAPMOX's CRDs give a cluster's pool that has no metric.
const DEFAULT_METRIC: u32 = 100;
/// How long CAPMOX 0.9 lets a freed address rest.
const REUSE_SECONDS: u32 = 60;
const METRIC_ANNOTATIONS: [&str; 2] = ["ipam.capmox.cluster.x-k8s.io/gateway-metric", "metric"];

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// The family's field in a NIC of ours, which begins CAPMOX's fields for it too.
    pub fn field(self) -> &'static str {
        if self == Self::V4 { "ipv4" } else { "ipv6" }
    }

    pub fn of(address: &str) -> Self {
        if address.contains(':') { Self::V6 } else { Self::V4 }
    }
}

/// A pool that a NIC takes an address from.
pub struct Pool {
    pub reference: Value,
    pub family: Family,
    /// The metric of the route through its gateway. It is null if that is not known, or there is none.
    pub metric: Value,
}

/// The settings of one zone of a ProxmoxCluster, or the cluster's own.
pub struct Zone<'a> {
    /// How the names of its pools begin.
    prefix: String,
    settings: &'a Value,
}

impl<'a> Zone<'a> {
    /// The cluster's own settings, and then each of its zones.
    fn all(cluster: &'a Value) -> Vec<Self> {
        let own = Self { prefix: name(cluster).to_owned(), settings: &cluster["spec"] };
        let zones = items(&cluster["spec"]["zoneConfig"]).map(|settings| Self {
            prefix: format!("{}-{}", name(cluster), text(&settings["zone"])),
            settings,
        });
        [own].into_iter().chain(zones).collect()
    }

    pub fn find(cluster: &'a Value, zone: &Value) -> Option<Self> {
        let zone = if zone == "default" { &Value::Null } else { zone };
        Self::all(cluster).into_iter().find(|it| it.settings["zone"] == *zone)
    }

    pub fn name_servers(&self) -> &'a Value {
        &self.settings["dnsServers"]
    }

    fn config(&self, family: Family) -> Option<&'a Value> {
        self.settings.get(format!("{}Config", family.field())).filter(|it| !it.is_null())
    }

    fn pool_name(&self, family: Family) -> String {
        format!("{}-{}-icip", self.prefix, if family == Family::V4 { "v4" } else { "v6" })
    }

    pub fn pool(&self, family: Family) -> Option<Pool> {
        let config = self.config(family)?;
        let reference = json!({"apiGroup": GROUP, "kind": KIND, "name": self.pool_name(family)});
        let metric = config.get("metric").cloned().unwrap_or(json!(DEFAULT_METRIC));
        Some(Pool { reference, family, metric: gateway_metric(config, metric) })
    }
}

/// With no metric, CAPMOX's default route has the lowest.
fn gateway_metric(pool_spec: &Value, stated: Value) -> Value {
    match stated {
        _ if text(&pool_spec["gateway"]).is_empty() => Value::Null,
        Value::Null => json!(0),
        stated => stated,
    }
}

/// The pool that `reference` names, if it is among `objects`.
pub fn find(objects: Objects, namespace: &str, reference: &Value) -> Option<Pool> {
    let pool = objects.find(reference["kind"].as_str()?, namespace, reference["name"].as_str()?)?;
    let annotations = &pool["metadata"]["annotations"];
    let metric =
        METRIC_ANNOTATIONS.iter().find_map(|key| text(&annotations[key]).parse::<u32>().ok());
    Some(Pool {
        metric: gateway_metric(&pool["spec"], json!(metric)),
        ..assume(reference, Family::of(pool["spec"]["addresses"][0].as_str()?))
    })
}

/// The pool that `reference` names, of which nothing is known but its family.
pub fn assume(reference: &Value, family: Family) -> Pool {
    let mut reference = reference.clone();
    if let Some(fields) = reference.as_object_mut() {
        // CAPMOX ignores the group that it is given.
        fields.insert("apiGroup".into(), json!(GROUP));
    }
    Pool { reference, family, metric: Value::Null }
}

/// The pools that CAPMOX makes for `cluster`, less those that are among `objects`.
pub fn missing(objects: Objects, cluster: &Value) -> Vec<Value> {
    let namespace = &cluster["metadata"]["namespace"];
    let rest = text(&cluster["apiVersion"]).ends_with("v1alpha2").then_some(REUSE_SECONDS);
    let mut pools = Vec::new();
    for zone in Zone::all(cluster) {
        for family in Family::BOTH {
            let name = zone.pool_name(family);
            if let Some(config) = zone.config(family)
                && objects.find(KIND, &text(namespace), &name).is_none()
            {
                pools.push(pruned(json!({
                    "apiVersion": format!("{GROUP}/v1alpha2"), "kind": KIND,
                    "metadata": {"name": name, "namespace": namespace},
                    "spec": {"addresses": config["addresses"], "prefix": config["prefix"], "gateway": config["gateway"], "addressReuseGracePeriodSeconds": rest},
                })));
            }
        }
    }
    pools
}
