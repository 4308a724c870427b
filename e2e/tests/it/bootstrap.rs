//! A bootstrap that fails or takes too long, with modelled guests.

use capve_e2e::proxmox::Proxmox;
use capve_simulator::Effect;
use serde_json::json;

use crate::support::{
    CLOUD_CONFIG, assert_contains, disks_and_seeds,
    fixture::{Fixture, condition},
    inject, labs, three_nodes,
};

/// It has no join configuration.
const DOOMED: &str = "#cloud-config\nruncmd: [kubeadm join]\n";

#[tokio::test]
async fn a_failure_shows_where_the_token_may_read_it_and_as_overdue_where_not() {
    let (lab, _) = labs::shared().await;
    let fixture = Fixture::on(
        &lab.shell,
        "bootstrap",
        Proxmox::new(three_nodes(), lab.guests.clone()).unwrap(),
    )
    .await;
    fixture.create_cluster().await;
    fixture.boot("doomed", json!({}), DOOMED).await;
    fixture.boot("fine", json!({}), CLOUD_CONFIG).await;
    let says = |part: &'static str| {
        move |found: &_| condition(found, "Bootstrapped")["message"].to_string().contains(part)
    };
    let overdue = fixture.until("pxm/doomed", says("with VM.GuestAgent.FileRead")).await;
    assert_eq!(condition(&overdue, "Bootstrapped")["reason"], "BootstrapOverdue");
    assert!(fixture.proxmox.simulator.requests().iter().all(|request| request.status != 403));

    fixture.proxmox.allow_file_reads().unwrap();
    assert_contains(
        fixture.until_reason("pxm/doomed", "Bootstrapped", "BootstrapFailed").await,
        "failed in scripts-user",
    );
    fixture.until_running("doomed").await;
    fixture.until("pxm/fine", says("cloud-init has finished, but no Node")).await;

    fixture.pretend_joined("fine").await;
    fixture.until_reason("pxm/fine", "Bootstrapped", "AsExpected").await;
    fixture.until_event("SeedRemoved").await;
    fixture.until_reason("pxm/fine", "Reconciled", "AsExpected").await;
    assert_eq!(
        disks_and_seeds(&fixture.proxmox).iter().filter(|volume| volume.contains("seed")).count(),
        1
    );
}

#[tokio::test]
async fn a_failure_after_the_kubelet_has_registered_is_an_event() {
    let (lab, _) = labs::shared().await;
    let proxmox = Proxmox::new(three_nodes(), lab.guests.clone()).unwrap();
    proxmox.allow_file_reads().unwrap();
    inject(&proxmox, "/file-read", u32::MAX, Effect::Drop);
    let fixture = Fixture::on(&lab.shell, "late-failure", proxmox).await;
    fixture.create_cluster().await;
    fixture.boot("a", json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}}), DOOMED).await;
    fixture.until_running("a").await;
    fixture.pretend_joined("a").await;
    fixture.until_reason("pxm/a", "Bootstrapped", "AsExpected").await;

    fixture.proxmox.simulator.clear_faults();
    assert_contains(fixture.until_event("BootstrapFailed").await, "failed in scripts-user");
}
