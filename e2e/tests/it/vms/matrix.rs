//! A ProxmoxVM's paths in the fault matrix.

use serde_json::{Value, json};

use super::yard::{Yard, adopting_legacy, both_sites};
use crate::{
    faults::matrix::break_every_write_in,
    support::{assert_config, assert_contains, count_writes, disks_and_seeds},
};

async fn until_in_sync(yard: &Yard) {
    yard.settled("a").await;
    yard.until_reason("a", "InSync", "AsExpected").await;
}

#[test]
fn a_vm_is_made_once_on_one_of_two_sites() {
    break_every_write_in(
        async |_| {},
        async |yard: &mut Yard| {
            let mut spec = yard.on_image(both_sites());
            spec["smbios"] = json!({"serial": "a"});
            yard.add("a", spec);
            until_in_sync(yard).await;
            assert!(yard.vm("a").running);
        },
    );
}

#[test]
fn an_edit_adds_each_disk_once_and_ends_in_force() {
    let prepare = async |yard: &mut Yard| {
        let nics = json!([{"name": "a"}, {"name": "b"}]);
        yard.make("a", json!({"options": {"tags": ["old"], "shares": 5}, "networkDevices": nics}))
            .await;
    };
    break_every_write_in(prepare, async |yard| {
        let disks = json!([
            {"name": "root", "size": "60G"}, {"name": "data", "size": "1G", "slot": 1},
            {"name": "kept", "size": "1G", "slot": 2, "keep": true},
        ]);
        let edit = json!({
            "hardware": {"cpu": 4}, "options": {"tags": ["new"], "shares": null}, "disks": disks,
            "networkDevices": [{"name": "a", "tag": 7}], "drift": {"allowRestart": true},
        });
        yard.patch("a", json!({"spec": edit}));
        until_in_sync(yard).await;
        let vm = yard.vm("a");
        assert_config(&vm, "cores=4 tags=new");
        assert_contains(&vm.config["scsi0"], "size=60G");
        assert!(!(vm.config.contains_key("shares") || vm.config.contains_key("net1")), "{vm:?}");
        assert_eq!(disks_and_seeds(&yard.west).len(), 3);
        assert!(count_writes(&yard.west, "/shutdown") >= 1);
    });
}

#[test]
fn a_vm_is_adopted_and_left_as_it_was() {
    break_every_write_in(
        async |yard: &mut Yard| yard.add_legacy().await,
        async |yard| {
            yard.make("a", adopting_legacy(json!({}))).await;
            yard.delete("a").await;
            let notes = &yard.west.simulator.vms()[0].config["description"];
            assert!(notes.starts_with("Mine.\n\ncapve-released: ") && notes.lines().count() == 3);
            yard.strangers[0].config.insert("description".into(), notes.clone());
        },
    );
}

#[test]
fn a_vm_goes_before_its_credentials() {
    let prepare = async |yard: &mut Yard| drop(yard.make("a", yard.on_image(json!({}))).await);
    break_every_write_in(prepare, async |yard| {
        yard.server.delete("secrets/west");
        yard.delete("a").await;
        yard.until("a", |_: &Value| yard.server.get("secrets/west").is_null()).await;
    });
}
