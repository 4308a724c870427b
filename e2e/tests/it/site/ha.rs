use std::time::Duration;

use capve_driver::Progress;
use capve_simulator::{Profile, Release};
use capve_vm::HaLimitation;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::affinity::rule;
use crate::support::{
    assert_contains, assert_nothing_left,
    driver_harness::{DriverHarness, Machine},
    ha_entries, merge, proxmox, writes,
};

const RELEASES: [Release; 2] = [Release::V8, Release::V9];

/// Its disks can be shared, and its seeds are local.
pub fn harness(release: Release, nodes: usize) -> DriverHarness {
    let storages = Profile::shared_storage().storages;
    let proxmox = proxmox(Profile { storages, ..Profile::cluster(release, nodes) });
    proxmox.allow_ha().unwrap();
    DriverHarness::new(proxmox)
}

pub fn with_ha(mut spec: Value) -> Value {
    merge(&mut spec, json!({"highAvailability": {"enabled": true}}));
    spec
}

/// Settled, and with no seed left.
pub async fn joined(harness: &DriverHarness, name: &str, spec: Value) -> Machine {
    let mut machine = harness.running(name, with_ha(spec)).await;
    machine.joined = true;
    machine.settle().await;
    machine
}

async fn lose(harness: &DriverHarness, node: &str) {
    harness.proxmox.simulator.cut_power(node).await;
    sleep(Duration::from_secs(200)).await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_fails_over_within_its_nodes_is_followed_and_goes_with_its_entries() {
    for release in RELEASES {
        let harness = harness(release, 3);
        let mut machine =
            joined(&harness, "a", json!({"placement": {"nodes": ["pve2", "pve3", "gone"]}})).await;
        assert_eq!((machine.settle().await.ha_status, &*machine.vm().node), (Some(Ok(())), "pve2"));
        lose(&harness, "pve2").await;
        assert_eq!(machine.settle().await.vm.unwrap().node.as_str(), "pve3");
        assert!(machine.vm().running);
        machine.delete().await;
        assert_nothing_left(&harness.proxmox);
        assert_eq!(ha_entries(&harness.proxmox).await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_a_local_seed_or_disk_is_never_moved_to_where_it_cannot_start() {
    for (release, storage) in RELEASES.into_iter().zip(["ceph", "local-lvm"]) {
        let harness = harness(release, 3);
        let mut machine =
            harness.running("a", with_ha(json!({"node": "pve2", "storage": storage}))).await;
        machine.joined = storage != "ceph";
        match machine.settle().await.ha_status.unwrap().unwrap_err() {
            HaLimitation::LocalVolume(disk) => assert_eq!(disk.storage.as_str(), "local-lvm"),
            other => assert_eq!((other, storage), (HaLimitation::LocalSeed, "ceph")),
        }
        lose(&harness, "pve2").await;
        harness.proxmox.simulator.boot("pve2");
        sleep(Duration::from_secs(20)).await;
        assert_eq!((&*machine.vm().node, machine.vm().running), ("pve2", true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_that_stays_becomes_a_disk_and_fails_over() {
    let harness = harness(Release::V9, 3);
    let mut machine = harness.machine("a", with_ha(json!({"node": "pve2"})));
    machine.seed_removable = false;
    machine.settle().await;
    machine.joined = true;
    assert_eq!(machine.settle().await.ha_status, Some(Ok(())));
    assert_contains(&machine.vm().config["virtio15"], "ceph:vm-");
    lose(&harness, "pve2").await;
    assert!(machine.vm().running && machine.vm().node != "pve2");
}

#[tokio::test(start_paused = true)]
async fn members_that_must_be_apart_stay_so_through_a_failover_on_9() {
    let harness = harness(Release::V9, 4);
    let spec = rule("antiAffinity", true);
    let mut machines =
        join_all(["a", "b", "c"].map(|name| joined(&harness, name, spec.clone()))).await;
    // HA goes by the number of its resources, so without the rule it would pick pve1.
    for vmid in [100, 101] {
        harness.admin("POST /nodes/pve4/qemu", json!({"vmid": vmid})).await;
        harness.admin("POST /cluster/ha/resources", json!({"sid": format!("vm:{vmid}")})).await;
    }
    lose(&harness, "pve2").await;
    assert_eq!(super::placement::nodes(&machines), ["pve1", "pve3", "pve4"]);
    join_all(machines.iter_mut().map(Machine::delete)).await;
    assert_eq!(ha_entries(&harness.proxmox).await, ["vm:100", "vm:101"]);
}

#[tokio::test(start_paused = true)]
async fn machines_start_in_an_administrators_group_join_it_and_leave_it_as_it_was() {
    for release in RELEASES {
        let (harness, spec) = (harness(release, 4), json!({"highAvailability": {"group": "rack"}}));
        harness.admin("POST /nodes/pve3/qemu", json!({"vmid": 100})).await;
        harness.admin("POST /cluster/ha/resources", json!({"sid": "vm:100"})).await;
        let nodes = "pve3:2,pve4";
        match release {
            Release::V8 => {
                let group = json!({"group": "rack", "nodes": nodes, "nofailback": 1});
                harness.admin("POST /cluster/ha/groups", group).await
            }
            // As an upgrade leaves it.
            Release::V9 => {
                let rule = json!({"rule": "ha-group-rack", "type": "node-affinity", "nodes": nodes, "resources": "vm:100"});
                harness.admin("POST /cluster/ha/rules", rule).await;
            }
        }
        let before = ha_entries(&harness.proxmox).await;
        let mut machines =
            join_all(["a", "b"].map(|name| joined(&harness, name, spec.clone()))).await;
        assert_eq!(super::placement::nodes(&machines), ["pve3", "pve4"]);
        lose(&harness, "pve4").await;
        assert_eq!(super::placement::nodes(&machines), ["pve3", "pve3"]);
        join_all(machines.iter_mut().map(Machine::delete)).await;
        assert_eq!(ha_entries(&harness.proxmox).await, before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_is_missing_or_a_lacking_privilege_is_named_while_the_vm_runs() {
    let harness = harness(Release::V9, 3);
    let mut machine =
        harness.running("a", with_ha(json!({"highAvailability": {"rules": ["pair"]}}))).await;
    machine.joined = true;
    assert_contains(machine.trouble().await, "no resource affinity rule named pair");
    for vmid in [100, 101] {
        harness.admin("POST /nodes/pve1/qemu", json!({"vmid": vmid})).await;
        harness.admin("POST /cluster/ha/resources", json!({"sid": format!("vm:{vmid}")})).await;
    }
    let rule = json!({"rule": "pair", "type": "resource-affinity", "affinity": "positive", "resources": "vm:100,vm:101"});
    harness.admin("POST /cluster/ha/rules", rule).await;
    machine.settle().await;
    assert_contains(ha_entries(&harness.proxmox).await.pop().unwrap(), &machine.claim().vmid.sid());

    let mut denied = DriverHarness::new(proxmox(Profile::shared_storage()))
        .running("a", with_ha(json!({})))
        .await;
    assert_contains(denied.trouble().await, "add `--ha`");
    assert!(denied.vm().running);
    denied.delete().await;
}

#[tokio::test(start_paused = true)]
async fn a_resource_is_put_back_unless_that_would_start_the_vm_and_anothers_is_left_alone() {
    let harness = harness(Release::V9, 3);
    let mut machine = joined(&harness, "a", json!({})).await;
    let sid = machine.claim().vmid.sid();
    let removal = format!("DELETE /cluster/ha/resources/{sid}");
    harness.admin(&removal, Value::Null).await;
    sleep(Duration::from_secs(15)).await;
    machine.settle().await;
    harness.admin(&removal, Value::Null).await;
    harness.admin(&format!("POST {}/status/stop", machine.path()), Value::Null).await;
    for (expected, next) in
        [(HaLimitation::Off, Some(json!({"sid": sid}))), (HaLimitation::EnrolledByHand, None)]
    {
        let before = writes(&harness.proxmox);
        sleep(Duration::from_secs(20)).await;
        let report = machine.pass().await;
        assert_eq!((report.progress, report.ha_status), (Progress::Settled, Some(Err(expected))));
        assert_eq!(writes(&harness.proxmox), before);
        if let Some(resource) = next {
            harness.admin("POST /cluster/ha/resources", resource).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_of_ours_stays_after_opting_out_or_a_destroy_by_hand() {
    for (release, by_hand) in RELEASES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let harness = harness(release, 3);
        let mut machine =
            joined(&harness, "a", json!({"placement": {"nodes": ["pve2", "pve3"]}})).await;
        if by_hand {
            harness.admin(&format!("POST {}/status/stop", machine.path()), Value::Null).await;
            sleep(Duration::from_secs(20)).await;
            harness.admin(&format!("DELETE {}?purge=1", machine.path()), Value::Null).await;
            machine.delete().await;
        } else {
            machine.object.spec.high_availability = None;
            machine.settle().await;
            assert!(machine.vm().running);
        }
        assert_eq!(ha_entries(&harness.proxmox).await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_administrators_node_rule_stays_and_is_named_where_it_overrules_the_spec() {
    let harness = harness(Release::V9, 3);
    let mut machine =
        joined(&harness, "a", json!({"placement": {"nodes": ["pve2", "pve3"]}})).await;
    let (own, sid) = (format!("capve-{}", machine.claim().uuid), machine.claim().vmid.sid());
    harness.admin(&format!("DELETE /cluster/ha/rules/{own}"), Value::Null).await;
    let rule =
        json!({"rule": "theirs", "type": "node-affinity", "nodes": "pve2", "resources": sid});
    harness.admin("POST /cluster/ha/rules", rule).await;
    machine.restart_in(&harness.successor());
    assert_eq!(
        machine.settle().await.ha_status,
        Some(Err(HaLimitation::Overruled("theirs".into())))
    );
    harness.admin("DELETE /cluster/ha/rules/theirs", Value::Null).await;
    sleep(Duration::from_secs(61)).await;
    assert_eq!(machine.settle().await.ha_status, Some(Ok(())));
}
