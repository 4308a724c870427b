//! A user's template gives the guest that they built.

use capve_simulator::{Profile, Release, StorageKind, StorageProfile, VmSummary};
use serde_json::{Value, json};

use crate::{
    faults::matrix::Harness,
    support::{
        assert_config, assert_contains, disks_and_seeds,
        driver_harness::DriverHarness,
        merge, proxmox,
        templates::{self, NAME, by_name, until_sampled},
    },
    vms::vm_harness::VmHarness,
};

/// A guest with no virtio drivers, Secure Boot and a second disk.
async fn build(proxmox: &capve_e2e::proxmox::Proxmox, storage: &str) {
    let config = json!({
        "vmid": 900, "name": NAME, "cpu": "x86-64-v3", "bios": "ovmf", "ostype": "win11", "scsihw": "pvscsi",
        "sata0": format!("{storage}:20"), "scsi1": format!("{storage}:3,cache=writeback"),
        "virtio1": format!("{storage}:4"), "tpmstate0": format!("{storage}:1,version=v2.0"),
        "efidisk0": format!("{storage}:1,efitype=4m,pre-enrolled-keys=1"),
        "net0": "e1000,bridge=vmbr0,tag=7", "boot": "order=sata0",
    });
    proxmox.admin("POST /nodes/pve1/qemu", config).await.unwrap();
    proxmox.admin("POST /nodes/pve1/qemu/900/template", json!({})).await.unwrap();
    until_sampled().await;
}

fn assert_has(vm: &VmSummary, parts: &[(&str, &str)]) {
    for (key, part) in parts {
        assert!(vm.config.get(*key).is_some_and(|it| it.contains(part)), "{key}: {part} in {vm:?}");
    }
}

/// Makes a machine with `fields` in each way there is, checks its VM, and deletes it.
async fn in_every_way(fields: Value, check: impl Fn(&VmSummary)) {
    for (node, storage, mode) in [
        ("pve1", "ceph", "Auto"),
        ("pve1", "ceph", "Full"),
        ("pve2", "ceph", "Full"),
        ("pve2", "local-lvm", "Auto"),
    ] {
        let harness = DriverHarness::new(proxmox(Profile::shared_storage()));
        build(&harness.proxmox, "ceph").await;
        let before = (harness.proxmox.simulator.vms(), disks_and_seeds(&harness.proxmox));
        let mut spec = by_name(mode);
        merge(&mut spec, json!({"node": node, "storage": storage}));
        merge(&mut spec, fields.clone());
        let mut machine = harness.running("a", spec).await;
        let vm = machine.vm();
        check(&vm);
        let mut disks = vm.config.values().filter(|value| value.contains("-disk-"));
        assert!(vm.running && disks.all(|disk| disk.starts_with(storage)), "{vm:?}");
        machine.delete().await;
        assert_eq!((harness.proxmox.simulator.vms(), disks_and_seeds(&harness.proxmox)), before);
    }
}

const AS_BUILT: [(&str, &str); 7] = [
    ("sata0", "size=50G"),
    ("scsi1", "cache=writeback"),
    ("virtio1", "size=4G"),
    ("efidisk0", "pre-enrolled-keys=1"),
    ("tpmstate0", "v2.0"),
    ("net0", "e1000="),
    ("boot", "order=sata0"),
];

