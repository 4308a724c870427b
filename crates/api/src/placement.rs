//! Where a VM may be, and whether Proxmox moves it when its node fails.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::site::NODE_NAME;

const HA_NAME: &str = r"^[a-zA-Z][a-zA-Z0-9_-]+$";

/// The nodes that a VM may go to, and the VMs that it is to be with or away from.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!has(self.affinity) || !has(self.antiAffinity) || self.affinity.all(a, self.antiAffinity.all(b, a.group.lowerAscii() != b.group.lowerAscii()))").message("names a group that affinity names too").field_path(".antiAffinity"))]
pub struct Placement {
    /// The only Proxmox nodes to use. Default: all.
    #[schemars(length(min = 1, max = 256), inner(length(max = 63), regex(pattern = NODE_NAME)))]
    pub nodes: Option<Vec<String>>,
    /// The affinity groups that the VM joins. A group's members are to share a node.
    #[schemars(length(max = 8))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["group".into()]))]
    pub affinity: Option<Vec<GroupRule>>,
    /// The anti-affinity groups that the VM joins. A group's members are to be on different nodes.
    #[schemars(length(max = 8))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["group".into()]))]
    pub anti_affinity: Option<Vec<GroupRule>>,
}

/// An affinity or anti-affinity group, and whether its rule is required or only preferred.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct GroupRule {
    /// The group's name, a Proxmox tag in either case. The VM gets the tag, and every guest with it
    /// is a member.
    #[schemars(length(max = 48), regex(pattern = r"^[a-zA-Z0-9_][a-zA-Z0-9_-]*$"))]
    pub group: String,
    /// Whether the VM waits for a node that meets the rule. Default: false, which only prefers one.
    pub required: Option<bool>,
}

/// Enrolment in Proxmox's HA manager. It may be changed while the VM runs.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct HighAvailability {
    /// Whether Proxmox starts the VM on another node when its own fails.
    pub enabled: bool,
    /// The administrator's HA group (8.4) or node affinity rule (9) to join. It then decides where
    /// a failover goes. Default: the VM is kept to its failure domain and `placement.nodes`.
    #[schemars(length(max = 128), regex(pattern = HA_NAME))]
    pub group: Option<String>,
    /// The administrator's resource affinity rules to join. Proxmox VE 8.4 has none.
    #[schemars(length(max = 8), inner(length(max = 128), regex(pattern = HA_NAME)))]
    pub rules: Option<Vec<String>>,
}
