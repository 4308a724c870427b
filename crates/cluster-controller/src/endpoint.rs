//! Takes the control plane's address from a pool.

use capve_api::ProxmoxCluster;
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

/// Writes the endpoint into the spec, if it is to come from a pool. Returns why it cannot yet.
pub async fn fill(
    context: &Context,
    cluster: &mut ProxmoxCluster,
) -> kube::Result<Option<Finding>> {
    let Some(wish) = wish(cluster).filter(|_| !cluster.is_deleting()) else { return Ok(None) };
    let endpoint = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    let in_use = !endpoint.host.is_empty();
    // For an address that is in use, this only takes back a claim that has lost its owner.
    match ipam::lease(context, cluster, &wish, in_use).await {
        _ if in_use => Ok(None),
        Ok(lease) => {
            let port = if endpoint.port == 0 { DEFAULT_PORT } else { endpoint.port };
            let spec =
                json!({"controlPlaneEndpoint": {"host": lease.address.addr(), "port": port}});
            *cluster = cluster.patch_unchanged(&context.client, json!({"spec": spec})).await?;
            Ok(None)
        }
        Err(finding) => Ok(Some(finding)),
    }
}
