//! What becomes of images and their bases once no machine names them, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_simulator::Profile;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::machine_harness::{CLUSTER, MACHINE, MachineHarness};
use crate::support::{bases_and_vms, fixture::GROUP, linked, merge};

const RETENTION: Duration = Duration::from_secs(300);

/// With a machine that is a linked clone on `storage`.
pub async fn with_a_clone(harness: &mut MachineHarness, storage: &str) {
    harness.cluster_spec["imageRetention"] = json!("5m");
    merge(&mut harness.machine_spec, linked());
    harness.machine_spec["storage"] = json!(storage);
    harness.add_cluster().await;
    harness.add_machine();
    harness.bring_up().await;
    harness.until("the image to be noted", || ledger(harness).is_string()).await;
}

fn ledger(harness: &MachineHarness) -> Value {
    harness.server.get(CLUSTER)["metadata"]["annotations"][keys::IMAGES].take()
}

/// How many bases and files there are.
fn cached(harness: &MachineHarness) -> [usize; 2] {
    let files = harness
        .proxmox
        .simulator
        .volumes()
        .into_iter()
        .filter(|volume| volume.contains(":import/"));
    [bases_and_vms(&harness.proxmox).0.len(), files.count()]
}

pub async fn until_collected(harness: &MachineHarness) {
    harness.until("the ledger to be empty", || ledger(harness) == "{}").await;
    assert_eq!(cached(harness), [0, 0]);
}

async fn delete_the_machine(harness: &MachineHarness) {
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
}

#[tokio::test(start_paused = true)]
async fn an_image_stays_while_a_machine_names_it_and_for_the_retention_whatever_restarts() {
    let mut harness = MachineHarness::new();
    with_a_clone(&mut harness, "local-lvm").await;
    sleep(3 * RETENTION).await;
    delete_the_machine(&harness).await;
    sleep(RETENTION - Duration::from_secs(10)).await;
    assert_eq!(cached(&harness), [1, 1]);
    harness.deployment.injector().crash();
    sleep(Duration::from_secs(150)).await;
    assert_eq!(cached(&harness), [0, 0]);
    until_collected(&harness).await;
}

#[tokio::test(start_paused = true)]
async fn an_image_that_only_a_vm_with_a_copied_disk_has_used_is_collected() {
    let mut harness = MachineHarness::new();
    harness.cluster_spec["imageRetention"] = json!("5m");
    harness.add_cluster().await;
    let site = json!({"name": "a", "serverRef": harness.cluster_spec["serverRef"]});
    let spec = json!({"sites": [site], "image": harness.machine_spec["image"]});
    let object =
        json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "spec": spec});
    harness.server.create("proxmoxvms/v", object);
    sleep(3 * RETENTION).await;
    assert_eq!(cached(&harness), [0, 1]);
    harness.server.delete("proxmoxvms/v");
    until_collected(&harness).await;
}

#[tokio::test(start_paused = true)]
async fn a_base_stays_while_anyones_clone_needs_it() {
    let mut harness = MachineHarness::on(Profile::shared_storage());
    with_a_clone(&mut harness, "ceph").await;
    let base = bases_and_vms(&harness.proxmox).0[0].vmid;
    harness.admin(&format!("POST /nodes/pve2/qemu/{base}/clone"), json!({"newid": 100})).await;
    delete_the_machine(&harness).await;
    sleep(4 * RETENTION).await;
    assert_eq!(
        (cached(&harness), crate::support::count_writes(&harness.proxmox, &format!("qemu/{base}"))),
        ([1, 0], 0)
    );
    harness.admin("DELETE /nodes/pve2/qemu/100", Value::Null).await;
    until_collected(&harness).await;
}

#[tokio::test(start_paused = true)]
async fn another_installations_base_and_files_that_no_machine_of_ours_named_stay() {
    let mut harness = MachineHarness::new();
    with_a_clone(&mut harness, "local-lvm").await;
    delete_the_machine(&harness).await;
    let another = json!({keys::INSTALLATION: "another", keys::IMAGES: null});
    harness.server.patch(CLUSTER, json!({"metadata": {"annotations": another}}));
    sleep(4 * RETENTION).await;
    assert_eq!(cached(&harness), [1, 1]);

    // As a new cluster finds what one that has gone has left.
    harness.server.patch(CLUSTER, json!({"metadata": {"annotations": null}, "status": null}));
    until_collected(&harness).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_comes_as_its_image_is_collected_runs() {
    for delay in [0, 30, 150, 400] {
        let mut harness = MachineHarness::on(Profile::shared_storage());
        with_a_clone(&mut harness, "ceph").await;
        let base = format!("qemu/{}", bases_and_vms(&harness.proxmox).0[0].vmid);
        delete_the_machine(&harness).await;
        crate::support::inject(
            &harness.proxmox,
            &format!("^DELETE .*{base}"),
            1,
            capve_simulator::Effect::LandLate(1),
        );
        harness
            .until("the sweep", || {
                harness
                    .deployment
                    .injector()
                    .writes
                    .lock()
                    .iter()
                    .any(|write| write.contains(&format!("{base}?")))
            })
            .await;
        sleep(Duration::from_millis(3 * delay)).await;
        harness.server.delete("machines/a");
        harness.server.delete("secrets/bootstrap");
        harness.add_machine();
        harness.bring_up().await;
        assert_eq!(bases_and_vms(&harness.proxmox).1.len(), 1);
    }
}
