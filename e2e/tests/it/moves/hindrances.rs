//! VMs that cannot migrate, and migrations that fail.

use capve_simulator::{Cpu, Effect, Release};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::harness::{
    MINUTE, MoveHarness, Role, guest, machine, maintenance, merged, on, shared_storage, verdict,
};
use crate::{
    faults::matrix::Harness,
    support::{assert_contains, inject, linked, revoke},
};

/// Gives pve2 a GPU, and returns the fields of a machine that uses it.
async fn with_gpu(harness: &MoveHarness) -> Value {
    let gpu = json!({"id": "gpu", "map": ["node=pve2,path=0000:01:00.0,id=10de:2204"]});
    harness.admin("POST /cluster/mapping/pci", gpu).await;
    harness.proxmox.change_role(|setup| setup.pci_mappings = vec!["gpu".parse().unwrap()]).unwrap();
    json!({"hardware": {"pciDevices": [{"mapping": "gpu"}]}})
}

/// Drains pve2, checks that `a` has stayed with no attempt to move it, and returns why.
async fn why_it_stays(harness: &MoveHarness) -> String {
    let object = harness.drain("pve2").await;
    assert_eq!(verdict(&object, "Drained"), "False MigrationBlocked");
    assert_eq!(verdict(&object, "SafeToReboot"), "False GuestsRunning");
    assert_eq!(harness.requested_migrations(), 0);
    assert!(harness.server.get("machines/a")["metadata"]["deletionTimestamp"].is_null());
    guest(&object, "a")["message"].to_string()
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_a_gpu_stays() {
    for release in [Release::V8, Release::V9] {
        let harness = MoveHarness::on(shared_storage(release, 3)).await;
        if release == Release::V8 {
            harness.add("a", Role::Worker, on("pve2")).await;
            harness.by_hand("a", "POST status/stop", Value::Null).await;
            harness.by_hand("a", "PUT config", json!({"hostpci0": "0000:01:00.0"})).await;
            harness.by_hand("a", "POST status/start", Value::Null).await;
        } else {
            harness.add("a", Role::Worker, with_gpu(&harness).await).await;
        }
        assert_contains(why_it_stays(&harness).await, "hostpci0");
    }
}

#[tokio::test(start_paused = true)]
async fn a_linked_clone_on_lvm_thin_migrates() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, merged(on("pve2"), linked())).await;
    assert_eq!(verdict(&harness.drain("pve2").await, "SafeToReboot"), "True AsExpected");
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_linked_clone_on_a_local_directory_stays() {
    let mut profile = shared_storage(Release::V9, 3);
    profile.storages[0].content += ",images";
    let harness = MoveHarness::on(profile).await;
    let spec = json!({"node": "pve2", "storage": "local", "image": {"cloneMode": "Linked"}});
    harness.add("a", Role::Worker, spec).await;
    assert_contains(why_it_stays(&harness).await, "linked clone");
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_of_a_local_disk_holds_a_vm_until_it_is_deleted() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, on("pve2")).await;
    harness.proxmox.simulator.add_snapshot(harness.vm("a").vmid, "before");
    assert_contains(why_it_stays(&harness).await, "snapshot before");
    harness.proxmox.simulator.remove_snapshot(harness.vm("a").vmid, "before");
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
}

#[tokio::test(start_paused = true)]
async fn a_guest_with_the_hosts_cpu_goes_only_where_it_loses_no_instruction() {
    let host_cpu = merged(on("pve2"), json!({"hardware": {"cpuType": "host"}}));
    for older in [&["pve1"][..], &["pve1", "pve3"]] {
        let harness = MoveHarness::start().await;
        for node in older {
            harness.proxmox.simulator.set_cpu(node, Cpu::default().without(&["avx2"]));
        }
        harness.add("a", Role::Worker, host_cpu.clone()).await;
        if older.len() == 2 {
            assert_contains(why_it_stays(&harness).await, "lacks avx2");
        } else {
            harness.drain("pve2").await;
            assert_eq!(harness.nodes("a"), "pve3");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_without_the_vms_bridge_or_storage_is_no_target() {
    let mut profile = shared_storage(Release::V9, 3);
    profile.storages[1].nodes = vec!["pve2".into(), "pve3".into()];
    let harness = MoveHarness::on(profile).await;
    harness.proxmox.simulator.set_bridges("pve3", &["vmbr9"]);
    harness.add("a", Role::Worker, merged(on("pve2"), json!({"storage": "local-lvm"}))).await;
    let why = why_it_stays(&harness).await;
    assert_contains(&why, "local-lvm");
    assert_contains(&why, "vmbr0");
}

#[tokio::test(start_paused = true)]
async fn a_token_that_may_not_migrate_is_told_what_to_grant() {
    let harness = MoveHarness::start().await;
    revoke(&harness.proxmox, "VM.Migrate");
    harness.add("a", Role::Worker, on("pve2")).await;
    assert_contains(why_it_stays(&harness).await, "VM.Migrate");
    harness.proxmox.change_role(|_| {}).unwrap();
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
}

#[tokio::test(start_paused = true)]
async fn a_migration_that_fails_leaves_the_vm_running_and_is_tried_again() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, on("pve2")).await;
    harness.proxmox.simulator.fail_migrations(1);
    harness.begin_drain("pve2", json!({}));
    let waiting = harness.until_guest("pve2", "a", "Waiting").await;
    assert_contains(&waiting["message"], "was not migrated");
    assert!(harness.vm("a").running && harness.nodes("a") == "pve2");
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
    harness.audit().await;
    let events = harness.server.events(&machine("a"));
    assert!(events.iter().any(|(reason, _)| reason == "MigrationFailed"), "{events:?}");
}

#[tokio::test(start_paused = true)]
async fn migrations_that_keep_failing_end_until_they_are_asked_for_again() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, on("pve2")).await;
    harness.proxmox.simulator.fail_migrations(4);
    harness.begin_drain("pve2", json!({"replaceMachines": true}));
    let staying = harness.until_guest("pve2", "a", "Staying").await;
    assert_contains(&staying["message"], "raise spec.attempt");
    sleep(20 * MINUTE).await;
    assert_eq!(harness.migrations().len(), 4);
    assert!(harness.vm("a").running && !harness.server.get("machines/a").is_null());

    harness.server.patch(&maintenance("pve2"), json!({"spec": {"attempt": 1}}));
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_lost_or_late_moves_the_vm_once() {
    for effect in [Effect::Drop, Effect::LoseReply, Effect::LandLate(50), Effect::TimeOut] {
        let harness = MoveHarness::start().await;
        harness.add("a", Role::Worker, on("pve2")).await;
        inject(&harness.proxmox, "POST .*/migrate", 1, effect);
        assert_eq!(verdict(&harness.drain("pve2").await, "SafeToReboot"), "True AsExpected");
        harness.audit().await;
        assert_eq!(harness.migrations().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_target_that_dies_in_mid_migration_leaves_the_vm_running_for_another() {
    let harness = MoveHarness::on(shared_storage(Release::V9, 4)).await;
    let spec = json!({"node": "pve2", "storage": "ceph", "placement": {"nodes": ["pve2", "pve3", "pve4"]}});
    harness.add("a", Role::Worker, spec).await;
    harness.begin_drain("pve2", json!({}));
    let moving = harness.until_guest("pve2", "a", "Migrating").await;
    harness.until_sent("/migrate").await;
    harness.proxmox.simulator.cut_power(moving["target"].as_str().unwrap()).await;
    harness.until_true(&maintenance("pve2"), "Drained").await;
    assert_ne!(moving["target"], harness.nodes("a"));
    harness.audit().await;
}
