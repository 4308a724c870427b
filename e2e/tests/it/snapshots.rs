//! What a wide set of specs gives: the writes to Proxmox, the VM's config, its seed and its status.
//!
//! The specs are in `snapshots/*.yaml`. After a change that is meant, run these tests with
//! `INSTA_UPDATE=always`, and read the diff.

use std::{collections::BTreeMap, fmt::Write, fs, time::Duration};

use capve_api::keys;
use capve_e2e::{
    modelled::Seed,
    proxmox::{Proxmox, TOKEN_ID},
};
use capve_preflight::role::Setup;
use capve_simulator::{Profile, VmSummary};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::{
        machine_harness::{MACHINE, MachineHarness},
        matrix::Harness,
    },
    support::{IGNITION, bases_and_vms, machine_spec, on_paused_clock, templates},
    vms::vm_harness::VmHarness,
};

/// Long enough for any case to settle, and shorter than a guest has to boot.
const SETTLING_TIME: Duration = Duration::from_secs(120);
/// The config keys whose values differ from run to run.
const RANDOM_KEYS: [&str; 3] = ["digest", "meta", "vmgenid"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Case {
    /// An `image` with no source stands for the lab's image. A machine always has one.
    spec: Value,
    /// Merge patches for the spec, each applied once the last has settled.
    edits: Vec<Value>,
    /// What is added to the ProxmoxCluster's spec.
    cluster: Value,
    /// What is added to the Machine.
    machine: Value,
    /// The spec of a ProxmoxInstanceType named `large`.
    instance_type: Value,
    uses_ignition: bool,
    shows_seed: bool,
}

/// The text of one case, to which each phase adds what has changed since the last.
struct Transcript {
    text: String,
    proxmox: Proxmox,
    requests_shown: usize,
    lines_shown: Vec<String>,
}

impl Transcript {
    fn new(proxmox: &Proxmox) -> Self {
        Self {
            text: String::new(),
            requests_shown: proxmox.simulator.requests().len(),
            proxmox: proxmox.clone(),
            lines_shown: Vec::new(),
        }
    }

    fn vm_of(&self, object: &Value) -> Option<VmSummary> {
        let (_, vms) = bases_and_vms(&self.proxmox);
        vms.into_iter().find(|vm| object["status"]["vmID"] == vm.vmid)
    }

    fn add_phase(&mut self, title: &str, object: &Value) {
        writeln!(self.text, "## {title}").unwrap();
        let requests = self.proxmox.simulator.requests();
        for request in &requests[self.requests_shown..] {
            if request.method != "GET" && request.user == TOKEN_ID {
                let (method, path, status) = (&request.method, &request.path, request.status);
                writeln!(self.text, "{method} {path} {status}").unwrap();
            }
        }
        self.requests_shown = requests.len();

        let mut lines = status_lines(object);
        for (key, value) in self.vm_of(object).into_iter().flat_map(|vm| vm.config) {
            if !RANDOM_KEYS.contains(&key.as_str()) {
                lines.push(format!("config {key}: {}", value.escape_debug()));
            }
        }
        if !object.is_null() {
            for line in self.lines_shown.iter().filter(|line| !lines.contains(line)) {
                writeln!(self.text, "- {line}").unwrap();
            }
        }
        for line in lines.iter().filter(|line| !self.lines_shown.contains(line)) {
            writeln!(self.text, "+ {line}").unwrap();
        }
        self.lines_shown = lines;
    }

    fn add_seed(&mut self, object: &Value) {
        let vm = self.vm_of(object).unwrap();
        let volumes = vm.config.values().filter_map(|value| value.split(',').next());
        let mut files = volumes.filter_map(|volume| self.proxmox.simulator.file(&vm.node, volume));
        let seed = files.find(|bytes| Seed::is_labelled(bytes)).unwrap();
        for name in ["meta-data", "network-config", "user-data"] {
            let content = Seed::extract(&seed, name).unwrap_or_default();
            let mut content = String::from_utf8(content).unwrap();
            if content.starts_with("MIME-Version") {
                content = Seed::read(&seed).unwrap().parts.concat();
            }
            writeln!(self.text, "## {name}\n{}", content.trim_end()).unwrap();
        }
    }

    fn finish(mut self) -> String {
        let mut volumes = self.proxmox.simulator.volumes();
        volumes.retain(|volume| !volume.contains("-900-") && !volume.ends_with("installer.iso"));
        writeln!(self.text, "left: {}", volumes.join(" ")).unwrap();
        self.text
    }
}

/// The object's status and claim, with no time and no fingerprint.
fn status_lines(object: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for (field, value) in object["status"].as_object().into_iter().flatten() {
        if !["claim", "conditions", "instanceStatusSince"].contains(&field.as_str()) {
            lines.push(format!("status {field}: {value}"));
        }
    }
    for condition in object["status"]["conditions"].as_array().into_iter().flatten() {
        let parts = ["type", "status", "reason", "message"].map(|key| condition[key].as_str());
        let parts = parts.map(Option::unwrap_or_default);
        lines.push(format!("condition {}", parts.join(" ").trim_end()));
    }
    if let Some(claim) = object["metadata"]["annotations"][keys::CLAIM].as_str() {
        let claim: BTreeMap<String, Value> = serde_json::from_str(claim).unwrap();
        for (field, value) in claim.iter().filter(|(field, _)| *field != "site") {
            lines.push(format!("claim {field}: {value}"));
        }
    }
    lines
}

async fn play_machine(case: Case) -> String {
    let mut harness = MachineHarness::on(Profile::shared_storage());
    allow_ha_and_a_second_bridge(&harness.proxmox);
    templates::build(&harness.proxmox, "pve1", 900, "ceph", json!({})).await;
    templates::until_sampled().await;
    harness.machine_spec = machine_spec(&harness.proxmox, or_empty(case.spec));
    json_patch::merge(&mut harness.cluster_spec, &or_empty(case.cluster));
    if case.uses_ignition {
        harness.bootstrap = IGNITION;
    }
    if !case.instance_type.is_null() {
        let object = json!({
            "apiVersion": "infrastructure.cluster.x-k8s.io/v1beta1", "kind": "ProxmoxInstanceType",
            "spec": case.instance_type,
        });
        harness.server.create("proxmoxinstancetypes/large", object);
    }

    let mut transcript = Transcript::new(&harness.proxmox);
    // The machine comes first, so that its UID, and so its UUID, depend on nothing else.
    harness.add_named("a", or_empty(case.machine), json!({}));
    harness.add_cluster().await;
    sleep(SETTLING_TIME).await;
    transcript.add_phase("create", &harness.server.get(MACHINE));
    if case.shows_seed {
        transcript.add_seed(&harness.server.get(MACHINE));
    }
    harness.server.patch("machines/a", json!({"status": {"nodeRef": {"name": "a"}}}));
    sleep(SETTLING_TIME).await;
    transcript.add_phase("join", &harness.server.get(MACHINE));
    for edit in case.edits {
        harness.server.patch(MACHINE, json!({"spec": edit}));
        sleep(SETTLING_TIME).await;
        transcript.add_phase(&format!("edit {edit}"), &harness.server.get(MACHINE));
    }
    harness.server.delete(MACHINE);
    sleep(SETTLING_TIME).await;
    transcript.add_phase("delete", &harness.server.get(MACHINE));
    transcript.finish()
}

async fn play_vm(case: Case) -> String {
    let mut harness = VmHarness::new();
    allow_ha_and_a_second_bridge(&harness.west);
    templates::build(&harness.west, "pve1", 900, "local-lvm", json!({})).await;
    harness.add_iso("pve1").await;
    harness.add_legacy().await;
    let spec = or_empty(case.spec);
    let spec = if spec.get("image").is_some() { harness.on_image(spec) } else { spec };

    let mut transcript = Transcript::new(&harness.west);
    harness.add("a", spec);
    sleep(SETTLING_TIME).await;
    transcript.add_phase("create", &harness.get("a"));
    if case.shows_seed {
        transcript.add_seed(&harness.get("a"));
    }
    for edit in case.edits {
        harness.patch("a", json!({"spec": edit}));
        sleep(SETTLING_TIME).await;
        transcript.add_phase(&format!("edit {edit}"), &harness.get("a"));
    }
    harness.begin_deleting("a");
    sleep(SETTLING_TIME).await;
    transcript.add_phase("delete", &harness.get("a"));
    transcript.finish()
}

fn allow_ha_and_a_second_bridge(proxmox: &Proxmox) {
    for node in &proxmox.simulator.profile().nodes {
        proxmox.simulator.set_bridges(&node.name, &["vmbr0", "vmbr1"]);
    }
    let change = |setup: &mut Setup| {
        setup.high_availability = true;
        setup.bridges.push("vmbr1".parse().unwrap());
    };
    proxmox.change_role(change).unwrap();
}

fn or_empty(value: Value) -> Value {
    if value.is_null() { json!({}) } else { value }
}

fn check_all<F: Future<Output = String>>(kind: &str, play: impl Fn(Case) -> F) {
    let cases = fs::read_to_string(format!("tests/it/snapshots/{kind}.yaml")).unwrap();
    let cases: BTreeMap<String, Case> = serde_saphyr::from_str(&cases).unwrap();
    let mut settings = insta::Settings::clone_current();
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.set_snapshot_path(format!("snapshots/{kind}"));
    for (name, case) in cases {
        let text = on_paused_clock(play(case));
        settings.bind(|| insta::assert_snapshot!(name, text));
    }
}

#[test]
fn each_machine_spec_gives_what_it_gave_before() {
    check_all("machines", play_machine);
}

#[test]
fn each_vm_spec_gives_what_it_gave_before() {
    check_all("vms", play_vm);
}
