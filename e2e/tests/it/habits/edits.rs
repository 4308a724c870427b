//! An edit is carried out or reported, and changes nothing that the spec does not state.

use serde_json::json;
use tokio::time::sleep;

use super::{MINUTE, by_hand, joined, vm_numbered};
use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::assert_contains,
    vms::vm_harness::{VmHarness, adopting_legacy},
};

#[tokio::test(start_paused = true)]
async fn an_adopted_vm_changes_only_in_the_properties_that_are_stated() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    by_hand(&harness.west, 100, "POST /status/stop", json!({})).await;
    let theirs = json!({
        "net0": "e1000=BC:24:11:00:00:01,bridge=vmbr0,tag=30", "net1": "virtio,bridge=vmbr0",
        "cpu": "kvm64,flags=+aes", "agent": "0,fstrim_cloned_disks=1",
    });
    by_hand(&harness.west, 100, "PUT /config", theirs).await;
    let before = vm_numbered(&harness.west, 100).config;
    let spec = json!({
        "networkDevices": [{"name": "eth0", "rate": "10"}], "hardware": {"cpuType": "host"},
        "drift": {"policy": "Report"},
    });
    harness.make("a", adopting_legacy(spec)).await;
    let message = harness.until_reason("a", "InSync", "OutOfSync").await;
    assert_contains(message, "cpu (it has kvm64,flags=+aes, and the spec cputype=host,flags=+aes)");

    assert_eq!(harness.edit("a", json!({"drift": null})).await["sync"], "InSync");
    let mut after = vm_numbered(&harness.west, 100).config;
    assert_eq!(after["net0"], "e1000=BC:24:11:00:00:01,bridge=vmbr0,rate=10,tag=30");
    assert_contains(&after["cpu"], "flags=+aes");
    after.retain(|key, value| before.get(key) != Some(value));
    assert_eq!(Vec::from_iter(after.keys()), ["cpu", "description", "net0"]);

    harness.edit("a", json!({"networkDevices": [{"name": "eth0", "tag": 0}]})).await;
    assert_eq!(harness.vm("a").config["net0"], "e1000=BC:24:11:00:00:01,bridge=vmbr0,rate=10");
}

#[tokio::test(start_paused = true)]
async fn each_correction_leaves_an_event_with_the_key_and_both_values() {
    let harness = VmHarness::new();
    harness.make("a", json!({"powerState": "Stopped", "smbios": {"serial": "one"}})).await;
    harness.by_hand("a", "PUT config", json!({"cores": 7})).await;
    sleep(6 * MINUTE).await;
    harness.edit("a", json!({"hardware": {"memory": 1024}})).await;
    harness.edit("a", json!({"smbios": {"serial": "two"}})).await;
    let events = format!("{:?}", harness.server.events("proxmoxvms/a"));
    for change in
        ["cores from 7 to 2", "memory from 4096 to 1024", "smbios1 from serial=one to serial=two"]
    {
        assert_contains(&events, change);
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_cannot_reach_the_guest_is_reported_until_it_is_undone() {
    let harness = VmHarness::new();
    let made = json!({
        "network": {"ipConfig": {"ip": "192.0.2.5/24"}, "nameServer": "192.0.2.1"},
        "sshAuthorizedKeys": ["ssh-ed25519 AAAA a"], "node": "pve1", "vmID": 200,
        "cloudInit": {"userData": "#cloud-config\n{}\n"}, "hardware": {"disk": "+1G"},
    });
    harness.make("a", harness.on_image(made.clone())).await;
    for (edit, detail) in [
        (json!({"network": {"ipConfig": {"ip": "192.0.2.6/24"}}}), "192.0.2.6/24"),
        (json!({"network": {"ipConfig": null}}), "dhcp"),
        (json!({"network": {"nameServer": "192.0.2.2"}}), "dns 192.0.2.2"),
        (json!({"sshAuthorizedKeys": null}), "sshAuthorizedKeys"),
        (json!({"cloudInit": {"userData": "#cloud-config\npassword: s3cret\n"}}), "userData"),
        (json!({"node": "pve2"}), "node (it has pve1, and the spec pve2"),
        (json!({"vmID": 201}), "vmID (it has 200, and the spec 201"),
        (json!({"hardware": {"disk": "+2G"}}), "+2G"),
    ] {
        let status = harness.edit("a", edit).await;
        assert_eq!(
            (&status["sync"], &status["addresses"]),
            (&json!("OutOfSync"), &json!(["192.0.2.5"]))
        );
        assert_contains(harness.until_reason("a", "InSync", "OutOfSync").await, detail);
        assert!(!status.to_string().contains("s3cret"));
        assert_eq!(harness.edit("a", made.clone()).await["sync"], "InSync");
    }
    let live = json!({"target": "pve2", "online": 1, "with-local-disks": 1});
    harness.by_hand("a", "POST migrate", live).await;
    sleep(MINUTE).await;
    for node in ["pve1", "pve2"] {
        assert_eq!(harness.edit("a", json!({"node": node})).await["sync"], "InSync");
    }
}

#[tokio::test(start_paused = true)]
async fn a_machines_status_keeps_the_address_that_its_guest_was_given() {
    let harness = joined(MachineHarness::new()).await;
    harness
        .server
        .patch(MACHINE, json!({"spec": {"network": {"ipConfig": {"ip": "192.0.2.6/24"}}}}));
    sleep(10 * MINUTE).await;
    assert_eq!(harness.server.get(MACHINE)["status"]["addresses"][1]["address"], "192.0.2.5");
}
