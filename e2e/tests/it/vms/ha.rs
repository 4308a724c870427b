//! ProxmoxVMs under Proxmox's HA manager.

use std::time::Duration;

use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Profile, Release};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::vm_harness::{VmHarness, site};
use crate::{
    faults::matrix::Harness,
    site::ha::with_ha,
    support::{fixture::condition, ha_entries},
};

fn harness() -> VmHarness {
    let harness = VmHarness::of_profiles(|release: Release| Profile {
        storages: Profile::shared_storage().storages,
        ..Profile::cluster(release, 3)
    });
    harness.west.allow_ha().unwrap();
    harness.east.allow_ha().unwrap();
    harness
}

/// Makes `a` on pve2 of the site `name`, and waits until it is enrolled.
async fn enrolled(harness: &VmHarness, name: &str) {
    let fields = json!({
        "sites": [site(name)], "node": "pve2", "storage": "ceph", "placement": {"nodes": ["pve2", "pve3"]},
        "drift": {"allowRestart": true},
    });
    harness.add("a", with_ha(harness.on_image(fields)));
    harness.until_reason("a", "HighlyAvailable", "AsExpected").await;
}

async fn is_enrolled(proxmox: &Proxmox) -> bool {
    ha_entries(proxmox).await.iter().any(|entry| entry.starts_with("vm:"))
}

#[tokio::test(start_paused = true)]
async fn a_vm_fails_over_within_its_nodes_and_goes_with_its_entries() {
    for name in ["west", "east"] {
        let harness = harness();
        let proxmox = if name == "west" { &harness.west } else { &harness.east };
        enrolled(&harness, name).await;
        proxmox.simulator.cut_power("pve2").await;
        let is_back = |object: &Value| {
            object["status"]["node"] == "pve3" && condition(object, "Ready")["status"] == "True"
        };
        harness.until("a", is_back).await;
        proxmox.simulator.boot("pve2");
        harness.delete("a").await;
        assert_eq!(ha_entries(proxmox).await, [""; 0]);
        harness.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_to_be_off_stays_off_and_is_enrolled_again_once_it_runs() {
    let harness = harness();
    enrolled(&harness, "west").await;
    harness.edit("a", json!({"powerState": "Stopped"})).await;
    sleep(Duration::from_secs(600)).await;
    assert!(!harness.vm("a").running && !is_enrolled(&harness.west).await);
    assert_eq!(condition(&harness.get("a"), "HighlyAvailable")["status"], "False");

    harness.edit("a", json!({"powerState": "Running"})).await;
    harness.until_reason("a", "HighlyAvailable", "AsExpected").await;
    assert!(harness.vm("a").running && is_enrolled(&harness.west).await);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_enrolled_vm_is_restarted_for_an_edit_and_started_after_a_stop_by_hand() {
    let harness = harness();
    enrolled(&harness, "west").await;
    let status = harness.edit("a", json!({"hardware": {"cpu": 3}})).await;
    assert_eq!((&status["sync"], &status["instanceStatus"]), (&json!("InSync"), &json!("running")));
    assert!(is_enrolled(&harness.west).await);

    harness.by_hand("a", "POST status/stop", Value::Null).await;
    harness.until_reason("a", "Ready", "VMStopped").await;
    harness.until("a", |object| condition(object, "Ready")["status"] == "True").await;
    assert!(harness.vm("a").running && is_enrolled(&harness.west).await);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn turning_ha_off_removes_the_entries_and_the_condition() {
    let harness = harness();
    enrolled(&harness, "west").await;
    harness.edit("a", json!({"highAvailability": null})).await;
    assert_eq!(ha_entries(&harness.west).await, [""; 0]);
    assert_eq!(condition(&harness.get("a"), "HighlyAvailable")["status"], Value::Null);
    assert!(harness.vm("a").running);
}

#[tokio::test(start_paused = true)]
async fn a_retained_vm_stays_under_ha() {
    let harness = harness();
    enrolled(&harness, "west").await;
    let entries = ha_entries(&harness.west).await;
    harness.edit("a", json!({"deletion": {"policy": "Retain"}})).await;
    harness.delete("a").await;
    assert_eq!(ha_entries(&harness.west).await, entries);
}
