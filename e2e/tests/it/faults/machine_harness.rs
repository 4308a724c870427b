//! One cluster with one machine under the real controllers. The test plays Cluster API's part.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::{
    ipam,
    proxmox::{Proxmox, TOKEN_ID},
};
use capve_preflight::role::SnippetStorages;
use capve_simulator::{Profile, Release, VmSummary};
use capve_vm::{Claim, SeedForm};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use super::audit::{ExpectedState, audit_proxmox};
use crate::support::{
    CLOUD_CONFIG,
    api_server::ApiServer,
    deployment::Deployment,
    fault_injector::endpoint,
    fixture::{GROUP, condition},
    ha_entries, machine_spec, merge, proxmox, templates, three_nodes,
};

pub const CLUSTER: &str = "proxmoxclusters/c";
pub const MACHINE: &str = "proxmoxmachines/a";
pub const CREDENTIALS: &str = "secrets/credentials";
pub const SNIPPET_STORAGE: &str = "local-dir-c";
const CAPI: &str = "cluster.x-k8s.io/v1beta2";
const WAIT_TIMEOUT: Duration = Duration::from_secs(1800);

pub struct MachineHarness {
    pub proxmox: Proxmox,
    pub server: ApiServer,
    pub deployment: Deployment,
    /// What the cluster and the machine will be made with.
    pub cluster_spec: Value,
    pub machine_spec: Value,
    pub bootstrap: &'static str,
    strangers: Vec<VmSummary>,
    ipam: Option<JoinSet<()>>,
}

/// One of our objects, owned by Cluster API's `owner` of the same name.
fn infrastructure(owner: &str, name: &str, spec: Value) -> Value {
    let owners = json!([{"apiVersion": CAPI, "kind": owner, "name": name, "uid": "owner"}]);
    json!({
        "apiVersion": format!("{GROUP}/v1beta1"), "kind": format!("Proxmox{owner}"), "spec": spec,
        "metadata": {"ownerReferences": owners, "labels": {keys::capi::CLUSTER_NAME: "c"}},
    })
}

impl MachineHarness {
    pub fn new() -> Self {
        Self::on(three_nodes())
    }

    pub fn on(profile: Profile) -> Self {
        Self::beside(profile, None)
    }

    /// Where the manager can reach another Proxmox too.
    pub fn beside(profile: Profile, other: Option<&Proxmox>) -> Self {
        Self::around(proxmox(profile), other)
    }

    pub fn around(proxmox: Proxmox, other: Option<&Proxmox>) -> Self {
        let server = ApiServer::default();
        let deployment =
            Deployment::start(&server, &Vec::from_iter([&proxmox].into_iter().chain(other)));
        let api = json!({"endpoint": endpoint("pve1"), "secretRef": {"name": "credentials"}});
        // Its relative disk size and its protection each take a write of their own.
        let fields = json!({
            "node": "pve2", "hardware": {"disk": "+46.5G"}, "options": {"protection": true},
            "network": {"ipConfig": {"ip": "192.0.2.5/24"}},
        });
        Self {
            cluster_spec: json!({"serverRef": api}),
            machine_spec: machine_spec(&proxmox, fields),
            bootstrap: CLOUD_CONFIG,
            strangers: Vec::new(),
            ipam: None,
            proxmox,
            server,
            deployment,
        }
    }

    /// In a storage that the cluster is to make.
    pub fn use_snippets(&mut self) {
        self.proxmox.change_role(|setup| setup.snippet_storages = SnippetStorages::Any).unwrap();
        self.cluster_spec["bootstrapDelivery"] = json!("Snippets");
    }

