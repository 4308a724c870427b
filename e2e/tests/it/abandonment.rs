//! A dead node does not stall a deletion for ever, and its VM is not forgotten.

use capve_api::keys;
use serde_json::json;

use crate::support::{assert_contains, assert_nothing_left, fixture::Fixture};

fn on_pve2(address: &str) -> serde_json::Value {
    json!({"node": "pve2", "network": {"ipConfig": {"ip": address}}})
}

#[tokio::test]
async fn an_annotation_releases_a_machine_and_the_cluster_holds_its_address_until_the_vm_is_destroyed()
 {
    let fixture = Fixture::new("abandon").await;
    fixture.create_cluster().await;
    fixture.create_machine("a", on_pve2("192.0.2.5/24")).await;
    let old = fixture.until_running("a").await;
    fixture.proxmox.simulator.set_online("pve2", false);
    fixture.delete("machine/a").await;
    assert_contains(
        fixture.until_reason("pxm/a", "Ready", "ProxmoxUnreachable").await,
        keys::ABANDON,
    );

    fixture.kubectl(&format!("annotate pxm/a {}=true", keys::ABANDON)).await;
    fixture.until_gone("machine/a pxm/a").await;
    assert_contains(
        fixture.until_reason("pxc/c", "CleanedUp", "VMAbandoned").await,
        &format!("VM {}", old["status"]["vmID"]),
    );
    // Of the same name, so that it would match the old VM's stamp.
    fixture.create_machine("a", json!({"network": {"ipConfig": {"ip": "192.0.2.5/24"}}})).await;
    fixture.until_reason("pxm/a", "Ready", "AddressHeld").await;

    fixture.proxmox.simulator.set_online("pve2", true);
    let new = fixture.until_running("a").await;
    fixture.until_reason("pxc/c", "CleanedUp", "AsExpected").await;
    assert_ne!(new["spec"]["providerID"], old["spec"]["providerID"]);
    assert_eq!(
        fixture.proxmox.simulator.vms().iter().map(|vm| json!(vm.vmid)).collect::<Vec<_>>(),
        [new["status"]["vmID"].clone()]
    );
}

#[tokio::test]
async fn abandon_after_lets_machines_go_and_the_cluster_waits_and_still_checks_identity() {
    let fixture = Fixture::new("abandon-after").await;
    fixture.create_cluster_with(json!({"abandonAfter": "3s"}), json!({})).await;
    for (name, address) in [("a", "192.0.2.5/24"), ("b", "192.0.2.6/24")] {
        fixture.create_machine(name, on_pve2(address)).await;
        fixture.until_running(name).await;
    }
    // Paused, the controllers cannot see that b's VM becomes a stranger's before its node dies.
    fixture.patch("cluster/c", json!({"spec": {"paused": true}})).await;
    fixture.until_reason("pxm/b", "Paused", "Paused").await;
    let path = fixture.vm_path("b").await;
    fixture
        .proxmox
        .admin(
            &format!("PUT {path}/config"),
            json!({"smbios1": "uuid=99999999-1111-4222-8333-444455556666"}),
        )
        .await
        .unwrap();
    fixture.proxmox.simulator.set_online("pve2", false);
    fixture.patch("cluster/c", json!({"spec": {"paused": false}})).await;

    fixture.delete("cluster/c").await;
    fixture.until_gone("pxm/a pxm/b").await;
    fixture.until_reason("pxc/c", "Ready", "Deleting").await;
    assert_eq!(fixture.proxmox.simulator.vms().len(), 2);

    fixture.proxmox.simulator.set_online("pve2", true);
    fixture.until_gone("cluster/c pxc/c").await;
    assert!(
        matches!(&fixture.proxmox.simulator.vms()[..], [stranger] if stranger.running && stranger.config["name"] == "b")
    );
    for call in [format!("POST {path}/status/stop"), format!("DELETE {path}")] {
        fixture.proxmox.admin(&call, json!(null)).await.unwrap();
    }
    assert_nothing_left(&fixture.proxmox);
}
