//! Each mistake is named in a condition, and the same manager goes on once it is corrected.

use capve_e2e::{proxmox::lab_setup, pveum::paste};
use serde_json::json;

use crate::support::{
    assert_contains, assert_nothing_left,
    fixture::{Fixture, condition},
    proxmox, three_nodes,
};

#[tokio::test]
async fn a_wrong_ca_and_then_a_wrong_token() {
    let fixture = Fixture::new("wrong-credentials").await;
    let wrong =
        json!({"ca.crt": proxmox(three_nodes()).simulator.ca_pem(), "PROXMOX_SECRET": "mistyped"});
    fixture.create_cluster_with(json!({}), wrong).await;
    fixture.create_machine("a", json!({})).await;
    let message = fixture.until_reason("pxc/c", "Ready", "CertificateNotTrusted").await;
    assert_contains(
        message,
        &format!(
            "not signed by the given CA; its SHA-256 fingerprint is {}",
            fixture.proxmox.simulator.fingerprint()
        ),
    );
    assert!(fixture.proxmox.simulator.requests().is_empty());

    fixture
        .patch(
            "secret/credentials",
            json!({"stringData": {"ca.crt": fixture.proxmox.simulator.ca_pem()}}),
        )
        .await;
    assert_contains(
        fixture.until_reason("pxc/c", "Ready", "AuthenticationFailed").await,
        "check the token",
    );
    fixture.until_reason("pxm/a", "Ready", "WaitingForClusterInfrastructure").await;

    fixture.patch("secret/credentials", json!({"stringData": fixture.credentials()})).await;
    fixture.until_running("a").await;
}

#[tokio::test]
async fn a_wrong_checksum() {
    let fixture = Fixture::new("wrong-checksum").await;
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({"image": {"checksum": "0".repeat(64)}})).await;
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "ImageChecksumMismatch").await,
        &fixture.proxmox.image_checksum(),
    );
    assert_nothing_left(&fixture.proxmox);
    fixture
        .patch("pxm/a", json!({"spec": {"image": {"checksum": fixture.proxmox.image_checksum()}}}))
        .await;
    fixture.until_running("a").await;
}

#[tokio::test]
async fn a_wrong_storage_in_the_spec_and_then_in_proxmox() {
    let fixture = Fixture::new("wrong-storage").await;
    fixture.proxmox.admin("PUT /storage/local", json!({"content": "iso"})).await.unwrap();
    fixture.create_cluster_with(json!({"diskStorage": "local-lmv"}), json!({})).await;
    fixture.create_machine("a", json!({})).await;
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "StorageUnavailable").await,
        "[pve1, pve2, pve3] has no storage local-lmv",
    );
    fixture.until_reason("pxc/c", "Schedulable", "StorageUnavailable").await;

    fixture.patch("pxc/c", json!({"spec": {"diskStorage": "local-lvm"}})).await;
    fixture
        .until("pxm/a", |found| {
            condition(found, "Ready")["message"].to_string().contains("content type import")
        })
        .await;
    assert_nothing_left(&fixture.proxmox);
    fixture.proxmox.admin("PUT /storage/local", json!({"content": "iso,import"})).await.unwrap();
    fixture.until_running("a").await;
    fixture.until_reason("pxc/c", "Schedulable", "AsExpected").await;
}

#[tokio::test]
async fn a_wrong_bridge_corrected_in_the_spec_or_in_proxmox() {
    let fixture = Fixture::new("wrong-bridge").await;
    fixture.create_cluster().await;
    for name in ["a", "b"] {
        fixture
            .create_machine(name, json!({"hardware": {"networkDevice": {"bridge": "vmbr7"}}}))
            .await;
        assert_contains(
            fixture.until_reason(&format!("pxm/{name}"), "Ready", "BridgeUnavailable").await,
            "has no bridge vmbr7",
        );
    }
    assert_nothing_left(&fixture.proxmox);
    fixture
        .patch("pxm/a", json!({"spec": {"hardware": {"networkDevice": {"bridge": "vmbr0"}}}}))
        .await;
    fixture.until_running("a").await;
    assert_contains(
        fixture.until_reason("pxc/c", "BridgesAvailable", "BridgeUnavailable").await,
        "--bridge vmbr7",
    );
    let mut setup = lab_setup(&three_nodes()).unwrap();
    setup.bridges.push("vmbr7".parse().unwrap());
    paste(&fixture.proxmox.simulator, &setup.to_string()).unwrap();
    fixture.proxmox.simulator.set_bridges("pve2", &["vmbr0", "vmbr7"]);
    assert_eq!(fixture.until_running("b").await["status"]["node"], "pve2");
}

#[tokio::test]
async fn a_secret_in_another_namespace_that_does_not_list_this_one() {
    let (fixture, home) = (Fixture::new("borrower").await, Fixture::new("lender").await);
    home.shell
        .apply(&[home.object(
            "v1",
            "Secret",
            "shared",
            json!({"stringData": fixture.credentials()}),
        )])
        .await
        .unwrap();
    fixture
        .create_cluster_with(
            json!({"serverRef": {"secretRef": {"name": "shared", "namespace": "lender"}}}),
            json!({}),
        )
        .await;
    assert_contains(
        fixture.until_reason("pxc/c", "Ready", "InvalidCredentials").await,
        "allowed-namespaces does not list borrower",
    );
    assert!(fixture.proxmox.simulator.requests().is_empty());
    home.kubectl(
        "annotate secret/shared infrastructure.cluster.x-k8s.io/allowed-namespaces=borrower",
    )
    .await;
    fixture.until_reason("pxc/c", "Ready", "Connected").await;

    // Naming another Secret lets go of this one.
    home.until("secret/shared", |secret| secret["metadata"]["finalizers"].is_array()).await;
    fixture.patch("pxc/c", json!({"spec": {"serverRef": {"secretRef": {"name": "credentials", "namespace": null}}}})).await;
    home.until("secret/shared", |secret| secret["metadata"]["finalizers"].is_null()).await;
}

#[tokio::test]
async fn a_bad_scheduler_annotation() {
    let fixture = Fixture::new("wrong-annotation").await;
    fixture.create_cluster().await;
    let mut objects = fixture.machine("a", json!({}));
    objects[0]["metadata"]["annotations"] = json!({"vmid.qemu-scheduler/range": "150-100", "vmid.qemu-scheduler/regex": "7$", "node.qemu-scheduler/regex": "3"});
    fixture.shell.apply(&objects).await.unwrap();
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "InvalidSpec").await,
        "vmid.qemu-scheduler/range",
    );
    fixture.kubectl("annotate pxm/a --overwrite vmid.qemu-scheduler/range=100-150").await;
    let status = &fixture.until_running("a").await["status"];
    assert_eq!((&status["node"], &status["vmID"]), (&json!("pve3"), &json!(107)));
}
