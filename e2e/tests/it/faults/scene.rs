//! One cluster with one machine under the real controllers. The test plays Cluster API's part.

use std::{collections::BTreeSet, time::Duration};

use base64::prelude::*;
use capve_api::keys;
use capve_e2e::proxmox::{Proxmox, TOKEN_ID};
use capve_simulator::VmSummary;
use capve_vm::Claim;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::audit::{Fate, audit_proxmox};
use crate::support::{
    CLOUD_CONFIG,
    api_server::ApiServer,
    deployment::Deployment,
    fixture::{GROUP, condition},
    machine_spec, proxmox,
    tap::endpoint,
    three_nodes,
};

pub const CLUSTER: &str = "proxmoxclusters/c";
pub const MACHINE: &str = "proxmoxmachines/a";
pub const CREDENTIALS: &str = "secrets/credentials";
const CAPI: &str = "cluster.x-k8s.io/v1beta2";
const PATIENCE: Duration = Duration::from_secs(1800);
/// Longer than any request is on its way, and than any retry or recheck takes to come.
const REST: Duration = Duration::from_secs(100);

pub struct Scene {
    pub proxmox: Proxmox,
    pub server: ApiServer,
    pub deployment: Deployment,
    strangers: Vec<VmSummary>,
}

/// One of our objects, owned by Cluster API's `owner` of the same name.
fn infrastructure(owner: &str, name: &str, spec: Value) -> Value {
    let owners = json!([{"apiVersion": CAPI, "kind": owner, "name": name, "uid": "owner"}]);
    json!({
        "apiVersion": format!("{GROUP}/v1beta1"), "kind": format!("Proxmox{owner}"), "spec": spec,
        "metadata": {"ownerReferences": owners, "labels": {keys::capi::CLUSTER_NAME: "c"}},
    })
}

impl Scene {
    pub fn new() -> Self {
        let (proxmox, server) = (proxmox(three_nodes()), ApiServer::default());
        let deployment = Deployment::start(&server, &proxmox);
        Self { proxmox, server, deployment, strangers: Vec::new() }
    }

