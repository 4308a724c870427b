//! How many requests and writes the real controllers take, with the benchmark's timing.

use std::time::Duration;

use capve_api::keys;
use capve_e2e::proxmox::TOKEN_ID;
use capve_simulator::{Profile, Release, Timing};
use serde_json::json;
use tokio::time::sleep;

use super::scene::Scene;
use crate::support::{
    assert_nothing_left, count_writes, fixture::condition, linked, machine_spec, writes,
};

const MACHINES: usize = 100;

async fn cluster(nodes: usize, storage: &str) -> Scene {
    let profile = Profile::cluster(Release::V9, nodes).with_shared_storages();
    let mut scene = Scene::on(Profile { timing: Timing::benchmark(), ..profile });
    scene.cluster_spec["diskStorage"] = json!(storage);
    scene.machine_spec = machine_spec(&scene.proxmox, linked());
    scene.add_cluster().await;
    scene
}

/// Returns once they are ready, with the second at which the last began to run.
async fn burst(scene: &Scene, name: &str, count: usize) -> f64 {
    let labels = json!({"metadata": {"labels": {keys::capi::DEPLOYMENT_NAME: "md"}}});
    (0..count)
        .for_each(|index| scene.add_named(&format!("{name}{index}"), json!({}), labels.clone()));
    let is_ready = |machine| condition(&machine, "Ready")["status"] == "True";
    scene
        .until("all to run", || scene.server.list("proxmoxmachines").into_iter().all(is_ready))
        .await;
    scene.proxmox.simulator.tasks().iter().filter_map(|task| task.ended).fold(0.0, f64::max)
}

async fn delete(scene: &Scene, name: &str, count: usize) {
    (0..count).for_each(|index| scene.server.delete(&format!("proxmoxmachines/{name}{index}")));
    scene.until("all to go", || scene.server.list("proxmoxmachines").is_empty()).await;
    assert_nothing_left(&scene.proxmox);
}

fn requests(scene: &Scene, from: f64, to: f64) -> usize {
    let all = scene.proxmox.simulator.requests();
    all.iter().filter(|it| it.user == TOKEN_ID && (from..=to).contains(&it.second)).count()
}

/// To the machine `a`, since this was last called, and without events.
fn machine_writes(scene: &Scene) -> usize {
    let writes = std::mem::take(&mut *scene.deployment.tap().writes.lock());
    writes.iter().filter(|write| write.starts_with("proxmoxmachines/a")).count()
}

async fn a_burst_is_cheap(nodes: usize, storage: &str, bases: usize) {
    let scene = cluster(nodes, storage).await;
    burst(&scene, "cold", MACHINES).await;
    assert_eq!(["/download-url", "/qemu"].map(|it| count_writes(&scene.proxmox, it)), [bases; 2]);
    delete(&scene, "cold", MACHINES).await;

    let start = scene.proxmox.simulator.second();
    let count = requests(&scene, start, burst(&scene, "warm", MACHINES).await);
    assert!((14 * MACHINES..=20 * MACHINES).contains(&count), "{count} requests");
    let tasks = scene.proxmox.simulator.tasks();
    assert!(tasks.iter().all(|task| task.status.as_deref() == Some("OK")), "a task met a lock");
}

#[tokio::test(start_paused = true)]
async fn a_burst_on_ten_nodes_takes_one_import_for_each_and_20_requests_a_machine() {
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

#[tokio::test(start_paused = true)]
async fn a_machine_reads_its_bootstrap_data_once_and_itself_only_before_a_step() {
    let scene = cluster(1, "local-lvm").await;
    burst(&scene, "first", 1).await;
    scene.deployment.tap().object_reads.lock().clear();
    burst(&scene, "second", 1).await;
    let reads = scene.deployment.tap().object_reads.lock().clone();
    let count = |prefix| reads.iter().filter(|name| name.starts_with(prefix)).count();
    assert_eq!([count("secrets/bootstrap"), count("proxmoxmachines/second")], [1, 5], "{reads:?}");
}

#[tokio::test(start_paused = true)]
async fn a_machine_takes_nine_writes_until_it_has_joined_and_lost_its_seed() {
    let scene = cluster(1, "local-lvm").await;
    burst(&scene, "first", 1).await;
    machine_writes(&scene);
    scene.add_machine();
    scene.bring_up().await;
    sleep(Duration::from_secs(600)).await;
    // These guests have no agent, whose answer would take the ninth.
    assert_eq!(machine_writes(&scene), 8);
}

#[tokio::test(start_paused = true)]
async fn settled_machines_take_under_30_requests_a_minute_and_no_write_even_at_a_restart() {
    let mut scene = cluster(10, "local-lvm").await;
    for index in 0..MACHINES {
        scene.machine_spec["network"] =
            json!({"ipConfig": {"ip": format!("192.0.2.{}/24", index + 1)}});
        scene.add_named(&format!("m{index}"), json!({}), json!({}));
    }
    for index in 0..MACHINES {
        scene.until_true(&format!("proxmoxmachines/m{index}"), "Ready").await;
    }
    for index in 0..MACHINES {
        scene
            .server
            .patch(&format!("machines/m{index}"), json!({"status": {"nodeRef": {"name": "m"}}}));
    }
    sleep(Duration::from_secs(120)).await;
    let (simulator, before) = (&scene.proxmox.simulator, writes(&scene.proxmox));
    scene.deployment.tap().crash();
    sleep(Duration::from_secs(10)).await;
    for _minute in 0..3 {
        let start = simulator.second();
        sleep(Duration::from_secs(60)).await;
        let count = requests(&scene, start, simulator.second());
        assert!(
            (10..=20).contains(&count),
            "{count} requests leave no room for the rereads of 1,000"
        );
    }
    assert_eq!(*scene.deployment.tap().writes.lock(), [""; 0]);
    assert_eq!(writes(&scene.proxmox), before);
}
