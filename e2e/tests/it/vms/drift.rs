//! Changes to the spec, and to the VM by hand.

use std::{collections::BTreeSet, time::Duration};

use capve_e2e::proxmox::TOKEN_ID;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::yard::Yard;
use crate::{
    faults::matrix::Setting,
    support::{assert_config, assert_contains, count_writes, fixture::condition, writes},
};

#[tokio::test(start_paused = true)]
async fn a_change_by_hand_is_undone_within_the_interval_and_what_is_not_ours_stays() {
    let yard = Yard::new();
    let spec =
        json!({"drift": {"interval": "1m"}, "options": {"tags": ["Ours"], "description": "Text"}});
    let before = yard.make("a", spec).await;
    let edit = json!({
        "cores": 8, "tags": "theirs", "net0": format!("e1000={},bridge=vmbr0,tag=5", before["macAddresses"][0].as_str().unwrap()),
        "description": "Other", "net1": "virtio,bridge=vmbr0", "cpuunits": 50, "delete": "onboot",
    });
    let vmid = yard.vm("a").vmid;
    yard.by_hand("a", "PUT config", edit).await;
    sleep(Duration::from_secs(61)).await;

    let (vm, status) = (yard.vm("a"), yard.get("a")["status"].take());
    assert_config(&vm, "cores=2 onboot=1 tags=ours;theirs cpuunits=50");
    assert!(vm.config["description"].starts_with("Text\n") && vm.config.contains_key("net1"));
    assert!(vm.config["net0"].starts_with("virtio=") && !vm.config["net0"].contains("tag"));
    assert_eq!(
        (&status["sync"], &status["macAddresses"][0]),
        (&json!("InSync"), &before["macAddresses"][0])
    );
    let requests = yard.west.simulator.requests();
    let edits = requests.iter().filter(|it| {
        it.user == TOKEN_ID && it.method == "PUT" && it.path.contains(&format!("{vmid}/config"))
    });
    assert_eq!(
        edits.map(|it| it.parameters.contains_key("digest")).collect::<BTreeSet<_>>(),
        [true].into()
    );
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_check_takes_three_requests_or_two_for_a_vm_that_is_off() {
    for (power, each) in [("Running", 3), ("Stopped", 2)] {
        let yard = Yard::new();
        yard.make("a", json!({"powerState": power})).await;
        sleep(Duration::from_secs(100)).await;
        let start = yard.west.simulator.second();
        sleep(Duration::from_secs(4 * 300)).await;
        let requests = yard.west.simulator.requests();
        let own = requests.iter().filter(|it| it.second > start && it.path.contains("/qemu/"));
        assert_eq!(own.count(), 4 * each);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_needs_a_restart_waits_until_one_is_allowed() {
    let yard = Yard::new();
    yard.make("a", json!({})).await;
    let status = yard.edit("a", json!({"hardware": {"cpu": 4, "memory": 1024}})).await;
    assert_eq!(
        (&status["sync"], &status["pendingRestart"]),
        (&json!("PendingRestart"), &json!(["cores", "memory"]))
    );
    yard.audit().await;
    assert_eq!(count_writes(&yard.west, "/shutdown"), 0);

    assert_eq!(yard.edit("a", json!({"drift": {"allowRestart": true}})).await["sync"], "InSync");
    assert_eq!(["/shutdown", "/start"].map(|it| count_writes(&yard.west, it)), [1, 2]);
    // Someone else's pending change is theirs to apply.
    yard.by_hand("a", "PUT config", json!({"tablet": 0})).await;
    yard.audit().await;
    assert_eq!(count_writes(&yard.west, "/shutdown"), 1);
}

#[tokio::test(start_paused = true)]
async fn the_policy_report_writes_nothing() {
    let yard = Yard::new();
    yard.make("a", json!({"drift": {"policy": "Report"}, "options": {"tags": ["a"]}})).await;
    yard.by_hand("a", "PUT config", json!({"onboot": 0})).await;
    let before = writes(&yard.west);
    let status =
        yard.edit("a", json!({"options": {"tags": ["b"]}, "hardware": {"disk": "60G"}})).await;
    assert_eq!(
        (&status["sync"], &status["outOfSync"]),
        (&json!("OutOfSync"), &json!(["onboot", "tags", "scsi0"]))
    );
    yard.audit().await;
    assert_eq!(writes(&yard.west), before);
    assert_eq!(yard.edit("a", json!({"drift": null})).await["sync"], "InSync");
    assert_config(&yard.vm("a"), "tags=b onboot=1");
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_added_and_grown_and_neither_shrunk_nor_dropped() {
    let yard = Yard::new();
    let disks =
        |size: &str| json!({"disks": [{"name": "data", "size": size, "bus": "virtio", "slot": 3}]});
    yard.make("a", json!({})).await;
    for size in ["1G", "1500M"] {
        assert_eq!(yard.edit("a", disks(size)).await["sync"], "InSync");
        assert_contains(&yard.vm("a").config["virtio3"], &format!("size={size}"));
    }
    let grown = yard.vm("a");
    for (edit, why) in
        [(disks("1G"), "never shrunk"), (json!({"disks": null}), "until you detach it")]
    {
        assert_eq!(yard.edit("a", edit).await["outOfSync"], json!(["virtio3"]));
        assert_contains(yard.until_reason("a", "InSync", "OutOfSync").await, why);
        assert_eq!(yard.vm("a"), grown);
    }

    // A blank disk must not take the place of one that was only detached.
    yard.by_hand("a", "PUT config", json!({"delete": "virtio3"})).await;
    yard.edit("a", disks("2G")).await;
    assert_contains(yard.until_reason("a", "InSync", "OutOfSync").await, "may be unused0");
    yard.by_hand("a", "PUT config", json!({"delete": "unused0"})).await;
    yard.until_reason("a", "InSync", "AsExpected").await;
    yard.delete("a").await;
    yard.audit().await;
}

#[tokio::test(start_paused = true)]
async fn the_power_is_as_wanted_or_left_alone() {
    let yard = Yard::new();
    yard.make("a", json!({})).await;
    for (wish, by_hand, runs) in [
        ("Running", "stop", true),
        ("Stopped", "start", false),
        ("Unmanaged", "start", true),
        ("Unmanaged", "stop", false),
    ] {
        yard.edit("a", json!({"powerState": wish})).await;
        yard.by_hand("a", &format!("POST status/{by_hand}"), Value::Null).await;
        sleep(Duration::from_secs(20)).await;
        assert_eq!(yard.vm("a").running, runs, "{wish}");
        assert_eq!(condition(&yard.get("a"), "Ready")["status"], "True");
    }
}
