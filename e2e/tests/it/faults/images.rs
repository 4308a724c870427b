//! What becomes of images and their bases once no machine names them, on a paused clock.

use std::time::Duration;

use capve_api::keys;
use capve_simulator::Profile;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::scene::{CLUSTER, MACHINE, Scene};
use crate::support::{bases_and_vms, fixture::GROUP, linked, merge};

const RETENTION: Duration = Duration::from_secs(300);

/// With a machine that is a linked clone on `storage`.
pub async fn with_a_clone(scene: &mut Scene, storage: &str) {
    scene.cluster_spec["imageRetention"] = json!("5m");
    merge(&mut scene.machine_spec, linked());
    scene.machine_spec["storage"] = json!(storage);
    scene.add_cluster().await;
    scene.add_machine();
    scene.bring_up().await;
    scene.until("the image to be noted", || ledger(scene).is_string()).await;
}

fn ledger(scene: &Scene) -> Value {
    scene.server.get(CLUSTER)["metadata"]["annotations"][keys::IMAGES].take()
}

/// How many bases and files there are.
fn cached(scene: &Scene) -> [usize; 2] {
    let files =
        scene.proxmox.simulator.volumes().into_iter().filter(|volume| volume.contains(":import/"));
    [bases_and_vms(&scene.proxmox).0.len(), files.count()]
}

pub async fn until_collected(scene: &Scene) {
    scene.until("the ledger to be empty", || ledger(scene) == "{}").await;
    assert_eq!(cached(scene), [0, 0]);
}

async fn delete_the_machine(scene: &Scene) {
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
}

#[tokio::test(start_paused = true)]
async fn an_image_stays_while_a_machine_names_it_and_for_the_retention_whatever_restarts() {
    let mut scene = Scene::new();
    with_a_clone(&mut scene, "local-lvm").await;
    sleep(3 * RETENTION).await;
    delete_the_machine(&scene).await;
    sleep(RETENTION - Duration::from_secs(10)).await;
    assert_eq!(cached(&scene), [1, 1]);
    scene.deployment.tap().crash();
    sleep(Duration::from_secs(150)).await;
    assert_eq!(cached(&scene), [0, 0]);
    until_collected(&scene).await;
}

#[tokio::test(start_paused = true)]
async fn an_image_that_only_a_vm_with_a_copied_disk_has_used_is_collected() {
    let mut scene = Scene::new();
    scene.cluster_spec["imageRetention"] = json!("5m");
    scene.add_cluster().await;
    let site = json!({"name": "a", "serverRef": scene.cluster_spec["serverRef"]});
    let spec = json!({"sites": [site], "image": scene.machine_spec["image"]});
    let object =
        json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "spec": spec});
    scene.server.create("proxmoxvms/v", object);
    sleep(3 * RETENTION).await;
    assert_eq!(cached(&scene), [0, 1]);
    scene.server.delete("proxmoxvms/v");
    until_collected(&scene).await;
}

#[tokio::test(start_paused = true)]
async fn a_base_stays_while_anyones_clone_needs_it() {
    let mut scene = Scene::on(Profile::shared_storage());
    with_a_clone(&mut scene, "ceph").await;
    let base = bases_and_vms(&scene.proxmox).0[0].vmid;
    scene.admin(&format!("POST /nodes/pve2/qemu/{base}/clone"), json!({"newid": 100})).await;
    delete_the_machine(&scene).await;
    sleep(4 * RETENTION).await;
    assert_eq!(
        (cached(&scene), crate::support::count_writes(&scene.proxmox, &format!("qemu/{base}"))),
        ([1, 0], 0)
    );
    scene.admin("DELETE /nodes/pve2/qemu/100", Value::Null).await;
    until_collected(&scene).await;
}

#[tokio::test(start_paused = true)]
async fn another_installations_base_and_files_that_no_machine_of_ours_named_stay() {
    let mut scene = Scene::new();
    with_a_clone(&mut scene, "local-lvm").await;
    delete_the_machine(&scene).await;
    let another = json!({keys::INSTALLATION: "another", keys::IMAGES: null});
    scene.server.patch(CLUSTER, json!({"metadata": {"annotations": another}}));
    sleep(4 * RETENTION).await;
    assert_eq!(cached(&scene), [1, 1]);

    // As a new cluster finds what one that has gone has left.
    scene.server.patch(CLUSTER, json!({"metadata": {"annotations": null}, "status": null}));
    until_collected(&scene).await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_comes_as_its_image_is_collected_runs() {
    for delay in [0, 30, 150, 400] {
        let mut scene = Scene::on(Profile::shared_storage());
        with_a_clone(&mut scene, "ceph").await;
        let base = format!("qemu/{}", bases_and_vms(&scene.proxmox).0[0].vmid);
        delete_the_machine(&scene).await;
        crate::support::inject(
            &scene.proxmox,
            &format!("^DELETE .*{base}"),
            1,
            capve_simulator::Effect::LandLate(1),
        );
        scene
            .until("the sweep", || {
                scene
                    .deployment
                    .tap()
                    .writes
                    .lock()
                    .iter()
                    .any(|write| write.contains(&format!("{base}?")))
            })
            .await;
        sleep(Duration::from_millis(3 * delay)).await;
        scene.server.delete("machines/a");
        scene.server.delete("secrets/bootstrap");
        scene.add_machine();
        scene.bring_up().await;
        assert_eq!(bases_and_vms(&scene.proxmox).1.len(), 1);
    }
}
