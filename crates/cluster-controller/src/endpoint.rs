//! Takes the control plane's address from a pool.

use capve_api::{ProxmoxCluster, conditions::Reason};
use capve_controller::{
    Context, Finding, Object,
    ipam::{self, Wish},
};
use serde_json::json;

const DEFAULT_PORT: u16 = 6443;

pub fn wish(cluster: &ProxmoxCluster) -> Option<Wish> {
    let pool = cluster.spec.control_plane_endpoint_from_pool.clone()?;
    Some(Wish { purpose: "control-plane-endpoint".to_owned(), pool })
}

/// How it stands with an address from a pool.
pub enum Endpoint {
    NotFromPool,
    /// There is none yet, and why.
    Awaited(Finding),
    /// With why the pool might hand it out again, if so.
    InUse(Option<Finding>),
}

/// Writes the endpoint into the spec, if it is to come from a pool.
pub async fn fill(context: &Context, cluster: &mut ProxmoxCluster) -> kube::Result<Endpoint> {
    let Some(wish) = wish(cluster).filter(|_| !cluster.is_deleting()) else {
        return Ok(Endpoint::NotFromPool);
    };
    let endpoint = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    let (host, in_use) = (&endpoint.host, !endpoint.host.is_empty());
    Ok(match ipam::lease(context, cluster, &wish, in_use).await {
        Ok(lease) if !in_use => {
            let port = if endpoint.port == 0 { DEFAULT_PORT } else { endpoint.port };
            let spec =
                json!({"controlPlaneEndpoint": {"host": lease.address.addr(), "port": port}});
            *cluster = cluster.patch_unchanged(&context.client, json!({"spec": spec})).await?;
            Endpoint::InUse(None)
        }
        Err(finding) if !in_use => Endpoint::Awaited(finding),
        Ok(lease) if host.parse() == Ok(lease.address.addr()) => Endpoint::InUse(None),
        Err(finding) if finding.reason == Reason::KubernetesError => Endpoint::InUse(Some(finding)),
        _ => Endpoint::InUse(Some(Finding::new(
            Reason::AddressUnavailable,
            format_args!(
                "no claim holds the endpoint's address {host}, so its pool may hand it out; take it out of the pool, and remove controlPlaneEndpointFromPool"
            ),
        ))),
    })
}
