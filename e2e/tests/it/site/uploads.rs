//! Seeds take the cheapest way, and never overload the endpoint.

use std::sync::atomic::Ordering;

use capve_simulator::{Profile, Release, Timing};
use futures::future::join_all;
use serde_json::json;

use crate::support::{
    assert_contains,
    driver_harness::{DriverHarness, Machine, token},
    fault_injector::BALANCER,
    linked, proxmox, three_nodes,
};

/// The node that took each upload so far, and the node that it was for.
fn uploads(harness: &DriverHarness) -> Vec<(String, String)> {
    let requests = harness.proxmox.simulator.requests().into_iter();
    let uploads = requests.filter(|request| request.path.ends_with("/upload"));
    let ends = uploads.map(|upload| {
        assert_eq!(upload.status, 200, "{upload:?}");
        (upload.endpoint, upload.path.split('/').nth(2).unwrap().to_owned())
    });
    ends.collect()
}

fn way(through: &str, to: &str) -> (String, String) {
    (through.to_owned(), to.to_owned())
}

#[tokio::test(start_paused = true)]
async fn a_burst_over_many_nodes_loses_no_upload_and_reports_no_fault() {
    for reaches_only_endpoint in [false, true] {
        let profile = Profile { timing: Timing::benchmark(), ..Profile::cluster(Release::V9, 6) };
        let harness = DriverHarness::new(proxmox(profile));
        harness.injector.reaches_only_endpoint.store(reaches_only_endpoint, Ordering::Relaxed);
        let mut machines =
            Vec::from_iter((0..36).map(|n| harness.machine(&format!("m{n}"), linked())));
        let settle = async |machine: &mut Machine| {
            let is_settled = |report: &capve_driver::Report| {
                assert!(
                    !matches!(report.progress, capve_driver::Progress::Failed(_)),
                    "{report:?}"
                );
                report.progress == capve_driver::Progress::Settled
            };
            machine.until(is_settled).await;
        };
        join_all(machines.iter_mut().map(settle)).await;
        let uploads = uploads(&harness);
        assert_eq!(uploads.len(), 36);
        for (through, to) in uploads {
            assert_eq!(through, if reaches_only_endpoint { "pve1" } else { &to });
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_for_a_shared_storage_goes_to_the_endpoints_own_node() {
    let harness = DriverHarness::new(proxmox(Profile::shared_storage()));
    let mut machine = harness.machine("a", json!({"node": "pve3"}));
    machine.domain.site.seed_storage = Some("nfs".to_owned());
    harness.proxmox.change_role(|role| role.file_storage = "nfs".parse().unwrap()).unwrap();
    machine.settle().await;
    assert_eq!(uploads(&harness), [way("pve1", "pve1")]);
}

#[tokio::test(start_paused = true)]
async fn broken_ssh_between_nodes_matters_only_where_the_node_is_out_of_reach_and_is_then_named() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.proxmox.simulator.set_ssh_broken("pve2", true);
    harness.running("a", json!({"node": "pve2"})).await;
    let (node, storage) = ("pve2".parse().unwrap(), "local".parse().unwrap());
    harness.site().uploads.try_upload(&node, &storage).await.unwrap();

    let walled = DriverHarness::new(harness.proxmox.clone());
    walled.injector.reaches_only_endpoint.store(true, Ordering::Relaxed);
    walled.site().uploads.try_upload(&node, &storage).await.unwrap_err();
    let mut machine = walled.machine("b", json!({"node": "pve2"}));
    assert_contains(machine.trouble().await, "SSH between the nodes");

    harness.proxmox.simulator.set_ssh_broken("pve2", false);
    walled.site().uploads.try_upload(&node, &storage).await.unwrap();
    machine.settle().await;
    assert!(
        harness.proxmox.simulator.volumes().iter().all(|volume| !volume.contains("capve-check"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_nodes_renewed_certificate_is_learned_from_the_endpoint() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    harness.running("a", json!({"node": "pve2"})).await;
    harness.proxmox.simulator.renew_by_acme().unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(601)).await;
    harness.running("b", json!({"node": "pve2"})).await;
    assert_eq!(uploads(&harness), [way("pve2", "pve2"), way("pve2", "pve2")]);
}

#[tokio::test(start_paused = true)]
async fn behind_a_load_balancer_only_one_seed_is_passed_on() {
    let proxmox = proxmox(three_nodes());
    let harness = DriverHarness::through(&[BALANCER], token(&proxmox), proxmox);
    for index in 0..18 {
        harness
            .running(&format!("m{index}"), json!({"node": format!("pve{}", index / 6 + 1)}))
            .await;
    }
    let passed_on = uploads(&harness).into_iter().filter(|(through, to)| through != to);
    assert_eq!(passed_on.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_was_out_of_reach_is_soon_tried_again() {
    let harness = DriverHarness::new(proxmox(three_nodes()));
    for (name, is_walled) in [("a", true), ("b", false)] {
        harness.injector.reaches_only_endpoint.store(is_walled, Ordering::Relaxed);
        harness.running(name, json!({"node": "pve2"})).await;
        tokio::time::sleep(std::time::Duration::from_secs(61)).await;
    }
    assert_eq!(uploads(&harness), [way("pve1", "pve2"), way("pve2", "pve2")]);
}
