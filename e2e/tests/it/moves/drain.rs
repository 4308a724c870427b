//! Drains in which every VM of ours can migrate.

use capve_api::keys;
use capve_simulator::{Container, Effect, Profile, Release};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::harness::{
    MINUTE, MoveHarness, Role, guest, machine, maintenance, merged, on, shared_storage, verdict,
};
use crate::{
    faults::matrix::Harness,
    site::affinity::rule,
    support::{assert_contains, count_writes, inject, linked, three_nodes},
};

#[tokio::test(start_paused = true)]
async fn vms_of_both_kinds_leave_while_they_run_two_at_a_time_and_spread() {
    for release in [Release::V8, Release::V9] {
        for disks in [json!({"storage": "local-lvm"}), merged(linked(), json!({"storage": "ceph"}))]
        {
            let harness = MoveHarness::on(shared_storage(release, 3)).await;
            harness.add("a b c d", Role::Worker, merged(on("pve2"), disks.clone())).await;
            harness.add_vm("v", on("pve2")).await;
            let starts = count_writes(&harness.proxmox, "/start");

            let object = harness.drain("pve2").await;
            assert_eq!(verdict(&object, "SafeToReboot"), "True AsExpected");
            assert_eq!(object["status"]["remaining"], 0);
            assert_eq!(harness.nodes("a b c d").matches("pve1").count(), 2, "{disks}");
            assert_eq!(harness.nodes("a b c d").matches("pve3").count(), 2, "{disks}");
            assert!(harness.vm("v").running && harness.nodes("v") != "pve2");
            assert_eq!((harness.migrations().len(), harness.most_at_once()), (5, 2));
            assert_eq!(count_writes(&harness.proxmox, "/start"), starts);
            harness.audit().await;
            let events = harness.server.events(&machine("a"));
            assert!(events.iter().any(|(reason, _)| reason == "Migrated"), "{events:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_off_moves_and_stays_off() {
    let harness = MoveHarness::start().await;
    harness.add_vm("v", merged(on("pve2"), json!({"powerState": "Stopped"}))).await;
    assert_eq!(verdict(&harness.drain("pve2").await, "Drained"), "True AsExpected");
    assert!(!harness.vm("v").running && harness.nodes("v") != "pve2");
}

#[tokio::test(start_paused = true)]
async fn two_machines_of_a_control_plane_never_migrate_at_once() {
    let harness = MoveHarness::start().await;
    harness.add("a b", Role::ControlPlane, on("pve2")).await;
    harness.begin_drain("pve2", json!({"parallelMigrations": 8}));
    harness.until_true(&maintenance("pve2"), "Drained").await;
    assert_eq!((harness.most_at_once(), harness.hosts("a b").len()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_vm_stays_in_its_failure_domain_and_apart_from_its_group() {
    let domains = json!([{"name": "left", "nodes": ["pve2", "pve4"]}, {"name": "all"}]);
    let profile = Profile::cluster(Release::V9, 4);
    let harness = MoveHarness::with_cluster(profile, json!({"failureDomains": domains})).await;
    let apart =
        |node| merged(rule("antiAffinity", true), json!({"failureDomain": "all", "node": node}));
    harness.add("left", Role::Worker, json!({"failureDomain": "left", "node": "pve2"})).await;
    for (name, node) in [("db1", "pve1"), ("db2", "pve2"), ("db4", "pve4")] {
        harness.add(name, Role::Worker, apart(node)).await;
    }
    harness.drain("pve2").await;
    assert_eq!(harness.nodes("left db2"), "pve4 pve3");

    let object = harness.drain("pve4").await;
    assert_eq!(verdict(&object, "Drained"), "False MigrationBlocked");
    assert_contains(&guest(&object, "left")["message"], "cordoned");
    assert_contains(&guest(&object, "db4")["message"], "anti-affinity group db");
}

#[tokio::test(start_paused = true)]
async fn room_that_a_migration_needs_is_given_to_no_new_machine() {
    let harness = MoveHarness::on(Profile::cluster(Release::V9, 2)).await;
    let big = json!({"hardware": {"memory": 150 * 1024}});
    harness.add("a", Role::Worker, merged(on("pve2"), big.clone())).await;
    harness.begin_drain("pve2", json!({}));
    harness.until_guest("pve2", "a", "Migrating").await;
    harness.begin("b", Role::Worker, big);
    assert_contains(harness.until_reason(&machine("b"), "Ready", "Unschedulable").await, "memory");
    harness.until_true(&maintenance("pve2"), "Drained").await;
    assert_eq!(harness.proxmox.simulator.vms().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn other_peoples_guests_are_listed_and_left_alone() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, on("pve2")).await;
    harness.admin("POST /nodes/pve2/qemu", json!({"vmid": 100, "name": "nas", "start": 1})).await;
    harness.admin("POST /nodes/pve2/qemu", json!({"vmid": 101, "name": "off"})).await;
    harness.by_hand("a", "POST clone", json!({"newid": 102, "name": "copy"})).await;
    sleep(MINUTE).await;

    let object = harness.drain("pve2").await;
    assert_eq!(verdict(&object, "Drained"), "True AsExpected");
    assert_eq!(verdict(&object, "SafeToReboot"), "False GuestsRunning");
    assert_eq!(
        [&guest(&object, "nas")["running"], &guest(&object, "off")["running"]],
        [true, false]
    );
    assert_contains(&guest(&object, "copy")["message"], "not this installation's");
    assert_eq!(
        (harness.nodes("nas off copy"), harness.migrations().len()),
        ("pve2 pve2 pve2".into(), 1)
    );

    harness.by_hand("nas", "POST status/stop", Value::Null).await;
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
    let container = Container { node: "pve2".into(), cores: 1, memory_gib: 1, tags: String::new() };
    harness.proxmox.simulator.add_container(103, container);
    let message = harness.until_reason(&maintenance("pve2"), "SafeToReboot", "GuestsRunning").await;
    assert_contains(message, "103");
}

#[tokio::test(start_paused = true)]
async fn a_guest_counts_as_running_unless_its_node_says_now_that_it_does_not() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, on("pve1")).await;
    harness.admin("POST /nodes/pve2/qemu", json!({"vmid": 100, "name": "nas"})).await;
    let verdict_now = async || {
        harness.begin_drain("pve2", json!({"dryRun": true}));
        let object = harness.until_ended(&maintenance("pve2"), "Drained").await;
        harness.server.delete(&maintenance("pve2"));
        // The cluster's sample catches up.
        sleep(MINUTE).await;
        verdict(&object, "SafeToReboot")
    };
    sleep(MINUTE).await;
    for _ in 0..3 {
        harness.by_hand("nas", "POST status/start", Value::Null).await;
        assert_eq!(verdict_now().await, "False GuestsRunning");
        harness.by_hand("nas", "POST status/stop", Value::Null).await;
        assert_eq!(verdict_now().await, "True AsExpected");
    }
    inject(&harness.proxmox, "GET /nodes/pve2/qemu$", 100, Effect::NotForwarded);
    assert_eq!(verdict_now().await, "False GuestsRunning");
}

#[tokio::test(start_paused = true)]
async fn a_stranger_on_a_machines_vmid_is_not_migrated() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, on("pve2")).await;
    let vmid = harness.vm("a").vmid;
    harness.by_hand("a", "POST status/stop", Value::Null).await;
    harness.admin(&format!("DELETE /nodes/pve2/qemu/{vmid}"), Value::Null).await;
    harness.admin("POST /nodes/pve2/qemu", json!({"vmid": vmid, "name": "a", "start": 1})).await;
    let object = harness.drain("pve2").await;
    assert_contains(&object["status"]["guests"][0]["message"], "not this installation's");
    assert_eq!(harness.requested_migrations(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_shows_the_moves_that_a_real_one_makes_and_closes_nothing() {
    let harness = MoveHarness::start().await;
    harness.add("a b", Role::Worker, on("pve2")).await;
    harness.begin_drain("pve2", json!({"dryRun": true}));
    let mut targets = Vec::new();
    for name in ["a", "b"] {
        targets.push(harness.until_guest("pve2", name, "Queued").await["target"].take());
    }
    harness.add_vm("v", on("pve2")).await;
    harness.server.delete("proxmoxvms/v");
    harness.until_gone("proxmoxvms/v").await;
    assert_eq!(harness.requested_migrations(), 0);

    harness.server.patch(&maintenance("pve2"), json!({"spec": {"dryRun": null}}));
    harness.until_true(&maintenance("pve2"), "Drained").await;
    assert_eq!(targets, [harness.nodes("a"), harness.nodes("b")]);
}

#[tokio::test(start_paused = true)]
async fn a_machine_in_its_first_boot_leaves_once_it_has_joined() {
    let harness = MoveHarness::start().await;
    harness.begin("a", Role::Worker, on("pve2"));
    harness.until_sent("/qemu").await;
    harness.begin_drain("pve2", json!({}));
    sleep(3 * MINUTE).await;
    let object = harness.server.get(&maintenance("pve2"));
    assert_eq!(verdict(&object, "SafeToReboot"), "False Migrating");
    harness.join("a").await;
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
    assert_ne!(harness.nodes("a"), "pve2");
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_was_placed_on_the_node_and_is_not_made_yet_is_never_made_there() {
    for spec in [json!({}), on("pve1")] {
        let harness = MoveHarness::start().await;
        harness.begin("a", Role::Worker, spec);
        harness.until_sent("/download-url").await;
        assert_eq!(verdict(&harness.drain("pve1").await, "SafeToReboot"), "True AsExpected");
        sleep(10 * MINUTE).await;
        assert!(harness.proxmox.simulator.vms().iter().all(|vm| vm.node != "pve1"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_machine_stays_and_an_uncordon_ends_the_drain() {
    let harness = MoveHarness::start().await;
    harness.add("a b c", Role::Worker, on("pve2")).await;
    harness.server.annotate(&machine("a"), keys::capi::PAUSED);
    harness.begin_drain("pve2", json!({"parallelMigrations": 1}));
    assert_contains(&harness.until_guest("pve2", "a", "Staying").await["message"], "paused");
    harness.until_sent("/migrate").await;
    harness.server.delete(&maintenance("pve2"));
    sleep(10 * MINUTE).await;
    assert_eq!(harness.nodes("a b c").matches("pve2").count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_node_is_not_safe_to_reboot_while_the_cluster_would_lose_its_quorum() {
    let harness = MoveHarness::on(three_nodes()).await;
    harness.drain("pve2").await;
    harness.proxmox.simulator.cut_power("pve3").await;
    let message = harness.until_reason(&maintenance("pve2"), "SafeToReboot", "QuorumAtRisk").await;
    assert_contains(message, "pve3 is offline");
    harness.proxmox.simulator.boot("pve3");
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;

    harness.proxmox.simulator.set_online("pve1", false);
    harness.until_reason(&maintenance("pve2"), "SafeToReboot", "ProxmoxUnreachable").await;
}
