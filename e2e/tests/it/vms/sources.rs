//! What a ProxmoxVM can be made from.

use serde_json::json;

use super::vm_harness::{ISO, VmHarness};
use crate::{
    faults::matrix::Harness,
    support::{assert_config, assert_contains, count_writes, templates},
};

#[tokio::test(start_paused = true)]
async fn an_image_gets_its_user_data_from_a_secret_that_is_waited_for() {
    let harness = VmHarness::new();
    let fields = json!({
        "cloudInit": {"secretRef": {"name": "data", "key": "script"}}, "vmID": 321, "node": "pve2",
        "networkDevices": [{"name": "lan", "ipv4": {"address": "192.0.2.5/24"}}, {"name": "wan", "ipv6": {"address": "auto"}}],
    });
    harness.add("a", harness.on_image(fields));
    assert_contains(
        harness.until_reason("a", "Ready", "WaitingForBootstrapData").await,
        "`script`",
    );
    harness.server.create_secret("secrets/data", &[("script", "#!/bin/sh\necho its-own-words")]);
    let status =
        harness.until("a", |it| it["status"]["addresses"][1].is_string()).await["status"].take();

    let vm = harness.vm("a");
    assert_eq!((vm.vmid, &*vm.node, vm.running), (321, "pve2", true));
    let seed = harness
        .west
        .simulator
        .file("pve2", vm.config["virtio15"].split(',').next().unwrap())
        .unwrap();
    for part in ["its-own-words", "192.0.2.5/24", status["macAddresses"][1].as_str().unwrap()] {
        assert_contains(String::from_utf8_lossy(&seed), part);
    }
    assert_eq!(status["addresses"][0], "192.0.2.5");
    assert_contains(&status["addresses"][1], "2001:db8::");
    assert_eq!(count_writes(&harness.west, "/config"), 0, "it is made as it is to be");
    harness.audit().await;
    harness.delete("a").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_clone_has_its_root_disk_on_the_bus_that_is_asked_for() {
    let mut harness = VmHarness::new();
    templates::build(&harness.west, "pve1", 900, "local-lvm", json!({})).await;
    templates::until_sampled().await;
    harness.strangers = harness.west.simulator.vms();
    let images =
        [templates::by_name("Auto"), harness.on_image(json!({"image": {"cloneMode": "Auto"}}))];
    for (name, mut spec) in ["a", "b"].into_iter().zip(images) {
        spec["disks"] = json!([{"name": "root", "bus": "sata", "slot": 1}, {"name": "data", "size": "1G", "slot": 0}]);
        assert_eq!(harness.make(name, spec).await["sync"], "InSync");
        let vm = harness.vm(name);
        assert_config(&vm, "boot=order=sata1 cores=2");
        assert_contains(&vm.config["sata1"], "size=50G");
        assert_contains(&vm.config["scsi0"], "serial=capve-data");
    }
    assert_eq!(count_writes(&harness.west, "/clone"), 2);
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_has_every_disk_of_its_original_which_stays_as_it_is() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    harness.add("a", json!({"copyOf": {"name": "legacy", "vmID": 101}}));
    assert_contains(harness.until_reason("a", "Ready", "ImageUnavailable").await, "correct copyOf");
    harness.edit("a", json!({"copyOf": {"vmID": 100}})).await;
    let vm = harness.vm("a");
    assert_eq!((&*vm.node, vm.config.get("scsi30")), ("pve2", None));
    assert_contains(&vm.config["virtio0"], "size=8G");
    assert_contains(&vm.config["scsi3"], "size=2G");
    harness.delete("a").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_blank_vm_goes_where_its_iso_is_and_boots_from_that_or_the_network() {
    let harness = VmHarness::new();
    harness.add_iso("pve2").await;
    let smbios = json!({"serial": "ds=nocloud;s=http://a.example/, é", "product": "P"});
    harness.make("a", json!({"iso": ISO, "smbios": smbios, "hardware": {"disk": "8G"}})).await;
    let vm = harness.vm("a");
    assert_config(&vm, "boot=order=scsi0;ide2;net0");
    assert_contains(&vm.config["ide2"], ISO);
    assert_contains(&vm.config["smbios1"], "product=UA==");
    assert_eq!((&*vm.node, vm.config.get("vga"), vm.config.get("scsi30")), ("pve2", None, None));
    assert_eq!(harness.edit("a", json!({"iso": null})).await["sync"], "InSync");
    assert_config(&harness.vm("a"), "ide2=none,media=cdrom");

    let status =
        harness.make("b", json!({"bootOrder": ["eth0", "root"], "powerState": "Stopped"})).await;
    assert_eq!(
        (&status["instanceStatus"], count_writes(&harness.west, "/start")),
        (&json!("stopped"), 1)
    );
    assert_config(&harness.vm("b"), "boot=order=net0;scsi0");
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_spec_that_cannot_be_built_names_its_field_and_can_be_deleted() {
    let harness = VmHarness::new();
    let disk = |fields| {
        let mut disk = json!({"name": "d", "size": "1G", "slot": 1});
        crate::support::merge(&mut disk, fields);
        json!({"disks": [disk]})
    };
    for (spec, problem) in [
        (disk(json!({"slot": 0})), "disks[d].slot: another disk is at scsi0"),
        (disk(json!({"bus": "sata", "slot": 6})), "slots 0 to 5"),
        (disk(json!({"bus": "ide", "slot": 2})), "ide2 is for `iso`"),
        (disk(json!({"bus": "virtio", "ssd": true})), "disks[d].ssd"),
        (json!({"bootOrder": ["cd"]}), "bootOrder: cd"),
        (json!({"bootOrder": ["root", "root"]}), "listed once"),
        (json!({"hardware": {"disk": "+1G"}}), "remove the +"),
    ] {
        harness.add("a", spec);
        assert_contains(harness.until_reason("a", "Ready", "InvalidSpec").await, problem);
        harness.delete("a").await;
    }
    harness.audit().await;
}
