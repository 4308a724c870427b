//! A ProxmoxVM whose node is dead can be abandoned, and its VM is still dealt with.

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, replace, vm_numbered};
use crate::{faults::matrix::Harness, support::assert_contains, vms::vm_harness::VmHarness};

/// Makes the VM 200 with `fields` on a node that then dies, and abandons it. Returns the name of the object with its record.
async fn abandon(harness: &VmHarness, fields: Value) -> String {
    make_on_pve2(harness, fields).await;
    abandon_with_its_node(harness).await
}

async fn make_on_pve2(harness: &VmHarness, mut fields: Value) {
    (fields["node"], fields["vmID"]) = (json!("pve2"), json!(200));
    harness.make("a", fields).await;
}

async fn abandon_with_its_node(harness: &VmHarness) -> String {
    harness.west.simulator.set_online("pve2", false);
    harness.server.annotate("proxmoxvms/a", keys::ABANDON);
    harness.delete("a").await;
    let record_owner = harness.server.list("proxmoxvms").remove(0);
    let name = record_owner["metadata"]["name"].as_str().unwrap();
    assert_contains(harness.until_reason(name, "Ready", "VMAbandoned").await, "VM 200");
    name.to_owned()
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_vm_holds_its_address_and_is_destroyed_when_its_node_is_back() {
    let harness = VmHarness::of_nodes(3);
    let spec = harness.on_image(json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}}));
    let record_owner = abandon(&harness, spec.clone()).await;
    replace(&harness.server, &format!("proxmoxvms/{record_owner}"), json!({}));
    sleep(5 * MINUTE).await;
    harness.injector().crash();
    harness.add("a", spec);
    assert_contains(harness.until_reason("a", "Ready", "AddressHeld").await, "abandoned VM 200");
    harness.west.simulator.set_online("pve2", true);
    harness.until(&record_owner, Value::is_null).await;
    assert_ne!(harness.settled("a").await["vmID"], 200);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_vm_that_is_to_be_retained_is_released_and_not_destroyed() {
    let harness = VmHarness::of_nodes(3);
    let record_owner = abandon(&harness, json!({"deletion": {"policy": "Retain"}})).await;
    harness.west.simulator.set_online("pve2", true);
    harness.until(&record_owner, Value::is_null).await;
    assert_contains(&vm_numbered(&harness.west, 200).config["description"], "capve-released:");
}

#[tokio::test(start_paused = true)]
async fn removing_the_record_gives_the_vm_up_and_makes_no_other() {
    let harness = VmHarness::of_nodes(3);
    let record_owner = abandon(&harness, json!({})).await;
    let record = record_owner.replace("abandoned-", keys::ABANDONED_PREFIX);
    harness.patch(&record_owner, json!({"metadata": {"annotations": {record: null}}}));
    harness.until(&record_owner, Value::is_null).await;
    assert_eq!(harness.west.simulator.vms().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_restored_after_it_was_abandoned_keeps_its_vm() {
    let harness = VmHarness::of_nodes(3);
    make_on_pve2(&harness, json!({})).await;
    let backup = harness.server.backup("proxmoxvms/a");
    let record_owner = abandon_with_its_node(&harness).await;
    // The record gets no reconcile of its own between the two.
    harness.server.create("proxmoxvms/a", backup);
    harness.west.simulator.set_online("pve2", true);
    harness.until(&record_owner, Value::is_null).await;
    harness.until_reason("a", "Ready", "VMRunning").await;
    assert!(harness.west.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_restored_object_whose_claim_cannot_be_read_does_not_lose_its_vm() {
    let harness = VmHarness::of_nodes(3);
    make_on_pve2(&harness, json!({})).await;
    let mut backup = harness.server.backup("proxmoxvms/a");
    backup["metadata"]["annotations"][keys::CLAIM] = json!("{");
    let record_owner = abandon_with_its_node(&harness).await;
    harness.server.create("proxmoxvms/a", backup);
    harness.west.simulator.set_online("pve2", true);
    sleep(10 * MINUTE).await;
    assert_contains(
        harness.until_reason(&record_owner, "Ready", "VMAbandoned").await,
        "cannot be read",
    );
    assert!(harness.west.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
}
