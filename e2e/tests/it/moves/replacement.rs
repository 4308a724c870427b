//! Machines that cannot migrate, and are replaced. The test plays Cluster API's part.

use capve_simulator::Release;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::harness::{
    MINUTE, MoveHarness, Role, machine, maintenance, merged, on, shared_storage, verdict,
};
use crate::{faults::matrix::Harness, support::assert_contains};

/// Adds machines on pve2, and keeps each there with a snapshot.
async fn add_immobile(harness: &MoveHarness, names: &str, role: Role, spec: Value) {
    let others = ["pve1", "pve3"];
    for node in others {
        harness.cordon(node).await;
    }
    harness.add(names, role, spec).await;
    for node in others {
        harness.server.delete(&maintenance(node));
    }
    for name in names.split(' ') {
        harness.proxmox.simulator.add_snapshot(harness.vm(name).vmid, "before");
    }
}

fn has_machine(harness: &MoveHarness, name: &str) -> bool {
    !harness.server.get(&format!("machines/{name}")).is_null()
}

/// Waits for a Machine's deletion, and deletes its ProxmoxMachine.
async fn let_go(harness: &MoveHarness, name: &str) {
    harness.until_gone(&format!("machines/{name}")).await;
    harness.server.delete(&machine(name));
    harness.until_gone(&machine(name)).await;
}

fn begin_replacing(harness: &MoveHarness) {
    harness.begin_drain("pve2", json!({"replaceMachines": true}));
}

#[tokio::test(start_paused = true)]
async fn workers_are_replaced_one_at_a_time_even_by_a_new_manager() {
    let harness = MoveHarness::start().await;
    add_immobile(&harness, "a b", Role::Worker, json!({})).await;
    begin_replacing(&harness);
    harness.until("a deletion", || harness.server.list("machines").len() < 2).await;
    let (first, second) = if has_machine(&harness, "a") { ("b", "a") } else { ("a", "b") };
    let_go(&harness, first).await;
    harness.begin("c", Role::Worker, json!({}));
    harness.injector().crash();
    sleep(20 * MINUTE).await;
    assert!(has_machine(&harness, second), "its peer's successor has not joined");

    harness.join("c").await;
    let_go(&harness, second).await;
    assert_eq!(
        verdict(&harness.server.get(&maintenance("pve2")), "SafeToReboot"),
        "False Migrating"
    );
    harness.add("d", Role::Worker, json!({})).await;
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_machine_is_replaced_only_while_etcd_can_spare_it() {
    let harness = MoveHarness::start().await;
    add_immobile(&harness, "a", Role::ControlPlane, json!({})).await;
    harness.add("b", Role::ControlPlane, json!({})).await;
    begin_replacing(&harness);
    assert_contains(
        &harness.until_guest("pve2", "a", "Staying").await["message"],
        "three machines",
    );

    let set_health = |status: &str| {
        let health = json!([{"type": "EtcdMemberHealthy", "status": status}]);
        harness.server.patch("machines/b", json!({"status": {"conditions": health}}));
    };
    set_health("False");
    harness.add("c", Role::ControlPlane, json!({})).await;
    sleep(10 * MINUTE).await;
    assert_contains(
        &harness.until_guest("pve2", "a", "Waiting").await["message"],
        "b is not healthy",
    );
    set_health("True");
    let_go(&harness, "a").await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_whose_loss_could_not_be_made_good_is_not_replaced() {
    let harness = MoveHarness::on(shared_storage(Release::V9, 3)).await;
    let local = |spec| merged(json!({"storage": "local-lvm"}), spec);
    let disks = json!({"disks": [{"name": "root"}, {"name": "data", "size": "1G"}]});
    add_immobile(&harness, "data", Role::Worker, local(disks)).await;
    add_immobile(&harness, "attached lone", Role::Worker, local(json!({}))).await;
    add_immobile(&harness, "pinned", Role::Worker, local(on("pve2"))).await;
    harness.by_hand("attached", "PUT config", json!({"scsi5": "ceph:1"})).await;
    harness.server.patch("machines/lone", json!({"metadata": {"ownerReferences": null}}));

    begin_replacing(&harness);
    for (name, why) in [
        ("data", "would not have the data"),
        ("attached", "would not have the data"),
        ("lone", "nothing would make another"),
        ("pinned", "could not be placed"),
    ] {
        assert_contains(&harness.until_guest("pve2", name, "Staying").await["message"], why);
    }
    harness.audit().await;
    assert_eq!(harness.server.list("machines").len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_names_a_replacement_and_deletes_nothing() {
    let harness = MoveHarness::start().await;
    add_immobile(&harness, "a", Role::Worker, json!({})).await;
    sleep(MINUTE).await;
    harness.begin_drain("pve2", json!({"replaceMachines": true, "dryRun": true}));
    harness.until_guest("pve2", "a", "Replacing").await;
    harness.audit().await;
    assert!(has_machine(&harness, "a"));
}
