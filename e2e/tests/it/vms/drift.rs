//! Changes to the spec, and to the VM by hand.

use std::{collections::BTreeSet, time::Duration};

use capve_e2e::proxmox::TOKEN_ID;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::vm_harness::VmHarness;
use crate::{
    faults::matrix::Harness,
    support::{assert_config, assert_contains, count_writes, fixture::condition, writes},
};

#[tokio::test(start_paused = true)]
async fn a_change_by_hand_is_undone_within_the_interval_and_what_is_not_ours_stays() {
    let harness = VmHarness::new();
    let spec =
        json!({"drift": {"interval": "1m"}, "options": {"tags": ["Ours"], "description": "Text"}});
    let before = harness.make("a", spec).await;
    let edit = json!({
        "cores": 8, "tags": "theirs", "net0": format!("e1000={},bridge=vmbr0,tag=5", before["macAddresses"][0].as_str().unwrap()),
        "description": "Other", "net1": "virtio,bridge=vmbr0", "cpuunits": 50, "delete": "onboot",
    });
    let vmid = harness.vm("a").vmid;
    harness.by_hand("a", "PUT config", edit).await;
    sleep(Duration::from_secs(61)).await;

    let (vm, status) = (harness.vm("a"), harness.get("a")["status"].take());
    assert_config(&vm, "cores=2 onboot=1 tags=ours;theirs cpuunits=50");
    assert!(vm.config["description"].starts_with("Text\n") && vm.config.contains_key("net1"));
    assert!(vm.config["net0"].starts_with("virtio=") && !vm.config["net0"].contains("tag"));
    assert_eq!(
        (&status["sync"], &status["macAddresses"][0]),
        (&json!("InSync"), &before["macAddresses"][0])
    );
    let requests = harness.west.simulator.requests();
    let edits = requests.iter().filter(|it| {
        it.user == TOKEN_ID && it.method == "PUT" && it.path.contains(&format!("{vmid}/config"))
    });
    assert_eq!(
        edits.map(|it| it.parameters.contains_key("digest")).collect::<BTreeSet<_>>(),
        [true].into()
    );
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_check_takes_three_requests_or_two_for_a_vm_that_is_off() {
    for (power, each) in [("Running", 3), ("Stopped", 2)] {
        let harness = VmHarness::new();
        harness.make("a", json!({"powerState": power})).await;
        sleep(Duration::from_secs(100)).await;
        let start = harness.west.simulator.second();
        sleep(Duration::from_secs(4 * 300)).await;
        let requests = harness.west.simulator.requests();
        let own = requests.iter().filter(|it| it.second > start && it.path.contains("/qemu/"));
        assert_eq!(own.count(), 4 * each);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_needs_a_restart_waits_until_one_is_allowed() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    let status = harness.edit("a", json!({"hardware": {"cpu": 4, "memory": 1024}})).await;
    assert_eq!(
        (&status["sync"], &status["pendingRestart"]),
        (&json!("PendingRestart"), &json!(["cores", "memory"]))
    );
    harness.audit().await;
    assert_eq!(count_writes(&harness.west, "/shutdown"), 0);

    assert_eq!(harness.edit("a", json!({"drift": {"allowRestart": true}})).await["sync"], "InSync");
    assert_eq!(["/shutdown", "/start"].map(|it| count_writes(&harness.west, it)), [1, 2]);
    // Someone else's pending change is theirs to apply.
    harness.by_hand("a", "PUT config", json!({"tablet": 0})).await;
    harness.audit().await;
    assert_eq!(count_writes(&harness.west, "/shutdown"), 1);
}

#[tokio::test(start_paused = true)]
async fn the_policy_report_writes_nothing() {
    let harness = VmHarness::new();
    harness.make("a", json!({"drift": {"policy": "Report"}, "options": {"tags": ["a"]}})).await;
    harness.by_hand("a", "PUT config", json!({"onboot": 0})).await;
    let before = writes(&harness.west);
    let status =
        harness.edit("a", json!({"options": {"tags": ["b"]}, "hardware": {"disk": "60G"}})).await;
    assert_eq!(
        (&status["sync"], &status["outOfSync"]),
        (&json!("OutOfSync"), &json!(["onboot", "tags", "scsi0"]))
    );
    harness.audit().await;
    assert_eq!(writes(&harness.west), before);
    assert_eq!(harness.edit("a", json!({"drift": null})).await["sync"], "InSync");
    assert_config(&harness.vm("a"), "tags=b onboot=1");
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_added_and_grown_and_neither_shrunk_nor_dropped() {
    let harness = VmHarness::new();
    let disks =
        |size: &str| json!({"disks": [{"name": "data", "size": size, "bus": "virtio", "slot": 3}]});
    harness.make("a", json!({})).await;
    for size in ["1G", "1500M"] {
        assert_eq!(harness.edit("a", disks(size)).await["sync"], "InSync");
        assert_contains(&harness.vm("a").config["virtio3"], &format!("size={size}"));
    }
    let grown = harness.vm("a");
    for (edit, why) in
        [(disks("1G"), "never shrunk"), (json!({"disks": null}), "until you detach it")]
    {
        assert_eq!(harness.edit("a", edit).await["outOfSync"], json!(["virtio3"]));
        assert_contains(harness.until_reason("a", "InSync", "OutOfSync").await, why);
        assert_eq!(harness.vm("a"), grown);
    }

    // A blank disk must not take the place of one that was only detached.
    harness.by_hand("a", "PUT config", json!({"delete": "virtio3"})).await;
    harness.edit("a", disks("2G")).await;
    assert_contains(harness.until_reason("a", "InSync", "OutOfSync").await, "may be unused0");
    harness.by_hand("a", "PUT config", json!({"delete": "unused0"})).await;
    sleep(Duration::from_secs(600)).await;
    assert_contains(harness.until_reason("a", "InSync", "OutOfSync").await, "remove its entry");
    harness.edit("a", json!({"disks": null})).await;
    assert_eq!(harness.edit("a", disks("2G")).await["sync"], "InSync");
    harness.delete("a").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn the_power_is_as_wanted_or_left_alone() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    for (wish, by_hand, runs) in [
        ("Running", "stop", true),
        ("Stopped", "start", false),
        ("Unmanaged", "start", true),
        ("Unmanaged", "stop", false),
    ] {
        harness.edit("a", json!({"powerState": wish})).await;
        harness.by_hand("a", &format!("POST status/{by_hand}"), Value::Null).await;
        sleep(Duration::from_secs(20)).await;
        assert_eq!(harness.vm("a").running, runs, "{wish}");
        assert_eq!(condition(&harness.get("a"), "Ready")["status"], "True");
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_is_not_the_one_meant_is_neither_changed_nor_destroyed() {
    let harness = VmHarness::new();
    let disk = |name, slot, keep| json!({"name": name, "size": "2G", "slot": slot, "keep": keep});
    harness.make("a", json!({"disks": [disk("own", 2, false)]})).await;
    harness.by_hand("a", "PUT config", json!({"scsi1": "local-lvm:1"})).await;
    let before = harness.vm("a");
    harness.edit("a", json!({"disks": [disk("new", 1, false), disk("own", 2, true)]})).await;
    let message = harness.until_reason("a", "InSync", "OutOfSync").await;
    ["another disk is there", "while it is to be kept"]
        .iter()
        .for_each(|it| assert_contains(&message, it));
    harness.begin_deleting("a");
    let message = harness.until_reason("a", "Ready", "DeletionBlocked").await;
    for key in ["scsi1", "scsi2"] {
        assert_contains(&message, before.config[key].split(',').next().unwrap());
    }
    assert_eq!(harness.vm("a"), before);
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_was_taken_away_or_moved_is_not_attached_again() {
    let harness = VmHarness::new();
    let disks = json!([{"name": "kept", "size": "1G", "slot": 1, "keep": true}, {"name": "own", "size": "1G", "slot": 2}]);
    harness.make("a", json!({"disks": disks})).await;
    let own = harness.vm("a").config["scsi2"].clone();
    harness.by_hand("a", "PUT config", json!({"delete": "scsi1,scsi2"})).await;
    harness.by_hand("a", "PUT config", json!({"scsi5": own})).await;
    let before = harness.vm("a");
    let message = harness.until_reason("a", "InSync", "OutOfSync").await;
    ["scsi1 (it was detached", "may be scsi5"].iter().for_each(|it| assert_contains(&message, it));
    assert_eq!(harness.vm("a"), before);
}

#[tokio::test(start_paused = true)]
async fn a_correction_that_fails_does_not_keep_the_vm_off() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    harness.patch("a", json!({"spec": {"iso": "local:iso/missing.iso"}}));
    harness.until_reason("a", "Reconciled", "ProxmoxError").await;
    harness.by_hand("a", "POST status/stop", Value::Null).await;
    sleep(Duration::from_secs(40)).await;
    assert!(harness.vm("a").running);
}

#[tokio::test(start_paused = true)]
async fn an_option_that_needs_no_restart_asks_for_none() {
    let harness = VmHarness::new();
    let disks =
        |backup| json!({"disks": [{"name": "data", "size": "1G", "slot": 1, "backup": backup}]});
    harness.make("a", disks(json!(false))).await;
    assert_eq!(harness.edit("a", disks(Value::Null)).await["sync"], "InSync");
    assert_contains(&harness.vm("a").config["scsi1"], "backup=1");
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_found_again_is_only_reported_on_if_that_is_the_policy() {
    let harness = VmHarness::new();
    harness.make("a", harness.on_image(json!({"drift": {"policy": "Report"}}))).await;
    harness.by_hand("a", "PUT config", json!({"onboot": 0})).await;
    sleep(Duration::from_secs(30)).await;
    let before = writes(&harness.west);
    harness.patch("a", json!({"metadata": {"annotations": null}, "status": null}));
    assert_eq!(harness.settled("a").await["outOfSync"], json!(["onboot"]));
    assert_eq!(writes(&harness.west), before);
}
