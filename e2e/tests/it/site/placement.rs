use std::time::Duration;

use capve_api::keys;
use capve_site::{Operation, Progress};
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::sleep;

use crate::support::{
    assert_contains, disks_and_seeds, proxmox, revoke,
    rig::{Machine, Rig},
    three_nodes,
};

fn nodes(machines: &[Machine]) -> Vec<String> {
    let mut nodes: Vec<_> = machines.iter().map(|machine| machine.vm().node).collect();
    nodes.sort();
    nodes
}

#[tokio::test(start_paused = true)]
async fn machines_made_together_spread_evenly_over_unequal_hosts() {
    let rig = Rig::new(proxmox(three_nodes()));
    rig.admin(
        "POST /nodes/pve1/qemu",
        json!({"vmid": 100, "memory": 200_000, "cores": 60, "start": 1}),
    )
    .await;
    sleep(Duration::from_secs(20)).await;
    let machines =
        join_all(["a", "b", "c", "d", "e", "f"].map(|name| rig.running(name, json!({})))).await;
    assert_eq!(nodes(&machines), ["pve1", "pve1", "pve2", "pve2", "pve3", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn an_offline_node_and_one_without_the_bridge_are_skipped() {
    let rig = Rig::new(proxmox(three_nodes()));
    rig.proxmox.simulator.set_bridges("pve1", &[]);
    rig.proxmox.simulator.set_online("pve2", false);
    let machines = join_all(["a", "b"].map(|name| rig.running(name, json!({})))).await;
    assert_eq!(nodes(&machines), ["pve3", "pve3"]);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_fits_nowhere_says_why_and_starts_when_room_appears() {
    let (rig, large) =
        (Rig::new(proxmox(three_nodes())), || json!({"hardware": {"memory": 200 * 1024}}));
    rig.proxmox.simulator.set_online("pve3", false);
    let mut first = join_all(["a", "b"].map(|name| rig.running(name, large()))).await;
    let mut waiting = rig.machine("c", large());
    assert_eq!(
        waiting.trouble().await,
        "no node fits: [pve1, pve2] has 57344 MiB of memory left, not 204800 MiB. [pve3] offline"
    );
    first[0].delete().await;
    waiting.settle().await;
}

#[tokio::test(start_paused = true)]
async fn a_range_gives_its_lowest_vmids_and_a_freed_one_rests_even_across_a_restart() {
    let in_range = async |rig: &Rig, name| {
        let mut machine = rig.machine(name, json!({}));
        machine.object.annotations_mut().insert(keys::VMID_RANGE.into(), "100-150".into());
        machine.settle().await;
        machine
    };
    let rig = Rig::new(proxmox(three_nodes()));
    let mut machines = join_all(["a", "b", "c"].map(|name| in_range(&rig, name))).await;
    machines.sort_by_key(|machine| machine.claim().vmid);
    assert_eq!(
        machines.iter().map(|machine| machine.vm().vmid).collect::<Vec<_>>(),
        [100, 101, 102]
    );

    machines[0].delete().await;
    let restarted = Rig::new(rig.proxmox.clone());
    assert_eq!(in_range(&restarted, "d").await.vm().vmid, 103);
    sleep(Duration::from_secs(600)).await;
    assert_eq!(in_range(&restarted, "e").await.vm().vmid, 100);
}

#[tokio::test(start_paused = true)]
async fn a_claim_follows_an_edit_that_comes_before_the_vm() {
    let rig = Rig::new(proxmox(three_nodes()));
    let mut machine = rig.machine("a", json!({"node": "pve1"}));
    machine.until(|report| report.progress == Progress::Working(Some(Operation::UploadSeed))).await;
    machine.object.spec.node = Some("pve2".into());
    machine.settle().await;
    assert_eq!((&*machine.vm().node, disks_and_seeds(&rig.proxmox).len()), ("pve2", 2));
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
        let rig = Rig::new(proxmox(three_nodes()));
        revoke(&rig.proxmox, privilege);
        assert_contains(rig.machine("a", json!({})).trouble().await, expected);
        assert_eq!(rig.proxmox.simulator.volumes(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_storage_is_in_an_unknown_state_is_skipped() {
    let rig = Rig::new(proxmox(three_nodes()));
    rig.proxmox.simulator.deactivate_storage("pve1", "local-lvm");
    let machines = join_all(["a", "b", "c"].map(|name| rig.running(name, json!({})))).await;
    assert!(!nodes(&machines).contains(&"pve1".to_owned()));
    let mut pinned = rig.machine("d", json!({"node": "pve1"}));
    assert_contains(pinned.trouble().await, "storage local-lvm is not active");
}

#[tokio::test(start_paused = true)]
async fn a_disk_storage_that_takes_no_disks_is_named_with_the_content_type() {
    let mut machine = Rig::new(proxmox(three_nodes())).machine("a", json!({"storage": "local"}));
    assert_contains(
        machine.trouble().await,
        "storage local does not allow the content type images",
    );
}
