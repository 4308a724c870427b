//! Moves in the fault matrix.

use capve_simulator::Release;
use serde_json::json;
use tokio::time::sleep;

use super::{
    ha,
    harness::{MINUTE, MoveHarness, Role, maintenance, merged, on},
};
use crate::faults::{machine_harness::CLUSTER, matrix::break_every_write_in};

/// Starts a new manager, so that no answer from before the VMs were made can come again as stale.
async fn restart(harness: &MoveHarness) {
    harness.deployment.injector().crash();
    sleep(MINUTE).await;
}

async fn drain_once(harness: &mut MoveHarness) {
    harness.begin_drain("pve2", json!({}));
    // A token for one pool cannot know what else runs there.
    match harness.proxmox.pool {
        Some(_) => drop(
            harness.until_reason(&maintenance("pve2"), "SafeToReboot", "PermissionDenied").await,
        ),
        None => harness.until_true(&maintenance("pve2"), "SafeToReboot").await,
    }
    assert_ne!(harness.nodes("a"), "pve2");
    assert_eq!(harness.migrations().len(), 1);
}

#[test]
fn a_drain_migrates_a_vm_and_its_local_disk_once() {
    let prepare = async |harness: &mut MoveHarness| {
        *harness = MoveHarness::start().await;
        harness.add("a", Role::Worker, on("pve2")).await;
        restart(harness).await;
    };
    break_every_write_in(prepare, drain_once);
}

#[test]
fn a_drain_takes_an_enrolled_vm_past_its_own_node_rule() {
    let prepare = async |harness: &mut MoveHarness| {
        *harness = ha::harness(Release::V9, 3).await;
        harness.add("a", Role::Worker, merged(on("pve2"), ha::enrolled("local-lvm"))).await;
        restart(harness).await;
    };
    break_every_write_in(prepare, drain_once);
}

#[test]
fn a_rebalance_makes_its_one_move() {
    let prepare = async |harness: &mut MoveHarness| {
        *harness = MoveHarness::start().await;
        harness.add("a b", Role::ControlPlane, on("pve2")).await;
        restart(harness).await;
    };
    break_every_write_in(prepare, async |harness| {
        harness.rebalance(json!({})).await;
        assert_eq!((harness.hosts("a b").len(), harness.migrations().len()), (2, 1));
    });
}

#[test]
fn a_vm_that_cannot_start_is_made_again_on_another_node_and_leaves_nothing() {
    let prepare = async |harness: &mut MoveHarness| {
        *harness = MoveHarness::start().await;
        harness.proxmox.simulator.set_kvm_broken("pve1", true);
        harness.begin("a", Role::Worker, json!({}));
        harness.until_sent("/start").await;
    };
    break_every_write_in(prepare, async |harness| {
        harness.join("a").await;
        assert_eq!(harness.proxmox.simulator.vms().len(), 1);
        let is_blamed = || harness.server.get(CLUSTER).to_string().contains("NodeFailing");
        sleep(2 * MINUTE).await;
        harness.until("the node to be tried again", || !is_blamed()).await;
    });
}
