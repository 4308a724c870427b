//! Hosts as administrators have them: with restricted tags, other storages and CPUs, and faults.

use std::time::Duration;

use capve_simulator::{Effect, Profile, StorageKind, StorageProfile};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{
    assert_config, assert_contains, assert_nothing_left, count_writes,
    driver_harness::DriverHarness, inject, linked, proxmox, templates::until_sampled, three_nodes,
};

pub fn with_storage(storage: StorageProfile) -> Profile {
    let mut profile = three_nodes();
    profile.storages.push(storage);
    profile
}

pub fn directory() -> StorageProfile {
    StorageProfile::new("files", StorageKind::Dir, "images", 500)
}

#[tokio::test(start_paused = true)]
async fn with_restricted_tags_a_vm_is_copied_once_and_gets_those_that_are_allowed() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.proxmox.simulator.allow_only_tags(&["ok", "worker"]);
    let machine = harness.running("a", json!({"options": {"tags": ["ok"]}})).await;
    assert_config(&machine.vm(), "tags=ok;worker");
    assert_eq!(count_writes(&harness.proxmox, "/qemu"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_vmdk_on_a_file_storage_becomes_a_disk_that_can_grow() {
    for mode in ["Full", "Linked"] {
        let harness = DriverHarness::new(proxmox(with_storage(directory())));
        let url = "https://images.example/a.vmdk";
        let mut image = b"KDMV".to_vec();
        image.resize(1 << 16, 0);
        harness.proxmox.simulator.publish(url, image.into());
        let image = json!({"url": url, "checksum": null, "cloneMode": mode});
        let vm = harness.running("a", json!({"image": image, "storage": "files"})).await.vm();
        assert!(vm.running && vm.config["scsi0"].contains(".qcow2,"), "{vm:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_has_the_format_that_it_names_or_waits_for_a_storage_that_has_it() {
    for (mode, root, data) in [("Full", "raw", "qcow2"), ("Auto", "qcow2", "raw")] {
        let harness = DriverHarness::new(proxmox(with_storage(directory())));
        let disks =
            json!([{"name": "root", "format": root}, {"name": "d", "size": "1G", "format": data}]);
        let mut spec = json!({"disks": disks, "image": {"cloneMode": mode}});
        let vm = harness.running("a", spec.clone()).await.vm();
        for (key, format) in [("scsi0", root), ("scsi1", data)] {
            assert_contains(&vm.config[key], &format!(".{format},"));
        }
        spec["storage"] = json!("local-lvm");
        assert_contains(harness.machine("b", spec).trouble().await, "raw");
    }
}

#[tokio::test(start_paused = true)]
async fn a_zfs_pool_is_overcommitted_only_if_it_is_sparse() {
    for sparse in [false, true] {
        let tank = StorageProfile::new("tank", StorageKind::Zfs, "images", 30);
        let harness = DriverHarness::new(proxmox(with_storage(StorageProfile { sparse, ..tank })));
        let mut machine = harness.machine("a", json!({"storage": "tank"}));
        if sparse {
            machine.settle().await;
            assert!(machine.vm().running);
        } else {
            assert_contains(machine.trouble().await, "tank");
            assert_nothing_left(&harness.proxmox);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_disabled_storage_is_called_that() {
    let harness =
        DriverHarness::new(proxmox(with_storage(StorageProfile { disabled: true, ..directory() })));
    assert_contains(harness.machine("a", json!({"storage": "files"})).trouble().await, "disabled");
}

#[tokio::test(start_paused = true)]
async fn a_failed_task_is_reported_with_the_cause_from_its_log() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let missing = json!({"image": {"url": "https://images.example/none.img?key=hunter2"}});
    let message = harness.machine("a", missing).trouble().await;
    assert_contains(&message, "ERROR 404");
    assert!(!message.contains("hunter2"), "{message}");

    inject(&harness.proxmox, "^POST .*/qemu$", 1, Effect::DiskFull);
    assert_contains(harness.machine("b", json!({})).trouble().await, "No space left on device");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_the_privilege_the_path_and_a_command_that_grants_it() {
    for (key, value, grant) in [
        ("startup", "order=1", "/ --users capve@pve --roles capve-Sys.Modify --propagate 0"),
        ("rng0", "source=/dev/hwrng", "/mapping/hwrng --users capve@pve --roles capve-Mapping.Use"),
    ] {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        let mut machine = harness.machine("a", json!({"options": {"extraConfig": {key: value}}}));
        assert_contains(machine.trouble().await, &format!("pveum acl modify {grant}"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_custom_cpu_model_works_once_the_role_names_it() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.proxmox.simulator.add_cpu_model("ours");
    let mut machine = harness.machine("a", json!({"hardware": {"cpuType": "custom-ours"}}));
    assert_contains(machine.trouble().await, "Mapping.Use on /mapping/cpu/ours");
    harness
        .proxmox
        .change_role(|role| role.cpu_models.push("custom-ours".parse().unwrap()))
        .unwrap();
    machine.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_goes_to_a_node_of_its_architecture_and_needs_no_root_there() {
    let mut profile = three_nodes();
    profile.nodes[0].is_arm = true;
    let harness = DriverHarness::new(proxmox(profile));
    for name in ["a", "b", "c"] {
        assert_ne!(harness.running(name, linked()).await.vm().node, "pve1");
    }
    let arm = harness.running("d", json!({"options": {"arch": "aarch64"}})).await.vm();
    assert!(arm.running && arm.node == "pve1" && !arm.config.contains_key("arch"), "{arm:?}");
}

#[tokio::test(start_paused = true)]
async fn a_hibernated_vm_is_destroyed() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({})).await;
    harness.admin(&format!("POST {}/status/suspend", machine.path()), json!({"todisk": 1})).await;
    assert_config(&machine.vm(), "lock=suspended");
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_pvestatd_is_named_and_holds_up_no_deletion() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({})).await;
    until_sampled().await;
    for node in ["pve1", "pve2", "pve3"] {
        harness.proxmox.simulator.set_statistics_stalled(node, true);
    }
    sleep(Duration::from_secs(400)).await;
    let message = harness.machine("b", Value::Object(Default::default())).trouble().await;
    assert!(message.contains("pvestatd") && !message.contains("offline"), "{message}");
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn what_a_damaged_host_leaves_out_is_named_with_the_command_that_mends_it() {
    for (replacement, cause, remedy) in [
        (("pve-root-ca.pem", "other.pem"), "lists no cluster CA", "pvecm updatecerts"),
        ((",size=", ",other="), "no size on record for its disk scsi0", "qm disk rescan"),
    ] {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        *harness.injector.replacement.lock() = Some(replacement);
        let mut machine = harness.machine("a", json!({}));
        let message = machine.trouble().await;
        assert_contains(&message, cause);
        assert_contains(&message, remedy);
        *harness.injector.replacement.lock() = None;
        machine.settle().await;
        assert!(machine.vm().running);
    }
}
