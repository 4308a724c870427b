//! What no protocol can prevent is reported, and nothing else is.

use capve_api::keys;
use capve_simulator::Effect;
use serde_json::json;
use tokio::time::sleep;

use super::{MINUTE, by_hand, destroy, joined, lose};
use crate::{
    faults::{
        machine_harness::{CLUSTER, MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{assert_contains, inject, writes},
    vms::vm_harness::VmHarness,
};

fn assert_counts(metrics: &str, [vms, seeds, disks]: [usize; 3]) {
    for (kind, count) in [("vm", vms), ("seed", seeds), ("disk", disks)] {
        assert_contains(metrics, &format!("capve_orphans{{kind=\"{kind}\"}} {count}\n"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_whose_finalizer_was_removed_is_reported_and_then_its_seed_until_that_is_gone() {
    let mut harness = MachineHarness::new();
    harness.machine_spec["options"] = json!({});
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_true(MACHINE, "Ready").await;
    let claim = harness.claim().unwrap();
    lose(&harness.server, MACHINE);
    let before = writes(&harness.proxmox);
    let message = harness.until_reason(CLUSTER, "NoOrphans", "OrphansFound").await;
    assert_contains(message, &format!("VM {} of ProxmoxMachine/ns/a", claim.vmid));
    assert_counts(&harness.deployment.scrape(), [1, 0, 0]);
    assert_eq!(writes(&harness.proxmox), before);

    destroy(&harness.proxmox, claim.vmid.get()).await;
    harness.deployment.injector().crash();
    sleep(10 * MINUTE).await;
    let seed = claim.seed_volumes().remove(0).to_string();
    assert_contains(harness.until_reason(CLUSTER, "NoOrphans", "OrphansFound").await, &seed);
    assert_counts(&harness.deployment.scrape(), [0, 1, 0]);
    let file = seed.replace('/', "%2F");
    harness.admin(&format!("DELETE /nodes/pve2/storage/local/content/{file}"), json!(null)).await;
    harness.until_true(CLUSTER, "NoOrphans").await;
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_proxmox_failed_to_free_is_reported() {
    let harness = joined(MachineHarness::new()).await;
    inject(&harness.proxmox, "^DELETE .*/qemu/", 1, Effect::KeepDisks);
    harness.server.delete(MACHINE);
    let disk = format!("vm-{}-disk-0", harness.claim().unwrap().vmid);
    assert_contains(harness.until_reason(CLUSTER, "NoOrphans", "OrphansFound").await, &disk);
    assert_counts(&harness.deployment.scrape(), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn what_was_retained_kept_copied_or_moved_away_or_is_anothers_is_no_orphan() {
    let harness = VmHarness::new();
    let second = harness.second_installation();
    harness.make("stays", json!({"vmID": 200})).await;
    by_hand(&harness.west, 200, "POST /clone", json!({"newid": 300, "full": 1})).await;
    harness.make("retained", json!({"deletion": {"policy": "Retain"}})).await;
    harness
        .make("kept", json!({"disks": [{"name": "data", "size": "1G", "slot": 1, "keep": true}]}))
        .await;
    second.make("theirs", json!({})).await;
    harness.delete("retained").await;
    harness.delete("kept").await;

    harness.make("moved", json!({})).await;
    let mut moved = harness.get("moved");
    moved["status"].take();
    harness.server.annotate("proxmoxvms/moved", keys::capi::DELETE_FOR_MOVE);
    lose(&harness.server, "proxmoxvms/moved");
    second.server.create("proxmoxvms/moved", moved);
    second.settled("moved").await;
    sleep(MINUTE).await;
    harness.injector().crash();
    sleep(15 * MINUTE).await;
    for installation in [&harness, &second] {
        assert_counts(&installation.scrape(), [0, 0, 0]);
    }

    lose(&second.server, "proxmoxvms/moved");
    sleep(5 * MINUTE).await;
    assert_counts(&second.scrape(), [1, 0, 0]);
}
