//! Faults whose outcome is the controllers' to decide, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_simulator::Effect;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::scene::{CLUSTER, CREDENTIALS, MACHINE, Scene};
use crate::support::{assert_contains, cappx, inject, tap::endpoint, writes};

const MINUTE: Duration = Duration::from_secs(60);

async fn running(cluster_spec: Value) -> Scene {
    let scene = Scene::new();
    scene.add_cluster().await;
    scene.server.patch(CLUSTER, json!({"spec": cluster_spec}));
    scene.add_machine();
    scene.bring_up().await;
    scene
}

#[tokio::test(start_paused = true)]
async fn with_every_endpoint_down_the_manager_neither_spins_nor_keeps_writing() {
    let scene = running(json!({"serverRef": {"fallbackEndpoints": [endpoint("pve3")]}})).await;
    let set_online = |online| {
        ["pve1", "pve3"].iter().for_each(|node| scene.proxmox.simulator.set_online(node, online))
    };
    set_online(false);
    sleep(MINUTE).await;
    let tap = scene.deployment.tap();
    tap.writes.lock().clear();
    sleep(10 * MINUTE).await;
    assert_eq!(*tap.writes.lock(), [""; 0]);
    scene.until_reason(MACHINE, "Reconciled", "ProxmoxUnreachable").await;
    set_online(true);
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_task_that_hangs_is_named_and_its_machine_can_be_abandoned() {
    let scene = running(json!({})).await;
    inject(&scene.proxmox, "^DELETE .*/qemu/", 1, Effect::SlowTask(900));
    scene.server.delete(MACHINE);
    let message = scene.until_reason(MACHINE, "Ready", "TaskOverdue").await;
    assert_contains(&message, "qmdestroy");
    assert_contains(&message, keys::ABANDON);

    scene.server.annotate(MACHINE, keys::ABANDON);
    scene.until_gone(MACHINE).await;
    scene.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;
    scene.until_true(CLUSTER, "CleanedUp").await;
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn abandon_after_counts_only_the_wait_for_the_node_and_the_cluster_can_then_give_consent() {
    let scene = running(json!({"abandonAfter": "10m"})).await;
    scene.admin(&format!("PUT {}/config", scene.vm_path()), json!({"scsi1": "local-lvm:1"})).await;
    scene.server.delete(MACHINE);
    sleep(20 * MINUTE).await;
    scene.proxmox.simulator.set_online("pve2", false);
    sleep(9 * MINUTE).await;
    scene.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;
    scene.until_gone(MACHINE).await;

    scene.proxmox.simulator.set_online("pve2", true);
    sleep(5 * MINUTE).await;
    let message = scene.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;
    assert_contains(message, keys::DESTROY_ATTACHED_DISKS);
    scene.server.annotate(CLUSTER, keys::DESTROY_ATTACHED_DISKS);
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn abandon_after_works_in_a_cluster_that_is_being_deleted_but_not_while_proxmox_is_away() {
    let scene = running(json!({"abandonAfter": "1m"})).await;
    ["pve1", "pve2"].iter().for_each(|node| scene.proxmox.simulator.set_online(node, false));
    [CLUSTER, MACHINE].iter().for_each(|name| scene.server.delete(name));
    sleep(5 * MINUTE).await;
    scene.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;

    scene.proxmox.simulator.set_online("pve1", true);
    scene.until_gone(MACHINE).await;
    scene.proxmox.simulator.set_online("pve2", true);
    scene.until_gone(CLUSTER).await;
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_that_stays_behind_in_a_move_is_let_go() {
    let scene = Scene::new();
    scene.add_cluster().await;
    scene.server.annotate(CLUSTER, keys::capi::DELETE_FOR_MOVE);
    scene.server.delete(CLUSTER);
    scene.server.patch(CLUSTER, json!({"metadata": {"finalizers": []}}));
    scene.server.delete(CREDENTIALS);
    scene.until_gone(CREDENTIALS).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_cappx_left_half_made_is_reported_and_its_vm_never_touched() {
    let scene = Scene::new();
    scene.add_cluster().await;
    let mut left = cappx::make_vm(&scene.proxmox, "a", 100).await;
    (left["spec"]["providerID"], left["status"]) = (Value::Null, Value::Null);
    let before = writes(&scene.proxmox);
    scene.add_machine_with(left);
    assert_contains(scene.until_reason(MACHINE, "Ready", "VMHalfMade").await, "VM 100");
    sleep(10 * MINUTE).await;
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    assert_eq!((scene.claim(), writes(&scene.proxmox)), (None, before));
}
