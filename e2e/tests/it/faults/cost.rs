//! How many requests and writes the real controllers take, with the benchmark's timing.

use std::{sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::proxmox::TOKEN_ID;
use capve_simulator::{IdleGuests, Profile, Release, Timing};
use capve_vm::Claim;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::machine_harness::MachineHarness;
use crate::support::{
    assert_nothing_left, count_writes, fixture::condition, linked, machine_spec, proxmox_with,
    templates, writes,
};

const MACHINES: usize = 100;

async fn cluster(nodes: usize, storage: &str) -> MachineHarness {
    let profile = Profile::cluster(Release::V9, nodes).with_shared_storages();
    let mut harness = MachineHarness::on(Profile { timing: Timing::benchmark(), ..profile });
    harness.cluster_spec["diskStorage"] = json!(storage);
    harness.machine_spec = machine_spec(&harness.proxmox, linked());
    harness.add_cluster().await;
    harness
}

/// Returns once they are ready, with the second at which the last began to run.
async fn burst(harness: &MachineHarness, name: &str, count: usize) -> f64 {
    let labels = json!({"metadata": {"labels": {keys::capi::DEPLOYMENT_NAME: "md"}}});
    (0..count)
        .for_each(|index| harness.add_named(&format!("{name}{index}"), json!({}), labels.clone()));
    let is_ready = |machine| condition(&machine, "Ready")["status"] == "True";
    harness
        .until("all to run", || harness.server.list("proxmoxmachines").into_iter().all(is_ready))
        .await;
    harness.proxmox.simulator.tasks().iter().filter_map(|task| task.ended).fold(0.0, f64::max)
}

async fn delete(harness: &MachineHarness, name: &str, count: usize) {
    (0..count).for_each(|index| harness.server.delete(&format!("proxmoxmachines/{name}{index}")));
    harness.until("all to go", || harness.server.list("proxmoxmachines").is_empty()).await;
    assert_nothing_left(&harness.proxmox);
}

fn requests(harness: &MachineHarness, from: f64, to: f64) -> usize {
    let all = harness.proxmox.simulator.requests();
    all.iter().filter(|it| it.user == TOKEN_ID && (from..=to).contains(&it.second)).count()
}

/// To the machine `a`, since this was last called, and without events.
fn machine_writes(harness: &MachineHarness) -> usize {
    let writes = std::mem::take(&mut *harness.deployment.injector().writes.lock());
    writes.iter().filter(|write| write.starts_with("proxmoxmachines/a")).count()
}

async fn a_burst_is_cheap(nodes: usize, storage: &str, bases: usize) {
    let harness = cluster(nodes, storage).await;
    burst(&harness, "cold", MACHINES).await;
    assert_eq!(["/download-url", "/qemu"].map(|it| count_writes(&harness.proxmox, it)), [bases; 2]);
    delete(&harness, "cold", MACHINES).await;

    let start = harness.proxmox.simulator.second();
    let count = requests(&harness, start, burst(&harness, "warm", MACHINES).await);
    assert!((14 * MACHINES..=19 * MACHINES).contains(&count), "{count} requests");
    let tasks = harness.proxmox.simulator.tasks();
    assert!(tasks.iter().all(|task| task.status.as_deref() == Some("OK")), "a task met a lock");
    let mut failed = harness.proxmox.simulator.requests();
    failed.retain(|request| request.user == TOKEN_ID && request.status != 200);
    // Proxmox has no other way to say that a guest's agent is not up yet.
    failed.retain(|request| !request.path.contains("/agent/"));
    assert!(failed.is_empty(), "{failed:?}");
}

#[tokio::test(start_paused = true)]
async fn a_burst_on_ten_nodes_takes_one_import_for_each_and_19_requests_a_machine() {
    a_burst_is_cheap(10, "local-lvm", 10).await;
}

#[tokio::test(start_paused = true)]
async fn a_burst_on_64_nodes_takes_no_more() {
    a_burst_is_cheap(64, "local-lvm", 64).await;
}

#[tokio::test(start_paused = true)]
async fn a_burst_on_a_shared_storage_takes_one_import_and_leaves_no_disk_to_its_lock() {
    a_burst_is_cheap(10, "ceph", 1).await;
}

/// Has `count` machines made, join once their addresses are known, lose their seeds and go.
async fn live(harness: &MachineHarness, name: &str, count: usize) {
    burst(harness, name, count).await;
    let all = |holds: fn(&Value) -> bool| harness.server.list("proxmoxmachines").iter().all(holds);
    sleep(Timing::benchmark().agent).await;
    for index in 0..count {
        let joined = json!({"status": {"nodeRef": {"name": "a"}}});
        harness.server.patch(&format!("machines/{name}{index}"), joined);
    }
    let is_done = |machine: &Value| {
        let claim = machine["metadata"]["annotations"][keys::CLAIM].as_str().unwrap();
        claim.parse::<Claim>().unwrap().seed.is_none()
            && condition(machine, "AddressesKnown")["status"] == "True"
    };
    harness.until("the seeds to go", || all(is_done)).await;
    (0..count).for_each(|index| harness.server.delete(&format!("proxmoxmachines/{name}{index}")));
    harness.until("all to go", || harness.server.list("proxmoxmachines").is_empty()).await;
}

/// The requests for each of `count` machines in their whole lives, once the image is in place. They
/// are made from a URL, or from templates on the storage `template`.
async fn requests_for_a_life(count: usize, template: Option<&str>) -> f64 {
    let profile = Profile::cluster(Release::V9, 10).with_shared_storages();
    let timing = Timing::benchmark();
    let guests = Arc::new(IdleGuests(timing.agent));
    let mut harness =
        MachineHarness::around(proxmox_with(Profile { timing, ..profile }, guests), None);
    harness.machine_spec = machine_spec(&harness.proxmox, linked());
    harness.machine_spec["storage"] = json!("local-lvm");
    if let Some(storage) = template {
        // A burst from a local storage needs a copy of the template on each node.
        for node in 1..=if storage == "ceph" || count == 1 { 1 } else { 10 } {
            harness.proxmox.add_plain_template(templates::NAME, node, storage).await.unwrap();
        }
        templates::until_sampled().await;
        harness.machine_spec = templates::by_name("Auto");
    }
    harness.add_cluster().await;
    live(&harness, "cold", count.min(10)).await;
    sleep(Duration::from_secs(120)).await;
    let start = harness.proxmox.simulator.second();
    live(&harness, "warm", count).await;

    let routes = harness.proxmox.requests_by_route(start);
    println!("{routes:#?}");
    routes.values().sum::<usize>() as f64 / count as f64
}

#[tokio::test(start_paused = true)]
async fn a_machines_whole_life_takes_few_requests() {
    for template in [None, Some("local-lvm"), Some("ceph")] {
        for (count, limit) in [(1, 60.0), (MACHINES, 36.0)] {
            let requests = requests_for_a_life(count, template).await;
            println!("{count} machines, with templates on {template:?}: {requests}");
            assert!(requests <= limit);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_reads_its_bootstrap_data_once_and_itself_only_before_a_step() {
    let harness = cluster(1, "local-lvm").await;
    burst(&harness, "first", 1).await;
    harness.deployment.injector().object_reads.lock().clear();
    burst(&harness, "second", 1).await;
    let reads = harness.deployment.injector().object_reads.lock().clone();
    let count = |prefix| reads.iter().filter(|name| name.starts_with(prefix)).count();
    assert_eq!([count("secrets/bootstrap"), count("proxmoxmachines/second")], [1, 5], "{reads:?}");
}

#[tokio::test(start_paused = true)]
async fn a_machine_takes_nine_writes_until_it_has_joined_and_lost_its_seed() {
    let harness = cluster(1, "local-lvm").await;
    burst(&harness, "first", 1).await;
    machine_writes(&harness);
    harness.add_machine();
    harness.bring_up().await;
    sleep(Duration::from_secs(600)).await;
    // These guests have no agent, whose answer would take the ninth.
    assert_eq!(machine_writes(&harness), 8);
}

#[tokio::test(start_paused = true)]
async fn settled_machines_take_under_30_requests_a_minute_and_no_write_even_at_a_restart() {
    let mut harness = cluster(10, "local-lvm").await;
    for index in 0..MACHINES {
        harness.machine_spec["network"] =
            json!({"ipConfig": {"ip": format!("192.0.2.{}/24", index + 1)}});
        harness.add_named(&format!("m{index}"), json!({}), json!({}));
    }
    for index in 0..MACHINES {
        harness.until_true(&format!("proxmoxmachines/m{index}"), "Ready").await;
    }
    for index in 0..MACHINES {
        harness
            .server
            .patch(&format!("machines/m{index}"), json!({"status": {"nodeRef": {"name": "m"}}}));
    }
    sleep(Duration::from_secs(120)).await;
    let (simulator, before) = (&harness.proxmox.simulator, writes(&harness.proxmox));
    harness.deployment.injector().crash();
    sleep(Duration::from_secs(10)).await;
    for _minute in 0..3 {
        let start = simulator.second();
        sleep(Duration::from_secs(60)).await;
        let count = requests(&harness, start, simulator.second());
        assert!(
            (10..=20).contains(&count),
            "{count} requests leave no room for the rereads of 1,000"
        );
    }
    assert_eq!(*harness.deployment.injector().writes.lock(), [""; 0]);
    assert_eq!(writes(&harness.proxmox), before);
}
