//! The parts of Cluster API's IPAM contract that CAPVE uses.
//!
//! `IPAddress` is a view: it ignores other fields, and must never be written back.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use crate::capi::Reference;

/// An address pool of any IPAM provider: in the same namespace, or of a cluster-wide kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PoolRef {
    /// The pool's API group, such as `ipam.cluster.x-k8s.io`.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub api_group: String,
    /// The pool's kind, such as `GlobalInClusterIPPool`.
    #[schemars(length(max = 63), regex(pattern = r"^[a-zA-Z]([a-zA-Z0-9-]*[a-zA-Z0-9])?$"))]
    pub kind: String,
    /// The pool's name.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub name: String,
}

/// A request for one address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[kube(group = "ipam.cluster.x-k8s.io", version = "v1beta2", kind = "IPAddressClaim", namespaced)]
#[kube(status = "IPAddressClaimStatus", schema = "disabled")]
pub struct IPAddressClaimSpec {
    /// The Cluster whose pause the provider honours, or empty for none.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cluster_name: String,
    /// The pool to take it from.
    pub pool_ref: PoolRef,
}

/// The provider's answer to a claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct IPAddressClaimStatus {
    /// The IPAddress, once there is one.
    pub address_ref: Option<Reference>,
    /// `Ready`, from the providers that say why there is no address.
    pub conditions: Option<Vec<Condition>>,
}

/// An address that a provider has handed out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[kube(group = "ipam.cluster.x-k8s.io", version = "v1beta2", kind = "IPAddress", namespaced)]
#[kube(plural = "ipaddresses", schema = "disabled")]
pub struct IPAddressSpec {
    /// The claim that it answers.
    pub claim_ref: Reference,
    /// The address.
    pub address: String,
    /// The length of its network's prefix.
    pub prefix: u8,
    /// Its network's gateway.
    pub gateway: Option<String>,
}
