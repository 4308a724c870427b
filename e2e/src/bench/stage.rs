//! A management cluster in which the benchmark plays Cluster API's part.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use capve_api::keys;
use capve_simulator::{IdleGuests, LoggedTask, Profile, Release, Server, Simulator, Timing};
use capve_vm::Claim;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::kubernetes::{CAPI, Kubernetes, OURS, each, path};
use crate::{
    Installed, Management, Process, Settings, condition,
    proxmox::{IMAGE_URL, Proxmox, TOKEN_ID},
    wait::soon,
};

const WAIT_TIMEOUT: u64 = 600;

pub struct Stage {
    pub kubernetes: Kubernetes,
    pub management: Management,
}

/// A simulated Proxmox with the benchmark's timing, and its port.
pub struct Site {
    pub proxmox: Proxmox,
    pub server: Server,
}

/// A ProxmoxMachine and its Machine.
pub struct Pair {
    pub machine: Value,
    pub owner: Value,
}

impl Site {
    pub async fn start(nodes: usize) -> Result<Self> {
        let mut profile = Profile::cluster(Release::V9, nodes).with_shared_storages();
        profile.timing = Timing::benchmark();
        let guests = Arc::new(IdleGuests(profile.timing.agent));
        let proxmox = Proxmox::new(profile, guests)?;
        Ok(Self { server: Server::start(proxmox.simulator.clone(), 0).await?, proxmox })
    }

    pub fn simulator(&self) -> &Simulator {
        &self.proxmox.simulator
    }

    pub fn server_ref(&self, secret: &str) -> Value {
        json!({"endpoint": self.server.url(), "secretRef": {"name": secret}})
    }

    pub fn secret(&self, namespace: &str, name: &str) -> Value {
        let data = json!({
            keys::TOKEN_ID: TOKEN_ID, keys::TOKEN_SECRET: self.proxmox.token_secret,
            keys::CA: self.simulator().ca_pem(),
        });
        secret(namespace, name, data)
    }

    /// A worker of the cluster in `namespace`, with no bootstrap data yet.
    pub fn pair(&self, namespace: &str, name: &str, mut spec: Value) -> Pair {
        spec["image"]["url"] = json!(IMAGE_URL);
        spec["image"]["checksum"] = json!(self.proxmox.image_checksum());
        spec["hardware"] = json!({"cpu": 1, "memory": 1024, "disk": "20G"});
        let reference = |group, kind| json!({"apiGroup": group, "kind": kind, "name": name});
        let owner = json!({
            "clusterName": "c",
            "bootstrap": {"configRef": reference("bootstrap.cluster.x-k8s.io", "KubeadmConfig")},
            "infrastructureRef": reference("infrastructure.cluster.x-k8s.io", "ProxmoxMachine"),
        });
        let [mut machine, owner] = owned("Machine", namespace, name, [spec, owner]);
        machine["metadata"]["labels"][keys::capi::DEPLOYMENT_NAME] = json!("workers");
        Pair { machine, owner }
    }

    /// The Proxmox tasks of `kind` that began at or after `since`.
    pub fn tasks(&self, kind: &str, since: f64) -> Vec<LoggedTask> {
        let mut tasks = self.simulator().tasks();
        tasks.retain(|task| task.kind == kind && task.started >= since);
        tasks
    }

    /// Waits for `count` successful tasks that pass `counts`. Returns their end times, in order,
    /// counted from `since`.
    pub async fn ends(
        &self,
        kind: &str,
        since: f64,
        count: usize,
        counts: impl Fn(&LoggedTask) -> bool,
    ) -> Result<Vec<f64>> {
        let wait = async {
            loop {
                let tasks = self.tasks(kind, since);
                let good =
                    tasks.iter().filter(|it| it.status.as_deref() == Some("OK") && counts(it));
                let mut ends = Vec::from_iter(good.filter_map(|task| Some(task.ended? - since)));
                if ends.len() >= count {
                    ends.sort_by(f64::total_cmp);
                    return ends;
                }
                sleep(Duration::from_millis(500)).await;
            }
        };
        Ok(timeout(Duration::from_secs(WAIT_TIMEOUT), wait).await?)
    }

    /// The number of requests answered between `from` and `to`, and how many of those were writes.
    pub fn requests(&self, from: f64, to: f64) -> [usize; 2] {
        let mut all = self.simulator().requests();
        all.retain(|request| (from..=to).contains(&request.second));
        [all.len(), all.iter().filter(|request| request.method != "GET").count()]
    }

    /// The requests and tasks that have failed so far, but for calls to agents that are not up yet.
    pub fn failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        for request in self.simulator().requests() {
            if request.status != 200 && !request.path.contains("/agent/") {
                failures.push(format!("{} {}: {}", request.method, request.path, request.status));
            }
        }
        for task in self.simulator().tasks() {
            if let Some(status) = task.status.filter(|status| status != "OK") {
                failures.push(format!("{} on {}: {status}", task.kind, task.node));
            }
        }
        failures
    }
}

