//! Faults that users of Proxmox automation have reported, each with its right outcome.

use std::{collections::BTreeSet, time::Duration};

use capve_api::keys;
use capve_driver::{DriverEvent, Progress};
use capve_proxmox::Power;
use capve_simulator::{Effect, Profile, Release, StorageKind, StorageProfile};
use capve_site::Operation;
use capve_vm::BlockReason;
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::audit::audit;
use crate::support::{
    assert_contains, assert_nothing_left, count_writes, disks_and_seeds,
    driver_harness::{self, DriverHarness, Machine, working},
    inject, proxmox, three_nodes, writes,
};

fn harness() -> DriverHarness {
    DriverHarness::new(proxmox(three_nodes()))
}

/// Starts `count` machines at once.
async fn burst(
    harness: &DriverHarness,
    prefix: &str,
    count: usize,
    prepare: impl Fn(usize, &mut Machine),
) -> Vec<Machine> {
    let mut machines: Vec<_> =
        (0..count).map(|index| harness.machine(&format!("{prefix}{index}"), json!({}))).collect();
    machines.iter_mut().enumerate().for_each(|(index, machine)| prepare(index, machine));
    join_all(machines.iter_mut().map(Machine::settle)).await;
    machines
}

fn in_range(_: usize, machine: &mut Machine) {
    machine.object.annotations_mut().insert(keys::VMID_RANGE.into(), "100-199".into());
}

async fn joined(harness: &DriverHarness, spec: Value) -> Machine {
    let mut machine = harness.running("a", spec).await;
    machine.joined = true;
    machine.settle().await;
    machine
}

async fn assert_sound(harness: &DriverHarness, machines: &mut [Machine]) {
    audit(&harness.proxmox, machines, &[], &BTreeSet::new()).await;
}

#[tokio::test(start_paused = true)]
async fn managers_that_know_nothing_of_each_other_and_an_outsider_share_one_range() {
    let first = harness();
    let second = DriverHarness::new(first.proxmox.clone());
    let outsider = async {
        sleep(Duration::from_secs(1)).await;
        first.admin("POST /nodes/pve2/qemu", json!({"vmid": 101, "name": "a1"})).await;
        first.proxmox.simulator.vms().into_iter().filter(|vm| vm.vmid == 101).collect::<Vec<_>>()
    };
    let (mut machines, more, strangers) =
        tokio::join!(burst(&first, "a", 10, in_range), burst(&second, "b", 10, in_range), outsider);
    machines.extend(more);
    assert_eq!(first.proxmox.simulator.vms().len(), 21);
    audit(&first.proxmox, &mut machines, &strangers, &BTreeSet::new()).await;
}

#[tokio::test(start_paused = true)]
async fn a_vmid_that_is_reused_right_after_the_destroy_does_not_hold_the_deletion_up() {
    let harness = harness();
    let mut machine = harness.running("a", json!({})).await;
    machine.deleting = true;
    machine.until(working(Operation::Destroy)).await;
    sleep(Duration::from_secs(1)).await;
    harness
        .admin(
            &format!("POST /nodes/{}/qemu", machine.claim().node),
            json!({"vmid": machine.claim().vmid, "scsi0": "local-lvm:8"}),
        )
        .await;
    let strangers = harness.proxmox.simulator.vms();
    machine.delete().await;
    audit(&harness.proxmox, &mut [machine], &strangers, &BTreeSet::new()).await;
}

#[tokio::test(start_paused = true)]
async fn a_successor_on_the_same_vmid_waits_ten_minutes_and_has_another_provider_id() {
    let harness = harness();
    let mut first = harness.running("a", json!({"vmID": 120})).await;
    first.delete().await;
    let freed = Instant::now();
    let second = harness.running("a", json!({"vmID": 120})).await;
    assert!(
        freed.elapsed() >= Duration::from_secs(600) && second.claim().uuid != first.claim().uuid
    );
}

