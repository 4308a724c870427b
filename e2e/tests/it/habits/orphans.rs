//! What no protocol can prevent is reported, and nothing else is.

use capve_api::keys;
use capve_simulator::Effect;
use serde_json::json;
use tokio::time::sleep;

use super::{MINUTE, by_hand, destroy, joined, lose};
use crate::{
    faults::{
        matrix::Setting,
        scene::{CLUSTER, MACHINE, Scene},
    },
    support::{assert_contains, inject, writes},
    vms::yard::Yard,
};

fn assert_counts(metrics: &str, [vms, seeds, disks]: [usize; 3]) {
    for (kind, count) in [("vm", vms), ("seed", seeds), ("disk", disks)] {
        assert_contains(metrics, &format!("capve_orphans{{kind=\"{kind}\"}} {count}\n"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_whose_finalizer_was_removed_is_reported_and_then_its_seed_until_that_is_gone() {
    let mut scene = Scene::new();
    scene.machine_spec["options"] = json!({});
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_true(MACHINE, "Ready").await;
    let claim = scene.claim().unwrap();
    lose(&scene.server, MACHINE);
    let before = writes(&scene.proxmox);
    let message = scene.until_reason(CLUSTER, "NoOrphans", "OrphansFound").await;
    assert_contains(message, &format!("VM {} of ProxmoxMachine/ns/a", claim.vmid));
    assert_counts(&scene.deployment.scrape(), [1, 0, 0]);
    assert_eq!(writes(&scene.proxmox), before);

    destroy(&scene.proxmox, claim.vmid.get()).await;
    scene.deployment.tap().crash();
    sleep(10 * MINUTE).await;
    let seed = claim.seed_volumes().remove(0).to_string();
    assert_contains(scene.until_reason(CLUSTER, "NoOrphans", "OrphansFound").await, &seed);
    assert_counts(&scene.deployment.scrape(), [0, 1, 0]);
    let file = seed.replace('/', "%2F");
    scene.admin(&format!("DELETE /nodes/pve2/storage/local/content/{file}"), json!(null)).await;
    scene.until_true(CLUSTER, "NoOrphans").await;
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_proxmox_failed_to_free_is_reported() {
    let scene = joined(Scene::new()).await;
    inject(&scene.proxmox, "^DELETE .*/qemu/", 1, Effect::KeepDisks);
    scene.server.delete(MACHINE);
    let disk = format!("vm-{}-disk-0", scene.claim().unwrap().vmid);
    assert_contains(scene.until_reason(CLUSTER, "NoOrphans", "OrphansFound").await, &disk);
    assert_counts(&scene.deployment.scrape(), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn what_was_retained_kept_copied_or_moved_away_or_is_anothers_is_no_orphan() {
    let yard = Yard::new();
    let second = yard.second_installation();
    yard.make("stays", json!({"vmID": 200})).await;
    by_hand(&yard.west, 200, "POST /clone", json!({"newid": 300, "full": 1})).await;
    yard.make("retained", json!({"deletion": {"policy": "Retain"}})).await;
    yard.make("kept", json!({"disks": [{"name": "data", "size": "1G", "slot": 1, "keep": true}]}))
        .await;
    second.make("theirs", json!({})).await;
    yard.delete("retained").await;
    yard.delete("kept").await;

    yard.make("moved", json!({})).await;
    let mut moved = yard.get("moved");
    moved["status"].take();
    yard.server.annotate("proxmoxvms/moved", keys::capi::DELETE_FOR_MOVE);
    lose(&yard.server, "proxmoxvms/moved");
    second.server.create("proxmoxvms/moved", moved);
    second.settled("moved").await;
    sleep(MINUTE).await;
    yard.tap().crash();
    sleep(15 * MINUTE).await;
    for installation in [&yard, &second] {
        assert_counts(&installation.scrape(), [0, 0, 0]);
    }

    lose(&second.server, "proxmoxvms/moved");
    sleep(5 * MINUTE).await;
    assert_counts(&second.scrape(), [1, 0, 0]);
}
