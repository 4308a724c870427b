//! Nodes, endpoints and tasks that die or hang.

use std::{collections::BTreeSet, time::Duration};

use capve_api::keys;
use capve_proxmox::Power;
use capve_simulator::Effect;
use capve_site::Operation;
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::audit::audit;
use crate::support::{
    assert_contains, assert_nothing_left, count_writes,
    driver_harness::{self, DriverHarness, Machine, working},
    inject, proxmox, three_nodes, writes,
};

fn harness() -> DriverHarness {
    DriverHarness::new(proxmox(three_nodes()))
}

async fn assert_sound(harness: &DriverHarness, machine: Machine) {
    audit(&harness.proxmox, &mut [machine], &[], &BTreeSet::new()).await;
}

#[tokio::test(start_paused = true)]
async fn work_goes_on_through_the_next_endpoint_when_the_first_dies_in_mid_import() {
    let mut profile = three_nodes();
    profile.timing.copy = Duration::from_secs(60);
    let proxmox = proxmox(profile);
    let harness =
        DriverHarness::through(&["pve1", "pve2", "pve3"], driver_harness::token(&proxmox), proxmox);
    let mut settled = harness.running("b", json!({"node": "pve3"})).await;
    let mut machine = harness.machine("a", json!({"node": "pve3"}));
    machine.until(working(Operation::Create)).await;
    harness.proxmox.simulator.set_online("pve1", false);
    machine.settle().await;
    assert_eq!(
        (count_writes(&harness.proxmox, "/qemu"), harness.proxmox.simulator.vms().len()),
        (2, 2)
    );

    // The watch on a settled VM has moved over too.
    harness.admin_through("pve2", &format!("POST {}/status/stop", settled.path())).await;
    settled.until(|report| report.vm.as_ref().is_some_and(|vm| vm.power == Power::Stopped)).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_hangs_may_still_be_copying_a_seed_but_not_for_ever() {
    let proxmox = proxmox(three_nodes());
    let through =
        |nodes| DriverHarness::through(nodes, driver_harness::token(&proxmox), proxmox.clone());
    inject(&proxmox, "/upload", 1, Effect::SlowTask(200));
    let mut machine = through(&["pve2", "pve1"]).machine("a", json!({"node": "pve3"}));
    machine.until(working(Operation::UploadSeed)).await;

    proxmox.simulator.set_hanging("pve2", true);
    machine.restart_in(&through(&["pve1", "pve2"]));
    machine.delete().await;
    sleep(Duration::from_secs(200)).await;
    assert_nothing_left(&proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_vm_on_a_node_that_has_long_been_offline_is_neither_gone_nor_made_again() {
    let harness = harness();
    let mut machine = harness.running("a", json!({"node": "pve2"})).await;
    harness.proxmox.simulator.set_online("pve2", false);
    // By then its sample has expired, and it is listed with no name.
    sleep(Duration::from_secs(400)).await;
    machine.restart_in(&DriverHarness::new(harness.proxmox.clone()));
    assert_contains(machine.trouble().await, "unreachable");
    harness.proxmox.simulator.set_online("pve2", true);
    machine.settle().await;
    assert_sound(&harness, machine).await;
}

#[tokio::test(start_paused = true)]
async fn without_quorum_nothing_is_concluded_and_work_goes_on_when_it_returns() {
    let harness = harness();
    let mut machine = harness.running("a", json!({})).await;
    machine.deleting = true;
    machine.until(working(Operation::Destroy)).await;
    sleep(Duration::from_secs(5)).await;
    harness.proxmox.simulator.set_quorum(false);
    assert_contains(machine.trouble().await, "no quorum");
    harness.proxmox.simulator.set_quorum(true);
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_whose_daemon_hangs_is_left_for_the_next() {
    let proxmox = proxmox(three_nodes());
    proxmox.simulator.set_hanging("pve1", true);
    let harness =
        DriverHarness::through(&["pve1", "pve2"], driver_harness::token(&proxmox), proxmox);
    assert!(harness.running("a", json!({})).await.vm().running);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_hangs_keeps_no_other_vm_running_and_is_named() {
    let harness = harness();
    let mut other = harness.running("other", json!({})).await;
    inject(&harness.proxmox, "/upload", 1, Effect::SlowTask(2000));
    harness.machine("a", json!({})).until(working(Operation::UploadSeed)).await;

    other.restart_in(&harness.successor());
    sleep(Duration::from_secs(1)).await;
    other.settle().await;
    sleep(Duration::from_secs(80)).await;
    other.deleting = true;
    assert_contains(other.trouble().await, "imgcopy");
    assert_eq!(harness.proxmox.simulator.vms(), []);
    other.delete().await;
}

#[tokio::test(start_paused = true)]
async fn a_seed_deletion_that_lands_late_does_not_hit_the_next_seed() {
    let harness = harness();
    let mut machine = harness.machine("a", json!({"node": "pve2"}));
    machine.until(working(Operation::UploadSeed)).await;
    harness.admin("POST /nodes/pve2/qemu", json!({"vmid": machine.claim().vmid})).await;
    let strangers = harness.proxmox.simulator.vms();
    inject(&harness.proxmox, "^DELETE .*/content/", 1, Effect::LandLate(59));
    machine.settle().await;
    sleep(Duration::from_secs(100)).await;
    audit(&harness.proxmox, &mut [machine], &strangers, &BTreeSet::new()).await;
}

#[tokio::test(start_paused = true)]
async fn a_create_that_lands_late_does_not_bring_back_a_vm_that_has_run() {
    let harness = harness();
    inject(&harness.proxmox, "/qemu$", 1, Effect::LandLate(59));
    let machine = harness.running("a", json!({})).await;
    let path = machine.path();
    harness.admin(&format!("POST {path}/status/stop"), json!({})).await;
    harness.admin(&format!("DELETE {path}"), json!(null)).await;
    sleep(Duration::from_secs(100)).await;
    assert_eq!(harness.proxmox.simulator.vms(), []);
}

#[tokio::test(start_paused = true)]
async fn an_unborn_machine_moves_on_when_its_dead_node_leaves_the_cluster() {
    let harness = harness();
    let mut machine = harness.machine("a", json!({}));
    machine.object.annotations_mut().insert(keys::NODE_REGEX.into(), "pve[23]".into());
    machine.until(working(Operation::UploadSeed)).await;
    sleep(Duration::from_secs(5)).await;
    let node = machine.claim().node.to_string();
    harness.proxmox.simulator.set_online(&node, false);
    assert_contains(machine.trouble().await, "unreachable");

    harness.proxmox.simulator.remove_node(&node);
    machine.settle().await;
    assert_ne!(machine.vm().node, node);
    assert_sound(&harness, machine).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_whose_node_dies_before_it_has_anything_there_moves_on_at_once() {
    let harness = harness();
    let mut machine = harness.machine("a", json!({}));
    machine.object.annotations_mut().insert(keys::NODE_REGEX.into(), "pve[23]".into());
    inject(&harness.proxmox, "/download-url", 1, Effect::SlowTask(100));
    machine.until(working(Operation::Download)).await;
    harness.proxmox.simulator.set_online(machine.claim().node.as_str(), false);
    timeout(Duration::from_secs(60), machine.settle()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_write_that_has_queued_behind_hanging_calls_is_not_sent() {
    let harness = harness();
    let on_pve2 = |name| harness.running(name, json!({"node": "pve2"}));
    let mut machines = join_all(["a", "b", "c", "d"].map(on_pve2)).await;
    inject(&harness.proxmox, "/shutdown", 3, Effect::TimeOut);
    let before = writes(&harness.proxmox).len();
    machines.iter_mut().for_each(|machine| machine.deleting = true);
    let reports = join_all(machines.iter_mut().map(Machine::pass)).await;
    assert_contains(format!("{reports:?}"), "cause: Busy");
    assert_eq!(writes(&harness.proxmox).len(), before + 3);
}
