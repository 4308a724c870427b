//! The base templates that CAPVE builds, and linked clones of them.

use std::time::Duration;

use capve_driver::Progress;
use capve_simulator::{Effect, Profile, StorageKind};
use capve_site::Operation;
use capve_vm::{Binding, Stage};
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{
    assert_contains, assert_nothing_left, bases_and_vms, count_writes, disks_and_seeds,
    driver_harness::{DriverHarness, Machine, working},
    inject, linked, merge, proxmox, revoke, three_nodes,
};

fn on(node: &str) -> Value {
    let mut spec = linked();
    merge(&mut spec, json!({"node": node}));
    spec
}

fn with_disks_on(kind: StorageKind) -> Profile {
    let mut profile = three_nodes();
    profile.storages[1].kind = kind;
    profile
}

async fn burst(harness: &DriverHarness, count: usize, spec: Value) -> Vec<Machine> {
    let mut machines =
        Vec::from_iter((0..count).map(|index| harness.machine(&format!("m{index}"), spec.clone())));
    join_all(machines.iter_mut().map(Machine::settle)).await;
    machines
}

#[tokio::test(start_paused = true)]
async fn auto_links_wherever_the_vm_can_still_migrate_and_imports_once_for_each_storage() {
    use StorageKind::*;
    for (kind, bases) in [(LvmThin, 3), (Rbd, 1), (Nfs, 1), (Zfs, 0), (Dir, 0), (Lvm, 0)] {
        let harness = DriverHarness::new(proxmox(with_disks_on(kind)));
        let mut machines = burst(&harness, 9, linked()).await;
        let counts =
            ["/qemu", "/template", "/clone"].map(|ending| count_writes(&harness.proxmox, ending));
        assert_eq!(counts, if bases > 0 { [bases, bases, 9] } else { [9, 0, 0] }, "{kind:?}");
        assert!(count_writes(&harness.proxmox, "/download-url") <= if bases == 1 { 1 } else { 3 });

        let machine = machines.iter_mut().find(|machine| machine.vm().node == "pve1").unwrap();
        machine.joined = true;
        machine.settle().await;
        let live = json!({"target": "pve2", "online": 1, "with-local-disks": 1});
        harness.admin(&format!("POST {}/migrate", machine.path()), live).await;
        join_all(machines.iter_mut().map(Machine::delete)).await;
        assert_nothing_left(&harness.proxmox);
    }
}

#[tokio::test(start_paused = true)]
async fn linked_is_insisted_on_and_auto_copies_for_a_token_that_may_not_clone() {
    let insist = json!({"image": {"cloneMode": "Linked"}});
    let harness = DriverHarness::new(proxmox(with_disks_on(StorageKind::Zfs)));
    assert_contains(&harness.running("a", insist.clone()).await.vm().config["scsi0"], ":base-");
    let harness = DriverHarness::new(proxmox(with_disks_on(StorageKind::Lvm)));
    assert_contains(
        harness.machine("a", insist.clone()).trouble().await,
        "cannot make linked clones",
    );

    let harness = DriverHarness::new(proxmox(three_nodes()));
    revoke(&harness.proxmox, "VM.Clone");
    assert_contains(harness.machine("a", insist).trouble().await, "lack VM.Clone");
    harness.running("b", linked()).await;
    assert_eq!(bases_and_vms(&harness.proxmox).0, []);
}

