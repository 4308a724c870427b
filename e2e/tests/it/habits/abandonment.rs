//! A ProxmoxVM whose node is dead can be abandoned, and its VM is still dealt with.

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, replace, vm_numbered};
use crate::{faults::matrix::Setting, support::assert_contains, vms::yard::Yard};

/// Makes the VM 200 with `fields` on a node that then dies, and abandons it. Returns the name of the object with its record.
async fn abandon(yard: &Yard, fields: Value) -> String {
    make_on_pve2(yard, fields).await;
    abandon_with_its_node(yard).await
}

async fn make_on_pve2(yard: &Yard, mut fields: Value) {
    (fields["node"], fields["vmID"]) = (json!("pve2"), json!(200));
    yard.make("a", fields).await;
}

async fn abandon_with_its_node(yard: &Yard) -> String {
    yard.west.simulator.set_online("pve2", false);
    yard.server.annotate("proxmoxvms/a", keys::ABANDON);
    yard.delete("a").await;
    let record_owner = yard.server.list("proxmoxvms").remove(0);
    let name = record_owner["metadata"]["name"].as_str().unwrap();
    assert_contains(yard.until_reason(name, "Ready", "VMAbandoned").await, "VM 200");
    name.to_owned()
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_vm_holds_its_address_and_is_destroyed_when_its_node_is_back() {
    let yard = Yard::of_nodes(3);
    let spec = yard.on_image(json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}}));
    let record_owner = abandon(&yard, spec.clone()).await;
    replace(&yard.server, &format!("proxmoxvms/{record_owner}"), json!({}));
    sleep(5 * MINUTE).await;
    yard.tap().crash();
    yard.add("a", spec);
    assert_contains(yard.until_reason("a", "Ready", "AddressHeld").await, "abandoned VM 200");
    yard.west.simulator.set_online("pve2", true);
    yard.until(&record_owner, Value::is_null).await;
    assert_ne!(yard.settled("a").await["vmID"], 200);
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_vm_that_is_to_be_retained_is_released_and_not_destroyed() {
    let yard = Yard::of_nodes(3);
    let record_owner = abandon(&yard, json!({"deletion": {"policy": "Retain"}})).await;
    yard.west.simulator.set_online("pve2", true);
    yard.until(&record_owner, Value::is_null).await;
    assert_contains(&vm_numbered(&yard.west, 200).config["description"], "capve-released:");
}

#[tokio::test(start_paused = true)]
async fn removing_the_record_gives_the_vm_up_and_makes_no_other() {
    let yard = Yard::of_nodes(3);
    let record_owner = abandon(&yard, json!({})).await;
    let record = record_owner.replace("abandoned-", keys::ABANDONED_PREFIX);
    yard.patch(&record_owner, json!({"metadata": {"annotations": {record: null}}}));
    yard.until(&record_owner, Value::is_null).await;
    assert_eq!(yard.west.simulator.vms().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_object_that_is_restored_after_it_was_abandoned_keeps_its_vm() {
    let yard = Yard::of_nodes(3);
    make_on_pve2(&yard, json!({})).await;
    let backup = yard.server.backup("proxmoxvms/a");
    let record_owner = abandon_with_its_node(&yard).await;
    // The record gets no reconcile of its own between the two.
    yard.server.create("proxmoxvms/a", backup);
    yard.west.simulator.set_online("pve2", true);
    yard.until(&record_owner, Value::is_null).await;
    yard.until_reason("a", "Ready", "VMRunning").await;
    assert!(yard.west.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_restored_object_whose_claim_cannot_be_read_does_not_lose_its_vm() {
    let yard = Yard::of_nodes(3);
    make_on_pve2(&yard, json!({})).await;
    let mut backup = yard.server.backup("proxmoxvms/a");
    backup["metadata"]["annotations"][keys::CLAIM] = json!("{");
    let record_owner = abandon_with_its_node(&yard).await;
    yard.server.create("proxmoxvms/a", backup);
    yard.west.simulator.set_online("pve2", true);
    sleep(10 * MINUTE).await;
    assert_contains(
        yard.until_reason(&record_owner, "Ready", "VMAbandoned").await,
        "cannot be read",
    );
    assert!(yard.west.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
}
