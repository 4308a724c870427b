//! A ProxmoxVM's paths in the fault matrix.

use serde_json::{Value, json};

use super::vm_harness::{VmHarness, adopting_legacy, both_sites};
use crate::{
    faults::matrix::break_every_write_in,
    support::{assert_config, assert_contains, count_writes, disks_and_seeds, ha_entries},
};

async fn until_in_sync(harness: &VmHarness) {
    harness.settled("a").await;
    harness.until_reason("a", "InSync", "AsExpected").await;
}

#[test]
fn a_vm_is_made_once_on_one_of_two_sites() {
    break_every_write_in(
        async |_| {},
        async |harness: &mut VmHarness| {
            let mut spec = harness.on_image(both_sites());
            spec["smbios"] = json!({"serial": "a"});
            harness.add("a", spec);
            until_in_sync(harness).await;
            assert!(harness.vm("a").running);
        },
    );
}

#[test]
fn an_edit_adds_each_disk_once_and_ends_in_force() {
    let prepare = async |harness: &mut VmHarness| {
        let nics = json!([{"name": "a"}, {"name": "b"}]);
        harness
            .make("a", json!({"options": {"tags": ["old"], "shares": 5}, "networkDevices": nics}))
            .await;
    };
    break_every_write_in(prepare, async |harness| {
        let disks = json!([
            {"name": "root", "size": "60G"}, {"name": "data", "size": "1G", "slot": 1},
            {"name": "kept", "size": "1G", "slot": 2, "keep": true},
        ]);
        let edit = json!({
            "hardware": {"cpu": 4}, "options": {"tags": ["new"], "shares": null}, "disks": disks,
            "networkDevices": [{"name": "a", "tag": 7}], "drift": {"allowRestart": true},
        });
        harness.patch("a", json!({"spec": edit}));
        until_in_sync(harness).await;
        let vm = harness.vm("a");
        assert_config(&vm, "cores=4 tags=new");
        assert_contains(&vm.config["scsi0"], "size=60G");
        assert!(!(vm.config.contains_key("shares") || vm.config.contains_key("net1")), "{vm:?}");
        assert_eq!(disks_and_seeds(&harness.west).len(), 3);
        assert!(count_writes(&harness.west, "/shutdown") >= 1);
    });
}

#[test]
fn a_vm_is_adopted_and_left_as_it_was() {
    break_every_write_in(
        async |harness: &mut VmHarness| harness.add_legacy().await,
        async |harness| {
            harness.make("a", adopting_legacy(json!({}))).await;
            harness.delete("a").await;
            let notes = &harness.west.simulator.vms()[0].config["description"];
            assert!(notes.starts_with("Mine.\n\ncapve-released: ") && notes.lines().count() == 3);
            harness.strangers[0].config.insert("description".into(), notes.clone());
        },
    );
}

#[test]
fn a_vm_goes_before_its_credentials() {
    let prepare =
        async |harness: &mut VmHarness| drop(harness.make("a", harness.on_image(json!({}))).await);
    break_every_write_in(prepare, async |harness| {
        harness.server.delete("secrets/west");
        harness.delete("a").await;
        harness.until("a", |_: &Value| harness.server.get("secrets/west").is_null()).await;
    });
}

#[test]
fn a_vm_under_ha_is_stopped_and_leaves_no_entry() {
    let prepare = async |harness: &mut VmHarness| {
        harness.west.allow_ha().unwrap();
        harness.make("a", json!({})).await;
    };
    break_every_write_in(prepare, async |harness| {
        harness.edit("a", json!({"highAvailability": {"enabled": true}})).await;
        harness.until_reason("a", "HighlyAvailable", "FailoverLimited").await;
        assert_eq!(ha_entries(&harness.west).await.len(), 2, "a resource and its node rule");
        harness.edit("a", json!({"powerState": "Stopped"})).await;
        assert!(!harness.vm("a").running);
        assert_eq!(ha_entries(&harness.west).await, [""; 0]);
    });
}
