//! After its first boot a VM owns all that it needs to start, and no cluster's key lingers.

use capve_e2e::{modelled::Seed, proxmox::Proxmox};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, back_up, by_hand, destroy, vm_numbered};
use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{CLOUD_CONFIG, IGNITION, assert_contains, disks_and_seeds},
    vms::vm_harness::VmHarness,
};

const TALOS: &str = "version: v1alpha1\ncluster: {secret: bootstrap-secret}\n";

/// The image on the VM's seed disk, if it has one.
fn seed_disk(proxmox: &Proxmox, vmid: u32) -> Option<Vec<u8>> {
    let vm = vm_numbered(proxmox, vmid);
    let drive = vm.config.values().find(|drive| drive.contains("serial=capve.cidata"))?;
    Some(proxmox.simulator.file(&vm.node, drive.split(',').next()?).unwrap().into())
}

fn assert_no_seed_file(proxmox: &Proxmox) {
    let files = proxmox.simulator.volumes();
    assert!(files.iter().all(|file| !file.contains("capve-seed")), "{files:?}");
}

/// Migrates the VM, and makes the clone 300 and the restored copy 301 of it.
async fn migrate_and_copy(proxmox: &Proxmox, vmid: u32) {
    let live = json!({"target": "pve1", "online": 1, "with-local-disks": 1});
    by_hand(proxmox, vmid, "POST /migrate", live).await;
    by_hand(proxmox, vmid, "POST /clone", json!({"newid": 300, "full": 1})).await;
    let (restore, mut parameters) = back_up(proxmox, vmid, 301).await;
    parameters["unique"] = json!(1);
    proxmox.admin(&restore, parameters).await.unwrap();
}

async fn start_the_copies(proxmox: &Proxmox, seed: Option<Vec<u8>>) {
    for copy in [300, 301] {
        by_hand(proxmox, copy, "POST /status/start", Value::Null).await;
        assert_eq!(seed_disk(proxmox, copy), seed);
    }
    assert_no_seed_file(proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_vm_can_be_migrated_and_copied_at_once_and_its_copies_outlive_it() {
    for user_data in [CLOUD_CONFIG, IGNITION, "#!/bin/sh\n"] {
        let harness = VmHarness::new();
        let fields = json!({"vmID": 200, "node": "pve2", "cloudInit": {"userData": user_data}});
        harness.make("a", harness.on_image(fields)).await;
        let seed = seed_disk(&harness.west, 200);
        assert!(!Seed::extract(seed.as_ref().unwrap(), "user-data").unwrap().is_empty());
        migrate_and_copy(&harness.west, 200).await;
        harness.delete("a").await;
        start_the_copies(&harness.west, seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_gets_a_seed_of_its_own_and_not_its_originals() {
    let harness = VmHarness::new();
    harness.make("a", harness.on_image(json!({"vmID": 200}))).await;
    sleep(MINUTE).await;
    harness
        .make(
            "b",
            json!({"vmID": 201, "copyOf": {"vmID": 200}, "cloudInit": {"userData": CLOUD_CONFIG}}),
        )
        .await;
    let meta_data = Seed::extract(&seed_disk(&harness.west, 201).unwrap(), "meta-data").unwrap();
    assert_contains(String::from_utf8(meta_data).unwrap(), r#""b""#);
    assert_eq!(disks_and_seeds(&harness.west).len(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_machine_of_any_system_loses_its_keys_and_needs_no_file_whether_or_not_it_joins() {
    for (bootstrap, joins, has_snippets) in [
        (CLOUD_CONFIG, false, false),
        (IGNITION, true, false),
        (IGNITION, false, true),
        (TALOS, true, true),
        (TALOS, false, false),
    ] {
        let mut harness = MachineHarness::new();
        (harness.bootstrap, harness.machine_spec["options"]) = (bootstrap, json!({}));
        if has_snippets {
            harness.use_snippets();
        }
        harness.add_cluster().await;
        harness.add_machine();
        harness.until_true(MACHINE, "Ready").await;
        sleep(9 * MINUTE).await;
        assert!(harness.claim().unwrap().seed.is_some(), "a slow guest may not have read it");
        if joins {
            harness.bring_up().await;
        } else {
            sleep(2 * MINUTE).await;
        }
        let (proxmox, vmid) = (&harness.proxmox, harness.claim().unwrap().vmid.get());
        assert_no_seed_file(proxmox);
        let seed = seed_disk(proxmox, vmid);
        assert_eq!(seed.is_some(), bootstrap != CLOUD_CONFIG);
        if let Some(image) = &seed {
            assert_eq!(Seed::extract(image, "user-data").unwrap(), b"");
            assert!(!Seed::extract(image, "meta-data").unwrap().is_empty());
        }
        migrate_and_copy(proxmox, vmid).await;
        harness.server.delete(MACHINE);
        harness.until_gone(MACHINE).await;
        start_the_copies(proxmox, seed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_stays_for_a_guest_that_was_stopped_before_it_could_read_it() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    by_hand(
        &harness.proxmox,
        harness.claim().unwrap().vmid.get(),
        "POST /status/stop",
        Value::Null,
    )
    .await;
    sleep(60 * MINUTE).await;
    assert!(harness.claim().unwrap().seed.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_backup_from_the_first_boot_starts_though_its_seed_has_gone() {
    let mut harness = MachineHarness::new();
    harness.machine_spec["options"] = json!({});
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    let (proxmox, vmid) = (&harness.proxmox, harness.claim().unwrap().vmid.get());
    let (restore, parameters) = back_up(proxmox, vmid, 300).await;
    harness.bring_up().await;
    destroy(proxmox, vmid).await;
    harness.admin(&restore, parameters).await;
    harness.until("the VMID", || harness.server.get(MACHINE)["status"]["vmID"] == 300).await;
    by_hand(proxmox, 300, "POST /status/start", Value::Null).await;
    harness.until_true(MACHINE, "Ready").await;
}
