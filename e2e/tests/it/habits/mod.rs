//! What users and administrators really do to objects and VMs, none of which may lose anything.
//! The real controllers run on a paused clock.

mod abandonment;
mod addresses;
mod disks;
mod edits;
mod first_boot;
mod leases;
mod orphans;
mod ownership;
mod replace;
mod searches;
mod secrets;
mod seeds;

use std::time::Duration;

use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::VmSummary;
use serde_json::{Value, json};

use crate::{faults::machine_harness::MachineHarness, support::api_server::ApiServer};

const MINUTE: Duration = Duration::from_secs(60);

/// Runs `kubectl replace` with the object's manifest, into whose spec `changes` are merged.
fn replace(server: &ApiServer, name: &str, changes: Value) {
    let mut manifest = server.get(name);
    json_patch::merge(
        &mut manifest,
        &json!({"metadata": {"annotations": null, "finalizers": null}, "spec": changes}),
    );
    server.replace(name, manifest);
}

/// A cluster with a machine that has joined.
async fn joined(mut harness: MachineHarness) -> MachineHarness {
    harness.machine_spec["options"] = json!({});
    harness.add_cluster().await;
    harness.add_machine();
    harness.bring_up().await;
    harness
}

/// Takes an object away with no chance to clean up, and returns it as a backup would have it.
fn lose(server: &ApiServer, name: &str) -> Value {
    let mut saved = server.get(name);
    saved["status"].take();
    server.patch(name, json!({"metadata": {"finalizers": null}}));
    server.delete(name);
    saved
}

fn answer_existing_vm(server: &ApiServer, name: &str, answer: &str) {
    server.patch(name, json!({"metadata": {"annotations": {keys::EXISTING_VM: answer}}}));
}

fn vm_numbered(proxmox: &Proxmox, vmid: u32) -> VmSummary {
    proxmox.simulator.vms().into_iter().find(|vm| vm.vmid == vmid).unwrap()
}

/// Calls the API for one VM as its administrator, as in `PUT /config`.
async fn by_hand(proxmox: &Proxmox, vmid: u32, call: &str, parameters: Value) {
    let (node, (method, tail)) = (vm_numbered(proxmox, vmid).node, call.split_once(' ').unwrap());
    let call = format!("{method} /nodes/{node}/qemu/{vmid}{}", tail.trim_end_matches('/'));
    proxmox.admin(&call, parameters).await.unwrap();
}

async fn destroy(proxmox: &Proxmox, vmid: u32) {
    by_hand(proxmox, vmid, "POST /status/stop", Value::Null).await;
    by_hand(proxmox, vmid, "DELETE /", Value::Null).await;
}

/// Backs a VM up, and returns the call and the parameters that restore it as `new_vmid`.
async fn back_up(proxmox: &Proxmox, vmid: u32, new_vmid: u32) -> (String, Value) {
    let node = vm_numbered(proxmox, vmid).node;
    let backup = json!({"vmid": vmid, "storage": "local"});
    proxmox.admin(&format!("POST /nodes/{node}/vzdump"), backup).await.unwrap();
    let list = format!("GET /nodes/{node}/storage/local/content?content=backup&vmid={vmid}");
    let archive = proxmox.admin(&list, Value::Null).await.unwrap()[0]["volid"].take();
    (format!("POST /nodes/{node}/qemu"), json!({"vmid": new_vmid, "archive": archive}))
}
