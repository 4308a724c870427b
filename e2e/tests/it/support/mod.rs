//! What the tests share.

pub mod api_server;
pub mod capmox;
pub mod cappx;
pub mod deployment;
pub mod driver_harness;
pub mod fault_injector;
pub mod fixture;
pub mod labs;
pub mod manual;
pub mod pools;
pub mod reader;
mod sftp;
pub mod snippets;
pub mod templates;

use std::{cell::Cell, io::Read, sync::Arc};

use capve_api::keys;
use capve_e2e::{
    Shell,
    proxmox::{IMAGE_URL, Proxmox, TOKEN_ID, lab_setup},
    pveum::paste,
};
use capve_simulator::{Backend, Effect, Fault, Profile, Release, SilentGuests, VmSummary};
use flate2::{Compression, read::GzEncoder};
use serde_json::{Value, json};
use tokio::runtime::Builder;

pub const INSTALLATION: &str = "tests";
pub const CLOUD_CONFIG: &str = "#cloud-config\nruncmd: [echo bootstrap-secret]\n";
pub const IGNITION: &str = r#"{"ignition": {"version": "3.2.0"}}"#;

pub const POOL: &str = "k8s";

thread_local! {
    static IS_IN_POOL: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` on a clock of its own, and ends whatever it has started.
pub fn on_paused_clock<T>(work: impl Future<Output = T>) -> T {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(work)
}

pub fn proxmox(profile: Profile) -> Proxmox {
    proxmox_with(profile, Arc::new(SilentGuests))
}

pub fn proxmox_with(profile: Profile, guests: Arc<dyn Backend>) -> Proxmox {
    let mut proxmox = Proxmox::new(profile, guests).unwrap();
    if IS_IN_POOL.get() {
        proxmox.keep_to_pool(POOL).unwrap();
    }
    proxmox
}

/// Like `on_paused_clock`, and each Proxmox that `work` makes has a token for `POOL` alone.
pub fn in_pool<T>(work: impl Future<Output = T>) -> T {
    IS_IN_POOL.set(true);
    let result = on_paused_clock(work);
    IS_IN_POOL.set(false);
    result
}

/// Leaves the token of a Proxmox VE 9 with the documented rights, less one.
pub fn revoke(proxmox: &Proxmox, privilege: &str) {
    let script = lab_setup(&three_nodes()).unwrap().to_string();
    paste(&proxmox.simulator, &without(&script, "", privilege)).unwrap();
}

/// What `capve role` printed, less `privilege` in each role whose name ends in `role`.
pub fn without(script: &str, role: &str, privilege: &str) -> String {
    let lines = script.lines().map(|line| match line.split_once(&format!("{role} --privs ")) {
        Some((start, list)) => {
            let rest: Vec<_> = list.split(',').filter(|held| *held != privilege).collect();
            // A role must have something, and this is of no use to CAPVE.
            format!(
                "{start}{role} --privs {}\n",
                [&rest[..], &["Mapping.Audit"]].concat().join(",")
            )
        }
        None => format!("{line}\n"),
    });
    lines.collect()
}

/// Has `effect` strike the token's next `times` requests that match `request`.
pub fn inject(proxmox: &Proxmox, request: &str, times: u32, effect: Effect) {
    let fault = Fault {
        request: request.to_owned(),
        skip: 0,
        times,
        effect,
        user: Some(TOKEN_ID.to_owned()),
    };
    proxmox.simulator.inject(fault).unwrap();
}

/// How many writes so far end in `ending`.
pub fn count_writes(proxmox: &Proxmox, ending: &str) -> usize {
    writes(proxmox).iter().filter(|write| write.ends_with(ending)).count()
}

pub fn gzip(text: &str) -> Vec<u8> {
    let mut packed = Vec::new();
    GzEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

pub fn three_nodes() -> Profile {
    Profile::cluster(Release::V9, 3)
}

/// A ProxmoxMachine's spec: `fields`, and unless they name another source, a full copy of the lab's image.
pub fn machine_spec(proxmox: &Proxmox, fields: Value) -> Value {
    let mut spec = json!({});
    if ["volume", "template", "byVersion"].iter().all(|source| fields["image"][source].is_null()) {
        spec["image"] =
            json!({"url": IMAGE_URL, "checksum": proxmox.image_checksum(), "cloneMode": "Full"});
    }
    merge(&mut spec, fields);
    spec
}

/// The identity `name` for `namespace`, with its Secret and the credentials of a lab's `shell`.
pub fn identity_for(shell: &Shell, name: &str, namespace: &str) -> [Value; 2] {
    let variable = |name: &str| &shell.variables[name];
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "capve-system"},
        "stringData": {keys::TOKEN_ID: variable(keys::TOKEN_ID), keys::TOKEN_SECRET: variable(keys::TOKEN_SECRET)},
        "data": {keys::CA: variable("PROXMOX_CA_BASE64")},
    });
    let identity = json!({
        "apiVersion": format!("{}/v1beta1", fixture::GROUP), "kind": "ProxmoxClusterIdentity",
        "metadata": {"name": name, "labels": {keys::capi::WATCH_FILTER: labs::SHARED_FILTER}},
        "spec": {
            "serverRef": {"endpoint": variable("PROXMOX_URL"), "secretRef": {"name": name}},
            "allowedNamespaces": {"list": [namespace]},
        },
    });
    [secret, identity]
}

pub fn merge(target: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, value)| merge(&mut target[key], value))
        }
        value => *target = value,
    }
}

/// The requests so far that could change something, as `METHOD path`.
pub fn writes(proxmox: &Proxmox) -> Vec<String> {
    let requests = proxmox.simulator.requests().into_iter();
    let writes =
        requests.filter(|request| request.method != "GET" && request.path != "/access/ticket");
    writes.map(|request| format!("{} {}", request.method, request.path)).collect()
}

/// A spec's fields for the default mode, in which LVM-thin and shared storages get linked clones.
pub fn linked() -> Value {
    json!({"image": {"cloneMode": "Auto"}})
}

/// The base templates, finished or not, and all other VMs.
pub fn bases_and_vms(proxmox: &Proxmox) -> (Vec<VmSummary>, Vec<VmSummary>) {
    let is_base =
        |vm: &VmSummary| vm.config.get("name").is_some_and(|name| name.starts_with("capve-base-"));
    proxmox.simulator.vms().into_iter().partition(is_base)
}

/// Every volume but the downloaded images and their bases' disks, which outlive machines.
pub fn disks_and_seeds(proxmox: &Proxmox) -> Vec<String> {
    let (mut volumes, (bases, _)) = (proxmox.simulator.volumes(), bases_and_vms(proxmox));
    let is_of_base = |volume: &str| {
        bases.iter().any(|base| base.config["scsi0"].split(',').next() == Some(volume))
    };
    let is_image = |volume: &str| volume.contains(":import/") && !volume.contains("/capve-seed-");
    volumes.retain(|volume| !is_image(volume) && !is_of_base(volume));
    volumes
}

#[track_caller]
pub fn assert_nothing_left(proxmox: &Proxmox) {
    assert_eq!(bases_and_vms(proxmox).1, []);
    assert_eq!(disks_and_seeds(proxmox), [""; 0]);
}

/// Each HA resource, group and rule, as `id nodes resources`, less what it lacks.
pub async fn ha_entries(proxmox: &Proxmox) -> Vec<String> {
    let mut entries = Vec::new();
    for (table, id) in [("resources", "sid"), ("groups", "group"), ("rules", "rule")] {
        let listed = proxmox.admin(&format!("GET /cluster/ha/{table}"), Value::Null).await;
        for entry in listed.iter().flat_map(|list| list.as_array().unwrap()) {
            let parts = [id, "nodes", "resources"].map(|key| entry[key].as_str());
            entries.push(Vec::from_iter(parts.into_iter().flatten()).join(" "));
        }
    }
    entries
}

/// Checks each `key=value` of `expected`.
#[track_caller]
pub fn assert_config(vm: &VmSummary, expected: &str) {
    for (key, value) in expected.split_whitespace().filter_map(|pair| pair.split_once('=')) {
        assert_eq!(vm.config.get(key).map(String::as_str), Some(value), "{key}");
    }
}

#[track_caller]
pub fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}