pub fn last(ends: &[f64]) -> f64 {
    ends.last().copied().unwrap_or_default()
}

pub fn secret(namespace: &str, name: &str, data: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})
}

/// One of our objects, and Cluster API's `kind` that owns it.
fn owned(kind: &str, namespace: &str, name: &str, [ours, theirs]: [Value; 2]) -> [Value; 2] {
    let metadata =
        json!({"namespace": namespace, "name": name, "labels": {keys::capi::CLUSTER_NAME: "c"}});
    let mut object = json!({"apiVersion": OURS, "kind": format!("Proxmox{kind}"), "metadata": metadata, "spec": ours});
    object["metadata"]["ownerReferences"] =
        json!([{"apiVersion": CAPI, "kind": kind, "name": name, "uid": "owner"}]);
    [object, json!({"apiVersion": CAPI, "kind": kind, "metadata": metadata, "spec": theirs})]
}

impl Stage {
    pub async fn start(settings: &Settings) -> Result<Self> {
        super::clear(settings)?;
        let management = Management::start_with(settings, Installed::Kinds).await?;
        Ok(Self { kubernetes: Kubernetes::new(management.server.client.clone()), management })
    }

    pub async fn start_manager(&self) -> Result<Process> {
        self.management.start_manager("capve", &[]).await
    }

    /// Makes `namespace`, and a cluster in it that is ready for machines. The manager must run.
    pub async fn add_cluster(
        &self,
        namespace: &str,
        site: &Site,
        mut spec: Value,
    ) -> Result<Value> {
        self.management.shell.run(&format!("kubectl create namespace {namespace}")).await?;
        spec["serverRef"] = site.server_ref("credentials");
        let reference = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "ProxmoxCluster", "name": "c"});
        let [ours, cluster] =
            owned("Cluster", namespace, "c", [spec, json!({"infrastructureRef": reference})]);
        let bootstrap = secret(
            namespace,
            "bootstrap",
            json!({"value": "#cloud-config\nruncmd: [kubeadm join]\n"}),
        );
        for object in [&site.secret(namespace, "credentials"), &bootstrap, &cluster, &ours] {
            self.kubernetes.create(object).await?;
        }
        self.until(&ours, "Ready", "Connected").await?;
        let status = json!({"status": {"initialization": {"infrastructureProvisioned": true}}});
        self.kubernetes.patch(&format!("{}/status", path(&cluster)), status).await?;
        Ok(ours)
    }

    /// Waits for a condition of `object` to have `reason`, and returns it as it then is.
    pub async fn until(&self, object: &Value, kind: &str, reason: &str) -> Result<Value> {
        soon(reason, WAIT_TIMEOUT, || async {
            let found = self.kubernetes.get(&path(object)).await?;
            ensure!(condition(&found, kind)["reason"] == reason, "{}", found["status"]);
            Ok(found)
        })
        .await
    }

    pub async fn create(&self, pairs: &[Pair]) -> Result<()> {
        let objects = pairs.iter().flat_map(|pair| [&pair.owner, &pair.machine]);
        each(objects.map(|object| self.kubernetes.create(object))).await
    }

    /// Makes the objects, and waits until they lack only their bootstrap data.
    pub async fn prepare(&self, pairs: &[Pair]) -> Result<()> {
        self.create(pairs).await?;
        each(pairs.iter().map(|it| self.until(&it.machine, "Ready", "WaitingForBootstrapData")))
            .await
    }

    /// Gives the machines their bootstrap data.
    pub async fn release(&self, pairs: &[Pair]) -> Result<()> {
        let patch = json!({"spec": {"bootstrap": {"dataSecretName": "bootstrap"}}});
        each(
            pairs
                .iter()
                .map(async |pair| self.kubernetes.patch(&path(&pair.owner), patch.clone()).await),
        )
        .await
    }

    pub async fn until_running(&self, pairs: &[Pair]) -> Result<()> {
        each(pairs.iter().map(|pair| self.until(&pair.machine, "Ready", "VMRunning"))).await
    }

    /// Waits until a machine that has joined has its addresses, and its claim has no seed.
    pub async fn until_seedless(&self, machine: &Value) -> Result<()> {
        soon("the seed to go", WAIT_TIMEOUT, || async {
            let found = self.until(machine, "AddressesKnown", "AsExpected").await?;
            let claim = found["metadata"]["annotations"][keys::CLAIM].as_str().unwrap_or_default();
            ensure!(claim.parse::<Claim>()?.seed.is_none(), "the claim is {claim}");
            Ok(())
        })
        .await
    }

    pub async fn delete(&self, pairs: &[Pair]) -> Result<()> {
        each(pairs.iter().map(|pair| self.kubernetes.delete(&pair.machine))).await
    }

    pub async fn until_gone(&self, pairs: &[Pair]) -> Result<()> {
        each(pairs.iter().map(|pair| {
            soon("a machine to go", WAIT_TIMEOUT, || async {
                ensure!(self.kubernetes.get(&path(&pair.machine)).await.is_err(), "it is there");
                Ok(())
            })
        }))
        .await
    }
}