#[tokio::test(start_paused = true)]
async fn what_the_spec_leaves_unset_is_as_in_the_template() {
    in_every_way(json!({}), |vm| {
        assert_config(vm, "cpu=x86-64-v3 bios=ovmf ostype=win11 scsihw=pvscsi vga=std");
        assert_has(vm, &AS_BUILT);
        assert!(!vm.config["net0"].contains("tag="));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_the_spec_states_wins_and_a_templates_disk_makes_way_for_a_data_disk() {
    let hardware = json!({"cpuType": "host", "tpm": false, "secureBoot": false, "networkDevice": {"model": "virtio"}});
    in_every_way(json!({"hardware": hardware, "disks": [{"name": "data", "size": "1G"}]}), |vm| {
        assert_has(
            vm,
            &[("cpu", "host"), ("net0", "virtio="), ("efidisk0", "pre-enrolled-keys=0")],
        );
        assert_has(vm, &[("scsi1", "serial=capve-data"), ("scsi0", "size=3G")]);
        assert!(!vm.config.contains_key("tpmstate0"));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_templates_other_disks_need_room_too() {
    let tank = StorageProfile::new("tank", StorageKind::Zfs, "images", 55);
    let harness = DriverHarness::new(proxmox(super::hosts::with_storage(tank)));
    build(&harness.proxmox, "local-lvm").await;
    let mut spec = by_name("Full");
    spec["storage"] = json!("tank");
    // The root disk takes 50 GiB, and the others 7.
    assert_contains(harness.machine("a", spec.clone()).trouble().await, "58368 MiB");
    spec["hardware"]["disk"] = json!("45G");
    harness.running("b", spec).await;
}

#[tokio::test(start_paused = true)]
async fn a_scsi_controller_that_the_template_does_not_use_is_not_inherited() {
    for mode in ["Auto", "Full"] {
        let harness = DriverHarness::new(proxmox(Profile::shared_storage()));
        templates::build(&harness.proxmox, "pve1", 900, "ceph", json!({"scsi0": null})).await;
        until_sampled().await;
        assert_config(&harness.running("a", by_name(mode)).await.vm(), "scsihw=virtio-scsi-single");
    }
}

#[tokio::test(start_paused = true)]
async fn on_8_a_templates_custom_cpu_model_takes_no_privilege() {
    let harness =
        DriverHarness::new(proxmox(Profile::cluster(Release::V8, 2).with_shared_storages()));
    harness.proxmox.simulator.add_cpu_model("ours");
    templates::build(&harness.proxmox, "pve1", 900, "ceph", json!({"cpu": "custom-ours"})).await;
    until_sampled().await;
    let mut spec = by_name("Linked");
    spec["node"] = json!("pve2");
    assert_config(&harness.running("a", spec).await.vm(), "cpu=custom-ours");
}

#[tokio::test(start_paused = true)]
async fn a_copy_gets_the_tpm_of_a_stopped_vm_and_waits_for_a_running_one() {
    let harness = VmHarness::new();
    let admin = async |call, parameters| harness.west.admin(call, parameters).await.unwrap();
    let original =
        json!({"vmid": 100, "scsi0": "local-lvm:2", "tpmstate0": "local-lvm:1,version=v2.0"});
    admin("POST /nodes/pve1/qemu", original).await;
    admin("POST /nodes/pve1/qemu/100/status/start", json!({})).await;
    until_sampled().await;
    harness.add("a", json!({"copyOf": {"vmID": 100}}));
    assert_contains(harness.until_reason("a", "Ready", "ImageUnavailable").await, "stop it");
    harness.add("blank", json!({"copyOf": {"vmID": 100}, "hardware": {"tpm": true}}));
    harness.settled("blank").await;
    admin("POST /nodes/pve1/qemu/100/status/stop", json!({})).await;
    harness.settled("a").await;
    for name in ["a", "blank"] {
        assert_has(&harness.vm(name), &[("tpmstate0", "v2.0")]);
    }
}

#[tokio::test(start_paused = true)]
async fn every_vmdk_of_a_copy_can_grow() {
    let harness = VmHarness::new();
    harness.west.simulator.add_storage(super::hosts::directory());
    harness.west.change_role(|role| role.disk_storages.push("files".parse().unwrap())).unwrap();
    let original =
        json!({"vmid": 100, "scsi0": "files:1,format=vmdk", "scsi1": "files:1,format=vmdk"});
    harness.west.admin("POST /nodes/pve1/qemu", original).await.unwrap();
    until_sampled().await;
    let disks = json!([{"name": "data", "slot": 1, "size": "2G"}]);
    harness.add("a", json!({"copyOf": {"vmID": 100}, "disks": disks}));
    harness.settled("a").await;
    assert_has(&harness.vm("a"), &[("scsi0", ".qcow2"), ("scsi1", ".qcow2"), ("scsi1", "size=2G")]);
}

#[tokio::test(start_paused = true)]
async fn secure_boot_brings_uefi_with_its_keys() {
    let harness = DriverHarness::new(proxmox(Profile::shared_storage()));
    let vm = harness.running("a", json!({"hardware": {"secureBoot": true}})).await.vm();
    assert_has(&vm, &[("bios", "ovmf"), ("efidisk0", "pre-enrolled-keys=1")]);
}

#[tokio::test(start_paused = true)]
async fn a_proxmox_vm_keeps_what_it_has_inherited_and_reports_an_edit_that_needs_a_new_disk() {
    for mode in ["Auto", "Full"] {
        let harness = VmHarness::new();
        build(&harness.west, "local-lvm").await;
        let before = disks_and_seeds(&harness.west);
        harness.make("a", by_name(mode)).await;
        harness.edit("a", json!({"hardware": {"disk": "60G"}})).await;
        harness.until_reason("a", "InSync", "AsExpected").await;
        assert_config(&harness.vm("a"), "cpu=x86-64-v3 scsihw=pvscsi");
        assert_has(&harness.vm("a"), &AS_BUILT[1..]);
        assert_has(&harness.vm("a"), &[("sata0", "size=60G")]);

        let disks = json!([{"name": "root", "format": "qcow2"}]);
        harness.patch("a", json!({"spec": {"hardware": {"secureBoot": false}, "disks": disks}}));
        let message = harness.until_reason("a", "InSync", "OutOfSync").await;
        assert_contains(&message, "another `secureBoot`");
        assert_contains(&message, "it is not qcow2");
        harness.delete("a").await;
        assert_eq!(disks_and_seeds(&harness.west), before);
    }
}
