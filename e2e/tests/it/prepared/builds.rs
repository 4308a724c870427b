//! How often an image is built, what its builder gets, and what becomes of a build that fails.

use std::time::Duration;

use capve_api::keys;
use capve_simulator::{Effect, Profile, Release, StorageKind, Timing};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{VERSION, add, bases, harness, until_no_builder, until_phase, until_ready};
use crate::{
    faults::{
        images::until_collected,
        machine_harness::{MACHINE, MachineHarness},
    },
    support::{
        assert_contains, assert_nothing_left, bases_and_vms, count_writes, fixture::GROUP, inject,
        merge, revoke, three_nodes,
    },
};

const NODES: [&str; 3] = ["pve1", "pve2", "pve3"];
const MINUTE: Duration = Duration::from_secs(60);

fn running(command: &str) -> Value {
    json!({"image": {"preparation": {"cloudConfig": format!("runcmd: ['{command}']")}}})
}

async fn builder_path(harness: &MachineHarness, phase: &str) -> String {
    let status = &harness.server.get(&until_phase(harness, phase).await)["status"];
    format!("/nodes/{}/qemu/{}", status["node"].as_str().unwrap(), status["vmID"])
}

#[tokio::test(start_paused = true)]
async fn one_build_serves_every_node_on_every_kind_of_storage() {
    use StorageKind::*;
    let local = [LvmThin, Lvm, Zfs, Dir].map(|kind| (kind, 3));
    for (kind, base_count) in local.into_iter().chain([Rbd, Nfs, Linstor].map(|kind| (kind, 1))) {
        let mut profile = Profile::cluster(if kind == Zfs { Release::V8 } else { Release::V9 }, 3);
        profile.storages[1].kind = kind;
        let (harness, guests) = harness(profile);
        harness.add_cluster().await;
        NODES.iter().for_each(|node| add(&harness, node, VERSION, json!({"node": node})));
        for node in NODES {
            until_ready(&harness, node).await;
        }
        until_no_builder(&harness).await;
        assert_eq!((guests.builds(), guests.booted()), (1, vec![1; 3]), "{kind:?}");
        assert_eq!(bases(&harness).len(), base_count, "{kind:?}");
        assert_eq!(count_writes(&harness.proxmox, "/download-url"), 1, "{kind:?}");
        for vm in bases_and_vms(&harness.proxmox).1 {
            let is_linked = vm.config["scsi0"].contains("base-");
            assert_eq!(is_linked, [Rbd, Nfs].contains(&kind), "{kind:?} must let it migrate");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_nodes_are_served_with_few_copies_on_any_one() {
    let (harness, guests) =
        harness(Profile { timing: Timing::benchmark(), ..Profile::cluster(Release::V9, 10) });
    harness.add_cluster().await;
    (1..=10)
        .for_each(|n| add(&harness, &format!("m{n}"), VERSION, json!({"node": format!("pve{n}")})));
    let is_done = || {
        let bases = bases_and_vms(&harness.proxmox).0;
        let beside = |node: &String| bases.iter().filter(|base| base.node == *node).count();
        assert!(bases.iter().all(|base| beside(&base.node) <= 5), "{bases:?}");
        guests.booted().len() == 10
    };
    while !is_done() {
        assert!(harness.proxmox.simulator.second() < 600.0);
        sleep(Duration::from_secs(1)).await;
    }
    assert_eq!((guests.builds(), bases(&harness).len()), (1, 10));
}

#[tokio::test(start_paused = true)]
async fn each_version_is_built_once_and_the_old_one_is_collected() {
    let (mut harness, guests) = harness(three_nodes());
    harness.cluster_spec["imageRetention"] = json!("5m");
    harness.machine_spec["node"] = json!("pve2");
    harness.add_cluster().await;
    for (name, version) in [("a", VERSION), ("b", "v1.37.0"), ("c", "v1.37.0")] {
        add(&harness, name, version, json!({}));
        until_ready(&harness, name).await;
        harness.deployment.injector().crash();
    }
    assert_eq!(guests.booted(), [1, 2, 2]);
    assert_contains(guests.last_seed(), "KUBERNETES_VERSION='v1.37.0'");

    harness.server.delete(MACHINE);
    sleep(20 * MINUTE).await;
    assert_contains(&bases_and_vms(&harness.proxmox).0[0].config["description"], "v1.37.0");
    assert_eq!(bases(&harness), ["pve2"]);
    ["b", "c"].iter().for_each(|name| harness.server.delete(&format!("proxmoxmachines/{name}")));
    until_collected(&harness).await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn the_builder_has_none_of_the_machines_secrets_or_addresses() {
    let (harness, guests) = harness(three_nodes());
    harness.add_cluster().await;
    let nic = json!({"name": "eth0", "tag": 7, "macAddr": "02:00:00:00:00:09", "ipv4": {"address": "192.0.2.5/24"}});
    let spec = json!({
        "networkDevices": [nic], "cloudInit": {"user": {"password": "user-secret"}}, "vmID": 300,
        "hardware": {"cpu": 16, "memory": 65536},
    });
    add(&harness, "a", VERSION, spec);
    let object = harness.server.get(&until_phase(&harness, "Running").await);
    assert_eq!(object["metadata"]["annotations"][keys::capi::BLOCK_MOVE], "");
    assert_contains(harness.until_reason(MACHINE, "Ready", "PreparingImage").await, "capve-build-");
    let builder = harness.proxmox.simulator.vms().pop().unwrap();
    crate::support::assert_config(&builder, "cores=2 memory=2048");
    assert_contains(&builder.config["net0"], "tag=7");
    let all = format!("{builder:?} {}", guests.last_seed());
    for text in ["bootstrap-secret", "user-secret", "192.0.2.5", "02:00:00:00:00:09"] {
        assert!(!all.contains(text), "{text} is in {all}");
    }
    assert_contains(all, r#""dhcp4":true"#);
    until_ready(&harness, "a").await;
}

#[tokio::test(start_paused = true)]
async fn the_builder_goes_first_where_a_pool_has_room_for_the_machines_alone() {
    let (mut harness, guests) = harness(three_nodes());
    harness.use_pools();
    harness.add_cluster().await;
    ["a", "b"].iter().for_each(|name| add(&harness, name, VERSION, json!({})));
    until_ready(&harness, "a").await;
    until_ready(&harness, "b").await;
    assert_contains(guests.last_seed(), "192.0.2.11/24");
    assert_eq!(harness.leased().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_failed_build_says_why_and_is_tried_less_and_less_often_and_is_never_used() {
    let (harness, guests) = harness(three_nodes());
    harness.add_cluster().await;
    add(&harness, "a", VERSION, running("false"));
    let message = harness.until_reason(MACHINE, "Ready", "PreparationFailed").await;
    assert_contains(&message, "failed in scripts-user");
    assert_contains(&message, "--bootstrap-results");

    harness.proxmox.allow_file_reads().unwrap();
    sleep(30 * MINUTE).await;
    harness.deployment.injector().crash();
    sleep(30 * MINUTE).await;
    let message = harness.until_reason(MACHINE, "Ready", "PreparationFailed").await;
    assert_contains(message, "Unable to locate package nothing");
    assert_eq!((guests.builds(), bases(&harness).len(), harness.claim()), (6, 0, None));

    harness.server.delete(MACHINE);
    until_no_builder(&harness).await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn an_overdue_build_fails_and_deleting_its_builder_starts_the_next() {
    let (harness, guests) = harness(three_nodes());
    harness.add_cluster().await;
    let mut spec = running("sleep inf");
    merge(&mut spec, json!({"image": {"preparation": {"timeout": "2m"}}}));
    add(&harness, "a", VERSION, spec);
    let message = harness.until_reason(MACHINE, "Ready", "PreparationFailed").await;
    assert_contains(message, "longer than preparation.timeout");
    harness.server.delete(&until_phase(&harness, "Failed").await);
    sleep(MINUTE / 2).await;
    assert_eq!(guests.builds(), 2);
}

#[tokio::test(start_paused = true)]
async fn what_holds_the_builder_up_shows_on_the_machine_and_a_corrected_one_need_not_wait() {
    let (harness, _) = harness(three_nodes());
    harness.add_cluster().await;
    add(&harness, "a", VERSION, json!({"hardware": {"networkDevice": {"bridge": "typo"}}}));
    assert_contains(harness.until_reason(MACHINE, "Ready", "BridgeUnavailable").await, "typo");
    add(&harness, "b", VERSION, json!({}));
    harness.server.delete(MACHINE);
    until_ready(&harness, "b").await;
    assert!(harness.proxmox.simulator.second() < 120.0);
}

#[tokio::test(start_paused = true)]
async fn a_builder_that_is_stopped_or_started_again_gives_no_base() {
    let (harness, guests) = harness(Profile { timing: Timing::benchmark(), ..three_nodes() });
    harness.add_cluster().await;
    add(&harness, "a", VERSION, json!({}));
    let vm = builder_path(&harness, "Running").await;
    harness.admin(&format!("POST {vm}/status/stop"), json!({})).await;
    let message = harness.until_reason(MACHINE, "Ready", "PreparationFailed").await;
    assert_contains(message, "off before it had reported");

    // The tries at the copy fail, which leaves time for the administrator.
    let vm = builder_path(&harness, "Running").await;
    inject(&harness.proxmox, "^POST .*/qemu$", 100, Effect::NotForwarded);
    harness.until_reason(MACHINE, "Ready", "ProxmoxUnreachable").await;
    harness.admin(&format!("POST {vm}/status/start"), json!({})).await;
    harness.proxmox.simulator.clear_faults();
    until_ready(&harness, "a").await;
    assert_eq!(guests.booted(), [4]);
}

#[tokio::test(start_paused = true)]
async fn a_builder_on_a_dead_node_is_replaced_and_goes_when_the_node_returns() {
    let (harness, guests) = harness(three_nodes());
    harness.add_cluster().await;
    add(&harness, "a", VERSION, json!({"placement": {"nodes": ["pve2", "pve3"]}}));
    let builder = harness.server.get(&until_phase(&harness, "Running").await);
    let node = builder["status"]["node"].as_str().unwrap();
    harness.proxmox.simulator.set_online(node, false);
    until_ready(&harness, "a").await;
    assert_eq!(guests.booted(), [2]);
    harness.proxmox.simulator.boot(node);
    until_no_builder(&harness).await;
    assert_eq!(bases_and_vms(&harness.proxmox).1.len(), 1);
}

/// Adds the machine `b`, after the storage with the only base has gone.
async fn add_machine_that_no_base_can_reach(harness: &MachineHarness) {
    harness.add_cluster().await;
    add(harness, "a", VERSION, json!({"node": "pve2"}));
    until_ready(harness, "a").await;
    harness.proxmox.simulator.deactivate_storage("pve2", "local-lvm");
    sleep(MINUTE).await;
    add(harness, "b", VERSION, json!({"node": "pve3"}));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_no_copy_can_reach_builds_its_own() {
    let (harness, guests) = harness(three_nodes());
    add_machine_that_no_base_can_reach(&harness).await;
    until_ready(&harness, "b").await;
    assert_eq!((guests.booted(), bases(&harness).len()), (vec![1, 2], 2));
}

#[tokio::test(start_paused = true)]
async fn a_second_build_waits_for_an_address_beside_its_machine_and_says_so() {
    let (mut harness, guests) = harness(three_nodes());
    harness.use_pools();
    add_machine_that_no_base_can_reach(&harness).await;
    let held_up = || harness.server.get("proxmoxmachines/b").to_string().contains("is held up");
    harness.until("the builder to be held up", held_up).await;

    for (pool, prefix) in [("four", "192.0.2."), ("six", "2001:db8::")] {
        let addresses = [10, 11, 12, 13].map(|number| format!("{prefix}{number}"));
        harness
            .server
            .patch(&format!("labpools/{pool}"), json!({"spec": {"addresses": addresses}}));
    }
    until_ready(&harness, "b").await;
    assert_eq!(guests.booted(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_missing_privilege_is_named() {
    for (privilege, node) in [("VM.Migrate", "pve3"), ("VM.GuestAgent.Audit", "pve2")] {
        let (harness, _) = harness(three_nodes());
        harness.add_cluster().await;
        revoke(&harness.proxmox, privilege);
        add(&harness, "first", VERSION, json!({"node": "pve2"}));
        until_phase(&harness, "Running").await;
        add(&harness, "a", VERSION, json!({"node": node}));
        assert_contains(
            harness.until_reason(MACHINE, "Ready", "PermissionDenied").await,
            privilege,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxmox_vm_can_have_a_preparation_and_no_namespace_gets_anothers() {
    let (harness, guests) = harness(three_nodes());
    harness.add_cluster().await;
    let mut credentials = harness.server.get("secrets/credentials");
    credentials["metadata"] = json!({});
    harness.server.create("secrets/other:credentials", credentials);
    let site = json!({"name": "a", "serverRef": harness.cluster_spec["serverRef"]});
    let spec = json!({"sites": [site], "image": harness.machine_spec["image"]});
    let object =
        json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "spec": spec});
    for name in ["proxmoxvms/v", "proxmoxvms/w", "proxmoxvms/other:v"] {
        harness.server.create(name, object.clone());
        harness.until_true(name, "Ready").await;
    }
    assert_eq!(guests.booted(), [1, 1, 2]);
    sleep(MINUTE).await;
    let is_builder = |vm: &Value| vm["metadata"]["annotations"][keys::BUILD].is_string();
    assert!(!harness.server.list("proxmoxvms").iter().any(is_builder));
}
