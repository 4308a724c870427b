//! Faults whose outcome is the controllers' to decide, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_simulator::Effect;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::machine_harness::{CLUSTER, CREDENTIALS, MACHINE, MachineHarness};
use crate::support::{assert_contains, cappx, fault_injector::endpoint, inject, writes};

const MINUTE: Duration = Duration::from_secs(60);

async fn running(cluster_spec: Value) -> MachineHarness {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.server.patch(CLUSTER, json!({"spec": cluster_spec}));
    harness.add_machine();
    harness.bring_up().await;
    harness
}

#[tokio::test(start_paused = true)]
async fn with_every_endpoint_down_the_manager_neither_spins_nor_keeps_writing() {
    let harness = running(json!({"serverRef": {"fallbackEndpoints": [endpoint("pve3")]}})).await;
    let set_online = |online| {
        ["pve1", "pve3"].iter().for_each(|node| harness.proxmox.simulator.set_online(node, online))
    };
    set_online(false);
    sleep(MINUTE).await;
    let injector = harness.deployment.injector();
    injector.writes.lock().clear();
    sleep(10 * MINUTE).await;
    assert_eq!(*injector.writes.lock(), [""; 0]);
    harness.until_reason(MACHINE, "Reconciled", "ProxmoxUnreachable").await;
    set_online(true);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_task_that_hangs_is_named_and_its_machine_can_be_abandoned() {
    let harness = running(json!({})).await;
    inject(&harness.proxmox, "^DELETE .*/qemu/", 1, Effect::SlowTask(900));
    harness.server.delete(MACHINE);
    let message = harness.until_reason(MACHINE, "Ready", "TaskOverdue").await;
    assert_contains(&message, "qmdestroy");
    assert_contains(&message, keys::ABANDON);

    harness.server.annotate(MACHINE, keys::ABANDON);
    harness.until_gone(MACHINE).await;
    harness.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;
    harness.until_true(CLUSTER, "CleanedUp").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn abandon_after_counts_only_the_wait_for_the_node_and_the_cluster_can_then_give_consent() {
    let harness = running(json!({"abandonAfter": "10m"})).await;
    harness
        .admin(&format!("PUT {}/config", harness.vm_path()), json!({"scsi1": "local-lvm:1"}))
        .await;
    harness.server.delete(MACHINE);
    sleep(20 * MINUTE).await;
    harness.proxmox.simulator.set_online("pve2", false);
    sleep(9 * MINUTE).await;
    harness.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;
    harness.until_gone(MACHINE).await;

    harness.proxmox.simulator.set_online("pve2", true);
    sleep(5 * MINUTE).await;
    let message = harness.until_reason(CLUSTER, "CleanedUp", "VMAbandoned").await;
    assert_contains(message, keys::DESTROY_ATTACHED_DISKS);
    harness.server.annotate(CLUSTER, keys::DESTROY_ATTACHED_DISKS);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn abandon_after_works_in_a_cluster_that_is_being_deleted_but_not_while_proxmox_is_away() {
    let harness = running(json!({"abandonAfter": "1m"})).await;
    ["pve1", "pve2"].iter().for_each(|node| harness.proxmox.simulator.set_online(node, false));
    [CLUSTER, MACHINE].iter().for_each(|name| harness.server.delete(name));
    sleep(5 * MINUTE).await;
    harness.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;

    harness.proxmox.simulator.set_online("pve1", true);
    harness.until_gone(MACHINE).await;
    harness.proxmox.simulator.set_online("pve2", true);
    harness.until_gone(CLUSTER).await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_secret_that_stays_behind_in_a_move_is_let_go() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.server.annotate(CLUSTER, keys::capi::DELETE_FOR_MOVE);
    harness.server.delete(CLUSTER);
    harness.server.patch(CLUSTER, json!({"metadata": {"finalizers": []}}));
    harness.server.delete(CREDENTIALS);
    harness.until_gone(CREDENTIALS).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_cappx_left_half_made_is_reported_and_its_vm_never_touched() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    let mut left = cappx::make_vm(&harness.proxmox, "a", 100).await;
    (left["spec"]["providerID"], left["status"]) = (Value::Null, Value::Null);
    let before = writes(&harness.proxmox);
    harness.add_machine_with(left);
    assert_contains(harness.until_reason(MACHINE, "Ready", "VMHalfMade").await, "VM 100");
    sleep(10 * MINUTE).await;
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    assert_eq!((harness.claim(), writes(&harness.proxmox)), (None, before));
}

#[tokio::test(start_paused = true)]
async fn a_machine_can_take_the_size_that_it_leaves_out_from_its_template() {
    let mut harness = MachineHarness::on(capve_simulator::Profile::shared_storage());
    harness.use_template().await;
    harness.add_cluster().await;
    harness.add_machine_with(json!({"spec": {"sizeFromTemplate": true, "hardware": {"cpu": 3}}}));
    harness.bring_up().await;
    let vms = harness.proxmox.simulator.vms();
    let vm = vms.iter().find(|vm| vm.config["name"] == "a").unwrap();
    crate::support::assert_config(vm, "cores=3 sockets=1 memory=65536");
    assert_eq!(harness.server.get(MACHINE)["spec"]["hardware"]["memory"], 65536);
}
