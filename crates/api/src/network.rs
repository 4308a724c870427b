//! The network settings inside a guest.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::interface::{Route, RoutingRule};

/// The guest's addresses and resolver.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Network {
    /// The NIC's addresses. With neither `ip` nor `ip6`, it uses DHCP for IPv4.
    pub ip_config: Option<IpConfig>,
    /// The addresses of DNS servers, separated by spaces or commas. A static `ip` needs one.
    #[schemars(length(max = 512), regex(pattern = r"^[0-9a-fA-F:., ;]*$"))]
    pub name_server: Option<String>,
    /// DNS search domains, separated by spaces or commas.
    #[schemars(length(max = 2048), regex(pattern = r"^[a-zA-Z0-9_., ;-]*$"))]
    pub search_domain: Option<String>,
    /// Virtual routing domains, each with a routing table of its own. They need cloud-init with
    /// netplan, or Ignition.
    #[schemars(length(max = 16))]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["name".into()]))]
    pub vrfs: Option<Vec<Vrf>>,
}

/// A virtual routing domain (VRF) in the guest.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Vrf {
    /// The name of the VRF's device in the guest, such as `vrf-ext`.
    #[schemars(length(max = 15), regex(pattern = r"^[a-zA-Z][a-zA-Z0-9_.-]*$"))]
    pub name: String,
    /// The VRF's routing table, which gets the routes of its NICs.
    #[schemars(range(min = 1, max = 2147483647))]
    pub table: u32,
    /// The names of the NICs in the VRF.
    #[schemars(length(max = 16), inner(length(max = 15)))]
    pub interfaces: Option<Vec<String>>,
    /// Additional routes in the VRF.
    #[schemars(length(max = 64))]
    pub routes: Option<Vec<Route>>,
    /// Rules that send some of the guest's traffic to the VRF's table.
    #[schemars(length(max = 32))]
    pub routing_policy: Option<Vec<RoutingRule>>,
}

/// Addresses and gateways.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!has(self.gateway) || self.gateway == '' || (has(self.ip) && self.ip.contains('/'))").message("needs a static ip").field_path(".gateway"))]
#[x_kube(validation = Rule::new("!has(self.gateway6) || self.gateway6 == '' || (has(self.ip6) && self.ip6.contains('/'))").message("needs a static ip6").field_path(".gateway6"))]
pub struct IpConfig {
    /// An IPv4 address with its prefix length, such as `192.0.2.10/24`, or `dhcp`.
    #[schemars(length(max = 18))]
    #[x_kube(validation = Rule::new("self in ['', 'dhcp'] || (isCIDR(self) && !self.contains(':'))").message("must be dhcp, or an IPv4 address with a prefix length such as 192.0.2.10/24"))]
    pub ip: Option<String>,
    /// The IPv4 default gateway.
    #[schemars(length(max = 15))]
    #[x_kube(validation = Rule::new("self == '' || (isIP(self) && !self.contains(':'))").message("must be an IPv4 address"))]
    pub gateway: Option<String>,
    /// An IPv6 address with its prefix length, `dhcp`, or `auto` for router advertisements.
    #[schemars(length(max = 49))]
    #[x_kube(validation = Rule::new("self in ['', 'dhcp', 'auto'] || (isCIDR(self) && self.contains(':'))").message("must be dhcp, auto, or an IPv6 address with a prefix length such as 2001:db8::10/64"))]
    pub ip6: Option<String>,
    /// The IPv6 default gateway.
    #[schemars(length(max = 45))]
    #[x_kube(validation = Rule::new("self == '' || (isIP(self) && self.contains(':'))").message("must be an IPv6 address"))]
    pub gateway6: Option<String>,
}
