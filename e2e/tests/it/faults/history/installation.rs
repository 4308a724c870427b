//! One management cluster: its API server, its manager and its token. The test plays Cluster API.

use std::time::Duration;

use capve_api::keys;
use capve_e2e::proxmox::{Proxmox, USER};
use capve_scheduler::Scheduler;
use capve_site::Sites;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    NODES,
    sequencer::{Behind, RequestSequencer},
};
use crate::support::{
    CLOUD_CONFIG, IGNITION,
    api_server::ApiServer,
    deployment::Deployment,
    fault_injector::{SimulatedEnvironment, endpoint},
    fixture::{GROUP, condition},
};

pub const CLUSTER: &str = "proxmoxclusters/c";
pub const CAPI: &str = "cluster.x-k8s.io/v1beta2";

pub struct Installation {
    pub id: &'static str,
    /// Its token's ID, by which the audit tells who wrote.
    pub token: String,
    pub server: ApiServer,
    pub deployment: Deployment,
    pub server_ref: Value,
}

/// The metadata of one of our objects that Cluster API's `kind` of the same name owns.
pub fn owned_by(kind: &str, name: &str) -> Value {
    let owner = json!({"apiVersion": CAPI, "kind": kind, "name": name, "uid": "owner"});
    json!({"ownerReferences": [owner], "labels": {keys::capi::CLUSTER_NAME: "c"}})
}

fn deploy(
    id: &'static str,
    server: ApiServer,
    proxmox: Proxmox,
    sequencer: RequestSequencer,
) -> Deployment {
    Deployment::start_with(id, move |injector| {
        let inner = SimulatedEnvironment(vec![proxmox.simulator.clone()], injector.clone());
        let world = Behind { sequencer: sequencer.clone(), installation: id, inner };
        let sequencer = sequencer.clone();
        let client = server.delayed_client(injector, move |request| {
            let sequencer = sequencer.clone();
            async move { sequencer.pass(format!("{id} {request}")).await }
        });
        (client, Sites::within(world, Scheduler::default()))
    })
}

impl Installation {
    /// Returns once its Cluster is ready for machines. It knows the APIs of `endpoints` nodes.
    pub async fn start(
        number: usize,
        proxmox: &Proxmox,
        endpoints: usize,
        sequencer: &RequestSequencer,
    ) -> Self {
        let (id, server) = (["first", "second"][number], ApiServer::default());
        let token = format!("{USER}!{id}");
        let secret = proxmox.simulator.add_token(&token);
        server.create_secret(
            "secrets/credentials",
            &[(keys::TOKEN_ID, &token), (keys::TOKEN_SECRET, &secret)],
        );
        server.create_secret("secrets/cloud-config", &[("value", CLOUD_CONFIG)]);
        server.create_secret("secrets/ignition", &[("value", IGNITION)]);

        let server_ref = json!({
            "endpoint": endpoint(NODES[0]), "secretRef": {"name": "credentials"},
            "fallbackEndpoints": Vec::from_iter(NODES[1..endpoints].iter().map(|node| endpoint(node))),
        });
        let cluster = json!({
            "apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxCluster",
            "metadata": owned_by("Cluster", "c"), "spec": {"serverRef": server_ref},
        });
        server.create(CLUSTER, cluster);
        let owner = json!({
            "apiVersion": CAPI, "kind": "Cluster",
            "spec": {"infrastructureRef": {"kind": "ProxmoxCluster", "name": "c"}},
            "status": {"initialization": {"infrastructureProvisioned": true}},
        });
        server.create("clusters/c", owner);

        let deployment = deploy(id, server.clone(), proxmox.clone(), sequencer.clone());
        sleep(Duration::from_secs(1)).await;
        let cluster = server.get(CLUSTER);
        assert_eq!(condition(&cluster, "Ready")["status"], "True", "{cluster}");
        Self { id, token, server, deployment, server_ref }
    }
}
