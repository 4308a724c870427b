//! Adoption and deletion.

use std::time::Duration;

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::yard::{Yard, adopting_legacy};
use crate::{
    faults::matrix::Setting,
    support::{assert_config, assert_contains, count_writes, fixture::condition},
};

#[tokio::test(start_paused = true)]
async fn an_adopted_vm_changes_only_as_its_spec_states_and_is_retained() {
    let mut yard = Yard::new();
    yard.add_legacy().await;
    let status = yard.make("a", adopting_legacy(json!({}))).await;
    assert_eq!(
        (&status["vmID"], &status["node"], &status["sync"]),
        (&json!(100), &json!("pve2"), &json!("InSync"))
    );
    let mut vm = yard.vm("a");
    vm.config.insert("description".into(), "Mine.".into());
    assert_eq!([vm], *yard.strangers, "only its notes have changed");

    let edit = json!({"options": {"tags": ["new"], "onBoot": true}, "disks": [{"name": "root", "bus": "virtio", "size": "9G"}]});
    assert_eq!(yard.edit("a", edit).await["sync"], "InSync");
    yard.edit("a", json!({"options": null})).await;
    let mut vm = yard.vm("a");
    assert_config(&vm, "name=legacy cores=6 memory=3000 tags=old onboot=1");
    assert_contains(&vm.config["virtio0"], "size=9G");

    yard.delete("a").await;
    let notes = vm.config["description"].replace("-owner", "-released").replace(" adopted", "");
    vm.config.insert("description".into(), notes);
    yard.strangers = vec![vm];
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_of_another_name_vmid_or_owner_is_refused_and_outlives_the_object() {
    let mut yard = Yard::new();
    yard.add_legacy().await;
    yard.make("owner", json!({"vmID": 200})).await;
    sleep(Duration::from_secs(30)).await;
    let owned = yard.vm("owner");
    for (vmid, name, why) in [
        (100, "other", "named legacy"),
        (101, "legacy", "no VM"),
        (200, "owner", "belongs to ProxmoxVM/ns/owner"),
    ] {
        let adopt = json!({"vmID": vmid, "name": name});
        yard.add(
            "a",
            json!({"adopt": adopt, "deletion": {"policy": "Destroy"}, "hardware": {"cpu": 9}}),
        );
        assert_contains(yard.until_reason("a", "Ready", "AdoptionRefused").await, why);
        yard.delete("a").await;
    }
    assert_eq!(yard.vm("owner"), owned);
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn of_two_that_adopt_at_once_one_gets_the_vm() {
    let mut yard = Yard::new();
    yard.add_legacy().await;
    let spec = adopting_legacy(json!({"deletion": {"policy": "Destroy"}}));
    ["a", "b"].iter().for_each(|name| yard.add(name, spec.clone()));
    sleep(Duration::from_secs(120)).await;
    let is_ready = |name: &&str| condition(&yard.get(name), "Ready")["status"] == "True";
    let (winners, losers): (Vec<_>, Vec<_>) = ["a", "b"].into_iter().partition(is_ready);
    assert_eq!((winners.len(), losers.len()), (1, 1));
    yard.delete(losers[0]).await;
    assert!(yard.vm(winners[0]).running);

    // Its spec names none of its disks.
    yard.begin_deleting(winners[0]);
    assert_contains(
        yard.until_reason(winners[0], "Ready", "DeletionBlocked").await,
        "vm-100-disk-1",
    );
    yard.patch(
        winners[0],
        json!({"metadata": {"annotations": {keys::DESTROY_ATTACHED_DISKS: "true"}}}),
    );
    yard.until(winners[0], Value::is_null).await;
    yard.strangers.clear();
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_an_object_gets_a_vm_of_its_own() {
    let yard = Yard::new();
    yard.make("a", json!({})).await;
    let (mut copy, original) = (yard.get("a"), yard.vm("a"));
    copy["status"].take();
    yard.server.create("proxmoxvms/b", copy);
    yard.settled("b").await;
    yard.audit().await;
    yard.delete("b").await;
    assert_eq!(yard.vm("a"), original);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_waits_for_someone_else_to_shut_down_and_to_lift_the_protection() {
    let yard = Yard::new();
    yard.make("a", json!({"deletion": {"shutDown": false}, "options": {"protection": true}})).await;
    yard.begin_deleting("a");
    assert_contains(yard.until_reason("a", "Ready", "DeletionBlocked").await, "protection");
    yard.by_hand("a", "PUT config", json!({"protection": 0})).await;
    yard.until_reason("a", "Ready", "WaitingForShutdown").await;
    yard.by_hand("a", "POST status/stop", Value::Null).await;
    yard.until("a", Value::is_null).await;
    assert_eq!(count_writes(&yard.west, "/shutdown"), 0);
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_retained_vm_can_be_adopted_and_then_goes_with_its_seed() {
    let yard = Yard::new();
    yard.make("a", yard.on_image(json!({"vmID": 200, "deletion": {"policy": "Retain"}}))).await;
    yard.delete("a").await;
    sleep(Duration::from_secs(30)).await;
    let spec = json!({"adopt": {"vmID": 200, "name": "a"}, "disks": [{"name": "root"}], "deletion": {"policy": "Destroy"}});
    assert_eq!(yard.make("b", spec).await["instanceStatus"], "running");
    yard.delete("b").await;
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_vanishes_is_not_made_again_and_its_successor_is_left_alone() {
    let mut yard = Yard::new();
    yard.make("a", json!({"vmID": 100, "node": "pve2", "powerState": "Stopped"})).await;
    yard.west.admin("DELETE /nodes/pve2/qemu/100", Value::Null).await.unwrap();
    yard.add_legacy().await;
    yard.patch("a", json!({"spec": {"hardware": {"cpu": 9}}}));
    yard.until_reason("a", "Ready", "VMMissing").await;
    yard.delete("a").await;
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn an_adopted_nic_keeps_its_address_as_written_and_stays_when_it_is_no_longer_stated() {
    let mut yard = Yard::new();
    yard.add_legacy().await;
    let nic = json!({"networkDevice": {"model": "e1000", "tag": 7}});
    yard.make("a", adopting_legacy(json!({"hardware": nic}))).await;
    yard.edit("a", json!({"hardware": null})).await;
    let before = &yard.strangers[0].config["net0"];
    assert_eq!(yard.vm("a").config["net0"], format!("{before},tag=7"));
}
