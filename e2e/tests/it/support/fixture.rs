//! A namespace in the shared lab, with a Proxmox of its own and a Cluster that has no control plane:
//! the cheap way to take single machines through the real controllers.

use anyhow::{Context, ensure};
use base64::prelude::*;
pub use capve_e2e::condition;
use capve_e2e::{
    Shell, eventually,
    proxmox::{Proxmox, TOKEN_ID},
};
use capve_simulator::Server;
use serde_json::{Value, json};

use super::{CLOUD_CONFIG, labs, machine_spec, merge, three_nodes};

pub const GROUP: &str = "infrastructure.cluster.x-k8s.io";
/// Generous, because a failure is all that ever waits this long.
pub const WAIT_TIMEOUT: u64 = 600;

pub struct Fixture {
    pub shell: Shell,
    pub namespace: &'static str,
    pub proxmox: Proxmox,
    pub server: Server,
    /// The watch filter that its objects are labelled with.
    pub filter: &'static str,
}

impl Fixture {
    pub async fn new(namespace: &'static str) -> Self {
        Self::on(&labs::shared().await.0.shell, namespace, super::proxmox(three_nodes())).await
    }

    pub async fn on(shell: &Shell, namespace: &'static str, proxmox: Proxmox) -> Self {
        shell.run(&format!("kubectl create namespace {namespace}")).await.unwrap();
        let server = Server::start(proxmox.simulator.clone(), 0).await.unwrap();
        Self { shell: shell.clone(), namespace, proxmox, server, filter: labs::SHARED_FILTER }
    }

    pub fn object(&self, api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
        let metadata = json!({"name": name, "namespace": self.namespace, "labels": {"cluster.x-k8s.io/watch-filter": self.filter}});
        let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        merge(&mut object, fields);
        object
    }

    pub fn credentials(&self) -> Value {
        json!({"PROXMOX_TOKENID": TOKEN_ID, "PROXMOX_SECRET": self.proxmox.token_secret, "ca.crt": self.proxmox.simulator.ca_pem()})
    }

    /// Creates Cluster and ProxmoxCluster `c`, and Secret `credentials`, each with its changes.
    pub async fn create_cluster_with(&self, spec_changes: Value, credential_changes: Value) {
        let mut credentials = self.credentials();
        merge(&mut credentials, credential_changes);
        let mut spec = json!({"serverRef": {"endpoint": self.server.url(), "secretRef": {"name": "credentials"}}});
        merge(&mut spec, spec_changes);
        let infrastructure = json!({"apiGroup": GROUP, "kind": "ProxmoxCluster", "name": "c"});
        let objects = [
            self.object("v1", "Secret", "credentials", json!({"stringData": credentials})),
            self.object(
                "v1",
                "Secret",
                "bootstrap",
                json!({"stringData": {"value": CLOUD_CONFIG}}),
            ),
            self.object(&format!("{GROUP}/v1beta1"), "ProxmoxCluster", "c", json!({"spec": spec})),
            self.object(
                "cluster.x-k8s.io/v1beta2",
                "Cluster",
                "c",
                json!({"spec": {"infrastructureRef": infrastructure}}),
            ),
        ];
        self.shell.apply(&objects).await.unwrap();
    }

    pub async fn create_cluster(&self) {
        self.create_cluster_with(json!({}), json!({})).await;
    }

    /// A ProxmoxMachine and its Machine.
    pub fn machine(&self, name: &str, spec: Value) -> [Value; 2] {
        let machine = json!({
            "clusterName": "c", "bootstrap": {"dataSecretName": "bootstrap"},
            "infrastructureRef": {"apiGroup": GROUP, "kind": "ProxmoxMachine", "name": name},
        });
        [
            self.object(
                &format!("{GROUP}/v1beta1"),
                "ProxmoxMachine",
                name,
                json!({"spec": machine_spec(&self.proxmox, spec)}),
            ),
            self.object("cluster.x-k8s.io/v1beta2", "Machine", name, json!({"spec": machine})),
        ]
    }

