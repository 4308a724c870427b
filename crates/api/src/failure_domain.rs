//! Groups of Proxmox nodes that can fail together.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    ipam::PoolRef,
    site::{LABEL_VALUE, NODE_NAME, SiteOverrides},
};

/// A failure domain. The site fields that it leaves out are the ProxmoxCluster's.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!(has(self.serverRef) && has(self.identityRef))").message("takes serverRef or identityRef, not both"))]
pub struct FailureDomain {
    /// The domain's name, as a Machine's `spec.failureDomain` gives it.
    #[schemars(length(max = 63), regex(pattern = LABEL_VALUE))]
    pub name: String,
    /// The domain's Proxmox nodes. Default: all of its Proxmox cluster.
    #[schemars(length(min = 1, max = 256), inner(length(max = 63), regex(pattern = NODE_NAME)))]
    pub nodes: Option<Vec<String>>,
    /// Whether control plane machines may go there. Default: true.
    pub control_plane: Option<bool>,
    /// The bridge that replaces that of each machine's first NIC.
    #[schemars(length(max = 15), regex(pattern = r"^[a-zA-Z0-9_.-]+$"))]
    pub bridge: Option<String>,
    /// The VLAN that replaces that of each machine's first NIC, or 0 for none.
    #[schemars(range(min = 0, max = 4094))]
    pub vlan: Option<u32>,
    /// The pool that the IPv4 address of each machine's first NIC comes from, unless the machine
    /// states a static one.
    pub ipv4_pool: Option<PoolRef>,
    /// The pool for the IPv6 address, in the same way.
    pub ipv6_pool: Option<PoolRef>,
    /// The addresses of the DNS servers that replace those of each machine's first NIC.
    #[schemars(length(max = 16), inner(length(max = 45)))]
    #[x_kube(validation = Rule::new("self.all(server, isIP(server))").message("must be IP addresses"))]
    pub name_servers: Option<Vec<String>>,
    /// The site fields that are different there.
    #[serde(flatten)]
    pub site: SiteOverrides,
}

/// A failure domain, as Cluster API reads it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PublishedDomain {
    /// The domain's name.
    pub name: String,
    /// Whether new control plane machines may go there. It is false while the domain is down.
    pub control_plane: Option<bool>,
}
