//! The administrator's HA groups and rules, in the forms that would undo a spread or be refused.

use std::time::Duration;

use capve_simulator::Release;
use capve_vm::HaLimitation;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    affinity::rule,
    ha::{harness, joined},
    placement::nodes,
};
use crate::support::{driver_harness::DriverHarness, merge};

/// A site on 9 with the rule `theirs`, which has `members` VMs of the administrator's.
async fn with_rule(members: u32, mut rule: Value) -> DriverHarness {
    let harness = harness(Release::V9, 3);
    let sids = Vec::from_iter((100..100 + members).map(|vmid| (vmid, format!("vm:{vmid}"))));
    for (vmid, sid) in &sids {
        harness.admin("POST /nodes/pve1/qemu", json!({"vmid": vmid, "memory": 16})).await;
        harness.admin("POST /cluster/ha/resources", json!({"sid": sid, "state": "stopped"})).await;
    }
    let resources = Vec::from_iter(sids.into_iter().map(|(_, sid)| sid)).join(",");
    merge(&mut rule, json!({"rule": "theirs", "resources": resources}));
    harness.admin("POST /cluster/ha/rules", rule).await;
    harness
}

fn in_group() -> Value {
    json!({"highAvailability": {"group": "theirs"}})
}

#[tokio::test(start_paused = true)]
async fn on_9_priorities_do_not_gather_machines_and_what_they_rule_out_is_reported() {
    let harness =
        with_rule(1, json!({"type": "node-affinity", "nodes": "pve1:2,pve2:1,pve3:1"})).await;
    let mut spec = rule("antiAffinity", true);
    merge(&mut spec, in_group());
    let mut machines =
        join_all(["a", "b", "c"].map(|name| joined(&harness, name, spec.clone()))).await;
    sleep(Duration::from_secs(300)).await;
    assert_eq!(nodes(&machines), ["pve1", "pve2", "pve3"]);
    let limitation = HaLimitation::Prioritized("theirs".into());
    assert_eq!(machines[2].settle().await.ha_status, Some(Err(limitation)));
    let resources = harness.proxmox.admin("GET /cluster/ha/resources", Value::Null).await.unwrap();
    let unbalanced = resources.as_array().unwrap().iter().filter(|it| it["auto-rebalance"] == 0);
    assert_eq!(unbalanced.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn on_8_machines_start_where_a_group_would_move_them() {
    for (nofailback, expected) in [(0, ["pve2", "pve2"]), (1, ["pve2", "pve3"])] {
        let harness = harness(Release::V8, 3);
        let group = json!({"group": "theirs", "nodes": "pve2:2,pve3:1", "nofailback": nofailback});
        harness.admin("POST /cluster/ha/groups", group).await;
        let machines = join_all(["a", "b"].map(|name| joined(&harness, name, in_group()))).await;
        sleep(Duration::from_secs(300)).await;
        assert_eq!(nodes(&machines), expected);
        assert!(harness.proxmox.simulator.tasks().iter().all(|task| task.kind != "qmigrate"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_negative_node_rule_lists_the_nodes_to_avoid() {
    let rule = json!({"type": "node-affinity", "affinity": "negative", "nodes": "pve2,pve3"});
    let harness = with_rule(1, rule).await;
    let machines =
        join_all(["a", "b"].map(|name| harness.running(name, super::ha::with_ha(in_group()))))
            .await;
    assert_eq!(nodes(&machines), ["pve1", "pve1"]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_is_disabled_is_reported() {
    let harness =
        with_rule(1, json!({"type": "node-affinity", "nodes": "pve2,pve3", "disable": 1})).await;
    let limitation = HaLimitation::NotInForce("theirs".into());
    assert_eq!(
        joined(&harness, "a", in_group()).await.settle().await.ha_status,
        Some(Err(limitation))
    );
}

#[tokio::test(start_paused = true)]
async fn machines_with_node_rules_of_their_own_are_enrolled_and_told_that_they_are_not_together() {
    let harness = with_rule(2, json!({"type": "resource-affinity", "affinity": "positive"})).await;
    let spec = json!({"highAvailability": {"rules": ["theirs"]}, "placement": {"nodes": ["pve1", "pve2"]}});
    for name in ["a", "b"] {
        let report = joined(&harness, name, spec.clone()).await.settle().await;
        assert_eq!(report.ha_status, Some(Err(HaLimitation::NotTogether("theirs".into()))));
    }
}
