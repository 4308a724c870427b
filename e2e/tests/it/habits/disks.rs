//! A disk is destroyed only if it is proven to be ours, and the spec does not keep it.

use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Effect, Profile, StorageKind, StorageProfile};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, by_hand, joined, vm_numbered};
use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{assert_contains, assert_nothing_left, disks_and_seeds, inject, templates},
    vms::vm_harness::VmHarness,
};

fn volume_at(proxmox: &Proxmox, vmid: u32, key: &str) -> String {
    vm_numbered(proxmox, vmid).config[key].split(',').next().unwrap().to_owned()
}

fn kept(size: &str) -> Value {
    json!({"disks": [{"name": "data", "size": size, "slot": 1, "keep": true}]})
}

/// A machine with its root disk on `local-lvm`, beside a Ceph pool and LINSTOR, and its VMID.
async fn machine() -> (MachineHarness, u32) {
    let mut profile = Profile::shared_storage();
    profile.storages.push(StorageProfile::new("drbd", StorageKind::Linstor, "images", 1024));
    let mut harness = MachineHarness::on(profile);
    harness.machine_spec["storage"] = json!("local-lvm");
    let harness = joined(harness).await;
    let vmid = harness.claim().unwrap().vmid.get();
    (harness, vmid)
}

async fn assert_deletion_waits_for(harness: &MachineHarness, volume: &str) {
    harness.server.delete(MACHINE);
    assert_contains(harness.until_reason(MACHINE, "Ready", "DeletionBlocked").await, volume);
    sleep(10 * MINUTE).await;
    assert!(harness.proxmox.simulator.volumes().contains(&volume.to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_disk_attached_by_hand_holds_the_deletion_under_linstors_name_too() {
    let (harness, vmid) = machine().await;
    by_hand(&harness.proxmox, vmid, "PUT /config", json!({"scsi5": "drbd:1"})).await;
    let volume = volume_at(&harness.proxmox, vmid, "scsi5");
    assert_contains(&volume, "drbd:pm-");
    assert_deletion_waits_for(&harness, &volume).await;
}

#[tokio::test(start_paused = true)]
async fn a_moved_root_disk_goes_with_the_source_that_was_kept() {
    let (harness, vmid) = machine().await;
    by_hand(&harness.proxmox, vmid, "POST /move_disk", json!({"disk": "scsi0", "storage": "ceph"}))
        .await;
    assert!(vm_numbered(&harness.proxmox, vmid).config.contains_key("unused0"));
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn the_source_of_a_move_stays_if_another_vm_has_it() {
    let (harness, vmid) = machine().await;
    let source = volume_at(&harness.proxmox, vmid, "scsi0");
    by_hand(&harness.proxmox, vmid, "POST /move_disk", json!({"disk": "scsi0", "storage": "ceph"}))
        .await;
    harness.admin("POST /nodes/pve2/qemu", json!({"vmid": 100, "scsi0": source})).await;
    assert_deletion_waits_for(&harness, &source).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_disk_that_gets_the_name_of_a_moved_one_is_not_taken_for_it() {
    for is_detached in [false, true] {
        let (harness, vmid) = machine().await;
        let (proxmox, name) = (&harness.proxmox, volume_at(&harness.proxmox, vmid, "scsi0"));
        let away = json!({"disk": "scsi0", "storage": "ceph", "delete": 1});
        by_hand(proxmox, vmid, "POST /move_disk", away).await;
        by_hand(proxmox, vmid, "PUT /config", json!({"scsi5": "local-lvm:7"})).await;
        assert_eq!(volume_at(proxmox, vmid, "scsi5"), name);
        if is_detached {
            by_hand(proxmox, vmid, "PUT /config", json!({"delete": "scsi5"})).await;
        }
        assert_deletion_waits_for(&harness, &name).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_survives_if_it_is_kept_while_the_deletion_waits() {
    let harness = VmHarness::new();
    let disks = json!([{"name": "data", "size": "1G", "slot": 1}]);
    harness.make("a", json!({"vmID": 200, "disks": disks, "deletion": {"shutDown": false}})).await;
    let volume = volume_at(&harness.west, 200, "scsi1");
    harness.begin_deleting("a");
    harness.until_reason("a", "Ready", "WaitingForShutdown").await;
    harness.patch("a", json!({"spec": kept("1G")}));
    harness.server.annotate("proxmoxvms/a", keys::DESTROY_ATTACHED_DISKS);
    by_hand(&harness.west, 200, "POST /status/stop", Value::Null).await;
    assert_contains(harness.until_reason("a", "Ready", "DeletionBlocked").await, &volume);

    let node = vm_numbered(&harness.west, 200).node;
    harness.west.admin(&format!("POST /nodes/{node}/qemu"), json!({"vmid": 100})).await.unwrap();
    by_hand(&harness.west, 200, "POST /move_disk", json!({"disk": "scsi1", "target-vmid": 100}))
        .await;
    harness.until("a", Value::is_null).await;
    assert_eq!(disks_and_seeds(&harness.west), [volume_at(&harness.west, 100, "scsi1")]);
}

#[tokio::test(start_paused = true)]
async fn a_machines_disk_survives_if_it_is_kept_only_after_it_was_made() {
    let mut harness = MachineHarness::new();
    harness.machine_spec["disks"] = json!([{"name": "data", "size": "1G"}]);
    let harness = joined(harness).await;
    let disks = json!([{"name": "data", "size": "1G", "keep": true}]);
    harness.server.patch(MACHINE, json!({"spec": {"disks": disks}}));
    let volume = volume_at(&harness.proxmox, harness.claim().unwrap().vmid.get(), "scsi1");
    assert_deletion_waits_for(&harness, &volume).await;
}

#[tokio::test(start_paused = true)]
async fn a_kept_disk_that_another_vm_has_is_neither_attached_nor_grown() {
    for is_detached in [true, false] {
        let mut harness = VmHarness::new();
        harness.add_legacy().await;
        harness.make("a", json!({"vmID": 200, "node": "pve2"})).await;
        harness.edit("a", kept("1G")).await;
        let volume = volume_at(&harness.west, 200, "scsi1");
        if is_detached {
            by_hand(&harness.west, 200, "PUT /config", json!({"delete": "scsi1"})).await;
        }
        by_hand(&harness.west, 100, "PUT /config", json!({"scsi5": volume})).await;
        harness.edit("a", json!({"disks": null})).await;
        harness.patch("a", json!({"spec": kept("2G")}));
        assert_contains(harness.until_reason("a", "Reconciled", "OutOfSync").await, "VM 100");
        sleep(10 * MINUTE).await;
        assert_eq!(harness.vm("a").config.contains_key("scsi1"), !is_detached);
        let disks = harness.west.simulator.disks();
        assert_eq!(disks.iter().find(|disk| disk.volid == volume).unwrap().size, 1 << 30);
    }
}

#[tokio::test(start_paused = true)]
async fn a_kept_disk_survives_the_vm_that_has_the_vmid_9999() {
    let harness = VmHarness::new();
    templates::build(&harness.west, "pve1", 9999, "local-lvm", json!({"protection": 0})).await;
    harness.make("a", json!({"vmID": 200, "node": "pve1"})).await;
    harness.edit("a", kept("1G")).await;
    let volume = volume_at(&harness.west, 200, "scsi1");
    by_hand(&harness.west, 9999, "DELETE ?destroy-unreferenced-disks=1", Value::Null).await;
    harness.delete("a").await;
    assert_eq!(disks_and_seeds(&harness.west), [volume]);
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_kept_on_a_plugin_that_takes_only_its_own_names() {
    let mut profile = Profile::shared_storage();
    profile.storages.push(StorageProfile::new("drbd", StorageKind::Linstor, "images", 1024));
    let mut harness = MachineHarness::on(profile);
    let disk = |name| json!({"name": name, "size": "1G", "storage": "drbd", "keep": true});
    harness.machine_spec["disks"] = json!([disk("data"), disk("logs")]);
    let harness = joined(harness).await;
    let vmid = harness.claim().unwrap().vmid.get();
    let volumes = ["scsi1", "scsi2"].map(|key| volume_at(&harness.proxmox, vmid, key));
    assert_ne!(volumes[0], volumes[1]);
    harness.server.delete(MACHINE);
    sleep(10 * MINUTE).await;
    assert!(harness.server.get(MACHINE).is_null());
    let left = disks_and_seeds(&harness.proxmox);
    assert!(volumes.iter().all(|volume| left.contains(volume)), "{left:?}");
}

#[tokio::test(start_paused = true)]
async fn a_vm_keeps_a_disk_to_boot_from_wherever_its_root_disk_is_or_is_said_to_be() {
    let harness = VmHarness::new();
    let spec = json!({"vmID": 200, "powerState": "Stopped", "drift": {"allowRestart": true}});
    harness.make("a", harness.on_image(spec)).await;
    let status = harness.edit("a", json!({"disks": [{"name": "root", "bus": "virtio"}]})).await;
    assert_eq!(status["sync"], "OutOfSync");
    assert!(harness.vm("a").config["boot"].starts_with("order=scsi0"));

    harness.edit("a", json!({"disks": null})).await;
    let root = volume_at(&harness.west, 200, "scsi0");
    by_hand(&harness.west, 200, "PUT /config", json!({"delete": "scsi0"})).await;
    by_hand(&harness.west, 200, "PUT /config", json!({"virtio0": root})).await;
    harness.edit("a", json!({"powerState": null})).await;
    assert!(harness.vm("a").config["boot"].starts_with("order=virtio0"));
    harness.delete("a").await;
    assert_nothing_left(&harness.west);
}

#[tokio::test(start_paused = true)]
async fn every_disk_that_proxmox_fails_to_free_is_named_even_after_a_restart() {
    for restarts in [false, true] {
        let harness = VmHarness::new();
        let disks = json!([{"name": "data", "size": "1G", "slot": 1}]);
        harness.make("a", json!({"vmID": 200, "disks": disks})).await;
        inject(&harness.west, "^DELETE .*/qemu/", 1, Effect::KeepDisks);
        harness.begin_deleting("a");
        if restarts {
            harness
                .until("a", |_| {
                    harness.west.simulator.tasks().iter().any(|it| it.kind == "qmdestroy")
                })
                .await;
            harness.injector().crash();
        }
        harness.until("a", Value::is_null).await;
        let events = format!("{:?}", harness.server.events("proxmoxvms/a"));
        ["vm-200-disk-0", "vm-200-disk-1"].iter().for_each(|disk| assert_contains(&events, disk));
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_a_vm_with_a_host_device_is_refused_by_its_name() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    by_hand(&harness.west, 100, "PUT /config", json!({"scsi7": "/dev/disk/by-id/a"})).await;
    harness.add("a", json!({"copyOf": {"vmID": 100}}));
    assert_contains(
        harness.until_reason("a", "Ready", "ImageUnavailable").await,
        "scsi7 of VM 100",
    );
}

#[tokio::test(start_paused = true)]
async fn no_blank_disk_replaces_one_that_was_given_away_and_one_that_comes_back_is_marked_again() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    let disk = |name, slot| json!({"name": name, "size": "1G", "slot": slot});
    let spec = json!({"vmID": 200, "node": "pve2", "powerState": "Stopped", "disks": [disk("a", 1), disk("b", 2)]});
    harness.make("a", spec).await;
    let (marked, volume) =
        (harness.vm("a").config["scsi2"].clone(), volume_at(&harness.west, 200, "scsi2"));
    by_hand(&harness.west, 200, "POST /move_disk", json!({"disk": "scsi1", "target-vmid": 100}))
        .await;
    by_hand(&harness.west, 200, "PUT /config", json!({"delete": "scsi2"})).await;
    by_hand(&harness.west, 200, "PUT /config", json!({"scsi2": volume})).await;
    assert_contains(
        harness.until_reason("a", "InSync", "OutOfSync").await,
        "scsi1 (it was detached",
    );
    sleep(10 * MINUTE).await;
    assert_eq!(
        (harness.vm("a").config.get("scsi1"), &harness.vm("a").config["scsi2"]),
        (None, &marked)
    );
}

#[tokio::test(start_paused = true)]
async fn a_seed_disk_goes_with_no_vm_but_its_own() {
    let harness = VmHarness::new();
    for (name, vmid) in [("a", 200), ("b", 201)] {
        harness
            .make(
                name,
                harness.on_image(json!({"vmID": vmid, "node": "pve1", "powerState": "Stopped"})),
            )
            .await;
    }
    let away = json!({"disk": "virtio15", "target-vmid": 201, "target-disk": "virtio3"});
    by_hand(&harness.west, 200, "POST /move_disk", away).await;
    harness.begin_deleting("b");
    let message = harness.until_reason("b", "Ready", "DeletionBlocked").await;
    assert_contains(
        message,
        &format!("destroy {}, which", volume_at(&harness.west, 201, "virtio3")),
    );
}
