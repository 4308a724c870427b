//! An IPAM provider for the tests on a paused clock, where the in-cluster provider cannot run. It is
//! written from Cluster API's contract, and shares no code with CAPVE.

use std::{pin::pin, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, from_value, json};
use tokio::{task::JoinSet, time::sleep};

const GROUP: &str = "ipam.lab.example";
const KIND: &str = "LabPool";
const CONTRACT: &str = "ipam.cluster.x-k8s.io";
const FINALIZER: &str = "ipam.lab.example/release";

/// A pool. Its `spec` has `addresses`, `prefix`, and perhaps `gateway`.
pub fn pool(name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1"), "kind": KIND, "metadata": {"name": name}, "spec": spec})
}

pub fn reference(pool: &str) -> Value {
    json!({"apiGroup": GROUP, "kind": KIND, "name": pool})
}

/// Answers claims until the result is dropped.
pub fn start(client: Client, namespace: &str) -> JoinSet<()> {
    let api = |group, version, kind| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Api::namespaced_with(client.clone(), namespace, &resource)
    };
    let provider = Provider {
        claims: api(CONTRACT, "v1beta2", "IPAddressClaim"),
        addresses: api(CONTRACT, "v1beta2", "IPAddress"),
        clusters: api("cluster.x-k8s.io", "v1beta2", "Cluster"),
        pools: api(GROUP, "v1", KIND),
    };
    JoinSet::from_iter([provider.run()])
}

struct Provider {
    claims: Api<DynamicObject>,
    addresses: Api<DynamicObject>,
    clusters: Api<DynamicObject>,
    pools: Api<DynamicObject>,
}

impl Provider {
    async fn run(self) {
        let mut changes = pin!(watcher(self.claims.clone(), Default::default()).default_backoff());
        loop {
            let claims = self.claims.list(&Default::default()).await;
            let mut is_done = claims.is_ok();
            for claim in claims.into_iter().flatten() {
                is_done &= self.serve(&claim).await.unwrap_or(false);
            }
            tokio::select! {
                _ = changes.next() => {}
                () = sleep(Duration::from_secs(1)), if !is_done => {}
            }
        }
    }

    /// Returns whether nothing is left to do for `claim`.
    async fn serve(&self, claim: &DynamicObject) -> Result<bool> {
        let (name, spec) = (claim.name_any(), &claim.data["spec"]);
        let is_deleting = claim.metadata.deletion_timestamp.is_some();
        if let Some(cluster) = spec["clusterName"].as_str() {
            let cluster = self.clusters.get_opt(cluster).await?;
            if cluster.map_or(!is_deleting, |cluster| cluster.data["spec"]["paused"] == true) {
                return Ok(false);
            }
        }
        if claim.annotations().contains_key("cluster.x-k8s.io/paused") {
            return Ok(false);
        }
        let address = self.addresses.get_opt(&name).await?;
        if is_deleting && address.is_some() {
            self.addresses.delete(&name, &Default::default()).await?;
        }
        if claim.finalizers().is_empty() != is_deleting {
            let finalizers = Vec::from_iter((!is_deleting).then_some(FINALIZER));
            let patch = Patch::Merge(json!({"metadata": {"finalizers": finalizers}}));
            self.claims.patch(&name, &Default::default(), &patch).await?;
        }
        if is_deleting || !claim.data["status"]["addressRef"].is_null() {
            return Ok(true);
        }

        let outcome = if address.is_some() { Ok(()) } else { self.allocate(claim).await? };
        let ready = json!({
            "type": "Ready", "status": if outcome.is_ok() { "True" } else { "False" },
            "reason": outcome.err().unwrap_or("Ready"), "message": "from the lab's provider",
            "lastTransitionTime": "2020-01-01T00:00:00Z",
        });
        let status = json!({"conditions": [ready], "addressRef": outcome.ok().map(|()| json!({"name": name}))});
        self.claims
            .patch_status(&name, &Default::default(), &Patch::Merge(json!({"status": status})))
            .await?;
        Ok(outcome.is_ok())
    }

    /// Gives `claim` an address. The inner error is the contract's reason.
    async fn allocate(&self, claim: &DynamicObject) -> Result<Result<(), &'static str>> {
        let reference = &claim.data["spec"]["poolRef"];
        let pool = self.pools.get_opt(reference["name"].as_str().unwrap_or_default()).await?;
        let Some(pool) = pool else { return Ok(Err("PoolNotReady")) };
        let spec = &pool.data["spec"];
        let taken = self.addresses.list(&Default::default()).await?;
        let is_free =
            |ip: &&Value| taken.iter().all(|address| address.data["spec"]["address"] != **ip);
        let Some(ip) = spec["addresses"].as_array().into_iter().flatten().find(is_free) else {
            return Ok(Err("PoolExhausted"));
        };

        let owner = |api_version: String, kind: &str, object: &DynamicObject| {
            json!({
                "apiVersion": api_version, "kind": kind, "name": object.name_any(), "uid": object.uid(),
                "controller": kind != KIND, "blockOwnerDeletion": true,
            })
        };
        let version = format!("{CONTRACT}/v1beta2");
        let owners = [
            owner(version.clone(), "IPAddressClaim", claim),
            owner(format!("{GROUP}/v1"), KIND, &pool),
        ];
        let address = json!({
            "apiVersion": version, "kind": "IPAddress",
            "metadata": {"name": claim.name_any(), "ownerReferences": owners},
            "spec": {
                "address": ip, "prefix": spec["prefix"], "gateway": spec["gateway"],
                "claimRef": {"name": claim.name_any()}, "poolRef": reference,
            },
        });
        self.addresses.create(&Default::default(), &from_value(address)?).await?;
        Ok(Ok(()))
    }
}
