use std::time::Duration;

use capve_api::keys;
use capve_driver::Progress;
use capve_simulator::{Container, Profile, Release, StorageKind};
use capve_site::Operation;
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{
    assert_contains, disks_and_seeds,
    driver_harness::{DriverHarness, Machine},
    proxmox, revoke, three_nodes,
};

pub fn nodes(machines: &[Machine]) -> Vec<String> {
    let mut nodes: Vec<_> = machines.iter().map(|machine| machine.vm().node).collect();
    nodes.sort();
    nodes
}

#[tokio::test(start_paused = true)]
async fn machines_made_together_spread_evenly_over_unequal_hosts() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness
        .admin(
            "POST /nodes/pve1/qemu",
            json!({"vmid": 100, "memory": 200_000, "cores": 60, "start": 1}),
        )
        .await;
    sleep(Duration::from_secs(20)).await;
    let machines =
        join_all(["a", "b", "c", "d", "e", "f"].map(|name| harness.running(name, json!({})))).await;
    assert_eq!(nodes(&machines), ["pve1", "pve1", "pve2", "pve2", "pve3", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn an_offline_node_and_one_without_the_bridge_are_skipped() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.proxmox.simulator.set_bridges("pve1", &[]);
    harness.proxmox.simulator.set_online("pve2", false);
    let machines = join_all(["a", "b"].map(|name| harness.running(name, json!({})))).await;
    assert_eq!(nodes(&machines), ["pve3", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_fits_nowhere_says_why_and_starts_when_room_appears() {
    let (harness, large) = (
        DriverHarness::new(proxmox(three_nodes())),
        || json!({"hardware": {"memory": 200 * 1024}}),
    );
    harness.proxmox.simulator.set_online("pve3", false);
    let mut first = join_all(["a", "b"].map(|name| harness.running(name, large()))).await;
    let mut waiting = harness.machine("c", large());
    assert_eq!(
        waiting.trouble().await,
        "no node fits: [pve1, pve2] has 57344 MiB of memory left, not 204800 MiB. [pve3] offline"
    );
    first[0].delete().await;
    waiting.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_range_gives_its_lowest_vmids_and_a_freed_one_rests_even_across_a_restart() {
    let in_range = async |harness: &DriverHarness, name| {
        let mut machine = harness.machine(name, json!({}));
        machine.object.annotations_mut().insert(keys::VMID_RANGE.into(), "100-150".into());
        machine.settle().await;
        machine
    };
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machines = join_all(["a", "b", "c"].map(|name| in_range(&harness, name))).await;
    machines.sort_by_key(|machine| machine.claim().vmid);
    assert_eq!(
        machines.iter().map(|machine| machine.vm().vmid).collect::<Vec<_>>(),
        [100, 101, 102]
    );

    machines[0].delete().await;
    let restarted = DriverHarness::new(harness.proxmox.clone());
    assert_eq!(in_range(&restarted, "d").await.vm().vmid, 103);
    sleep(Duration::from_secs(600)).await;
    assert_eq!(in_range(&restarted, "e").await.vm().vmid, 100);
}

#[tokio::test(start_paused = true)]
async fn a_claim_follows_an_edit_that_comes_before_the_vm() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    let mut machine = harness.machine("a", json!({"node": "pve1"}));
    machine.until(|report| report.progress == Progress::Working(Some(Operation::UploadSeed))).await;
    machine.object.spec.node = Some("pve2".into());
    machine.settle().await;
    assert_eq!((&*machine.vm().node, disks_and_seeds(&harness.proxmox).len()), ("pve2", 2));
}

#[tokio::test(start_paused = true)]
async fn a_missing_privilege_is_named_before_anything_is_made() {
    for (privilege, expected) in [
        ("Datastore.Allocate", "lack Datastore.Allocate on /storage/local"),
        ("Datastore.AllocateSpace", "lack Datastore.AllocateSpace on /storage/local-lvm"),
        ("Sys.AccessNetwork", "grant Sys.AccessNetwork on /nodes"),
        ("Sys.Audit", "Permission check failed (/, Sys.Audit)"),
        ("SDN.Use", "lack SDN.Use"),
    ] {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        revoke(&harness.proxmox, privilege);
        assert_contains(harness.machine("a", json!({})).trouble().await, expected);
        assert_eq!(harness.proxmox.simulator.volumes(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_storage_is_in_an_unknown_state_is_skipped() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.proxmox.simulator.deactivate_storage("pve1", "local-lvm");
    let machines = join_all(["a", "b", "c"].map(|name| harness.running(name, json!({})))).await;
    assert!(!nodes(&machines).contains(&"pve1".to_owned()));
    let mut pinned = harness.machine("d", json!({"node": "pve1"}));
    assert_contains(pinned.trouble().await, "storage local-lvm is not active");
}

#[tokio::test(start_paused = true)]
async fn a_disk_storage_that_takes_no_disks_is_named_with_the_content_type() {
    let mut machine =
        DriverHarness::new(proxmox(three_nodes())).machine("a", json!({"storage": "local"}));
    assert_contains(
        machine.trouble().await,
        "storage local does not allow the content type images",
    );
}

/// Whose ProxmoxCluster has these `scheduling` fields.
fn limited(harness: &DriverHarness, name: &str, scheduling: &Value, spec: Value) -> Machine {
    let mut machine = harness.machine(name, spec);
    machine.domain.site.scheduling = serde_json::from_value(scheduling.clone()).unwrap();
    machine
}

#[tokio::test(start_paused = true)]
async fn a_rollout_ends_even_whichever_old_machine_goes_first() {
    for order in [[0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [0, 3, 1, 4, 2, 5]] {
        let harness = DriverHarness::new(proxmox(three_nodes()));
        harness
            .admin("POST /nodes/pve1/qemu", json!({"vmid": 100, "memory": 200_000, "start": 1}))
            .await;
        let of_set = async |set: &str, index: usize| {
            let mut machine = harness.machine(&format!("{set}{index}"), json!({}));
            machine.object.labels_mut().insert(keys::capi::SET_NAME.into(), set.into());
            machine.settle().await;
            machine
        };
        let (mut old, mut new) =
            (join_all((0..6).map(|index| of_set("old", index))).await, Vec::new());
        for index in order {
            new.push(of_set("new", index).await);
            old[index].delete().await;
        }
        assert_eq!(nodes(&new), ["pve1", "pve1", "pve2", "pve2", "pve3", "pve3"]);
    }
}

#[tokio::test(start_paused = true)]
async fn small_and_large_hosts_end_with_the_same_cpu_ratio_in_one_set_or_many() {
    for sets in [1, 16] {
        let mut profile = three_nodes();
        (profile.nodes[0].cores, profile.nodes[1].cores) = (32, 32);
        let harness = DriverHarness::new(proxmox(profile));
        let machines = (0..16).map(async |index| {
            let mut machine =
                harness.machine(&format!("m{index}"), json!({"hardware": {"cpu": 8}}));
            let set = (index % sets).to_string();
            machine.object.labels_mut().insert(keys::capi::DEPLOYMENT_NAME.into(), set);
            machine.settle().await.vm.unwrap().node.to_string()
        });
        let nodes = join_all(machines).await;
        let counts =
            ["pve1", "pve2", "pve3"].map(|node| nodes.iter().filter(|it| *it == node).count());
        assert_eq!(counts, [4, 4, 8]);
    }
}

#[tokio::test(start_paused = true)]
async fn ratios_and_the_reserve_are_obeyed_and_containers_count() {
    let harness = DriverHarness::new(proxmox(Profile::cluster(Release::V9, 1)));
    let container =
        Container { node: "pve1".into(), cores: 60, memory_gib: 100, tags: String::new() };
    harness.proxmox.simulator.add_container(200, container);
    let mut limits = json!({"cpuOvercommit": 1, "memoryOvercommit": 1.5, "reservedMemory": 56 * 1024, "vmIDRange": "200-299"});
    let large = json!({"hardware": {"cpu": 4, "memory": 200 * 1024}});
    let mut first = limited(&harness, "a", &limits, large);
    assert_eq!(first.settle().await.vm.unwrap().vmid.get(), 201);
    assert_contains(
        limited(&harness, "b", &limits, json!({})).trouble().await,
        "would exceed 64 (64 are taken)",
    );
    limits["cpuOvercommit"] = json!(2);
    let mut waiting = limited(&harness, "b", &limits, json!({}));
    assert_contains(waiting.trouble().await, "has 0 MiB of memory left");
    first.delete().await;
    waiting.settle().await;
}

#[tokio::test(start_paused = true)]
async fn disks_that_are_on_their_way_count_in_full_on_thick_storage_and_by_the_ratio_on_thin() {
    for (kind, ratio, fitting) in
        [(StorageKind::Lvm, 4, 2), (StorageKind::LvmThin, 1, 2), (StorageKind::LvmThin, 2, 4)]
    {
        let mut profile = Profile::cluster(Release::V9, 1);
        (profile.storages[1].kind, profile.storages[1].size_gib) = (kind, 120);
        let (harness, limits) =
            (DriverHarness::new(proxmox(profile)), json!({"storageOvercommit": ratio}));
        let mut machines =
            Vec::from_iter((0..5).map(|n| limited(&harness, &format!("m{n}"), &limits, json!({}))));
        let first_passes = join_all(machines.iter_mut().map(Machine::pass)).await;
        assert_eq!(first_passes.iter().filter(|report| report.claim.is_some()).count(), fitting);
        let waiting = machines.iter_mut().find(|machine| machine.stored.binding.claim().is_none());
        assert_contains(waiting.unwrap().trouble().await, "local-lvm has room for");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_keeps_to_its_hosts_and_none_goes_to_one_in_maintenance() {
    let (harness, spec) = (
        DriverHarness::new(proxmox(three_nodes())),
        json!({"placement": {"nodes": ["pve2", "pve3"]}}),
    );
    let machines = join_all(["a", "b", "c"].map(|name| harness.running(name, spec.clone()))).await;
    assert_eq!(nodes(&machines), ["pve2", "pve2", "pve3"]);
    harness.proxmox.simulator.set_maintenance("pve3", true);
    harness.proxmox.simulator.set_online("pve2", false);
    sleep(Duration::from_secs(10)).await;
    assert_eq!(
        harness.machine("d", spec).trouble().await,
        "no node fits: [pve1] not in placement.nodes. [pve2] offline. [pve3] in HA maintenance"
    );
}

#[tokio::test(start_paused = true)]
async fn of_equal_nodes_one_that_has_the_image_or_its_base_wins() {
    for (mode, restarts) in [("Full", false), ("Auto", true)] {
        let mut harness = DriverHarness::new(proxmox(three_nodes()));
        let mut spec = json!({"node": "pve3", "image": {"cloneMode": mode}});
        harness.running("a", spec.clone()).await.delete().await;
        sleep(Duration::from_secs(20)).await;
        if restarts {
            harness = DriverHarness::new(harness.proxmox);
        }
        spec["node"].take();
        assert_eq!(harness.running("b", spec).await.vm().node, "pve3");
    }
}