    fn add_secret(&self, name: &str, data: &[(&str, &str)]) {
        let data = data.iter().map(|(key, value)| (*key, BASE64_STANDARD.encode(value)));
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "data": Value::from_iter(data)});
        self.server.create(name, secret);
    }

    pub async fn add_cluster(&self) {
        let token = [(keys::TOKEN_ID, TOKEN_ID), (keys::TOKEN_SECRET, &self.proxmox.token_secret)];
        self.add_secret(CREDENTIALS, &token);
        let server = json!({"endpoint": endpoint("pve1"), "secretRef": {"name": "credentials"}});
        self.server.create(CLUSTER, infrastructure("Cluster", "c", json!({"serverRef": server})));
        let spec = json!({"infrastructureRef": {"kind": "ProxmoxCluster", "name": "c"}});
        self.server
            .create("clusters/c", json!({"apiVersion": CAPI, "kind": "Cluster", "spec": spec}));
        self.until_true(CLUSTER, "Ready").await;
        let status = json!({"initialization": {"infrastructureProvisioned": true}});
        self.server.patch("clusters/c", json!({"status": status}));
    }

    /// Its relative disk size and its protection each take a write of their own.
    pub fn add_machine(&self) {
        self.add_secret("secrets/bootstrap", &[("value", CLOUD_CONFIG)]);
        let fields = json!({
            "node": "pve2", "hardware": {"disk": "+46.5G"}, "options": {"protection": true},
            "network": {"ipConfig": {"ip": "192.0.2.5/24"}},
        });
        let spec = json!({
            "infrastructureRef": {"kind": "ProxmoxMachine", "name": "a"},
            "bootstrap": {"dataSecretName": "bootstrap"},
        });
        self.server
            .create("machines/a", json!({"apiVersion": CAPI, "kind": "Machine", "spec": spec}));
        self.server
            .create(MACHINE, infrastructure("Machine", "a", machine_spec(&self.proxmox, fields)));
    }

    /// Waits for the VM to run, has its guest join, and waits for the seed to go.
    pub async fn bring_up(&self) {
        self.until_true(MACHINE, "Ready").await;
        self.server.patch("machines/a", json!({"status": {"nodeRef": {"name": "a"}}}));
        self.until("the seed to go", || self.claim().unwrap().seed.is_none()).await;
    }

    /// The machine's last claim.
    pub fn claim(&self) -> Option<Claim> {
        let machine = self.server.last(MACHINE);
        Some(machine["metadata"]["annotations"][keys::CLAIM].as_str()?.parse().unwrap())
    }

    pub fn vm_path(&self) -> String {
        let claim = self.claim().unwrap();
        format!("/nodes/{}/qemu/{}", claim.node, claim.vmid)
    }

    pub async fn admin(&self, call: &str, parameters: Value) {
        self.proxmox.admin(call, parameters).await.unwrap();
    }

    /// An outsider makes a VM with the machine's VMID and name.
    pub async fn take_vmid(&mut self) {
        let Claim { node, vmid, .. } = self.claim().unwrap();
        let stranger = json!({"vmid": vmid, "name": "a", "scsi0": "local-lvm:8"});
        self.admin(&format!("POST /nodes/{node}/qemu"), stranger).await;
        self.strangers = self.proxmox.simulator.vms();
    }

    pub async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let start = Instant::now();
        while !holds() {
            let objects = || [CLUSTER, MACHINE].map(|name| self.server.get(name)["status"].take());
            assert!(start.elapsed() < PATIENCE, "waited in vain for {what}: {:?}", objects());
            sleep(start.elapsed() / 20 + Duration::from_millis(20)).await;
        }
    }

    pub async fn until_true(&self, name: &str, kind: &str) {
        self.until(kind, || condition(&self.server.get(name), kind)["status"] == "True").await;
    }

    /// Returns the condition's message.
    pub async fn until_reason(&self, name: &str, kind: &str, reason: &str) -> String {
        let found = || condition(&self.server.get(name), kind).clone();
        self.until(reason, || found()["reason"] == reason).await;
        found()["message"].to_string()
    }

    pub async fn until_gone(&self, name: &str) {
        self.until(&format!("{name} to go"), || self.server.get(name).is_null()).await;
    }

    /// Waits for a write to Proxmox whose path ends in `ending`.
    pub async fn until_sent(&self, ending: &str) {
        self.until(ending, || crate::support::count_writes(&self.proxmox, ending) > 0).await;
    }

    /// Lets everything land, and then checks Proxmox and the objects, and that neither this manager
    /// nor a new one writes anything more.
    pub async fn audit(&self) {
        sleep(REST).await;
        let tap = self.deployment.tap();
        tap.writes.lock().clear();
        sleep(REST).await;
        tap.crash();
        sleep(REST).await;
        for tap in [tap, self.deployment.tap()] {
            assert_eq!(*tap.writes.lock(), [""; 0], "a further pass wrote");
        }

        let [cluster, machine] = [CLUSTER, MACHINE].map(|name| self.server.get(name));
        let joined = !self.server.get("machines/a")["status"].is_null();
        let fate = Fate { claim: self.claim(), joined, gone: machine.is_null() };
        audit_proxmox(&self.proxmox, &[fate], &self.strangers, &BTreeSet::new());
        assert!(!cluster.to_string().contains(keys::ABANDONED_PREFIX), "a record has leaked");
        let is_held = self.server.get(CREDENTIALS)["metadata"]["finalizers"][0].is_string();
        assert_eq!(is_held, !cluster.is_null(), "the Secret is held while the cluster exists");
        for object in [cluster, machine] {
            for condition in object["status"]["conditions"].as_array().into_iter().flatten() {
                assert_eq!(
                    condition["status"] == "True",
                    condition["type"] != "Paused",
                    "{object}"
                );
            }
        }
    }
}
