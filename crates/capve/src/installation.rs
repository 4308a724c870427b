//! Names this manager's share of a management cluster, for the stamp on its base templates.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use sha2::{Digest, Sha256};

/// It outlasts a reinstall, and tells nothing of the cluster.
pub async fn identify(
    client: &Client,
    namespace: &Option<String>,
    watch_filter: &Option<String>,
) -> Result<String> {
    let system = Api::<Namespace>::all(client.clone()).get("kube-system").await;
    let uid =
        system.context("cannot read the namespace kube-system; check the manager's RBAC")?.uid();
    let parts = [&uid, namespace, watch_filter].map(|part| part.as_deref().unwrap_or_default());
    Ok(hex::encode(&Sha256::digest(parts.join("/"))[..6]))
}
