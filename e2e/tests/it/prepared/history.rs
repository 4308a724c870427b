//! Random histories of builds: machines of two versions come and go under faults, crashes and dead
//! nodes, while an administrator and a user meddle with the builders and the bases.

use std::time::Duration;

use capve_simulator::{Effect, Profile, StorageKind, Timing};
use fastrand::Rng;
use serde_json::json;
use tokio::time::sleep;

use super::{VERSION, add, harness, until_no_builder};
use crate::{
    faults::{images::until_collected, machine_harness::MachineHarness},
    support::{assert_nothing_left, fixture::condition, inject, on_paused_clock, three_nodes},
};

const EVENTS: usize = 30;
/// The endpoint is on the other node.
const MORTAL_NODES: [&str; 2] = ["pve2", "pve3"];

fn delete_any(harness: &MachineHarness, random: &mut Rng, resource: &str, prefix: &str) {
    let objects = harness.server.list(resource);
    let names = objects.iter().filter_map(|object| object["metadata"]["name"].as_str());
    if let Some(name) = random.choice(Vec::from_iter(names.filter(|it| it.starts_with(prefix)))) {
        harness.server.delete(&format!("{resource}/{name}"));
    }
}

/// Makes one of `calls` on a VM whose name starts with `prefix`. Proxmox may refuse it.
async fn meddle(harness: &MachineHarness, random: &mut Rng, prefix: &str, calls: &[&str]) {
    let mut vms = harness.proxmox.simulator.vms();
    vms.retain(|vm| vm.config.get("name").is_some_and(|name| name.starts_with(prefix)));
    if let Some((vm, call)) = random.choice(vms).zip(random.choice(calls)) {
        let call = call.replace("VM", &format!("/nodes/{}/qemu/{}", vm.node, vm.vmid));
        println!("the administrator calls {call}");
        let _ = harness.proxmox.admin(&call, serde_json::Value::Null).await;
    }
}

async fn next_event(harness: &MachineHarness, random: &mut Rng, number: usize) {
    let simulator = &harness.proxmox.simulator;
    let event = if number == 0 { 0 } else { random.u32(..14) };
    println!("{:.0} s: event {event}", simulator.second());
    match event {
        0..3 => {
            let version = random.choice([VERSION, "v1.37.0"]).unwrap();
            add(harness, &format!("m{number}"), version, json!({}));
        }
        3 => delete_any(harness, random, "proxmoxmachines", ""),
        4 => delete_any(harness, random, "proxmoxvms", "capve-build-"),
        5 => harness.deployment.injector().crash(),
        6 => simulator.set_online(random.choice(MORTAL_NODES).unwrap(), false),
        7 | 8 => MORTAL_NODES.iter().for_each(|node| simulator.set_online(node, true)),
        9 => inject(&harness.proxmox, "^(POST|PUT|DELETE) ", 2, Effect::LoseReply),
        10 => simulator.fail_migrations(1),
        11 | 12 => {
            let calls = [
                "POST VM/status/stop",
                "POST VM/status/start",
                "POST VM/status/start",
                "DELETE VM",
            ];
            meddle(harness, random, "capve-build-", &calls).await;
        }
        _ => meddle(harness, random, "capve-base-", &["DELETE VM"]).await,
    }
    let longest = random.choice([1000, 10_000, 40_000]).unwrap();
    sleep(Duration::from_millis(random.u64(..longest))).await;
}

async fn live(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut profile = Profile { timing: Timing::benchmark(), ..three_nodes() };
    let kinds = [StorageKind::LvmThin, StorageKind::Lvm, StorageKind::Rbd];
    profile.storages[1].kind = random.choice(kinds).unwrap();
    let (mut harness, guests) = harness(profile);
    harness.cluster_spec["imageRetention"] = json!("1m");
    harness.add_cluster().await;
    for number in 0..EVENTS {
        next_event(&harness, &mut random, number).await;
    }

    MORTAL_NODES.iter().for_each(|node| harness.proxmox.simulator.set_online(node, true));
    harness.proxmox.simulator.clear_faults();
    let machines = || harness.server.list("proxmoxmachines");
    let has_run = |machine| {
        ["VMRunning", "VMStopped"].iter().any(|it| condition(&machine, "Ready")["reason"] == *it)
    };
    harness.until("each machine to have run", || machines().into_iter().all(has_run)).await;
    until_no_builder(&harness).await;
    assert!(guests.booted().len() >= machines().len());

    for machine in machines() {
        let name = machine["metadata"]["name"].as_str().unwrap();
        harness.server.delete(&format!("proxmoxmachines/{name}"));
    }
    harness.until("all to go", || machines().is_empty()).await;
    until_collected(&harness).await;
    assert_nothing_left(&harness.proxmox);
}

/// `CAPVE_BUILD_SEEDS` sets how many are played.
#[test]
fn no_machine_boots_an_unproven_disk_and_no_builder_or_base_leaks() {
    let count = std::env::var("CAPVE_BUILD_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in 0..count {
        println!("seed {seed}");
        on_paused_clock(live(seed));
    }
}
