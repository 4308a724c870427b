//! What becomes of addresses from pools when things go wrong, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_e2e::ipam;
use serde_json::json;
use tokio::time::sleep;

use super::scene::{CLUSTER, MACHINE, Scene};
use crate::support::{assert_contains, fixture::condition, writes};

const CLAIM: &str = "ipaddressclaims/a-eth0-ipv4";

async fn with_a_cluster() -> Scene {
    let mut scene = Scene::new();
    scene.use_pools();
    scene.add_cluster().await;
    scene
}

async fn running() -> Scene {
    let scene = with_a_cluster().await;
    scene.add_machine();
    scene.bring_up().await;
    scene
}

#[tokio::test(start_paused = true)]
async fn a_wrong_pool_is_named_and_can_be_corrected_before_anything_is_made() {
    let scene = with_a_cluster().await;
    let with_pool = |pool| {
        let mut spec = scene.machine_spec.clone();
        spec["networkDevices"][0]["ipv4"]["fromPool"] = ipam::reference(pool);
        json!({"spec": spec})
    };
    scene.add_machine_with(with_pool("misspelt"));
    assert_contains(
        scene.until_reason(MACHINE, "Ready", "AddressUnavailable").await,
        "LabPool misspelt",
    );
    scene.server.patch(MACHINE, with_pool("six"));
    assert_contains(scene.until_reason(MACHINE, "Ready", "InvalidSpec").await, "other family");
    assert_eq!(writes(&scene.proxmox), [""; 0]);
    scene.server.patch(MACHINE, with_pool("four"));
    scene.bring_up().await;
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_running_machine_that_loses_its_claim_says_so_and_claims_no_other_address() {
    let scene = running().await;
    let addresses = scene.server.get(MACHINE)["status"]["addresses"].take();
    scene.server.delete(CLAIM);
    assert_contains(
        scene.until_reason(MACHINE, "AddressesKnown", "AddressUnavailable").await,
        "is gone",
    );
    sleep(Duration::from_secs(300)).await;
    assert!(scene.server.get(CLAIM).is_null());
    assert_eq!(scene.server.get(MACHINE)["status"]["addresses"], addresses);
    scene.until_true(MACHINE, "Ready").await;
}

#[tokio::test(start_paused = true)]
async fn claims_that_a_restore_has_left_with_no_owner_are_taken_back() {
    let scene = running().await;
    for claim in [CLAIM, "ipaddressclaims/c-control-plane-endpoint"] {
        scene.server.patch(claim, json!({"metadata": {"ownerReferences": null}}));
    }
    sleep(Duration::from_secs(120)).await;
    [CLUSTER, MACHINE].iter().for_each(|name| scene.server.delete(name));
    scene.until_gone(CLUSTER).await;
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn giving_an_abandoned_vm_up_frees_its_addresses() {
    let scene = running().await;
    scene.proxmox.simulator.set_online("pve2", false);
    scene.server.annotate(MACHINE, keys::ABANDON);
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    sleep(Duration::from_secs(300)).await;
    assert_eq!(scene.leased().len(), 3);
    // As a restore from backup does.
    scene.server.patch(CLAIM, json!({"metadata": {"ownerReferences": null}}));

    let record = format!("{}{}", keys::ABANDONED_PREFIX, scene.claim().unwrap().uuid);
    scene.server.patch(CLUSTER, json!({"metadata": {"annotations": {record: null}}}));
    scene.until("only the endpoint to be left", || scene.leased().len() == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_restored_after_it_was_abandoned_keeps_its_vm_and_its_addresses() {
    let scene = running().await;
    let (backup, leased) = (scene.server.backup(MACHINE), scene.leased());
    scene.proxmox.simulator.set_online("pve2", false);
    scene.server.annotate(MACHINE, keys::ABANDON);
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    scene.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;

    scene.server.create(MACHINE, backup);
    scene.proxmox.simulator.set_online("pve2", true);
    scene.until_true(CLUSTER, "CleanedUp").await;
    sleep(Duration::from_secs(300)).await;
    assert!(scene.proxmox.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
    assert_eq!(scene.leased(), leased);
    let owner = &scene.server.get(CLAIM)["metadata"]["ownerReferences"][0];
    assert_eq!(owner["uid"], scene.server.get(MACHINE)["metadata"]["uid"]);
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_loses_its_endpoints_claim_says_so_and_stays_ready() {
    let scene = with_a_cluster().await;
    scene.until_true(CLUSTER, "EndpointHeld").await;
    scene.server.delete("ipaddressclaims/c-control-plane-endpoint");
    let message = scene.until_reason(CLUSTER, "EndpointHeld", "AddressUnavailable").await;
    assert_contains(message, "192.0.2.10");
    scene.until_true(CLUSTER, "Ready").await;
    scene.server.patch(CLUSTER, json!({"spec": {"controlPlaneEndpointFromPool": null}}));
    let has_gone = || condition(&scene.server.get(CLUSTER), "EndpointHeld").is_null();
    scene.until("the condition to go", has_gone).await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_has_the_name_but_no_owner_and_another_pool_is_left_alone() {
    let scene = with_a_cluster().await;
    let spec = json!({"poolRef": ipam::reference("six"), "clusterName": "c"});
    let kind = ("ipam.cluster.x-k8s.io/v1beta2", "IPAddressClaim");
    scene.server.create(CLAIM, json!({"apiVersion": kind.0, "kind": kind.1, "spec": spec}));
    scene.until("its address", || scene.leased().len() == 2).await;
    scene.add_machine();
    sleep(Duration::from_secs(300)).await;
    assert_contains(
        scene.until_reason(MACHINE, "Ready", "WaitingForAddress").await,
        "another owner",
    );
    assert_eq!(scene.server.get(CLAIM)["spec"], spec);
}
