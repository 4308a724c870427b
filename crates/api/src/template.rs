//! ProxmoxClusterTemplate and ProxmoxMachineTemplate.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{cluster::ProxmoxClusterSpec, machine::ProxmoxMachineSpec};

/// The ProxmoxCluster that a ClusterClass makes.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "ProxmoxClusterTemplate",
    namespaced
)]
#[kube(category = "cluster-api", shortname = "pxct", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(doc = "A template for ProxmoxClusters.")]
#[kube(
    printcolumn(
        name = "Proxmox",
        type_ = "string",
        json_path = ".spec.template.spec.serverRef.endpoint"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ProxmoxClusterTemplateSpec {
    /// The metadata and spec that each ProxmoxCluster starts with.
    pub template: ClusterTemplate,
}

/// The metadata and spec of a ProxmoxCluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ClusterTemplate {
    /// Labels and annotations.
    pub metadata: Option<TemplateMetadata>,
    /// The ProxmoxCluster's spec. It cannot change.
    pub spec: ProxmoxClusterSpec,
}

/// The ProxmoxMachines that a control plane or MachineDeployment makes.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "ProxmoxMachineTemplate",
    namespaced
)]
#[kube(category = "cluster-api", shortname = "pxmt", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(status = "ProxmoxMachineTemplateStatus", doc = "A template for ProxmoxMachines.")]
#[kube(
    printcolumn(name = "CPU", type_ = "integer", json_path = ".spec.template.spec.hardware.cpu"),
    printcolumn(
        name = "Memory",
        type_ = "integer",
        json_path = ".spec.template.spec.hardware.memory"
    ),
    printcolumn(name = "Disk", type_ = "string", json_path = ".spec.template.spec.hardware.disk"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ProxmoxMachineTemplateSpec {
    /// The metadata and spec that each ProxmoxMachine starts with.
    pub template: MachineTemplate,
}

/// What the cluster autoscaler needs to scale a group up from zero, and the state of the image.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProxmoxMachineTemplateStatus {
    /// The resources of each machine. Absent while its instance type is missing, or if the VM template gives its size.
    pub capacity: Option<BTreeMap<String, Quantity>>,
    /// The platform of each machine.
    pub node_info: Option<NodeInfo>,
    /// Each version that the annotation `infrastructure.cluster.x-k8s.io/prepare-ahead` asks for.
    #[schemars(length(max = 16))]
    pub prepared: Option<Vec<PreparedVersion>>,
}

/// How far the image for one Kubernetes version has been prepared.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct PreparedVersion {
    /// The Kubernetes version.
    pub version: String,
    /// Whether every node that is up, and could take a machine, has the image.
    pub ready: bool,
    /// What is under way, or what is wrong.
    pub message: Option<String>,
}

/// A machine's CPU architecture and operating system, by Kubernetes' names.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeInfo {
    /// The CPU architecture: `amd64` or `arm64`.
    pub architecture: Option<String>,
    /// The operating system: `linux` or `windows`.
    pub operating_system: Option<String>,
}

/// The metadata and spec of a ProxmoxMachine.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!has(self.spec.providerID)").message("belongs to one machine, and cannot be set in a template").field_path(".spec.providerID"))]
pub struct MachineTemplate {
    /// Labels and annotations.
    pub metadata: Option<TemplateMetadata>,
    /// The spec. It cannot change: refer to a new template, and Cluster API replaces the machines.
    pub spec: ProxmoxMachineSpec,
}

/// Metadata for the objects that are made from a template.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TemplateMetadata {
    /// The labels of each object that is made from the template.
    pub labels: Option<BTreeMap<String, String>>,
    /// The annotations of each object that is made from the template.
    pub annotations: Option<BTreeMap<String, String>>,
}
