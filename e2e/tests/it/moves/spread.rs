//! VMs that are in a wrong place, and their rebalance.

use serde_json::json;
use tokio::time::sleep;

use super::harness::{
    MINUTE, MoveHarness, REBALANCE, Role, guest, machine, merged, on, owner_of, verdict,
};
use crate::{faults::matrix::Harness, site::affinity::rule, support::assert_contains};

const METRIC: &str = r#"capve_misplaced_vms{namespace="ns",cluster="c"}"#;

#[tokio::test(start_paused = true)]
async fn a_control_plane_that_someone_stacks_says_so_and_is_spread_only_on_request() {
    let harness = MoveHarness::start().await;
    harness.add("a b c", Role::ControlPlane, json!({})).await;
    harness.until_true(&machine("a"), "WellPlaced").await;
    harness.migrate_by_hand("a", &harness.nodes("b")).await;
    for name in ["a", "b"] {
        harness.until_reason(&machine(name), "WellPlaced", "ControlPlaneStacked").await;
    }
    sleep(20 * MINUTE).await;
    assert_contains(harness.deployment.scrape(), &format!("{METRIC} 2"));
    assert_eq!(harness.requested_migrations(), 0);

    assert_eq!(verdict(&harness.rebalance(json!({})).await, "Balanced"), "True AsExpected");
    assert_eq!((harness.hosts("a b c").len(), harness.requested_migrations()), (3, 1));
    harness.audit().await;
    assert_eq!(verdict(&harness.server.get(&machine("b")), "WellPlaced"), "True AsExpected");
    assert!(!harness.deployment.scrape().contains(&format!("{METRIC} 2")));
}

#[tokio::test(start_paused = true)]
async fn a_required_rule_that_is_broken_by_hand_is_reported_and_mended() {
    let harness = MoveHarness::start().await;
    harness.add("a", Role::Worker, merged(on("pve1"), rule("antiAffinity", true))).await;
    harness.add_vm("v", merged(on("pve2"), rule("antiAffinity", true))).await;
    harness.migrate_by_hand("v", "pve1").await;
    for name in ["proxmoxmachines/a", "proxmoxvms/v"] {
        let message = harness.until_reason(name, "WellPlaced", "RuleBroken").await;
        assert_contains(message, "anti-affinity group db");
    }
    harness.rebalance(json!({})).await;
    assert_eq!((harness.hosts("a v").len(), harness.requested_migrations()), (2, 1));
    harness.until_true("proxmoxvms/v", "WellPlaced").await;
}

#[tokio::test(start_paused = true)]
async fn a_rebalance_makes_the_fewest_moves_that_its_dry_run_shows_and_then_no_more() {
    let harness = MoveHarness::start().await;
    harness.add("a b c d e f", Role::Worker, json!({})).await;
    harness.drain("pve2").await;
    assert_eq!(harness.rebalance(json!({})).await["status"]["remaining"], 0, "pve2 is cordoned");
    harness.server.delete("proxmoxnodemaintenances/pve2");

    let planned = harness.rebalance(json!({"dryRun": true})).await;
    assert_eq!((&planned["status"]["remaining"], harness.requested_migrations()), (&json!(2), 2));
    harness.create(REBALANCE, "ProxmoxRebalance", json!({}));
    harness.until_true(REBALANCE, "Balanced").await;
    for guest in planned["status"]["guests"].as_array().unwrap() {
        assert_eq!(guest["target"], harness.nodes(owner_of(guest).unwrap()));
    }
    assert_eq!(harness.requested_migrations(), 4);

    // An object that has done its work, as one in Git would stay, moves nothing more.
    let target = if harness.nodes("a") == "pve1" { "pve3" } else { "pve1" };
    harness.migrate_by_hand("a", target).await;
    harness.audit().await;
    assert_eq!(harness.requested_migrations(), 4);
    harness.server.patch(REBALANCE, json!({"spec": {"attempt": 1}}));
    harness.until_ended(REBALANCE, "Balanced").await;
    assert_eq!(harness.requested_migrations(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_rebalance_moves_the_vm_that_can_and_names_what_it_cannot_mend() {
    let harness = MoveHarness::start().await;
    harness.add("a b c", Role::ControlPlane, on("pve2")).await;
    for name in ["a", "c"] {
        harness.proxmox.simulator.add_snapshot(harness.vm(name).vmid, "before");
    }
    let object = harness.rebalance(json!({})).await;
    assert_eq!(verdict(&object, "Balanced"), "False MigrationBlocked");
    assert_contains(&guest(&object, "a")["message"], "snapshot before");
    assert_eq!((harness.nodes("a c"), harness.requested_migrations()), ("pve2 pve2".into(), 1));
}
