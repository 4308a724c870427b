//! Every write of every path, to Proxmox or to Kubernetes, broken in every way.
//! A new path is one more test here.

use capve_api::keys;
use serde_json::{Value, json};

use super::scene::{CLUSTER, CREDENTIALS, MACHINE, Scene};
use crate::support::{on_paused_clock, tap::Break};

/// Plays `prepare` and then `path`: once unbroken, and once for each break of each write on `path`.
fn break_every_write(prepare: impl AsyncFn(&mut Scene), path: impl AsyncFn(&mut Scene)) {
    let run = async |broken: Option<(usize, Break)>| {
        let mut scene = Scene::new();
        prepare(&mut scene).await;
        let tap = scene.deployment.tap();
        tap.writes.lock().clear();
        if let Some((index, how)) = broken {
            tap.break_after(index, how);
        }
        path(&mut scene).await;
        let writes = tap.writes.lock().clone();
        assert!(tap.has_struck(), "the path has only the writes {writes:?}");
        scene.audit().await;
        writes
    };
    let writes = on_paused_clock(run(None));
    assert!(writes.len() >= 2, "there is nothing to break");
    for (index, write) in writes.iter().enumerate() {
        for how in Break::ALL {
            println!("{how:?} at write {index}, {write}");
            on_paused_clock(run(Some((index, how))));
        }
    }
}

async fn begin_a_machine(scene: &Scene) {
    scene.add_cluster().await;
    scene.add_machine();
}

async fn run_a_machine(scene: &mut Scene) {
    begin_a_machine(scene).await;
    scene.until_true(MACHINE, "Ready").await;
}

async fn delete_the_machine(scene: &mut Scene) {
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
}

#[test]
fn a_cluster_and_its_machine_are_made_once() {
    break_every_write(
        async |_| {},
        async |scene| {
            begin_a_machine(scene).await;
            scene.bring_up().await;
        },
    );
}

#[test]
fn a_machine_whose_vmid_an_outsider_takes_moves_on() {
    break_every_write(
        async |scene| {
            begin_a_machine(scene).await;
            scene.until_sent("/download-url").await;
            scene.take_vmid().await;
        },
        async |scene| scene.bring_up().await,
    );
}

#[test]
fn a_machine_that_is_restored_without_its_claim_adopts_its_vm() {
    break_every_write(run_a_machine, async |scene| {
        let metadata = json!({"annotations": null, "finalizers": null});
        scene.server.patch(MACHINE, json!({"metadata": metadata, "status": null}));
        scene.bring_up().await;
    });
}

#[test]
fn a_protected_vm_goes_with_its_seed() {
    break_every_write(run_a_machine, delete_the_machine);
}

#[test]
fn a_half_made_vm_goes() {
    break_every_write(
        async |scene| {
            begin_a_machine(scene).await;
            scene.until_sent("/qemu").await;
        },
        delete_the_machine,
    );
}

#[test]
fn a_stranger_with_the_machines_vmid_and_name_stays() {
    break_every_write(
        async |scene| {
            run_a_machine(scene).await;
            let vm = scene.vm_path();
            scene.admin(&format!("PUT {vm}/config"), json!({"protection": 0})).await;
            scene.admin(&format!("POST {vm}/status/stop"), Value::Null).await;
            scene.admin(&format!("DELETE {vm}"), Value::Null).await;
            scene.take_vmid().await;
        },
        delete_the_machine,
    );
}

#[test]
fn an_abandoned_vm_goes_when_its_node_returns() {
    break_every_write(run_a_machine, async |scene| {
        scene.proxmox.simulator.set_online("pve2", false);
        scene.server.annotate(MACHINE, keys::ABANDON);
        delete_the_machine(scene).await;
        scene.proxmox.simulator.set_online("pve2", true);
        let has_record = || scene.server.get(CLUSTER).to_string().contains(keys::ABANDONED_PREFIX);
        assert!(has_record(), "the VM has been forgotten");
        scene.until("the record to go", || !has_record()).await;
    });
}

#[test]
fn a_whole_manifest_that_is_deleted_at_once_goes() {
    break_every_write(run_a_machine, async |scene| {
        let objects = [CREDENTIALS, CLUSTER, MACHINE, "secrets/bootstrap"];
        objects.iter().for_each(|name| scene.server.delete(name));
        for name in objects {
            scene.until_gone(name).await;
        }
    });
}
