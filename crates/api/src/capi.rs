//! The parts of Cluster API's v1beta2 types that CAPVE reads or must provide.
//!
//! `Cluster` and `Machine` are views: they ignore other fields, and must never be written back.

use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Deserializer, Serialize};
use serde_with::skip_serializing_none;

/// The address of a Kubernetes API.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ApiEndpoint {
    /// A host name or IP address.
    #[schemars(length(max = 512))]
    #[x_kube(validation = Rule::new("self == '' || isIP(self) || (self.matches('^[a-zA-Z0-9_.-]+$') && !self.matches('^[0-9.]+$'))").message("must be only an IP address or a host name, with no https://, port or prefix length"))]
    #[serde(default)]
    pub host: String,
    /// The TCP port.
    #[serde(default)]
    pub port: u16,
}

/// Progress that Cluster API waits for.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Initialization {
    /// Whether provisioning has finished. Once true, it stays true.
    pub provisioned: Option<bool>,
}

/// A name or address of a machine.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct MachineAddress {
    /// The address's type: `Hostname` or `InternalIP`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The name or address.
    pub address: String,
}

impl Initialization {
    /// The value that says that provisioning has finished.
    pub const PROVISIONED: Self = Self { provisioned: Some(true) };
}

impl MachineAddress {
    /// The type of an IP address.
    pub const INTERNAL_IP: &str = "InternalIP";

    /// A machine's host name.
    pub fn hostname(name: &str) -> Self {
        Self { kind: "Hostname".to_owned(), address: name.to_owned() }
    }

    /// An IP address of a machine.
    pub fn internal_ip(address: std::net::IpAddr) -> Self {
        Self { kind: Self::INTERNAL_IP.to_owned(), address: address.to_string() }
    }
}

/// A reference to an object in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Reference {
    /// The object's kind; empty for a Node.
    pub kind: String,
    /// The object's name.
    pub name: String,
}

/// The spec of a Cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Cluster", namespaced)]
#[kube(status = "ClusterStatus", schema = "disabled")]
pub struct ClusterSpec {
    /// Whether controllers must leave the cluster's objects alone.
    pub paused: bool,
    /// The address of the workload cluster's API.
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// The ProxmoxCluster, or another provider's object.
    pub infrastructure_ref: Option<Reference>,
}

/// The status of a Cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The progress of the Cluster's one-time creation steps.
    pub initialization: ClusterInitialization,
}

/// The steps of a Cluster's creation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ClusterInitialization {
    /// Whether machines may be created.
    pub infrastructure_provisioned: bool,
}

/// The spec of a Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, CustomResource)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Machine", namespaced)]
#[kube(status = "MachineStatus", schema = "disabled")]
pub struct MachineSpec {
    /// The Kubernetes version.
    pub version: Option<String>,
    /// The failure domain that the machine must be placed in.
    pub failure_domain: Option<String>,
    /// The ProxmoxMachine, or another provider's object.
    pub infrastructure_ref: Reference,
    /// Where the bootstrap data is.
    pub bootstrap: MachineBootstrap,
}

/// Where a Machine's bootstrap data is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct MachineBootstrap {
    /// The name of the Secret that holds the bootstrap data, once there is one.
    pub data_secret_name: Option<String>,
}

/// The status of a Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct MachineStatus {
    /// The Node, once it has joined.
    pub node_ref: Option<Reference>,
    /// Whether the Machine's `UpToDate` condition is false, so that a rollout will replace it.
    #[serde(rename = "conditions", deserialize_with = "is_outdated", skip_serializing)]
    pub is_outdated: bool,
}

/// Reads whether `UpToDate` is false. The other conditions change often, and are of no use here.
fn is_outdated<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    #[derive(Deserialize)]
    struct Condition {
        r#type: String,
        status: String,
    }
    let conditions = Option::<Vec<Condition>>::deserialize(input)?;
    Ok(conditions.iter().flatten().any(|is| is.r#type == "UpToDate" && is.status == "False"))
}
