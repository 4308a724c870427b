//! What becomes of addresses from pools when things go wrong, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_e2e::ipam;
use serde_json::json;
use tokio::time::sleep;

use super::machine_harness::{CLUSTER, MACHINE, MachineHarness};
use crate::support::{assert_contains, fixture::condition, writes};

const CLAIM: &str = "ipaddressclaims/a-eth0-ipv4";

async fn with_a_cluster() -> MachineHarness {
    let mut harness = MachineHarness::new();
    harness.use_pools();
    harness.add_cluster().await;
    harness
}

async fn running() -> MachineHarness {
    let harness = with_a_cluster().await;
    harness.add_machine();
    harness.bring_up().await;
    harness
}

#[tokio::test(start_paused = true)]
async fn a_wrong_pool_is_named_and_can_be_corrected_before_anything_is_made() {
    let harness = with_a_cluster().await;
    let with_pool = |pool| {
        let mut spec = harness.machine_spec.clone();
        spec["networkDevices"][0]["ipv4"]["fromPool"] = ipam::reference(pool);
        json!({"spec": spec})
    };
    harness.add_machine_with(with_pool("misspelt"));
    assert_contains(
        harness.until_reason(MACHINE, "Ready", "AddressUnavailable").await,
        "LabPool misspelt",
    );
    harness.server.patch(MACHINE, with_pool("six"));
    assert_contains(harness.until_reason(MACHINE, "Ready", "InvalidSpec").await, "other family");
    assert_eq!(writes(&harness.proxmox), [""; 0]);
    harness.server.patch(MACHINE, with_pool("four"));
    harness.bring_up().await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_running_machine_that_loses_its_claim_says_so_and_claims_no_other_address() {
    let harness = running().await;
    let addresses = harness.server.get(MACHINE)["status"]["addresses"].take();
    harness.server.delete(CLAIM);
    assert_contains(
        harness.until_reason(MACHINE, "AddressesKnown", "AddressUnavailable").await,
        "is gone",
    );
    sleep(Duration::from_secs(300)).await;
    assert!(harness.server.get(CLAIM).is_null());
    assert_eq!(harness.server.get(MACHINE)["status"]["addresses"], addresses);
    harness.until_true(MACHINE, "Ready").await;
}

#[tokio::test(start_paused = true)]
async fn claims_that_a_restore_has_left_with_no_owner_are_taken_back() {
    let harness = running().await;
    for claim in [CLAIM, "ipaddressclaims/c-control-plane-endpoint"] {
        harness.server.patch(claim, json!({"metadata": {"ownerReferences": null}}));
    }
    sleep(Duration::from_secs(120)).await;
    [CLUSTER, MACHINE].iter().for_each(|name| harness.server.delete(name));
    harness.until_gone(CLUSTER).await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn giving_an_abandoned_vm_up_frees_its_addresses() {
    let harness = running().await;
    harness.proxmox.simulator.set_online("pve2", false);
    harness.server.annotate(MACHINE, keys::ABANDON);
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    sleep(Duration::from_secs(300)).await;
    assert_eq!(harness.leased().len(), 3);
    // As a restore from backup does.
    harness.server.patch(CLAIM, json!({"metadata": {"ownerReferences": null}}));

    let record = format!("{}{}", keys::ABANDONED_PREFIX, harness.claim().unwrap().uuid);
    harness.server.patch(CLUSTER, json!({"metadata": {"annotations": {record: null}}}));
    harness.until("only the endpoint to be left", || harness.leased().len() == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_restored_after_it_was_abandoned_keeps_its_vm_and_its_addresses() {
    let harness = running().await;
    let (backup, leased) = (harness.server.backup(MACHINE), harness.leased());
    harness.proxmox.simulator.set_online("pve2", false);
    harness.server.annotate(MACHINE, keys::ABANDON);
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    harness.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;

    harness.server.create(MACHINE, backup);
    harness.proxmox.simulator.set_online("pve2", true);
    harness.until_true(CLUSTER, "CleanedUp").await;
    sleep(Duration::from_secs(300)).await;
    assert!(harness.proxmox.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
    assert_eq!(harness.leased(), leased);
    let owner = &harness.server.get(CLAIM)["metadata"]["ownerReferences"][0];
    assert_eq!(owner["uid"], harness.server.get(MACHINE)["metadata"]["uid"]);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_loses_its_endpoints_claim_says_so_and_stays_ready() {
    let harness = with_a_cluster().await;
    harness.until_true(CLUSTER, "EndpointHeld").await;
    harness.server.delete("ipaddressclaims/c-control-plane-endpoint");
    let message = harness.until_reason(CLUSTER, "EndpointHeld", "AddressUnavailable").await;
    assert_contains(message, "192.0.2.10");
    harness.until_true(CLUSTER, "Ready").await;
    harness.server.patch(CLUSTER, json!({"spec": {"controlPlaneEndpointFromPool": null}}));
    let has_gone = || condition(&harness.server.get(CLUSTER), "EndpointHeld").is_null();
    harness.until("the condition to go", has_gone).await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_has_the_name_but_no_owner_and_another_pool_is_left_alone() {
    let harness = with_a_cluster().await;
    let spec = json!({"poolRef": ipam::reference("six"), "clusterName": "c"});
    let kind = ("ipam.cluster.x-k8s.io/v1beta2", "IPAddressClaim");
    harness.server.create(CLAIM, json!({"apiVersion": kind.0, "kind": kind.1, "spec": spec}));
    harness.until("its address", || harness.leased().len() == 2).await;
    harness.add_machine();
    sleep(Duration::from_secs(300)).await;
    assert_contains(
        harness.until_reason(MACHINE, "Ready", "WaitingForAddress").await,
        "another owner",
    );
    assert_eq!(harness.server.get(CLAIM)["spec"], spec);
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_tells_of_an_exhausted_pool_is_quoted() {
    let mut harness = MachineHarness::new();
    harness.use_pools();
    harness.server.patch("labpools/six", json!({"spec": {"addresses": []}}));
    harness.add_cluster().await;
    harness.add_machine();
    let message = harness.until_reason(MACHINE, "Ready", "AddressUnavailable").await;
    assert_contains(message, "PoolExhausted");
}