#[tokio::test(start_paused = true)]
async fn clones_converge_through_lock_time_outs_and_a_slow_one_is_made_once() {
    let mut profile = with_disks_on(StorageKind::Rbd);
    profile.timing.allocate = Duration::from_secs(5);
    let harness = DriverHarness::new(proxmox(profile));
    inject(&harness.proxmox, "/clone$", 2, Effect::LockTimeout);
    inject(&harness.proxmox, "/config$", 5, Effect::LockTimeout);
    burst(&harness, 30, linked()).await;
    assert_eq!(
        (bases_and_vms(&harness.proxmox).1.len(), disks_and_seeds(&harness.proxmox).len()),
        (30, 60)
    );

    let before = count_writes(&harness.proxmox, "/clone");
    inject(&harness.proxmox, "/clone$", 1, Effect::SlowTask(720));
    let mut machine = harness.machine("slow", linked());
    machine.until(working(Operation::Create)).await;
    machine.restart_in(&DriverHarness::new(harness.proxmox.clone()));
    machine.settle().await;
    assert_eq!(count_writes(&harness.proxmox, "/clone"), before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_base_that_is_gone_or_on_a_dead_node_is_built_again() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.running("a", on("pve2")).await;
    let base = bases_and_vms(&harness.proxmox).0.remove(0);
    harness.admin(&format!("DELETE /nodes/pve2/qemu/{}", base.vmid), Value::Null).await;
    harness.running("b", on("pve2")).await;
    assert_eq!(
        ["/template", "/download-url"].map(|ending| count_writes(&harness.proxmox, ending)),
        [2, 1]
    );

    let harness = DriverHarness::new(proxmox(with_disks_on(StorageKind::Rbd)));
    harness.running("a", on("pve2")).await;
    harness.proxmox.simulator.set_online("pve2", false);
    harness.running("b", on("pve3")).await;
    assert_eq!(
        Vec::from_iter(bases_and_vms(&harness.proxmox).0.iter().map(|base| &*base.node)),
        ["pve2", "pve3"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_clone_of_a_template_that_has_taken_the_bases_vmid_is_never_started() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.running("a", on("pve1")).await;
    let vmid = bases_and_vms(&harness.proxmox).0[0].vmid;
    inject(&harness.proxmox, "/clone$", 1, Effect::LandLate(30));
    let mut machine = harness.machine("b", on("pve1"));
    machine.trouble().await;
    harness.admin(&format!("DELETE /nodes/pve1/qemu/{vmid}"), Value::Null).await;
    harness.admin("POST /nodes/pve1/qemu", json!({"vmid": vmid, "scsi0": "local-lvm:99"})).await;
    harness.admin(&format!("POST /nodes/pve1/qemu/{vmid}/template"), json!({})).await;
    sleep(Duration::from_secs(40)).await;
    assert_contains(&machine.vm().config["scsi0"], "size=99G");

    machine.settle().await;
    assert_contains(&machine.vm().config["scsi0"], "size=50G");
    assert_eq!(count_writes(&harness.proxmox, &format!("{}/status/start", machine.path())), 1);
    assert!(
        harness
            .proxmox
            .simulator
            .vms()
            .iter()
            .any(|vm| vm.vmid == vmid && !vm.config.contains_key("name"))
    );
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_clone_whose_claim_was_lost_is_replaced() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.machine("a", linked());
    machine.until(working(Operation::Create)).await;
    sleep(Duration::from_secs(30)).await;
    let uuid = machine.claim().uuid;
    machine.stored.binding = Binding::Nothing;
    machine.restart_in(&DriverHarness::new(harness.proxmox.clone()));
    machine
        .until(|report| {
            report.progress == Progress::Settled
                && report.claim.as_ref().unwrap().stage == Stage::Started
        })
        .await;
    assert_eq!(
        (machine.claim().uuid, bases_and_vms(&harness.proxmox).1),
        (uuid, vec![machine.vm()])
    );
    assert_contains(&machine.vm().config["scsi30"], "capve-seed-");
}

#[tokio::test(start_paused = true)]
async fn an_image_with_no_checksum_is_fetched_again_on_another_day() {
    let (harness, mut spec) = (DriverHarness::new(proxmox(three_nodes())), on("pve1"));
    spec["image"]["checksum"] = json!("");
    sleep(Duration::from_secs(86400 - harness.sites.now() % 86400)).await;
    for (name, downloads) in [("a", 1), ("b", 1), ("c", 2)] {
        harness.running(name, spec.clone()).await.delete().await;
        assert_eq!(
            ["/download-url", "/template"].map(|ending| count_writes(&harness.proxmox, ending)),
            [downloads; 2]
        );
        sleep(Duration::from_secs(13 * 3600)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_that_goes_before_its_clone_is_set_up_is_uploaded_again() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.machine("a", on("pve1"));
    machine.until(working(Operation::Create)).await;
    sleep(Duration::from_secs(1)).await;
    harness.proxmox.simulator.set_file(
        "pve1",
        &machine.claim().seed_volumes()[0].to_string(),
        None,
    );
    machine.settle().await;
    assert_eq!(count_writes(&harness.proxmox, "/upload"), 2);
}