    /// For the endpoint, and for both of the machine's addresses.
    pub fn use_pools(&mut self) {
        let pools = [
            (
                "four",
                json!({"addresses": ["192.0.2.10", "192.0.2.11", "192.0.2.12"], "prefix": 24}),
            ),
            ("six", json!({"addresses": ["2001:db8::10", "2001:db8::11"], "prefix": 64})),
        ];
        for (name, spec) in pools {
            self.server.create(&format!("labpools/{name}"), ipam::pool(name, spec));
        }
        self.ipam = Some(ipam::start(self.server.client(Arc::default()), "ns"));
        let [ipv4, ipv6] = ["four", "six"].map(|pool| json!({"fromPool": ipam::reference(pool)}));
        self.cluster_spec["controlPlaneEndpointFromPool"] = ipam::reference("four");
        self.machine_spec["networkDevices"] = json!([{"name": "eth0", "ipv4": ipv4, "ipv6": ipv6}]);
        self.machine_spec["network"] = json!({});
    }

    /// On another node, and on a shared storage from which the disk has to be moved.
    pub async fn use_template(&mut self) {
        templates::build(&self.proxmox, "pve1", 900, "ceph", json!({})).await;
        templates::until_sampled().await;
        self.strangers = self.proxmox.simulator.vms();
        self.machine_spec["image"] = templates::by_name("Auto")["image"].take();
        merge(
            &mut self.machine_spec,
            json!({"storage": "local-lvm", "hardware": {"disk": "+30G"}}),
        );
    }

    /// On shared disks, and kept to two nodes.
    pub fn with_ha(release: Release) -> Self {
        let mut harness = Self::on(Profile { release, ..Profile::shared_storage() });
        harness.proxmox.allow_ha().unwrap();
        let wishes = json!({"highAvailability": {"enabled": true}, "placement": {"nodes": ["pve2", "pve3"]}});
        merge(&mut harness.machine_spec, wishes);
        harness
    }

    /// An administrator's node rule, which needs a member.
    pub async fn add_ha_rule(&mut self, name: &str, nodes: &str) {
        self.admin("POST /nodes/pve2/qemu", json!({"vmid": 100})).await;
        self.admin("POST /cluster/ha/resources", json!({"sid": "vm:100", "state": "stopped"}))
            .await;
        let rule =
            json!({"rule": name, "type": "node-affinity", "nodes": nodes, "resources": "vm:100"});
        self.admin("POST /cluster/ha/rules", rule).await;
        self.strangers = self.proxmox.simulator.vms();
    }

    /// The addresses that the pools have handed out.
    pub fn leased(&self) -> BTreeSet<String> {
        let addresses = self.server.list("ipaddresses");
        addresses.iter().map(|address| address["spec"]["address"].to_string()).collect()
    }

    pub fn add_secret(&self, name: &str, data: &[(&str, &str)]) {
        self.server.create_secret(name, data);
    }

    pub async fn add_cluster(&self) {
        let token = [(keys::TOKEN_ID, TOKEN_ID), (keys::TOKEN_SECRET, &self.proxmox.token_secret)];
        self.add_secret(
            CREDENTIALS,
            &[token, [(keys::SSH_USER, "a"), (keys::SSH_PASSWORD, "b")]].concat(),
        );
        self.server.create(CLUSTER, infrastructure("Cluster", "c", self.cluster_spec.clone()));
        let spec = json!({"infrastructureRef": {"kind": "ProxmoxCluster", "name": "c"}});
        self.server
            .create("clusters/c", json!({"apiVersion": CAPI, "kind": "Cluster", "spec": spec}));
        self.until_true(CLUSTER, "Ready").await;
        let status = json!({"initialization": {"infrastructureProvisioned": true}});
        self.server.patch("clusters/c", json!({"status": status}));
    }

    pub fn add_machine(&self) {
        self.add_machine_with(json!({}));
    }

    /// With `changes` to the whole ProxmoxMachine.
    pub fn add_machine_with(&self, changes: Value) {
        self.add_named("a", json!({}), changes);
    }

