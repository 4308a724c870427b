//! NICs are known by name, and no two VMs get one address.

use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, answer_existing_vm, back_up, by_hand, destroy, joined, lose, vm_numbered};
use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{assert_contains, count_writes, fixture::condition},
    vms::vm_harness::{VmHarness, adopting_legacy},
};

const MAC: &str = "02:00:00:00:00:09";

fn nics(devices: Value) -> Value {
    json!({"networkDevices": devices})
}

fn wan() -> Value {
    json!({"name": "wan", "tag": 10, "ipv4": {"address": "192.0.2.5/24"}})
}

fn lan() -> Value {
    json!({"name": "lan", "tag": 20, "ipv4": {"address": "198.51.100.5/24"}})
}

fn nic_lines(harness: &VmHarness) -> Vec<(String, String)> {
    harness.vm("a").config.into_iter().filter(|(key, _)| key.starts_with("net")).collect()
}

#[tokio::test(start_paused = true)]
async fn a_nic_keeps_its_slot_and_mac_when_others_go_come_or_change_places() {
    let harness = VmHarness::new();
    harness.make("a", harness.on_image(nics(json!([wan(), lan()])))).await;
    let both = nic_lines(&harness);

    let status = harness.edit("a", nics(json!([lan()]))).await;
    assert_eq!(nic_lines(&harness), both[1..]);
    assert_eq!(
        (&status["sync"], &status["addresses"]),
        (&json!("InSync"), &json!(["198.51.100.5"]))
    );
    let status = harness.edit("a", nics(json!([lan(), wan()]))).await;
    assert_eq!((nic_lines(&harness), &status["sync"]), (both.clone(), &json!("InSync")));

    let mut renamed = lan();
    renamed["name"] = json!("inside");
    let status = harness.edit("a", nics(json!([renamed, wan()]))).await;
    assert_eq!((nic_lines(&harness), &status["sync"]), (both.clone(), &json!("InSync")));
    harness.edit("a", json!({"bootOrder": ["inside", "root"]})).await;
    assert_eq!(harness.vm("a").config["boot"], "order=net1;scsi0");
}

#[tokio::test(start_paused = true)]
async fn a_new_nic_takes_neither_a_dropped_ones_mac_nor_a_slot_that_was_filled_by_hand() {
    let harness = VmHarness::new();
    let first = json!({"name": "a", "tag": 10});
    let macs = harness.make("a", nics(json!([first]))).await["macAddresses"].take();
    harness.by_hand("a", "PUT config", json!({"net1": "e1000,bridge=vmbr0,tag=20"})).await;
    let by_hand = harness.vm("a").config["net1"].clone();
    let status = harness.edit("a", nics(json!([{"name": "b", "tag": 20}]))).await;
    let lines = nic_lines(&harness);
    assert_eq!((lines.len(), &lines[0].1, &*lines[1].0), (2, &by_hand, "net2"));
    assert_ne!(status["macAddresses"][1], macs[0]);
}

