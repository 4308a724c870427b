use std::time::Duration;

use capve_driver::{DriverEvent, Progress};
use capve_e2e::proxmox::IMAGE_URL;
use capve_proxmox::Power;
use capve_simulator::{Profile, Release, StorageKind, StorageProfile};
use capve_site::Operation;
use futures::future::join_all;
use serde_json::{Value, json};
use sha2::Digest;
use tokio::time::{Instant, sleep};

use crate::support::{
    assert_contains, assert_nothing_left, count_writes, disks_and_seeds,
    driver_harness::DriverHarness, proxmox, three_nodes,
};

#[tokio::test(start_paused = true)]
async fn a_machine_lives_and_leaves_nothing_on_each_release_and_kind_of_storage() {
    for release in [Release::V8, Release::V9] {
        for (kind, nodes) in [
            (StorageKind::LvmThin, 3),
            (StorageKind::Zfs, 1),
            (StorageKind::Nfs, 3),
            (StorageKind::Rbd, 3),
        ] {
            let mut profile = Profile::cluster(release, nodes);
            profile.storages[1].kind = kind;
            let harness = DriverHarness::new(proxmox(profile));
            let mut machine = harness.running("a", json!({})).await;
            assert!(machine.vm().running);
            assert_contains(&machine.vm().config["scsi0"], "size=50G");
            assert_eq!(disks_and_seeds(&harness.proxmox).len(), 2);
            machine.delete().await;
            assert_nothing_left(&harness.proxmox);
            let refused: Vec<_> = harness
                .proxmox
                .simulator
                .requests()
                .into_iter()
                .filter(|r| r.method != "GET" && r.status != 200)
                .collect();
            assert!(refused.is_empty(), "{refused:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_image_is_downloaded_once_for_each_node_or_shared_storage() {
    for (kind, downloads) in [(StorageKind::Dir, 3), (StorageKind::Nfs, 1)] {
        let mut profile = three_nodes();
        profile.storages[0] = StorageProfile::new("local", kind, "import,iso", 100);
        let harness = DriverHarness::new(proxmox(profile));
        let names: Vec<_> = (0..12).map(|index| format!("m{index}")).collect();
        join_all(names.iter().map(|name| harness.running(name, json!({})))).await;
        DriverHarness::new(harness.proxmox.clone()).running("after-a-restart", json!({})).await;
        assert_eq!(
            (
                count_writes(&harness.proxmox, "/download-url"),
                count_writes(&harness.proxmox, "/qemu")
            ),
            (downloads, 13)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_checksum_is_verified() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let image = &harness.proxmox.image;
    for checksum in [
        hex::encode(md5::Md5::digest(image)),
        hex::encode_upper(sha2::Sha256::digest(image)),
        hex::encode(sha2::Sha512::digest(image)),
    ] {
        let mut wrong =
            harness.machine("wrong", json!({"image": {"checksum": "0".repeat(checksum.len())}}));
        assert_contains(wrong.trouble().await, "checksum mismatch");
        assert_nothing_left(&harness.proxmox);
        wrong.delete().await;
        harness.running("right", json!({"image": {"checksum": checksum}})).await.delete().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_download_is_retried_ever_more_rarely_and_recovers() {
    let (harness, url) =
        (DriverHarness::new(proxmox(three_nodes())), "https://images.example/later.img");
    let mut machine = harness.machine("a", json!({"image": {"url": url}}));
    let start = Instant::now();
    machine.trouble().await;
    machine
        .until(|report| {
            assert!(
                matches!(report.progress, Progress::Failed(_)),
                "the cause stays in view during a retry"
            );
            start.elapsed() > Duration::from_secs(600)
        })
        .await;
    assert!(count_writes(&harness.proxmox, "/download-url") <= 7);
    harness.proxmox.simulator.publish(url, harness.proxmox.image.clone());
    machine.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_raw_image_named_img_needs_its_format() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.proxmox.simulator.publish(IMAGE_URL, vec![1; 4096].into());
    assert_contains(
        harness.machine("a", json!({"image": {"checksum": ""}})).trouble().await,
        "set image.format",
    );
    harness.running("b", json!({"image": {"checksum": "", "format": "raw"}})).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_import_is_awaited_and_done_once_even_across_a_restart() {
    let mut profile = three_nodes();
    profile.timing.copy = Duration::from_secs(600);
    let harness = DriverHarness::new(proxmox(profile));
    let mut machine = harness.machine("a", json!({}));
    machine.until(|report| report.progress == Progress::Working(Some(Operation::Create))).await;
    sleep(Duration::from_secs(100)).await;
    machine.restart_in(&DriverHarness::new(harness.proxmox.clone()));
    machine.settle().await;
    assert_eq!(
        (count_writes(&harness.proxmox, "/qemu"), harness.proxmox.simulator.vms().len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_vmid_that_an_outsider_takes_first_is_left_to_them() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.machine("a", json!({}));
    machine.until(|report| report.progress == Progress::Working(Some(Operation::UploadSeed))).await;
    let lost = machine.claim().clone();
    harness.admin("POST /nodes/pve3/qemu", json!({"vmid": lost.vmid, "name": "a"})).await;
    let outsiders = harness.proxmox.simulator.vms();

    machine.settle().await;
    assert_eq!(machine.claim().uuid, lost.uuid);
    assert_ne!(machine.claim().vmid, lost.vmid);
    machine.delete().await;
    assert_eq!(
        (harness.proxmox.simulator.vms(), disks_and_seeds(&harness.proxmox)),
        (outsiders, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn the_seed_goes_after_the_join_and_the_vm_can_then_migrate_and_restart() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({"node": "pve1"})).await;
    let migrate = json!({"target": "pve2", "online": 1, "with-local-disks": 1});
    assert!(
        harness
            .proxmox
            .admin(&format!("POST {}/migrate", machine.path()), migrate.clone())
            .await
            .is_err()
    );

    machine.joined = true;
    machine.settle().await;
    assert_eq!((disks_and_seeds(&harness.proxmox).len(), &machine.claim().seed), (1, &None));
    let config = async |query| {
        harness
            .proxmox
            .admin(&format!("GET {}/config{query}", machine.path()), Value::Null)
            .await
            .unwrap()
    };
    assert_eq!(config("").await, config("?current=1").await, "nothing is left pending");
    harness.admin(&format!("POST {}/migrate", machine.path()), migrate).await;
    for action in ["stop", "start"] {
        harness.admin(&format!("POST {}/status/{action}", machine.path()), json!({})).await;
    }
    machine.until(|report| report.vm.as_ref().is_some_and(|vm| vm.node.as_str() == "pve2")).await;
}

#[tokio::test(start_paused = true)]
async fn a_stopped_vm_is_noticed_unprompted_and_left_off() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.running("a", json!({})).await;
    harness.admin(&format!("POST {}/status/stop", machine.path()), json!({})).await;
    let stopped = Instant::now();
    let report = machine
        .until(|report| report.vm.as_ref().is_some_and(|vm| vm.power == Power::Stopped))
        .await;
    assert!(stopped.elapsed() < Duration::from_secs(20));
    assert_eq!((report.progress, count_writes(&harness.proxmox, "/start")), (Progress::Settled, 1));
}

#[tokio::test(start_paused = true)]
async fn settled_machines_cost_one_shared_poll_and_nothing_each() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machines =
        join_all(["a", "b", "c", "d"].map(|name| harness.running(name, json!({})))).await;
    // Until the next sample, the inventory still disagrees with what was seen.
    sleep(Duration::from_secs(20)).await;
    join_all(machines.iter_mut().map(|machine| machine.settle())).await;

    let before = harness.proxmox.simulator.requests().len();
    sleep(Duration::from_secs(60)).await;
    join_all(machines.iter_mut().map(|machine| machine.settle())).await;
    let since = harness.proxmox.simulator.requests().split_off(before);
    assert!(
        since.len() <= 12 && since.iter().all(|request| request.path == "/cluster/resources"),
        "{since:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_start_with_warnings_is_a_success_and_is_noted() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    crate::support::inject(&harness.proxmox, "/start$", 1, capve_simulator::Effect::Warnings);
    let machine = harness.running("a", json!({})).await;
    assert!(
        machine
            .events
            .iter()
            .any(|note| matches!(note, DriverEvent::Warnings { operation: Operation::Start, .. }))
    );
}
