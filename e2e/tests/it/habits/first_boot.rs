//! What a guest is told, and guests that are not kubeadm's.

use capve_e2e::modelled::Seed;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MINUTE, vm_numbered};
use crate::{
    faults::machine_harness::{MACHINE, MachineHarness},
    support::{disks_and_seeds, fixture::condition},
};

/// The document `name` of the seed of a machine with `spec`.
async fn document(spec: Value, name: &str) -> Value {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.add_machine_with(json!({"spec": spec}));
    harness.until_true(MACHINE, "Ready").await;
    let vm = vm_numbered(&harness.proxmox, harness.claim().unwrap().vmid.get());
    let iso =
        harness.proxmox.simulator.file(&vm.node, vm.config["scsi30"].split(',').next().unwrap());
    serde_saphyr::from_slice(&Seed::extract(&iso.unwrap(), name).unwrap()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_meta_data_has_the_machines_name_addresses_node_and_zone() {
    let nic = json!({"name": "eth0", "ipv4": {"address": "192.0.2.5/24"}, "ipv6": {"address": "2001:db8::5/64"}});
    let keys = document(json!({"node": "pve2", "networkDevices": [nic]}), "meta-data").await;
    let found =
        ["hostname", "local-ipv4", "local-ipv6", "proxmox_node", "zone"].map(|key| &keys[key]);
    assert_eq!(
        json!(found),
        json!([keys["local-hostname"], "192.0.2.5", "2001:db8::5", "pve2", "pve2"])
    );
}

#[tokio::test(start_paused = true)]
async fn a_nic_is_renamed_only_on_request() {
    let nics = json!([{"name": "a"}, {"name": "b", "rename": true}]);
    let config = document(json!({"networkDevices": nics}), "network-config").await;
    assert_eq!(
        json!(["a", "b"].map(|nic| &config["ethernets"][nic]["set-name"])),
        json!([null, "b"])
    );
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_is_not_to_be_a_node_is_never_overdue_and_loses_its_seed() {
    let harness = MachineHarness::new();
    harness.add_cluster().await;
    harness.add_machine_with(json!({"spec": {"expectNode": false}}));
    harness.until_true(MACHINE, "Ready").await;
    harness.until_reason(MACHINE, "Bootstrapped", "WaitingForNode").await;
    // The time limit goes by the wall clock, which is not paused.
    let mut conditions = harness.server.get(MACHINE)["status"]["conditions"].take();
    for condition in conditions.as_array_mut().unwrap() {
        condition["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
    }
    harness.server.patch(MACHINE, json!({"status": {"conditions": conditions}}));
    harness.until_true(MACHINE, "Bootstrapped").await;
    sleep(60 * MINUTE).await;
    assert_eq!(condition(&harness.server.get(MACHINE), "Bootstrapped")["status"], "True");
    assert!(disks_and_seeds(&harness.proxmox).iter().all(|volume| !volume.contains("capve-seed")));
}
