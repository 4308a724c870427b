//! Takes the control plane's address from a pool.

use capve_api::{ProxmoxCluster, conditions::Reason};
use capve_controller::{Context, ipam};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::AddressRequest;
use serde_json::json;

const DEFAULT_PORT: u16 = 6443;

pub fn address_request(cluster: &ProxmoxCluster) -> Option<AddressRequest> {
    let pool = cluster.spec.control_plane_endpoint_from_pool.clone()?;
    Some(AddressRequest { purpose: "control-plane-endpoint".to_owned(), pool })
}

/// How it stands with an address from a pool.
pub enum Endpoint {
    NotFromPool,
    /// The endpoint has no address yet, for this reason.
    Awaited(ConditionDetail),
    /// The endpoint has its address. The detail says why the pool might hand that out again.
    InUse(Option<ConditionDetail>),
}

/// Writes the endpoint into the spec, if it is to come from a pool.
pub async fn fill(context: &Context, cluster: &mut ProxmoxCluster) -> kube::Result<Endpoint> {
    let Some(address_request) = address_request(cluster).filter(|_| !cluster.is_deleting()) else {
        return Ok(Endpoint::NotFromPool);
    };
    let endpoint = cluster.spec.control_plane_endpoint.clone().unwrap_or_default();
    let host = &endpoint.host;
    let in_use = !endpoint.host.is_empty();
    Ok(match ipam::allocate(context, cluster, &address_request, in_use).await {
        Ok(allocated) if !in_use => {
            let port = if endpoint.port == 0 { DEFAULT_PORT } else { endpoint.port };
            let spec =
                json!({"controlPlaneEndpoint": {"host": allocated.address.addr(), "port": port}});
            *cluster = cluster.patch_unchanged(&context.client, json!({"spec": spec})).await?;
            Endpoint::InUse(None)
        }
        Err(detail) if !in_use => Endpoint::Awaited(detail),
        Ok(allocated) if host.parse() == Ok(allocated.address.addr()) => Endpoint::InUse(None),
        Err(detail) if detail.reason == Reason::KubernetesError => Endpoint::InUse(Some(detail)),
        _ => Endpoint::InUse(Some(ConditionDetail::new(
            Reason::AddressUnavailable,
            format_args!(
                "no claim holds the endpoint's address {host}, so its pool may hand it out; take it out of the pool, and remove controlPlaneEndpointFromPool"
            ),
        ))),
    })
}
