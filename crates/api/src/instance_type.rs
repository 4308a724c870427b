//! The ProxmoxInstanceType kind: a named machine size.

use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::disk::Disk;

/// A machine size: CPU, memory and disks. It cannot change; a machine's own fields override it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[kube(
    group = "infrastructure.cluster.x-k8s.io",
    version = "v1beta1",
    kind = "ProxmoxInstanceType",
    namespaced
)]
#[kube(category = "cluster-api", shortname = "pxit", label("cluster.x-k8s.io/v1beta2", "v1beta1"))]
#[kube(label("clusterctl.cluster.x-k8s.io/move", ""))]
#[kube(doc = "A named size for the ProxmoxMachines of its namespace.")]
#[kube(validation = Rule::new("self.spec == oldSelf.spec").message("cannot change; create a new instance type and refer to that").field_path(".spec"))]
#[kube(
    printcolumn(name = "CPU", type_ = "integer", json_path = ".spec.cpu"),
    printcolumn(name = "Memory", type_ = "string", json_path = ".spec.memory"),
    printcolumn(
        name = "Disk",
        type_ = "string",
        json_path = ".spec.disks[?(@.name=='root')].size"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ProxmoxInstanceTypeSpec {
    /// Cores per socket.
    #[schemars(range(min = 1, max = 4096))]
    pub cpu: Option<u32>,
    /// CPU sockets.
    #[schemars(range(min = 1, max = 64))]
    pub sockets: Option<u32>,
    /// The CPU model, such as `host`.
    #[schemars(length(max = 128), regex(pattern = r"^[a-zA-Z0-9_.+-]*$"))]
    pub cpu_type: Option<String>,
    /// Memory, as a number of MiB or with a unit, such as `8Gi`.
    #[serde(default, deserialize_with = "crate::memory::deserialize")]
    #[schemars(schema_with = "crate::memory::schema::<16>")]
    pub memory: Option<u32>,
    /// Disks. A machine's disk of the same name overrides them field by field.
    #[schemars(length(max = 25))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub disks: Option<Vec<Disk>>,
}