#[tokio::test(start_paused = true)]
async fn of_two_vms_with_one_address_or_mac_the_second_waits_and_names_the_first() {
    for device in [wan(), json!({"name": "a", "macAddr": MAC})] {
        let harness = VmHarness::new();
        let spec = harness.on_image(nics(json!([device])));
        harness.make("a", spec.clone()).await;
        harness.injector().crash();
        harness.add("b", spec.clone());
        assert_contains(harness.until_reason("b", "Ready", "AddressHeld").await, "ProxmoxVM/ns/a");

        let mut elsewhere = spec;
        elsewhere["networkDevices"][0]["tag"] = json!(99);
        harness.make("c", elsewhere).await;
        harness.delete("a").await;
        harness.settled("b").await;
        harness.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_gives_no_vm_the_mac_or_the_network_of_anothers_address() {
    let harness = VmHarness::new();
    let mac =
        harness.make("a", harness.on_image(nics(json!([wan()])))).await["macAddresses"][0].take();
    let mut other = wan();
    other["tag"] = json!(99);
    harness.make("b", harness.on_image(nics(json!([other])))).await;
    let before = harness.vm("b").config;
    for (device, held) in
        [(wan(), "192.0.2.5"), (json!({"name": "wan", "tag": 10, "macAddr": mac}), "")]
    {
        harness.patch("b", json!({"spec": nics(json!([device]))}));
        sleep(MINUTE).await;
        assert_contains(harness.until_reason("b", "Reconciled", "AddressHeld").await, held);
        assert_eq!(harness.vm("b").config, before);
    }
}

#[tokio::test(start_paused = true)]
async fn of_two_replicas_with_one_address_or_mac_only_one_is_made() {
    for spec in
        [json!({}), json!({"network": null, "hardware": {"networkDevice": {"macAddr": MAC}}})]
    {
        let harness = MachineHarness::new();
        harness.add_cluster().await;
        ["a", "b"]
            .iter()
            .for_each(|name| harness.add_named(name, json!({}), json!({"spec": spec})));
        sleep(10 * MINUTE).await;
        let machines = harness.server.list("proxmoxmachines");
        let mut reasons =
            Vec::from_iter(machines.iter().map(|it| condition(it, "Ready")["reason"].to_string()));
        reasons.sort();
        assert_eq!(reasons, [r#""AddressHeld""#, r#""VMRunning""#]);
        assert_eq!(count_writes(&harness.proxmox, "/qemu"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pools_address_that_is_given_back_early_waits_until_its_vm_is_gone() {
    let mut harness = MachineHarness::new();
    harness.use_pools();
    harness.add_cluster().await;
    harness.add_machine();
    harness.bring_up().await;
    let vmid = harness.claim().unwrap().vmid.get();
    by_hand(&harness.proxmox, vmid, "PUT /config", json!({"lock": "backup"})).await;
    // A deletion in the foreground takes the dependents first.
    for family in ["ipv4", "ipv6"] {
        harness.server.delete(&format!("ipaddressclaims/a-eth0-{family}"));
    }
    harness.server.delete(MACHINE);
    sleep(MINUTE).await;
    harness.add_named("b", json!({}), json!({}));
    let message = harness.until_reason("proxmoxmachines/b", "Ready", "AddressHeld").await;
    assert_contains(message, "ProxmoxMachine/ns/a");
    assert!(vm_numbered(&harness.proxmox, vmid).running);

    by_hand(&harness.proxmox, vmid, "PUT /config", json!({"delete": "lock", "skiplock": 1})).await;
    harness.until_true("proxmoxmachines/b", "Ready").await;
    assert!(harness.server.get(MACHINE).is_null());
}

#[tokio::test(start_paused = true)]
async fn nics_keep_their_names_through_a_take_over_even_with_the_notes_rewritten() {
    let harness = VmHarness::new();
    let [a, b] = ["a", "b"].map(|name| json!({"name": name}));
    harness.make("a", json!({"vmID": 200, "networkDevices": [a, b]})).await;
    let both = nic_lines(&harness);
    lose(&harness.server, "proxmoxvms/a");
    by_hand(&harness.west, 200, "PUT /config", json!({"description": "Mine."})).await;
    sleep(MINUTE).await;
    harness.add("a", nics(json!([b, a])));
    harness.until_reason("a", "Ready", "VMOwnedByAnother").await;
    answer_existing_vm(&harness.server, "proxmoxvms/a", "take-over");
    harness.settled("a").await;
    harness.edit("a", nics(json!([b]))).await;
    assert_eq!(nic_lines(&harness), both[1..]);
}

#[tokio::test(start_paused = true)]
async fn a_restored_copy_that_was_renamed_is_neither_taken_nor_started() {
    let harness = VmHarness::new();
    harness.make("a", json!({"vmID": 200})).await;
    let (restore, parameters) = back_up(&harness.west, 200, 300).await;
    harness.west.admin(&restore, parameters).await.unwrap();
    by_hand(&harness.west, 300, "PUT /config", json!({"name": "evidence"})).await;
    let before = vm_numbered(&harness.west, 300);
    destroy(&harness.west, 200).await;
    harness.until_reason("a", "Ready", "VMMissing").await;
    sleep(10 * MINUTE).await;
    assert_eq!(vm_numbered(&harness.west, 300), before);
}

#[tokio::test(start_paused = true)]
async fn a_retained_vm_holds_its_address_and_mac_until_it_is_gone() {
    for device in [wan(), json!({"name": "a", "macAddr": MAC})] {
        let harness = VmHarness::new();
        let spec = harness.on_image(nics(json!([device])));
        harness.make("a", spec.clone()).await;
        harness.edit("a", json!({"deletion": {"policy": "Retain"}})).await;
        let vmid = harness.vm("a").vmid;
        harness.delete("a").await;
        for name in ["a", "b"] {
            harness.add(name, spec.clone());
            let message = harness.until_reason(name, "Ready", "AddressHeld").await;
            assert_contains(message, &format!("VM {vmid}, which was made for ProxmoxVM/ns/a"));
        }
        harness.delete("a").await;
        destroy(&harness.west, vmid).await;
        harness.settled("b").await;
    }
}

#[tokio::test(start_paused = true)]
async fn another_installations_vm_holds_its_address_until_its_line_is_taken_out() {
    let harness = VmHarness::new();
    let spec = harness.on_image(json!({"vmID": 200, "networkDevices": [wan()]}));
    harness.make("a", spec).await;
    let second = harness.second_installation();
    second.add("a", harness.on_image(nics(json!([wan()]))));
    answer_existing_vm(&second.server, "proxmoxvms/a", "ignore");
    assert_contains(second.until_reason("a", "Ready", "AddressHeld").await, "VM 200");

    lose(&harness.server, "proxmoxvms/a");
    by_hand(&harness.west, 200, "PUT /config", json!({"delete": "description"})).await;
    second.settled("a").await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_waits_for_the_address_of_an_orphan() {
    let harness = joined(MachineHarness::new()).await;
    let vmid = harness.claim().unwrap().vmid.get();
    lose(&harness.server, MACHINE);
    harness.add_named("b", json!({}), json!({}));
    sleep(MINUTE).await;
    let message = harness.until_reason("proxmoxmachines/b", "Ready", "AddressHeld").await;
    assert_contains(message, &format!("VM {vmid}"));
}

#[tokio::test(start_paused = true)]
async fn an_adopted_vm_holds_the_address_that_proxmoxs_cloud_init_gives_it() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    let cloud_init = json!({"ide2": "local-lvm:cloudinit", "ipconfig0": "ip=192.0.2.5/24"});
    by_hand(&harness.west, 100, "PUT /config", cloud_init).await;
    harness.make("a", adopting_legacy(json!({}))).await;
    harness.add("b", harness.on_image(json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}})));
    assert_contains(harness.until_reason("b", "Ready", "AddressHeld").await, "ProxmoxVM/ns/a");
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_taken_over_or_adopted_keeps_the_address_that_its_guest_was_given() {
    let harness = VmHarness::new();
    let at = |ip| harness.on_image(json!({"vmID": 200, "network": {"ipConfig": {"ip": ip}}}));
    harness.make("a", at("192.0.2.5/24")).await;
    lose(&harness.server, "proxmoxvms/a");
    let rebuilt = harness.second_installation();
    rebuilt.add("a", at("192.0.2.6/24"));
    answer_existing_vm(&rebuilt.server, "proxmoxvms/a", "take-over");
    assert_eq!(rebuilt.settled("a").await["addresses"], json!(["192.0.2.5"]));
    let message = rebuilt.until_reason("a", "InSync", "OutOfSync").await;
    assert_contains(message, "it has 192.0.2.5, and the spec 192.0.2.6/24");
    assert_eq!(rebuilt.edit("a", at("192.0.2.5/24")).await["sync"], "InSync");

    rebuilt.edit("a", json!({"deletion": {"policy": "Retain"}})).await;
    rebuilt.delete("a").await;
    let status = rebuilt.make("b", json!({"adopt": {"vmID": 200, "name": "a"}})).await;
    assert_eq!(status["addresses"], json!(["192.0.2.5"]));
}
