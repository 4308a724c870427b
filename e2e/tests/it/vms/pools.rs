//! A ProxmoxVM's addresses from pools.

use std::{sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::ipam;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::vm_harness::VmHarness;
use crate::{
    faults::matrix::{Harness, break_every_write_in},
    support::{assert_config, assert_contains, bases_and_vms},
};

const CLAIM: &str = "ipaddressclaims/a-eth0-ipv4";

fn add_pool(harness: &mut VmHarness) {
    let spec = json!({"addresses": ["192.0.2.10", "192.0.2.11"], "prefix": 24});
    harness.server.create("labpools/four", ipam::pool("four", spec));
    harness.ipam = Some(ipam::start(harness.server.client(Arc::default()), "ns"));
}

fn from_pool(harness: &VmHarness, mut fields: Value) -> Value {
    fields["networkDevices"] =
        json!([{"name": "eth0", "ipv4": {"fromPool": ipam::reference("four")}}]);
    harness.on_image(fields)
}

async fn with_vm(fields: Value) -> VmHarness {
    let mut harness = VmHarness::of_nodes(3);
    add_pool(&mut harness);
    let status = harness.make("a", from_pool(&harness, fields)).await;
    assert_eq!(status["addresses"], json!(["192.0.2.10"]));
    harness
}

async fn until_freed(harness: &VmHarness) {
    harness.until("a", |_| harness.server.list("ipaddresses").is_empty()).await;
}

#[test]
fn an_address_is_claimed_once_and_freed_after_its_vm() {
    break_every_write_in(
        async |harness: &mut VmHarness| add_pool(harness),
        async |harness| {
            harness.make("a", from_pool(harness, json!({}))).await;
            assert_eq!(harness.server.list("ipaddresses").len(), 1);
            harness.begin_deleting("a");
            until_freed(harness).await;
            assert_eq!(bases_and_vms(&harness.west).1, []);
        },
    );
}

#[tokio::test(start_paused = true)]
async fn a_retained_vm_keeps_its_address_and_gets_it_back_when_it_is_taken_over() {
    let harness = with_vm(json!({"deletion": {"policy": "Retain"}})).await;
    harness.delete("a").await;
    assert_eq!(harness.server.get(CLAIM)["metadata"]["ownerReferences"], json!([]));
    let other = harness.make("b", from_pool(&harness, json!({}))).await;
    assert_eq!(other["addresses"], json!(["192.0.2.11"]));
    harness.delete("b").await;

    harness.add("a", from_pool(&harness, json!({})));
    assert_contains(harness.until_reason("a", "Reconciled", "AddressHeld").await, "take-over");
    harness.patch("a", json!({"metadata": {"annotations": {keys::EXISTING_VM: "take-over"}}}));
    assert_eq!(harness.settled("a").await["addresses"], json!(["192.0.2.10"]));
    harness.delete("a").await;
    until_freed(&harness).await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_vm_keeps_its_address_until_it_is_destroyed() {
    let harness = with_vm(json!({"node": "pve2"})).await;
    harness.west.simulator.set_online("pve2", false);
    harness.patch("a", json!({"metadata": {"annotations": {keys::ABANDON: "true"}}}));
    harness.delete("a").await;
    sleep(Duration::from_secs(600)).await;
    let claim = harness.server.get(CLAIM);
    assert_contains(claim["metadata"]["ownerReferences"][0]["name"].to_string(), "abandoned-");

    harness.west.simulator.set_online("pve2", true);
    until_freed(&harness).await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_has_lost_its_claim_says_so_and_is_still_kept_in_sync() {
    let harness = with_vm(json!({})).await;
    harness.server.delete(CLAIM);
    harness.until_reason("a", "AddressesKnown", "AddressUnavailable").await;
    let status = harness.edit("a", json!({"options": {"tags": ["new"]}})).await;
    assert_config(&harness.vm("a"), "tags=new");
    assert_eq!(status["addresses"], json!(["192.0.2.10"]));
    assert!(harness.server.get(CLAIM).is_null());
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_paused_with_its_vm() {
    let harness = with_vm(json!({})).await;
    for paused in [json!("true"), Value::Null] {
        harness.patch("a", json!({"metadata": {"annotations": {keys::capi::PAUSED: paused}}}));
        sleep(Duration::from_secs(5)).await;
        assert_eq!(
            harness.server.get(CLAIM)["metadata"]["annotations"][keys::capi::PAUSED],
            paused
        );
    }
}
