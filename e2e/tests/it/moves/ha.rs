//! Moves of VMs that are under the HA manager, and the rule that keeps a control plane apart.

use capve_simulator::Release;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::harness::{
    MINUTE, MoveHarness, Role, machine, maintenance, merged, on, shared_storage, verdict,
};
use crate::{
    faults::matrix::Harness,
    support::{assert_contains, ha_entries},
};

pub async fn harness(release: Release, nodes: usize) -> MoveHarness {
    let harness = MoveHarness::on(shared_storage(release, nodes)).await;
    harness.proxmox.allow_ha().unwrap();
    harness
}

pub fn enrolled(storage: &str) -> Value {
    json!({"storage": storage, "highAvailability": {"enabled": true}})
}

async fn has_spread_rule(harness: &MoveHarness) -> bool {
    ha_entries(&harness.proxmox).await.iter().any(|entry| entry.starts_with("capve-spread-"))
}

#[tokio::test(start_paused = true)]
async fn an_enrolled_vm_leaves_through_the_ha_manager_and_is_not_brought_back() {
    for release in [Release::V8, Release::V9] {
        for storage in ["ceph", "local-lvm"] {
            let harness = harness(release, 3).await;
            harness.add("a", Role::Worker, merged(on("pve2"), enrolled(storage))).await;
            let object = harness.drain("pve2").await;
            assert_eq!(verdict(&object, "SafeToReboot"), "True AsExpected", "{object}");
            assert!(harness.proxmox.simulator.tasks().iter().any(|task| task.kind == "hamigrate"));
            harness.server.delete(&maintenance("pve2"));
            harness.audit().await;
            assert_eq!(harness.migrations().len(), 1, "{release:?} {storage}");
            let entries = ha_entries(&harness.proxmox).await;
            assert!(entries.iter().all(|entry| !entry.contains("pve2")), "{entries:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_spare_node_a_failover_keeps_a_control_plane_apart() {
    let harness = harness(Release::V9, 4).await;
    harness.add("a b c", Role::ControlPlane, enrolled("ceph")).await;
    sleep(2 * MINUTE).await;
    assert!(has_spread_rule(&harness).await);
    assert_eq!(verdict(&harness.server.get(&machine("a")), "HighlyAvailable"), "True AsExpected");
    // Without the rule, the HA manager would choose the node with the fewest resources.
    let spare =
        ["pve2", "pve3", "pve4"].into_iter().find(|it| !harness.hosts("a b c").contains(*it));
    harness.add("w x", Role::Worker, merged(on(spare.unwrap()), enrolled("ceph"))).await;

    harness.proxmox.simulator.cut_power(&harness.nodes("b")).await;
    sleep(5 * MINUTE).await;
    assert_eq!(harness.nodes("b"), spare.unwrap());
    // No node is spare now, and the next failover must still find a place.
    assert!(harness.vm("b").running && !has_spread_rule(&harness).await);
}

#[tokio::test(start_paused = true)]
async fn where_no_rule_can_keep_a_control_plane_apart_it_says_so_and_fails_over() {
    for (release, nodes, why) in [(Release::V9, 3, "no node is spare"), (Release::V8, 4, "8.4")] {
        let harness = harness(release, nodes).await;
        harness.add("a b c", Role::ControlPlane, enrolled("ceph")).await;
        for name in ["a", "b", "c"] {
            let message =
                harness.until_reason(&machine(name), "HighlyAvailable", "NotKeptApart").await;
            assert_contains(message, why);
        }
        harness.proxmox.simulator.cut_power(&harness.nodes("b")).await;
        sleep(5 * MINUTE).await;
        assert!(harness.vm("b").running);
    }
}

#[tokio::test(start_paused = true)]
async fn the_rule_blocks_no_rollout_and_no_drain_and_goes_with_the_control_plane() {
    let harness = harness(Release::V9, 4).await;
    harness.add("a b c d", Role::ControlPlane, enrolled("ceph")).await;
    harness.server.delete(&machine("a"));
    harness.until_gone(&machine("a")).await;
    sleep(2 * MINUTE).await;
    assert!(has_spread_rule(&harness).await);

    for node in ["pve2", "pve3"] {
        assert_eq!(verdict(&harness.drain(node).await, "SafeToReboot"), "True AsExpected");
    }
    assert_eq!(harness.hosts("b c d").len(), 2);
    for node in ["pve2", "pve3"] {
        harness.server.delete(&maintenance(node));
    }
    assert_eq!(verdict(&harness.rebalance(json!({})).await, "Balanced"), "True AsExpected");
    harness.audit().await;
    assert!(harness.hosts("b c d").len() == 3 && has_spread_rule(&harness).await);

    for name in ["b", "c", "d"] {
        harness.server.delete(&machine(name));
        harness.until_gone(&machine(name)).await;
    }
    assert_eq!(ha_entries(&harness.proxmox).await, [""; 0]);
}
