//! Adoption and deletion.

use std::time::Duration;

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::vm_harness::{VmHarness, adopting_legacy};
use crate::{
    faults::matrix::Harness,
    support::{assert_config, assert_contains, count_writes, fixture::condition},
};

#[tokio::test(start_paused = true)]
async fn an_adopted_vm_changes_only_as_its_spec_states_and_is_retained() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    let status = harness.make("a", adopting_legacy(json!({}))).await;
    assert_eq!(
        (&status["vmID"], &status["node"], &status["sync"]),
        (&json!(100), &json!("pve2"), &json!("InSync"))
    );
    let mut vm = harness.vm("a");
    vm.config.insert("description".into(), "Mine.".into());
    assert_eq!([vm], *harness.strangers, "only its notes have changed");

    let edit = json!({"options": {"tags": ["new"], "onBoot": true}, "disks": [{"name": "root", "bus": "virtio", "size": "9G"}]});
    assert_eq!(harness.edit("a", edit).await["sync"], "InSync");
    harness.edit("a", json!({"options": null})).await;
    let mut vm = harness.vm("a");
    assert_config(&vm, "name=legacy cores=6 memory=3000 tags=old onboot=1");
    assert_contains(&vm.config["virtio0"], "size=9G");

    harness.delete("a").await;
    let notes = vm.config["description"].replace("-owner", "-released").replace(" adopted", "");
    vm.config.insert("description".into(), notes);
    harness.strangers = vec![vm];
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_of_another_name_vmid_or_owner_is_refused_and_outlives_the_object() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    harness.make("owner", json!({"vmID": 200})).await;
    sleep(Duration::from_secs(30)).await;
    let owned = harness.vm("owner");
    for (vmid, name, why) in [
        (100, "other", "named legacy"),
        (101, "legacy", "no VM"),
        (200, "owner", "belongs to ProxmoxVM/ns/owner"),
    ] {
        let adopt = json!({"vmID": vmid, "name": name});
        harness.add(
            "a",
            json!({"adopt": adopt, "deletion": {"policy": "Destroy"}, "hardware": {"cpu": 9}}),
        );
        assert_contains(harness.until_reason("a", "Ready", "AdoptionRefused").await, why);
        harness.delete("a").await;
    }
    assert_eq!(harness.vm("owner"), owned);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn of_two_that_adopt_at_once_one_gets_the_vm() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    let spec = adopting_legacy(json!({"deletion": {"policy": "Destroy"}}));
    ["a", "b"].iter().for_each(|name| harness.add(name, spec.clone()));
    sleep(Duration::from_secs(120)).await;
    let is_ready = |name: &&str| condition(&harness.get(name), "Ready")["status"] == "True";
    let (winners, losers): (Vec<_>, Vec<_>) = ["a", "b"].into_iter().partition(is_ready);
    assert_eq!((winners.len(), losers.len()), (1, 1));
    harness.delete(losers[0]).await;
    assert!(harness.vm(winners[0]).running);

    // Its spec names none of its disks.
    harness.begin_deleting(winners[0]);
    assert_contains(
        harness.until_reason(winners[0], "Ready", "DeletionBlocked").await,
        "vm-100-disk-1",
    );
    harness.patch(
        winners[0],
        json!({"metadata": {"annotations": {keys::DESTROY_ATTACHED_DISKS: "true"}}}),
    );
    harness.until(winners[0], Value::is_null).await;
    harness.strangers.clear();
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_an_object_gets_a_vm_of_its_own() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    let (mut copy, original) = (harness.get("a"), harness.vm("a"));
    copy["status"].take();
    harness.server.create("proxmoxvms/b", copy);
    harness.settled("b").await;
    harness.audit().await;
    harness.delete("b").await;
    assert_eq!(harness.vm("a"), original);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_waits_for_someone_else_to_shut_down_and_to_lift_the_protection() {
    let harness = VmHarness::new();
    harness
        .make("a", json!({"deletion": {"shutDown": false}, "options": {"protection": true}}))
        .await;
    harness.begin_deleting("a");
    assert_contains(harness.until_reason("a", "Ready", "DeletionBlocked").await, "protection");
    harness.by_hand("a", "PUT config", json!({"protection": 0})).await;
    harness.until_reason("a", "Ready", "WaitingForShutdown").await;
    harness.by_hand("a", "POST status/stop", Value::Null).await;
    harness.until("a", Value::is_null).await;
    assert_eq!(count_writes(&harness.west, "/shutdown"), 0);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_retained_vm_can_be_adopted_and_then_goes_with_its_seed() {
    let harness = VmHarness::new();
    harness
        .make("a", harness.on_image(json!({"vmID": 200, "deletion": {"policy": "Retain"}})))
        .await;
    harness.delete("a").await;
    sleep(Duration::from_secs(30)).await;
    let spec = json!({"adopt": {"vmID": 200, "name": "a"}, "disks": [{"name": "root"}], "deletion": {"policy": "Destroy"}});
    assert_eq!(harness.make("b", spec).await["instanceStatus"], "running");
    harness.delete("b").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_vanishes_is_not_made_again_and_its_successor_is_left_alone() {
    let mut harness = VmHarness::new();
    harness.make("a", json!({"vmID": 100, "node": "pve2", "powerState": "Stopped"})).await;
    harness.west.admin("DELETE /nodes/pve2/qemu/100", Value::Null).await.unwrap();
    harness.add_legacy().await;
    harness.patch("a", json!({"spec": {"hardware": {"cpu": 9}}}));
    harness.until_reason("a", "Ready", "VMMissing").await;
    harness.delete("a").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_adopted_nic_keeps_its_address_as_written_and_stays_when_it_is_no_longer_stated() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    let nic = json!({"networkDevice": {"model": "e1000", "tag": 7}});
    harness.make("a", adopting_legacy(json!({"hardware": nic}))).await;
    harness.edit("a", json!({"hardware": null})).await;
    let before = &harness.strangers[0].config["net0"];
    assert_eq!(harness.vm("a").config["net0"], format!("{before},tag=7"));
}