    /// With changes to the whole Machine, and to the whole ProxmoxMachine.
    pub fn add_named(&self, name: &str, owner_changes: Value, changes: Value) {
        if self.server.get("secrets/bootstrap").is_null() {
            self.add_secret("secrets/bootstrap", &[("value", self.bootstrap)]);
        }
        let spec = json!({
            "infrastructureRef": {"kind": "ProxmoxMachine", "name": name},
            "bootstrap": {"dataSecretName": "bootstrap"},
        });
        let mut owner = json!({"apiVersion": CAPI, "kind": "Machine", "spec": spec});
        merge(&mut owner, owner_changes);
        self.server.create(&format!("machines/{name}"), owner);
        let mut machine = infrastructure("Machine", name, self.machine_spec.clone());
        merge(&mut machine, changes);
        self.server.create(&format!("proxmoxmachines/{name}"), machine);
    }

    /// Waits for the VM to run, has its guest join, and waits for the seed to go if it may.
    pub async fn bring_up(&self) {
        self.until_true(MACHINE, "Ready").await;
        self.server.patch("machines/a", json!({"status": {"nodeRef": {"name": "a"}}}));
        self.until("the seed to go", || {
            self.claim().unwrap().seed.is_none_or(|seed| seed.form == SeedForm::Cappx)
        })
        .await;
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
            assert!(start.elapsed() < WAIT_TIMEOUT, "waited in vain for {what}:{}", self.faults());
            sleep(start.elapsed() / 20 + Duration::from_millis(20)).await;
        }
    }

    /// A line for each condition of any object that is not as it should be.
    fn faults(&self) -> String {
        let kinds = ["clusters", "machines", "vms", "nodemaintenances", "rebalances"];
        let mut lines = String::new();
        for object in kinds.iter().flat_map(|kind| self.server.list(&format!("proxmox{kind}"))) {
            for found in object["status"]["conditions"].as_array().into_iter().flatten() {
                if (found["status"] == "True") == (found["type"] == "Paused") {
                    let [kind, reason, message] =
                        ["type", "reason", "message"].map(|key| &found[key]);
                    lines += &format!("\n{} {kind} {reason} {message}", object["metadata"]["name"]);
                }
            }
        }
        lines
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

    /// Checks Proxmox and the objects, once all is at rest.
    pub async fn audit(&self) {
        self.deployment.assert_at_rest().await;
        let [cluster, machine] = [CLUSTER, MACHINE].map(|name| self.server.get(name));
        let keeps_seed =
            self.claim().is_some_and(|claim| claim.seed_form() == Some(SeedForm::Cappx));
        let joined = !(keeps_seed || self.server.get("machines/a")["status"].is_null());
        let expected = ExpectedState { claim: self.claim(), joined, gone: machine.is_null() };
        audit_proxmox(&self.proxmox, &[expected], &self.strangers, &BTreeSet::new());
        let is_enrolled = machine["spec"]["highAvailability"]["enabled"] == true;
        let mut entries = ha_entries(&self.proxmox).await;
        let sid = self.claim().map(|claim| claim.vmid.sid()).unwrap_or_default();
        entries.retain(|entry| entry.contains(&sid) || entry.starts_with("capve-"));
        assert_eq!(entries.len(), if is_enrolled { 2 } else { 0 }, "{entries:?}");
        assert!(!cluster.to_string().contains(keys::ABANDONED_PREFIX), "a record has leaked");
        let has_storage = self.proxmox.simulator.has_storage(SNIPPET_STORAGE);
        assert_eq!(has_storage, cluster["spec"]["bootstrapDelivery"] == "Snippets", "the storage");
        let reported = machine["status"]["addresses"].as_array().into_iter().flatten().skip(1);
        let in_use = (reported.map(|entry| &entry["address"]))
            .chain(cluster.pointer("/spec/controlPlaneEndpoint/host"))
            .filter(|_| self.ipam.is_some());
        assert_eq!(self.leased(), in_use.map(Value::to_string).collect(), "the pools' addresses");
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
