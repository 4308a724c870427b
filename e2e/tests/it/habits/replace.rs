//! `kubectl replace` drops annotations and finalizers, and a restore drops the status.

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, joined, replace};
use crate::{
    faults::{
        matrix::Setting,
        scene::{CLUSTER, CREDENTIALS, MACHINE, Scene},
    },
    support::{count_writes, linked, merge},
    vms::yard::{Yard, adopting_legacy},
};

const VM: &str = "proxmoxvms/a";

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_replaced_at_any_moment_of_its_making_is_made_once() {
    for tenths in 0..30 {
        let yard = Yard::new();
        yard.add("a", yard.on_image(json!({})));
        sleep(MINUTE / 600 * tenths).await;
        replace(&yard.server, VM, json!({}));
        yard.settled("a").await;
        yard.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_vm_is_found_though_its_notes_were_rewritten() {
    let yard = Yard::new();
    yard.make("a", json!({})).await;
    yard.by_hand("a", "PUT config", json!({"description": "Mine.", "name": "other"})).await;
    replace(&yard.server, VM, json!({}));
    sleep(10 * MINUTE).await;
    yard.audit().await;
    assert_eq!(count_writes(&yard.west, "/qemu"), 1);
}

#[tokio::test(start_paused = true)]
async fn what_a_replacement_leaves_out_is_removed_as_with_apply() {
    let yard = Yard::new();
    let options = json!({"tags": ["old"], "protection": true});
    yard.make("a", json!({"options": options, "networkDevices": [{"name": "a"}, {"name": "b"}]}))
        .await;
    replace(&yard.server, VM, json!({"options": null, "networkDevices": [{"name": "a"}]}));
    yard.settled("a").await;
    let config = yard.vm("a").config;
    assert!(
        ["net1", "tags", "protection"].iter().all(|key| !config.contains_key(*key)),
        "{config:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_manifest_with_an_older_or_damaged_claim_does_not_take_the_claim_back() {
    let yard = Yard::new();
    yard.make("a", json!({})).await;
    let claim = || yard.get("a")["metadata"]["annotations"][keys::CLAIM].take();
    let older = claim();
    yard.edit("a", json!({"options": {"tags": ["new"]}})).await;
    let newer = claim();
    for text in [older, json!("{")] {
        yard.patch("a", json!({"metadata": {"annotations": {keys::CLAIM: text}}}));
        yard.until("a", |_| claim() == newer).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_adopted_vm_stays_adopted_when_its_status_and_its_adopt_field_are_gone() {
    let mut yard = Yard::new();
    yard.add_legacy().await;
    yard.make("a", adopting_legacy(json!({}))).await;
    yard.patch("a", json!({"status": null, "spec": {"adopt": null}}));
    yard.settled("a").await;
    yard.delete("a").await;
    let [vm] = &yard.west.simulator.vms()[..] else { panic!("it was destroyed") };
    assert_eq!((&*vm.config["name"], &*vm.config["cores"]), ("legacy", "6"));
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_replaced_while_its_clone_is_unfinished_starts() {
    let mut scene = Scene::new();
    merge(&mut scene.machine_spec, linked());
    scene.add_cluster().await;
    scene.add_machine();
    scene.until_sent("/clone").await;
    replace(&scene.server, MACHINE, json!({}));
    scene.bring_up().await;
    scene.audit().await;
    assert_eq!(count_writes(&scene.proxmox, "/clone"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_replaced_cluster_still_destroys_its_abandoned_vm_and_removes_its_storage() {
    let mut scene = Scene::new();
    scene.use_snippets();
    let scene = joined(scene).await;
    scene.proxmox.simulator.set_online("pve2", false);
    scene.server.annotate(MACHINE, keys::ABANDON);
    scene.server.delete(MACHINE);
    scene.until_gone(MACHINE).await;
    replace(&scene.server, CLUSTER, json!({}));
    sleep(MINUTE).await;
    scene.proxmox.simulator.set_online("pve2", true);
    scene.server.delete(CLUSTER);
    scene.until_gone(CLUSTER).await;
    scene.audit().await;
}

#[tokio::test(start_paused = true)]
async fn the_finalizer_comes_back_whatever_else_is_wrong() {
    let scene = joined(Scene::new()).await;
    scene.server.patch(CREDENTIALS, json!({"data": null}));
    scene.server.delete("clusters/c");
    let yard = Yard::new();
    yard.make("a", json!({})).await;
    yard.patch("a", json!({"spec": {"bootOrder": ["nothing"]}}));
    for paused in [Value::Null, json!("")] {
        for (server, name) in
            [(&scene.server, CLUSTER), (&scene.server, MACHINE), (&yard.server, VM)]
        {
            let metadata = json!({"finalizers": null, "annotations": {keys::capi::PAUSED: paused}});
            server.patch(name, json!({"metadata": metadata}));
            sleep(MINUTE).await;
            assert!(server.get(name)["metadata"]["finalizers"][0].is_string(), "{name}");
        }
    }
}
