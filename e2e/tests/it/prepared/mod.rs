//! Images that are prepared in a builder VM, under the real controllers on a paused clock.

mod ahead;
mod builds;
mod guests;
mod history;
mod matrix;

use std::sync::Arc;

use capve_api::keys;
use capve_simulator::Profile;
use serde_json::{Value, json};

use self::guests::Guests;
use crate::{
    faults::machine_harness::MachineHarness,
    support::{bases_and_vms, machine_spec, proxmox_with},
};

pub const VERSION: &str = "v1.36.3";

/// A harness whose machines have an image with a preparation, and the guests that run in its VMs.
pub fn harness(profile: Profile) -> (MachineHarness, Arc<Guests>) {
    let guests = Arc::<Guests>::default();
    let mut harness = MachineHarness::around(proxmox_with(profile, guests.clone()), None);
    let image =
        json!({"cloneMode": "Auto", "preparation": {"cloudConfig": "packages: [containerd]"}});
    harness.machine_spec = machine_spec(&harness.proxmox, json!({"image": image}));
    (harness, guests)
}

/// Adds a machine for `version`, with `spec` merged into the harness's.
pub fn add(harness: &MachineHarness, name: &str, version: &str, spec: Value) {
    let metadata = json!({"annotations": {keys::capi::CLONED_FROM_NAME: "t"}});
    let changes = json!({"metadata": metadata, "spec": spec});
    harness.add_named(name, json!({"spec": {"version": version}}), changes);
}

pub async fn until_ready(harness: &MachineHarness, name: &str) {
    harness.until_true(&format!("proxmoxmachines/{name}"), "Ready").await;
}

pub async fn until_no_builder(harness: &MachineHarness) {
    harness.until("the builder to go", || harness.server.list("proxmoxvms").is_empty()).await;
}

/// The builder's name in the API server, once it is in `phase`.
async fn until_phase(harness: &MachineHarness, phase: &str) -> String {
    let builder = || {
        let is_in_phase = |vm: &Value| {
            let build = vm["metadata"]["annotations"][keys::BUILD].as_str();
            build.is_some_and(|build| build.contains(phase))
        };
        harness.server.list("proxmoxvms").into_iter().find(is_in_phase)
    };
    harness.until(phase, || builder().is_some()).await;
    format!("proxmoxvms/{}", builder().unwrap()["metadata"]["name"].as_str().unwrap())
}

/// The node of each base, in order. Each must be finished.
fn bases(harness: &MachineHarness) -> Vec<String> {
    let mut nodes = Vec::new();
    for base in bases_and_vms(&harness.proxmox).0 {
        assert!(base.config.contains_key("template"), "{base:?} is unfinished");
        nodes.push(base.node);
    }
    nodes.sort();
    nodes
}
