//! What `kubeadm init` and `kubeadm join` leave behind that Cluster API looks for.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Secret};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use parking_lot::Mutex;
use serde_json::{Value, from_value, json};

use super::Seed;
use crate::{
    kubernetes::{ApiServer, Host},
    pki::Pair,
};

const SYSTEM: &str = "kube-system";
const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";

/// One API server for each control plane endpoint. It outlives the guest that started it.
#[derive(Default)]
pub struct Workloads(Mutex<HashMap<String, Workload>>);

struct Workload {
    server: ApiServer,
    /// Whether its first machine has installed a network add-on, without which no Node is Ready.
    has_cni: bool,
}

impl Workloads {
    pub async fn bootstrap(
        &self,
        host: &Host,
        seed: &Seed,
        system_uuid: Option<&str>,
    ) -> Result<()> {
        let ((client, has_cni), config, is_control_plane) = if seed.runs("kubeadm init") {
            let file = "/run/kubeadm/kubeadm.yaml";
            let cluster = document(seed, file, "ClusterConfiguration")?;
            (
                self.init(host, seed, &cluster).await?,
                document(seed, file, "InitConfiguration")?,
                true,
            )
        } else if seed.runs("kubeadm join") {
            let config =
                document(seed, "/run/kubeadm/kubeadm-join-config.yaml", "JoinConfiguration")?;
            let is_control_plane = !config["controlPlane"].is_null();
            (self.discover(&config["discovery"]["bootstrapToken"]).await?, config, is_control_plane)
        } else {
            return Ok(());
        };

        let node = node(seed, &config["nodeRegistration"], is_control_plane, has_cni, system_uuid)?;
        let name = Api::all(client.clone())
            .create(&PostParams::default(), &node)
            .await?
            .metadata
            .name
            .unwrap_or_default();
        if is_control_plane {
            for component in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
                add_static_pod(&client, component, &name).await?;
            }
        }
        Ok(())
    }

    async fn init(&self, host: &Host, seed: &Seed, cluster: &Value) -> Result<(Client, bool)> {
        let endpoint = cluster["controlPlaneEndpoint"].as_str().unwrap_or_default();
        let address = endpoint.parse().context("a modelled control plane needs an IPv4 address")?;
        let pki = |file| {
            seed.file(&format!("/etc/kubernetes/pki/{file}"))
                .with_context(|| format!("the seed has no {file}"))
        };
        let ca = Pair { certificate: pki("ca.crt")?.to_owned(), key: pki("ca.key")?.to_owned() };

        // A new cluster at the address of a deleted one.
        drop(self.0.lock().remove(endpoint));
        let name =
            format!("workload-{}", seed.meta_data["local-hostname"].as_str().unwrap_or_default());
        let server = host.api_server(&name, address, &ca, pki("sa.key")?).await?;
        let client = server.client.clone();
        let settings = seed.file("/etc/capve/settings").unwrap_or_default();
        let has_cni = seed.runs("/etc/capve/install-cni.sh") && settings.contains("cni_url=http");
        self.0.lock().insert(endpoint.to_owned(), Workload { server, has_cni });

        let config = json!({"metadata": {"name": "kubeadm-config"}, "data": {"ClusterConfiguration": cluster.to_string()}});
        Api::<ConfigMap>::namespaced(client.clone(), SYSTEM)
            .create(&PostParams::default(), &from_value(config)?)
            .await?;
        Ok((client, has_cni))
    }

    /// The cluster that a join names, if its token is good there.
    async fn discover(&self, discovery: &Value) -> Result<(Client, bool)> {
        let endpoint = discovery["apiServerEndpoint"].as_str().unwrap_or_default();
        let found = self.0.lock().get(endpoint).map(|it| (it.server.client.clone(), it.has_cni));
        let (client, has_cni) = found.with_context(|| format!("nothing answers at {endpoint}"))?;
        let (id, secret) = discovery["token"]
            .as_str()
            .and_then(|token| token.split_once('.'))
            .context("the join has no token")?;
        let token = Api::<Secret>::namespaced(client.clone(), SYSTEM)
            .get(&format!("bootstrap-token-{id}"))
            .await?;
        ensure!(
            token
                .data
                .unwrap_or_default()
                .get("token-secret")
                .is_some_and(|known| known.0 == secret.as_bytes()),
            "the token is wrong"
        );
        Ok((client, has_cni))
    }
}

fn document(seed: &Seed, path: &str, kind: &str) -> Result<Value> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(
        seed.file(path).with_context(|| format!("the seed has no {path}"))?,
    )?;
    documents
        .into_iter()
        .find(|document| document["kind"] == kind)
        .with_context(|| format!("{path} has no {kind}"))
}

/// The Node that the kubelet registers. Its provider ID comes only from the kubelet's arguments.
fn node(
    seed: &Seed,
    registration: &Value,
    is_control_plane: bool,
    is_ready: bool,
    system_uuid: Option<&str>,
) -> Result<Node> {
    let mut arguments = registration["kubeletExtraArgs"].as_array().into_iter().flatten();
    let provider_id = arguments
        .find(|argument| argument["name"] == "provider-id")
        // systemd takes the quotes out of the kubelet's arguments.
        .and_then(|argument| Some(argument["value"].as_str()?.replace('\'', "")));
    let (mut labels, mut taints) = (json!({}), registration["taints"].clone());
    if is_control_plane {
        labels[CONTROL_PLANE_ROLE] = json!("");
        if taints.is_null() {
            taints = json!([{"key": CONTROL_PLANE_ROLE, "effect": "NoSchedule"}]);
        }
    }
    let conditions = [
        ("Ready", if is_ready { "True" } else { "False" }),
        ("MemoryPressure", "False"),
        ("DiskPressure", "False"),
        ("PIDPressure", "False"),
    ];
    Ok(from_value(json!({
        "metadata": {"name": registration.get("name").unwrap_or(&seed.meta_data["local-hostname"]), "labels": labels},
        "spec": {"providerID": provider_id, "taints": taints},
        "status": {
            "conditions": conditions.map(|(kind, status)| json!({"type": kind, "status": status})),
            "nodeInfo": {"kubeletVersion": seed.meta_data["kubernetes_version"], "systemUUID": system_uuid},
        },
    }))?)
}

async fn add_static_pod(client: &Client, component: &str, node: &str) -> Result<()> {
    let (pods, name) =
        (Api::<Pod>::namespaced(client.clone(), SYSTEM), format!("{component}-{node}"));
    let pod = json!({
        "metadata": {
            "name": name,
            "labels": {"tier": "control-plane", "component": component},
            // A mirror Pod needs no ServiceAccount, and a drain leaves it alone.
            "annotations": {"kubernetes.io/config.mirror": "modelled"},
        },
        "spec": {"nodeName": node, "containers": [{"name": component, "image": component}]},
    });
    pods.create(&PostParams::default(), &from_value(pod)?).await?;
    let running = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    pods.patch_status(&name, &PatchParams::default(), &Patch::Merge(running)).await?;
    Ok(())
}
