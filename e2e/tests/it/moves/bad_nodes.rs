//! Nodes where VMs cannot be made or started.

use capve_simulator::Effect;
use serde_json::json;
use tokio::time::sleep;

use super::harness::{MINUTE, MoveHarness, Role, machine, on, verdict};
use crate::{
    faults::{machine_harness::CLUSTER, matrix::Harness},
    support::{assert_contains, inject},
};

#[tokio::test(start_paused = true)]
async fn machines_run_elsewhere_if_none_can_start_on_a_node_which_is_tried_again_later() {
    let harness = MoveHarness::start().await;
    harness.proxmox.simulator.set_kvm_broken("pve1", true);
    harness.add("a b c", Role::Worker, json!({})).await;
    assert!(!harness.hosts("a b c").contains("pve1"));
    assert_contains(harness.until_reason(CLUSTER, "NodesWorking", "NodeFailing").await, "pve1");
    let tasks = harness.proxmox.simulator.tasks().into_iter();
    assert_eq!(tasks.filter(|task| task.node == "pve1" && task.kind == "qmcreate").count(), 1);

    harness.proxmox.simulator.set_kvm_broken("pve1", false);
    harness.until_true(CLUSTER, "NodesWorking").await;
    harness.add("d", Role::Worker, json!({})).await;
    assert_eq!(harness.nodes("d"), "pve1");
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_fault_that_names_no_cause_blames_its_node_once_the_same_vm_works_on_another() {
    for request in ["qemu/.*/start", "qemu", "storage/local/download-url", "storage/local/upload"] {
        let harness = MoveHarness::start().await;
        let request = format!("POST /nodes/pve1/{request}$");
        inject(&harness.proxmox, &request, 1000, Effect::FailTask);
        harness.add("a", Role::Worker, json!({})).await;
        assert_ne!(harness.nodes("a"), "pve1");
        let message = harness.until_reason(CLUSTER, "NodesWorking", "NodeFailing").await;
        assert_contains(message, "exit code 5");
        harness.until_true(CLUSTER, "NodesWorking").await;
        harness.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_fault_of_the_spec_or_the_image_blames_no_node() {
    let harness = MoveHarness::start().await;
    inject(&harness.proxmox, "/start$", 1000, Effect::FailTask);
    harness.begin("a", Role::Worker, json!({}));
    harness.begin("b", Role::Worker, json!({"image": {"checksum": "0".repeat(64)}}));
    harness.begin("c", Role::Worker, json!({"image": {"url": "https://images.example/typo.img"}}));
    for _ in 0..30 {
        sleep(MINUTE).await;
        assert_eq!(verdict(&harness.server.get(CLUSTER), "NodesWorking"), "absent absent");
    }
    let tasks = harness.proxmox.simulator.tasks().into_iter();
    assert_eq!(tasks.filter(|task| task.kind == "qmcreate").count(), 3, "one on each node");
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_names_the_node_or_has_run_stays_with_its_disk() {
    let harness = MoveHarness::start().await;
    harness.add_vm("old", json!({"powerState": "Running"})).await;
    harness.server.patch("proxmoxvms/old", json!({"spec": {"powerState": "Stopped"}}));
    harness.until("it to stop", || !harness.vm("old").running).await;
    let node = harness.nodes("old");
    harness.proxmox.simulator.set_kvm_broken(&node, true);
    harness.server.patch("proxmoxvms/old", json!({"spec": {"powerState": "Running"}}));
    harness.begin("pinned", Role::Worker, on(&node));
    sleep(30 * MINUTE).await;
    assert!(harness.proxmox.simulator.tasks().iter().all(|task| task.kind != "qmdestroy"));
    assert_eq!(harness.hosts("old pinned").len(), 1);
    assert_contains(&harness.server.get(&machine("pinned"))["status"], "KVM");
}

#[tokio::test(start_paused = true)]
async fn a_proxmox_vm_that_has_never_run_starts_on_another_node() {
    let harness = MoveHarness::start().await;
    harness.proxmox.simulator.set_kvm_broken("pve1", true);
    harness.begin_vm("v", json!({}));
    harness.until_true("proxmoxvms/v", "Ready").await;
    assert!(harness.vm("v").running && harness.nodes("v") != "pve1");
    assert_eq!(harness.proxmox.simulator.vms().len(), 1);
}
