//! A name proves nothing: namesakes, copies and restores.

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, answer_existing_vm, back_up, by_hand, destroy, joined, lose, vm_numbered};
use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{assert_config, assert_contains, count_writes, writes},
    vms::vm_harness::{VmHarness, adopting_legacy},
};

const VM: &str = "proxmoxvms/a";

#[tokio::test(start_paused = true)]
async fn another_installations_namesake_is_left_alone_until_the_user_answers() {
    let first = VmHarness::new();
    first.make("a", json!({"hardware": {"cpu": 3}})).await;
    let (second, before) = (first.second_installation(), writes(&first.west));
    for _twice in 0..2 {
        second.add("a", json!({"hardware": {"cpu": 5}}));
        let message = second.until_reason("a", "Ready", "VMOwnedByAnother").await;
        for part in ["installation tests", "existing-vm=take-over", "existing-vm=ignore"] {
            assert_contains(&message, part);
        }
        sleep(10 * MINUTE).await;
        second.delete("a").await;
    }
    assert_eq!(writes(&first.west), before);

    second.add("a", json!({"hardware": {"cpu": 5}}));
    answer_existing_vm(&second.server, VM, "ignore");
    assert_ne!(second.settled("a").await["vmID"], first.vm("a").vmid);
    second.delete("a").await;
    assert_config(&first.vm("a"), "cores=3");
    first.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_rebuilt_management_cluster_takes_its_vms_back_and_the_old_one_stands_back() {
    let mut old = VmHarness::new();
    old.add_legacy().await;
    let specs = [("a", old.on_image(json!({}))), ("b", adopting_legacy(json!({})))];
    for (name, spec) in &specs {
        old.make(name, spec.clone()).await;
    }
    old.by_hand("a", "PUT config", json!({"name": "renamed"})).await;
    let new = old.second_installation();
    for (name, spec) in &specs {
        new.add(name, spec.clone());
        new.until_reason(name, "Ready", "VMOwnedByAnother").await;
        let vmid = old.get(name)["status"]["vmID"].take();
        answer_existing_vm(&new.server, &format!("proxmoxvms/{name}"), "Take-Over");
        assert_eq!(new.settled(name).await["vmID"], vmid);
        assert!(new.get(name)["metadata"]["annotations"][keys::EXISTING_VM].is_null());
        assert_contains(old.until_reason(name, "Ready", "VMOwnedByAnother").await, "second");
        old.delete(name).await;
    }
    assert_eq!(["/start", "/shutdown"].map(|it| count_writes(&old.west, it)), [1, 0]);
    new.delete("a").await;
    assert_eq!(Vec::from_iter(old.west.simulator.vms().iter().map(|vm| vm.vmid)), [100]);
}

#[tokio::test(start_paused = true)]
async fn a_moved_vm_is_written_to_only_when_it_has_to_be_and_goes_with_its_object() {
    let home = VmHarness::new();
    home.make("a", json!({})).await;
    let (away, before) = (home.second_installation(), writes(&home.west));
    away.server.create(VM, lose(&home.server, VM));
    away.settled("a").await;
    sleep(20 * MINUTE).await;
    assert_eq!(writes(&home.west), before);
    away.edit("a", json!({"options": {"tags": ["new"]}})).await;
    assert_contains(&home.west.simulator.vms()[0].config["description"], "installation=second");
    away.delete("a").await;
    home.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_machines_vm_that_was_restored_as_unique_is_never_touched() {
    let harness = joined(MachineHarness::new()).await;
    let (proxmox, vmid) = (&harness.proxmox, harness.claim().unwrap().vmid.get());
    let (restore, mut parameters) = back_up(proxmox, vmid, vmid).await;
    destroy(proxmox, vmid).await;
    parameters["unique"] = json!(1);
    harness.admin(&restore, parameters).await;
    let stranger = vm_numbered(proxmox, vmid);
    for name in [MACHINE, "machines/a"] {
        harness.server.delete(name);
        harness.until_gone(name).await;
    }
    harness.add_machine();
    harness.bring_up().await;
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    assert_eq!(proxmox.simulator.vms(), [stranger]);
}

#[tokio::test(start_paused = true)]
async fn an_object_from_a_backup_never_touches_the_vm_that_was_released_since() {
    for change in [json!({"name": "renamed"}), json!({"description": "Mine now."})] {
        let mut harness = VmHarness::new();
        harness.make("a", json!({"vmID": 200})).await;
        let mut saved = harness.get("a");
        saved["status"].take();
        harness.edit("a", json!({"deletion": {"policy": "Retain"}})).await;
        harness.delete("a").await;
        by_hand(&harness.west, 200, "PUT /config", change).await;
        harness.strangers = harness.west.simulator.vms();
        harness.server.create(VM, saved);
        assert_contains(harness.until_reason("a", "Ready", "VMOwnedByAnother").await, "released");
        harness.delete("a").await;
        harness.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_restored_under_a_new_vmid_is_found_and_starts() {
    let harness = VmHarness::new();
    harness.make("a", harness.on_image(json!({"vmID": 200}))).await;
    let (restore, parameters) = back_up(&harness.west, 200, 300).await;
    destroy(&harness.west, 200).await;
    harness.until_reason("a", "Ready", "VMMissing").await;
    harness.west.admin(&restore, parameters).await.unwrap();
    harness
        .until("a", |it| it["status"]["vmID"] == 300 && it["status"]["instanceStatus"] == "running")
        .await;
    harness.delete("a").await;
    assert_eq!(harness.west.simulator.vms(), []);
}

#[tokio::test(start_paused = true)]
async fn a_restored_copy_beside_the_original_outlives_the_object() {
    let harness = VmHarness::new();
    harness.make("a", json!({"vmID": 200})).await;
    let (restore, parameters) = back_up(&harness.west, 200, 300).await;
    harness.west.admin(&restore, parameters).await.unwrap();
    let copy = vm_numbered(&harness.west, 300);
    sleep(10 * MINUTE).await;
    harness.delete("a").await;
    assert_eq!(harness.west.simulator.vms(), [copy]);
}

#[tokio::test(start_paused = true)]
async fn a_clone_can_be_adopted_though_it_has_its_originals_line() {
    let harness = VmHarness::new();
    harness.make("a", json!({"vmID": 200})).await;
    by_hand(&harness.west, 200, "POST /clone", json!({"newid": 300, "name": "copy"})).await;
    let status = harness.make("b", json!({"adopt": {"vmID": 300, "name": "copy"}})).await;
    assert_eq!(status["vmID"], 300);
    assert_eq!(harness.vm("b").config["description"].lines().count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_vm_whose_notes_end_as_an_unfinished_clones_is_not_adopted_or_destroyed() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    let notes = "Salvaged.\ncapve-clone: 0b5f6e0a-1111-4222-8333-444455556666";
    by_hand(&harness.west, 100, "PUT /config", json!({"description": notes, "protection": 1}))
        .await;
    harness.strangers = harness.west.simulator.vms();
    harness.add("a", adopting_legacy(json!({})));
    assert_contains(harness.until_reason("a", "Ready", "AdoptionRefused").await, "capve-clone");
    harness.delete("a").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_new_ca_is_learned_while_the_vm_is_there() {
    let harness = joined(MachineHarness::new()).await;
    sleep(5 * MINUTE).await;
    harness.proxmox.simulator.renew_ca().unwrap();
    sleep(2 * MINUTE).await;
    destroy(&harness.proxmox, harness.claim().unwrap().vmid.get()).await;
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_object_that_waits_for_its_namesake_holds_no_address() {
    let harness = VmHarness::new();
    let at = |ip| harness.on_image(json!({"network": {"ipConfig": {"ip": ip}}}));
    harness.make("a", at("192.0.2.5/24")).await;
    let second = harness.second_installation();
    second.add("a", at("192.0.2.6/24"));
    second.until_reason("a", "Ready", "VMOwnedByAnother").await;
    second.make("b", at("192.0.2.6/24")).await;
}

#[tokio::test(start_paused = true)]
async fn a_backup_from_before_the_claim_moved_makes_no_second_vm() {
    let harness = VmHarness::new();
    let vmid = harness.make("a", json!({})).await["vmID"].take();
    let mut saved = lose(&harness.server, "proxmoxvms/a");
    let claim = &mut saved["metadata"]["annotations"][keys::CLAIM];
    let mut earlier: Value = serde_json::from_str(claim.as_str().unwrap()).unwrap();
    (earlier["vmid"], earlier["stage"]) = (json!(200), json!("Claimed"));
    *claim = json!(earlier.to_string());
    sleep(MINUTE).await;
    harness.server.create("proxmoxvms/a", saved);
    assert_eq!(harness.settled("a").await["vmID"], vmid);
    harness.audit().await;
}
