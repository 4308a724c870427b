//! A credentials Secret stays for as long as an object needs it.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::matrix::Harness,
    vms::vm_harness::{VmHarness, site},
};

const IN_USE: &str = "infrastructure.cluster.x-k8s.io/capve-in-use";

async fn finalizers(harness: &VmHarness) -> Value {
    sleep(Duration::from_secs(5)).await;
    harness.server.get("secrets/west")["metadata"]["finalizers"].take()
}

#[tokio::test(start_paused = true)]
async fn the_first_releases_finalizers_give_way_to_the_shared_one() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    let first = json!([
        "infrastructure.cluster.x-k8s.io/capve-vms",
        "another.example/keep",
        "infrastructure.cluster.x-k8s.io/capve-0011223344556677",
    ]);
    harness.server.patch("secrets/west", json!({"metadata": {"finalizers": first}}));
    assert_eq!(finalizers(&harness).await, json!(["another.example/keep", IN_USE]));
    harness.delete("a").await;
    assert_eq!(finalizers(&harness).await, json!(["another.example/keep"]));
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_name_does_not_let_the_secret_go() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    harness.server.delete("secrets/west");
    let mut mistyped = site("west");
    mistyped["serverRef"]["secretRef"]["name"] = json!("wset");
    harness.patch("a", json!({"spec": {"sites": [mistyped]}}));
    harness.until_reason("a", "Reconciled", "InvalidCredentials").await;
    assert_eq!(finalizers(&harness).await, json!([IN_USE]));

    harness.edit("a", json!({"sites": [site("west")]})).await;
    harness.delete("a").await;
    assert_eq!(finalizers(&harness).await, Value::Null);
}
