//! A search that could not see everything proves nothing, and one that goes on costs little.

use capve_api::keys;
use capve_e2e::proxmox::TOKEN_ID;
use capve_simulator::VmSummary;
use serde_json::json;
use tokio::time::sleep;

use super::{MINUTE, answer_existing_vm, lose};
use crate::{
    faults::{machine_harness::MachineHarness, matrix::Harness},
    support::{assert_contains, count_writes},
    vms::vm_harness::{VmHarness, both_sites},
};

const VM: &str = "proxmoxvms/a";

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_applied_anew_while_its_site_is_down_gets_no_twin() {
    let harness = VmHarness::new();
    assert_eq!(harness.make("a", both_sites()).await["site"], "west");
    lose(&harness.server, VM);
    harness.west.simulator.set_online("pve1", false);
    sleep(MINUTE).await;
    harness.add("a", both_sites());
    assert_contains(harness.until_reason("a", "Ready", "ProxmoxUnreachable").await, "Site west");
    sleep(10 * MINUTE).await;
    harness.west.simulator.set_online("pve1", true);
    harness.until_reason("a", "Ready", "VMOwnedByAnother").await;
    answer_existing_vm(&harness.server, VM, "take-over");
    harness.settled("a").await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_on_a_dead_node_gets_no_twin_and_holds_up_no_other() {
    for range in [None, Some("300-310")] {
        let harness = VmHarness::of_nodes(3);
        let add = |fields| {
            harness.add("a", fields);
            harness.patch("a", json!({"metadata": {"annotations": {keys::VMID_RANGE: range}}}));
        };
        add(json!({"node": "pve2"}));
        harness.settled("a").await;
        lose(&harness.server, VM);
        harness.west.simulator.set_online("pve2", false);
        // Proxmox forgets the names of a dead node's VMs.
        sleep(20 * MINUTE).await;
        add(json!({}));
        assert_contains(harness.until_reason("a", "Ready", "ProxmoxUnreachable").await, "on pve2");
        assert_ne!(harness.make("b", json!({})).await["node"], "pve2");
        assert_eq!(count_writes(&harness.west, "/qemu"), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn one_search_serves_all_machines_whose_vms_are_missing_and_backs_off() {
    let harness = MachineHarness::new();
    for vmid in 100..200 {
        let config = [("name".to_owned(), format!("other-{vmid}"))].into();
        harness.proxmox.simulator.add_vm(VmSummary {
            vmid,
            node: "pve3".into(),
            running: false,
            config,
        });
    }
    harness.add_cluster().await;
    sleep(MINUTE).await;
    for index in 0..15 {
        let provider_id = format!("proxmox://{index:08}-1111-4222-8333-444455556666");
        harness.add_named(
            &format!("m{index}"),
            json!({}),
            json!({"spec": {"providerID": provider_id}}),
        );
        sleep(MINUTE / 30).await;
    }
    sleep(20 * MINUTE).await;
    harness.until_reason("proxmoxmachines/m14", "Ready", "VMMissing").await;
    let requests = harness.proxmox.simulator.requests();
    let reads = requests.iter().filter(|it| it.user == TOKEN_ID && it.path.ends_with("/config"));
    assert_eq!(reads.count(), 200, "one search, and one sweep for orphans");
}

#[tokio::test(start_paused = true)]
async fn vms_whose_vmid_regex_matches_nothing_say_so() {
    let harness = VmHarness::new();
    for name in (0..10).map(|index| format!("a{index}")) {
        harness.add(&name, both_sites());
        harness.patch(&name, json!({"metadata": {"annotations": {keys::VMID_REGEX: name}}}));
    }
    // This simulated hour would take days if every number were tried.
    sleep(60 * MINUTE).await;
    assert_contains(harness.until_reason("a9", "Ready", "Unschedulable").await, "matches a9");
}
