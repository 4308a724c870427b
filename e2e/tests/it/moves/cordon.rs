//! A node that is closed to new VMs.

use capve_api::keys;
use capve_e2e::proxmox::TOKEN_ID;
use capve_simulator::{Profile, Release};
use serde_json::json;
use tokio::time::sleep;

use super::harness::{MINUTE, MoveHarness, Role, guest, machine, maintenance, on, verdict};
use crate::{
    faults::{
        machine_harness::{CLUSTER, MachineHarness},
        matrix::Harness,
    },
    support::{assert_contains, machine_spec, proxmox, three_nodes},
};

#[tokio::test(start_paused = true)]
async fn no_new_vm_of_either_kind_lands_on_a_cordoned_node_until_the_object_goes() {
    let harness = MoveHarness::start().await;
    harness.add("old", Role::Worker, on("pve1")).await;
    harness.cordon("pve1").await;
    harness.add("a b c d", Role::Worker, json!({})).await;
    harness.add_vm("v", json!({})).await;
    assert!(!harness.hosts("a b c d v").contains("pve1"));

    let object = harness.server.get(&maintenance("pve1"));
    assert_eq!(verdict(&object, "SafeToReboot"), "False GuestsRunning");
    assert_contains(&guest(&object, "old")["message"], "only cordoned");
    assert_eq!(harness.requested_migrations(), 0);

    harness.server.delete(&maintenance("pve1"));
    harness.add("e", Role::Worker, json!({})).await;
    assert_eq!(harness.nodes("old e"), "pve1 pve1");
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_names_a_cordoned_node_waits_and_says_for_what() {
    let harness = MoveHarness::start().await;
    harness.cordon("pve2").await;
    harness.begin("a", Role::Worker, on("pve2"));
    assert_contains(
        harness.until_reason(&machine("a"), "Ready", "Unschedulable").await,
        "cordoned",
    );
    // The next manager knows of the cordon before it places anything.
    harness.injector().crash();
    sleep(5 * MINUTE).await;
    assert_eq!(harness.proxmox.simulator.vms(), []);
    harness.server.delete(&maintenance("pve2"));
    harness.join("a").await;
}

#[tokio::test(start_paused = true)]
async fn a_node_in_ha_maintenance_is_closed_alike() {
    let harness = MoveHarness::start().await;
    harness.proxmox.simulator.set_maintenance("pve1", true);
    sleep(MINUTE).await;
    harness.add("a b c", Role::Worker, json!({})).await;
    assert!(!harness.hosts("a b c").contains("pve1"));
}

#[tokio::test(start_paused = true)]
async fn a_cordoned_failure_domain_is_offered_to_no_control_plane() {
    let per_node = json!({"failureDomainPerNode": true});
    let harness = MoveHarness::with_cluster(three_nodes(), per_node).await;
    harness.cordon("pve3").await;
    let is_offered = |offered: bool| {
        harness.until_object(CLUSTER, move |cluster| {
            cluster["status"]["failureDomains"][2]["controlPlane"] == offered
        })
    };
    is_offered(false).await;
    harness.server.delete(&maintenance("pve3"));
    is_offered(true).await;
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_node_is_refused_with_the_right_names_and_the_case_does_not_matter() {
    let harness = MoveHarness::start().await;
    harness.create(&maintenance("typo"), "ProxmoxNodeMaintenance", on("pve01"));
    let message = harness.until_reason(&maintenance("typo"), "Cordoned", "SiteUnknown").await;
    assert_contains(message, "simulated with pve1, pve2, pve3");
    assert_eq!(
        verdict(&harness.server.get(&maintenance("typo")), "SafeToReboot"),
        "Unknown SiteUnknown"
    );

    harness.cordon("PVE1").await;
    harness.add("a", Role::Worker, json!({})).await;
    assert_ne!(harness.nodes("a"), "pve1");
}

#[tokio::test(start_paused = true)]
async fn of_two_sites_with_such_a_node_only_the_one_that_is_named_is_drained() {
    let east = proxmox(Profile { name: "east".into(), ..Profile::cluster(Release::V8, 3) });
    let mut harness = MachineHarness::beside(three_nodes(), Some(&east));
    let server = json!({"endpoint": "https://pve1.east.invalid", "secretRef": {"name": "east"}});
    harness.cluster_spec["failureDomains"] =
        json!([{"name": "west"}, {"name": "east", "serverRef": server}]);
    harness.machine_spec = machine_spec(&harness.proxmox, on("pve2"));
    let token = [(keys::TOKEN_ID, TOKEN_ID), (keys::TOKEN_SECRET, &east.token_secret)];
    harness.add_secret("secrets/east", &token);
    harness.add_cluster().await;
    let harness = MoveHarness(harness);
    harness.add("a", Role::Worker, json!({"failureDomain": "west"})).await;

    harness.begin_drain("pve2", json!({}));
    harness.until_reason(&maintenance("pve2"), "Cordoned", "SiteAmbiguous").await;
    harness.server.patch(&maintenance("pve2"), json!({"spec": {"site": "east"}}));
    harness.until_true(&maintenance("pve2"), "SafeToReboot").await;
    harness.add("b", Role::Worker, json!({"failureDomain": "west"})).await;
    assert_eq!(harness.nodes("a b"), "pve2 pve2");
}
