//! Pools of the in-cluster IPAM provider, which every lab runs.

use serde_json::{Value, json};

const GROUP: &str = "ipam.cluster.x-k8s.io";

pub fn pool(name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1alpha2"), "kind": "InClusterIPPool", "metadata": {"name": name}, "spec": spec})
}

pub fn reference(name: &str) -> Value {
    json!({"apiGroup": GROUP, "kind": "InClusterIPPool", "name": name})
}
