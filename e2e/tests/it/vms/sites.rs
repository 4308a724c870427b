//! The choice among several Proxmox clusters.

use std::time::Duration;

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::vm_harness::{VmHarness, both_sites, site};
use crate::{
    faults::matrix::Harness,
    support::{assert_contains, merge},
};

fn anywhere(fields: Value) -> Value {
    let mut spec = both_sites();
    merge(&mut spec, fields);
    spec
}

/// Makes `count` at once, and returns the site and node of each, in order.
async fn places(harness: &VmHarness, prefix: &str, count: usize, fields: Value) -> Vec<String> {
    let (names, mut places) = ((0..count).map(|index| format!("{prefix}{index}")), Vec::new());
    names.clone().for_each(|name| harness.add(&name, anywhere(fields.clone())));
    for name in names {
        let status = harness.settled(&name).await;
        places.push(["site", "node"].map(|key| status[key].as_str().unwrap()).join("/"));
    }
    places.sort();
    places
}

#[tokio::test(start_paused = true)]
async fn the_least_loaded_site_where_it_fits_wins() {
    let harness = VmHarness::new();
    harness.make("big", json!({"hardware": {"memory": 200 * 1024}})).await;
    assert_eq!(places(&harness, "a", 2, json!({})).await, ["east/pve1", "east/pve2"]);
    harness.east.simulator.set_bridges("pve1", &[]);
    harness.east.simulator.set_bridges("pve2", &[]);
    sleep(Duration::from_secs(300)).await;
    assert_eq!(places(&harness, "b", 1, json!({})).await, ["west/pve2"]);
}

#[tokio::test(start_paused = true)]
async fn a_group_is_spread_over_sites_before_nodes_or_kept_on_one() {
    let harness = VmHarness::new();
    harness.make("big", json!({"hardware": {"memory": 200 * 1024}})).await;
    let apart = json!({"placement": {"antiAffinity": [{"group": "lb", "required": true}]}});
    assert_eq!(places(&harness, "a", 2, apart.clone()).await, ["east/pve1", "west/pve2"]);
    assert_eq!(places(&harness, "b", 2, apart.clone()).await, ["east/pve2", "west/pve1"]);
    harness.add("fifth", anywhere(apart));
    let message = harness.until_reason("fifth", "Ready", "Unschedulable").await;
    ["Site west", "Site east", "lb"].iter().for_each(|part| assert_contains(&message, part));

    let together = json!({"placement": {"affinity": [{"group": "db", "required": true}]}, "hardware": {"memory": 64 * 1024}});
    let mut found = places(&harness, "c", 3, together).await;
    found.dedup();
    assert_eq!(found.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_site_that_hangs_is_taken_to_lack_a_vm_only_on_the_users_word() {
    let harness = VmHarness::new();
    assert_eq!(harness.make("old", both_sites()).await["site"], "west");
    sleep(Duration::from_secs(30)).await;
    harness.west.simulator.set_hanging("pve1", true);
    harness.add("new", both_sites());
    assert_contains(harness.until_reason("new", "Ready", "ProxmoxUnreachable").await, "=ignore");
    harness.patch("new", json!({"metadata": {"annotations": {keys::EXISTING_VM: "ignore"}}}));
    assert_eq!(harness.settled("new").await["site"], "east");

    harness.patch("old", json!({"metadata": {"annotations": null}, "status": null}));
    assert_contains(
        harness.until_reason("old", "Reconciled", "ProxmoxUnreachable").await,
        "Site west",
    );
    harness.west.simulator.set_hanging("pve1", false);
    assert_eq!(harness.settled("old").await["site"], "west");
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_site_may_be_renamed_and_must_not_be_removed() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    harness.patch("a", json!({"spec": {"sites": [site("east")]}}));
    harness.begin_deleting("a");
    harness.until_reason("a", "Ready", "WrongSite").await;
    let mut renamed = site("west");
    renamed["name"] = json!("home");
    harness.patch("a", json!({"spec": {"sites": [site("east"), renamed]}}));
    harness.until("a", Value::is_null).await;
    harness.audit().await;
}
