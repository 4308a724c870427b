//! The ProxmoxCluster kind: the Proxmox side of a Cluster API Cluster.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    capi::{ApiEndpoint, Initialization},
    failure_domain::{FailureDomain, PublishedDomain},
    ipam::PoolRef,
    site::{SiteSpec, one_server},
};

/// Where a Cluster's machines run.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "ProxmoxCluster",
    namespaced
)]
#[kube(category = "cluster-api", shortname = "pxc", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(status = "ProxmoxClusterStatus", doc = "The Proxmox side of a Cluster API Cluster.")]
#[kube(
    printcolumn(
        name = "Cluster",
        type_ = "string",
        json_path = r".metadata.labels.cluster\.x-k8s\.io/cluster-name"
    ),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Proxmox", type_ = "string", json_path = ".spec.serverRef.endpoint"),
    printcolumn(name = "Identity", type_ = "string", json_path = ".spec.identityRef.name"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.proxmoxVersion"),
    printcolumn(
        name = "Endpoint",
        type_ = "string",
        json_path = ".spec.controlPlaneEndpoint.host",
        priority = "1"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(validation = Rule::new("!has(self.controlPlaneEndpoint) || (self.controlPlaneEndpoint.host == '' ? self.controlPlaneEndpoint.port == 0 || has(self.controlPlaneEndpointFromPool) : self.controlPlaneEndpoint.port != 0)").message("needs both a host and a port").field_path(".controlPlaneEndpoint"))]
#[x_kube(validation = Rule::new("!has(self.failureDomains) || !has(self.failureDomainPerNode) || !self.failureDomainPerNode").message("cannot be combined with failureDomains; remove one of the two").field_path(".failureDomainPerNode"))]
#[x_kube(validation = one_server())]
pub struct ProxmoxClusterSpec {
    /// The address of the workload cluster's API. Cluster API copies it once, to a Cluster that has none.
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// The IP pool to claim the endpoint's host from, unless a host is set. The controller then
    /// writes the host, and port 6443 if none is set. The address is released with the cluster.
    pub control_plane_endpoint_from_pool: Option<PoolRef>,
    /// How long the deletion of a machine waits for its Proxmox node, such as `10m`. After that the
    /// machine is released, and this object destroys its VM when the node returns. Default: the
    /// deletion waits for ever.
    #[schemars(
        length(min = 2, max = 18),
        regex(pattern = r"^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$")
    )]
    pub abandon_after: Option<String>,
    /// How long a downloaded image and its base templates stay once no machine names the image,
    /// such as `168h`. The longest of all clusters counts. Default: `24h`.
    #[schemars(
        length(min = 2, max = 18),
        regex(pattern = r"^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$")
    )]
    pub image_retention: Option<String>,
    /// The failure domains to publish. Each inherits the site fields that it omits from the
    /// cluster. A machine that is in no domain goes to any node of the cluster's own site.
    #[schemars(length(max = 100))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub failure_domains: Option<Vec<FailureDomain>>,
    /// Whether each Proxmox node is published as a failure domain of the same name. Default: false.
    pub failure_domain_per_node: Option<bool>,
    /// The labels and provider ID that are written to the workload cluster's Nodes.
    pub node_metadata: Option<NodeMetadata>,
    /// The Proxmox cluster.
    #[serde(flatten)]
    pub site: SiteSpec,
}

/// Region, zone and host labels for each Node, and a provider ID for one that has none.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeMetadata {
    /// Whether Nodes are updated. If false, the workload cluster is never contacted. Default: true.
    pub enabled: Option<bool>,
    /// What the zone label names; proxmox-csi-plugin needs `Host`. Default: `FailureDomain`.
    pub zone: Option<ZoneSource>,
}

/// The source of a Node's zone label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum ZoneSource {
    /// The Node's failure domain, or its Proxmox node if it is in no domain.
    FailureDomain,
    /// The Node's Proxmox node, as proxmox-csi-plugin needs.
    Host,
}

/// The last observed state of the Proxmox cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxClusterStatus {
    /// The cluster's conditions: `Ready`, `Authorized`, `Schedulable`, `BridgesAvailable`, `CapacityAvailable`, `FailureDomainsAvailable`, `NodesWorking`, `NodesLabeled`, `EndpointHeld`, `CleanedUp` and `Paused`.
    #[schemars(length(max = 32))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Option<Vec<Condition>>,
    /// The `metadata.generation` that the controller has last worked from.
    pub observed_generation: Option<i64>,
    /// Whether machines may be created.
    pub initialization: Option<Initialization>,
    /// The same as `initialization.provisioned`, for tools that know the older contract.
    pub ready: Option<bool>,
    /// The release of Proxmox VE on the node that answers.
    pub proxmox_version: Option<String>,
    /// The failure domains that Cluster API may put machines in.
    #[schemars(length(max = 100))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub failure_domains: Option<Vec<PublishedDomain>>,
    /// A copy of each annotation in which the controller keeps a record. The controller restores
    /// the annotations from it after a `kubectl replace`.
    pub records: Option<BTreeMap<String, String>>,
}
