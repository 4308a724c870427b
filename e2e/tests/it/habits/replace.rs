//! `kubectl replace` drops annotations and finalizers, and a restore drops the status.

use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, joined, replace};
use crate::{
    faults::{
        machine_harness::{CLUSTER, CREDENTIALS, MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{count_writes, linked, merge},
    vms::vm_harness::{VmHarness, adopting_legacy},
};

const VM: &str = "proxmoxvms/a";

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_replaced_at_any_moment_of_its_making_is_made_once() {
    for tenths in 0..30 {
        let harness = VmHarness::new();
        harness.add("a", harness.on_image(json!({})));
        sleep(MINUTE / 600 * tenths).await;
        replace(&harness.server, VM, json!({}));
        harness.settled("a").await;
        harness.audit().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_vm_is_found_though_its_notes_were_rewritten() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    harness.by_hand("a", "PUT config", json!({"description": "Mine.", "name": "other"})).await;
    replace(&harness.server, VM, json!({}));
    sleep(10 * MINUTE).await;
    harness.audit().await;
    assert_eq!(count_writes(&harness.west, "/qemu"), 1);
}

#[tokio::test(start_paused = true)]
async fn what_a_replacement_leaves_out_is_removed_as_with_apply() {
    let harness = VmHarness::new();
    let options = json!({"tags": ["old"], "protection": true});
    harness
        .make("a", json!({"options": options, "networkDevices": [{"name": "a"}, {"name": "b"}]}))
        .await;
    replace(&harness.server, VM, json!({"options": null, "networkDevices": [{"name": "a"}]}));
    harness.settled("a").await;
    let config = harness.vm("a").config;
    assert!(
        ["net1", "tags", "protection"].iter().all(|key| !config.contains_key(*key)),
        "{config:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_manifest_with_an_older_or_damaged_claim_does_not_take_the_claim_back() {
    let harness = VmHarness::new();
    harness.make("a", json!({})).await;
    let claim = || harness.get("a")["metadata"]["annotations"][keys::CLAIM].take();
    let older = claim();
    harness.edit("a", json!({"options": {"tags": ["new"]}})).await;
    let newer = claim();
    for text in [older, json!("{")] {
        harness.patch("a", json!({"metadata": {"annotations": {keys::CLAIM: text}}}));
        harness.until("a", |_| claim() == newer).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_adopted_vm_stays_adopted_when_its_status_and_its_adopt_field_are_gone() {
    let mut harness = VmHarness::new();
    harness.add_legacy().await;
    harness.make("a", adopting_legacy(json!({}))).await;
    harness.patch("a", json!({"status": null, "spec": {"adopt": null}}));
    harness.settled("a").await;
    harness.delete("a").await;
    let [vm] = &harness.west.simulator.vms()[..] else { panic!("it was destroyed") };
    assert_eq!((&*vm.config["name"], &*vm.config["cores"]), ("legacy", "6"));
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_replaced_while_its_clone_is_unfinished_starts() {
    let mut harness = MachineHarness::new();
    merge(&mut harness.machine_spec, linked());
    harness.add_cluster().await;
    harness.add_machine();
    harness.until_sent("/clone").await;
    replace(&harness.server, MACHINE, json!({}));
    harness.bring_up().await;
    harness.audit().await;
    assert_eq!(count_writes(&harness.proxmox, "/clone"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_replaced_cluster_still_destroys_its_abandoned_vm_and_removes_its_storage() {
    let mut harness = MachineHarness::new();
    harness.use_snippets();
    let harness = joined(harness).await;
    harness.proxmox.simulator.set_online("pve2", false);
    harness.server.annotate(MACHINE, keys::ABANDON);
    harness.server.delete(MACHINE);
    harness.until_gone(MACHINE).await;
    replace(&harness.server, CLUSTER, json!({}));
    sleep(MINUTE).await;
    harness.proxmox.simulator.set_online("pve2", true);
    harness.server.delete(CLUSTER);
    harness.until_gone(CLUSTER).await;
    harness.audit().await;
}

#[tokio::test(start_paused = true)]
async fn the_finalizer_comes_back_whatever_else_is_wrong() {
    let machine_harness = joined(MachineHarness::new()).await;
    machine_harness.server.patch(CREDENTIALS, json!({"data": null}));
    machine_harness.server.delete("clusters/c");
    let vm_harness = VmHarness::new();
    vm_harness.make("a", json!({})).await;
    vm_harness.patch("a", json!({"spec": {"bootOrder": ["nothing"]}}));
    for paused in [Value::Null, json!("")] {
        for (server, name) in [
            (&machine_harness.server, CLUSTER),
            (&machine_harness.server, MACHINE),
            (&vm_harness.server, VM),
        ] {
            let metadata = json!({"finalizers": null, "annotations": {keys::capi::PAUSED: paused}});
            server.patch(name, json!({"metadata": metadata}));
            sleep(MINUTE).await;
            assert!(server.get(name)["metadata"]["finalizers"][0].is_string(), "{name}");
        }
    }
}