#[tokio::test(start_paused = true)]
async fn a_csi_volume_survives_its_powered_off_machine_and_can_be_attached_elsewhere() {
    let harness = harness();
    let volume = "local-lvm:vm-9999-disk-0";
    harness.admin("POST /nodes/pve1/qemu", json!({"vmid": 9999, "scsi0": "local-lvm:1"})).await;
    let [mut old, new] = [
        harness.running("a", json!({"node": "pve1"})).await,
        harness.running("b", json!({"node": "pve1"})).await,
    ];
    harness.admin(&format!("PUT {}/config", old.path()), json!({"scsi1": volume})).await;
    harness.admin(&format!("POST {}/status/stop", old.path()), Value::Null).await;
    old.delete().await;
    assert!(harness.proxmox.simulator.vms().iter().all(|vm| !vm.config.contains_key("scsi1")));
    harness.admin(&format!("PUT {}/config", new.path()), json!({"scsi1": volume})).await;
}

#[tokio::test(start_paused = true)]
async fn fifty_lives_with_slow_stops_and_failing_destroys_leave_nothing() {
    let harness = harness();
    inject(&harness.proxmox, "/shutdown", u32::MAX, Effect::SlowTask(20));
    for life in 0..50 {
        let mut machine = harness.running(&format!("m{life}"), json!({})).await;
        inject(&harness.proxmox, "^DELETE .*/qemu/", 1, Effect::FailTask);
        machine.delete().await;
        assert_nothing_left(&harness.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_gone_is_let_go_even_if_errors_lose_their_text() {
    let harness = harness();
    let mut machine = harness.running("a", json!({})).await;
    let path = machine.path();
    harness.admin(&format!("POST {path}/status/stop"), Value::Null).await;
    harness.admin(&format!("DELETE {path}"), Value::Null).await;
    inject(&harness.proxmox, "", u32::MAX, Effect::StripReason);
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_someone_enrolled_in_ha_goes_with_its_entry() {
    let harness = harness();
    let mut machine = harness.running("a", json!({})).await;
    harness
        .admin("POST /cluster/ha/resources", json!({"sid": format!("vm:{}", machine.claim().vmid)}))
        .await;
    machine.delete().await;
    assert_nothing_left(&harness.proxmox);
    assert_eq!(
        harness.proxmox.admin("GET /cluster/ha/resources", Value::Null).await.unwrap(),
        json!([])
    );
    assert!(
        count_writes(&harness.proxmox, "/shutdown") <= 5,
        "it must not spin while HA takes its time"
    );
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_proxmox_leaves_behind_is_reported_and_not_touched() {
    for release in [Release::V8, Release::V9] {
        let harness = DriverHarness::new(proxmox(Profile::cluster(release, 3)));
        let mut machine = harness.running("a", json!({})).await;
        inject(&harness.proxmox, "^DELETE .*/qemu/", 1, Effect::KeepDisks);
        machine.delete().await;
        let [disk] = &disks_and_seeds(&harness.proxmox)[..] else { panic!() };
        assert!(machine.events.contains(&DriverEvent::LeftoverDisk(disk.parse().unwrap())));
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_restored_with_a_new_uuid_is_left_alone_and_reported() {
    let harness = harness();
    let mut machine = harness.running("a", json!({})).await;
    harness
        .admin(
            &format!("PUT {}/config", machine.path()),
            json!({"smbios1": "uuid=99999999-1111-4222-8333-444455556666"}),
        )
        .await;
    machine.delete().await;
    assert!(
        machine.vm().running
            && machine.events.contains(&DriverEvent::LeftAlone(machine.claim().vmid))
    );
}

#[tokio::test(start_paused = true)]
async fn lock_time_outs_and_failed_tasks_at_every_step_pass() {
    for effect in [Effect::LockTimeout, Effect::FailTask, Effect::FailTaskAfterWork] {
        let harness = harness();
        for request in ["/download-url", "/upload", "/qemu$", "/resize", "/start"] {
            inject(&harness.proxmox, request, 3, effect);
        }
        let mut machines = burst(&harness, "m", 5, |_, machine| {
            machine.object.spec.hardware.get_or_insert_default().disk = Some("+46.5G".into());
        })
        .await;
        assert_sound(&harness, &mut machines).await;
    }
}

#[tokio::test(start_paused = true)]
async fn thirty_machines_converge_on_a_shared_storage_whose_lock_is_slow() {
    let mut profile = three_nodes();
    (profile.storages[1].kind, profile.timing.allocate) =
        (StorageKind::Rbd, Duration::from_secs(5));
    let harness = DriverHarness::new(proxmox(profile));
    let mut machines = burst(&harness, "m", 30, |_, _| {}).await;
    assert!(count_writes(&harness.proxmox, "/qemu") > 30, "no import met the lock");
    assert!(count_writes(&harness.proxmox, "/qemu") < 38, "the lock taught it nothing");
    assert_sound(&harness, &mut machines).await;
}

#[tokio::test(start_paused = true)]
async fn the_users_bounds_decide_how_many_imports_run_at_once() {
    for (bounds, rounds) in [(json!({"max": 2}), 3), (json!({"min": 6}), 1)] {
        let mut profile = Profile::cluster(Release::V9, 1);
        profile.timing.copy = Duration::from_secs(100);
        let (harness, start) = (DriverHarness::new(proxmox(profile)), Instant::now());
        burst(&harness, "m", 6, |_, machine| {
            machine.domain.site.storage_concurrency =
                serde_json::from_value(bounds.clone()).unwrap()
        })
        .await;
        assert_eq!(start.elapsed().as_secs() / 100, rounds);
    }
}

#[tokio::test(start_paused = true)]
async fn imports_into_independent_storages_overlap_and_those_into_one_are_limited() {
    let mut profile = Profile::cluster(Release::V9, 1);
    profile.timing.copy = Duration::from_secs(100);
    profile.storages.extend(
        ["two", "three"].map(|name| StorageProfile::new(name, StorageKind::Zfs, "images", 1000)),
    );
    for (storages, rounds) in [(&["local-lvm", "two", "three"][..], 1), (&["local-lvm"], 3)] {
        let proxmox = proxmox(profile.clone());
        let (harness, start) = (
            DriverHarness::with_credentials(driver_harness::root(&proxmox), proxmox),
            Instant::now(),
        );
        burst(&harness, "m", 12, |index, machine| {
            machine.object.spec.storage = Some(storages[index % storages.len()].into())
        })
        .await;
        assert_eq!(start.elapsed().as_secs() / 100, rounds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hundred_machines_keep_at_most_three_calls_in_flight_to_a_node() {
    let harness = harness();
    burst(&harness, "m", 100, |_, _| {}).await;
    assert_eq!(harness.injector.most_in_flight(), 3);
}

#[tokio::test(start_paused = true)]
async fn machines_start_on_the_other_nodes_while_one_hangs_or_is_full() {
    for hangs in [true, false] {
        let harness = harness();
        if hangs {
            harness.proxmox.simulator.set_hanging("pve2", true);
        } else {
            harness
                .admin(
                    "POST /nodes/pve2/qemu",
                    json!({"vmid": 100, "memory": 255 * 1024, "start": 1}),
                )
                .await;
            sleep(Duration::from_secs(20)).await;
        }
        let start = Instant::now();
        let machines = burst(&harness, "m", 4, |_, _| {}).await;
        let on = |node: &str| machines.iter().filter(|machine| machine.vm().node == node).count();
        assert_eq!([on("pve1"), on("pve2"), on("pve3")], [2, 0, 2]);
        assert!(start.elapsed() < Duration::from_secs(15), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_waits_for_a_migration_and_follows_it_before_or_after_the_shutdown() {
    for after_shutdown in [false, true] {
        let mut profile = three_nodes();
        profile.timing.migrate = Duration::from_secs(60);
        let harness = DriverHarness::new(proxmox(profile));
        let mut machine = joined(&harness, json!({"node": "pve1"})).await;
        if after_shutdown {
            machine.deleting = true;
            machine.until(working(Operation::ShutDown)).await;
            sleep(Duration::from_secs(2)).await;
        }
        let call = format!("POST {}/migrate", machine.path());
        let deletion = async {
            sleep(Duration::from_secs(1)).await;
            machine.deleting = true;
            assert_contains(machine.trouble().await, "locked (migrate)");
            machine.delete().await;
        };
        tokio::join!(
            harness.admin(&call, json!({"target": "pve3", "online": 1, "with-local-disks": 1})),
            deletion
        );
        assert_nothing_left(&harness.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_an_io_error_or_a_vanished_vm_shows_within_twenty_seconds_of_any_moment() {
    for (mishap, offset) in ["pause", "io-error", "vanish"]
        .into_iter()
        .flat_map(|mishap| (0..10).map(move |offset| (mishap, offset)))
    {
        let harness = harness();
        let mut machine = joined(&harness, json!({})).await;
        sleep(Duration::from_secs(30 + offset)).await;
        let (path, settled, start) = (machine.path(), machine.settle().await, Instant::now());
        match mishap {
            "pause" => harness.admin(&format!("POST {path}/status/suspend"), Value::Null).await,
            "io-error" => harness.proxmox.simulator.fail_disk(machine.vm().vmid),
            _ => {
                harness.admin(&format!("POST {path}/status/stop"), Value::Null).await;
                harness.admin(&format!("DELETE {path}"), Value::Null).await;
            }
        }
        machine.rest(&settled).await;
        let report = machine.pass().await;
        assert!(
            report.progress == Progress::Blocked(BlockReason::Missing)
                || report.vm.is_some_and(|vm| vm.power == Power::Paused),
            "{mishap}"
        );
        assert!(start.elapsed() < Duration::from_secs(20), "{mishap} took {:?}", start.elapsed());
        machine.delete().await;
        assert_nothing_left(&harness.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_made_with_a_password_outlives_its_tickets() {
    let proxmox = proxmox(three_nodes());
    let fault = capve_simulator::Fault {
        request: "/(upload|qemu|start)$".into(),
        skip: 0,
        times: 3,
        effect: Effect::ExpireTickets,
        user: None,
    };
    proxmox.simulator.inject(fault).unwrap();
    DriverHarness::with_credentials(driver_harness::root(&proxmox), proxmox.clone())
        .running("a", json!({}))
        .await
        .delete()
        .await;
    assert_eq!(
        proxmox.simulator.requests().iter().filter(|request| request.status == 401).count(),
        3
    );
    assert_nothing_left(&proxmox);
}

#[tokio::test(start_paused = true)]
async fn a_manager_whose_lease_has_run_out_writes_nothing() {
    let harness = harness();
    let mut machine = harness.running("a", json!({})).await;
    let written = writes(&harness.proxmox);
    harness.sites.fence().allow_until(Instant::now());
    machine.deleting = true;
    assert_contains(machine.trouble().await, "no longer holds the lease");
    assert_eq!(writes(&harness.proxmox), written);
}

#[tokio::test(start_paused = true)]
async fn a_seed_follows_an_edit_until_there_is_a_vm_and_then_follows_the_vm() {
    for (operation, expected) in
        [(Operation::UploadSeed, "02:00:00:00:00:02"), (Operation::Create, "02:00:00:00:00:01")]
    {
        let with_mac = |mac: &str| json!({"hardware": {"networkDevice": {"macAddr": mac}}});
        let harness = harness();
        let mut machine = harness.machine("a", with_mac("02:00:00:00:00:01"));
        machine.until(working(operation)).await;
        machine.object = harness.machine("a", with_mac("02:00:00:00:00:02")).object;
        machine.settle().await;
        let seed = harness
            .proxmox
            .simulator
            .file(&machine.vm().node, &machine.claim().seed_volumes()[0].to_string())
            .unwrap();
        assert_contains(String::from_utf8_lossy(&seed), expected);
        assert_contains(&machine.vm().config["net0"], expected);
    }
}