    /// Creates a machine whose bootstrap data is `bootstrap`.
    pub async fn boot(&self, name: &str, spec: Value, bootstrap: impl AsRef<[u8]>) {
        let [infrastructure, mut machine] = self.machine(name, spec);
        machine["spec"]["bootstrap"]["dataSecretName"] = json!(name);
        let secret = self.object(
            "v1",
            "Secret",
            name,
            json!({"data": {"value": BASE64_STANDARD.encode(bootstrap)}}),
        );
        self.shell.apply(&[secret, infrastructure, machine]).await.unwrap();
    }

    /// Tells the controllers that a machine has joined, in a cluster that has no API server to join.
    pub async fn pretend_joined(&self, name: &str) {
        self.patch(
            &format!("machine/{name} --subresource status"),
            json!({"status": {"nodeRef": {"name": name}}}),
        )
        .await;
    }

    pub async fn create_machine(&self, name: &str, spec: Value) {
        self.shell.apply(&self.machine(name, spec)).await.unwrap();
    }

    /// Runs kubectl in the namespace.
    pub async fn kubectl(&self, arguments: &str) -> String {
        self.shell.run(&format!("kubectl -n {} {arguments}", self.namespace)).await.unwrap()
    }

    pub async fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json")).await).unwrap()
    }

    /// Merges `patch` in, and returns kubectl's warnings.
    pub async fn patch(&self, object: &str, patch: Value) -> String {
        let command = format!(
            "kubectl -n {} patch {object} --type merge --patch-file /dev/stdin",
            self.namespace
        );
        self.shell.pipe_with_warnings(&command, &patch.to_string()).await.unwrap().1
    }

    /// Waits until `object`, such as `pxm/a`, passes `check`, and returns it.
    pub async fn until(&self, object: &str, check: impl Fn(&Value) -> bool) -> Value {
        let attempt = || async {
            let found = self.shell.get(&format!("{object} -n {}", self.namespace)).await?;
            ensure!(check(&found), "it is {}", found.get("status").unwrap_or(&found));
            Ok(found)
        };
        eventually(object, WAIT_TIMEOUT, attempt).await.unwrap()
    }

    /// Waits until a condition has `reason`, and returns its message.
    pub async fn until_reason(&self, object: &str, kind: &str, reason: &str) -> String {
        let found = self.until(object, |found| condition(found, kind)["reason"] == reason).await;
        condition(&found, kind)["message"].as_str().unwrap_or_default().to_owned()
    }

    pub async fn until_running(&self, machine: &str) -> Value {
        self.until(&format!("pxm/{machine}"), |found| condition(found, "Ready")["status"] == "True")
            .await
    }

    /// Waits for an event with `reason`, and returns its message.
    pub async fn until_event(&self, reason: &str) -> String {
        let list = format!("events -n {} --field-selector reason={reason}", self.namespace);
        let attempt = || async { self.shell.list(&list).await?.pop().context("there is none") };
        eventually(reason, WAIT_TIMEOUT, attempt).await.unwrap()["message"].to_string()
    }

    pub async fn until_gone(&self, object: &str) {
        let attempt = || async {
            let found = self
                .kubectl(&format!(
                    "get {object} --ignore-not-found -o jsonpath={{..status}}{{..uid}}"
                ))
                .await;
            found.is_empty().then_some(()).context(found)
        };
        eventually(&format!("{object} to go"), WAIT_TIMEOUT, attempt).await.unwrap();
    }

    pub async fn delete(&self, object: &str) {
        self.kubectl(&format!("delete {object} --wait=false")).await;
    }

    /// The ISO in the drive of a machine's VM.
    pub fn seed_of(&self, machine: &str) -> bytes::Bytes {
        let vm = self
            .proxmox
            .simulator
            .vms()
            .into_iter()
            .find(|vm| vm.config["name"] == machine)
            .unwrap();
        self.proxmox
            .simulator
            .file(&vm.node, vm.config["scsi30"].split(',').next().unwrap())
            .unwrap()
    }

    /// The API path of a machine's VM.
    pub async fn vm_path(&self, machine: &str) -> String {
        let status = &self.get(&format!("pxm/{machine}")).await["status"];
        format!("/nodes/{}/qemu/{}", status["node"].as_str().unwrap(), status["vmID"])
    }
}
