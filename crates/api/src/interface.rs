//! One NIC: its link, and its settings in the guest.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{hardware::NetworkDevice, ipam::PoolRef};

/// A NIC, its link and its addresses. With neither `ipv4` nor `ipv6`, the first NIC uses DHCP for
/// IPv4, and any other has no address.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Interface {
    /// The NIC's name, such as `eth1`. The guest finds it by MAC address, unless `rename` is set.
    #[schemars(length(max = 15), regex(pattern = r"^[a-z][a-z0-9]*$"))]
    pub name: String,
    /// Whether cloud-init renames the NIC to `name` in the guest. That fails if the initramfs
    /// brings the NIC up, as in Ubuntu 26.04. Talos always uses the name. Default: false.
    pub rename: Option<bool>,
    /// The NIC, and the link that it is on.
    #[serde(flatten)]
    pub link: NetworkDevice,
    /// The NIC's IPv4 address.
    #[x_kube(validation = Rule::new("!has(self.address) || !(self.address == 'auto' || self.address.contains(':'))").message("must be dhcp, or an IPv4 address with a prefix length").field_path(".address"))]
    #[x_kube(validation = Rule::new("!has(self.gateway) || !self.gateway.contains(':')").message("must be an IPv4 address").field_path(".gateway"))]
    pub ipv4: Option<AddressSource>,
    /// The NIC's IPv6 address.
    #[x_kube(validation = Rule::new("!has(self.address) || self.address in ['dhcp', 'auto'] || self.address.contains(':')").message("must be dhcp, auto, or an IPv6 address with a prefix length").field_path(".address"))]
    #[x_kube(validation = Rule::new("!has(self.gateway) || self.gateway.contains(':')").message("must be an IPv6 address").field_path(".gateway"))]
    pub ipv6: Option<AddressSource>,
    /// The metric of the NIC's default routes; the lowest wins. Default: the guest's own for the
    /// first NIC, and 2100, 2200 and so on for the others.
    #[schemars(range(min = 1, max = 2147483647))]
    pub metric: Option<u32>,
    /// Additional routes through the NIC.
    #[schemars(length(max = 64))]
    pub routes: Option<Vec<Route>>,
    /// Rules that choose a routing table for some of the guest's traffic. Each needs a `table`.
    #[schemars(length(max = 32))]
    pub routing_policy: Option<Vec<RoutingRule>>,
    /// The MTU in the guest, if it is not to be that of the NIC.
    #[serde(rename = "guestMTU")]
    #[schemars(range(min = 576, max = 65520))]
    pub guest_mtu: Option<u32>,
    /// The addresses of DNS servers. Default for the first NIC: `network.nameServer`.
    #[schemars(length(max = 16), inner(length(max = 45)))]
    #[x_kube(validation = Rule::new("self.all(server, isIP(server))").message("must be IP addresses"))]
    pub name_servers: Option<Vec<String>>,
    /// DNS search domains. Default for the first NIC: `network.searchDomain`.
    #[schemars(length(max = 16), inner(length(max = 253), regex(pattern = r"^[a-zA-Z0-9_.-]+$")))]
    pub search_domains: Option<Vec<String>>,
    /// Addresses or networks that the guest may report and that are not the machine's own, such
    /// as those of load balancer Services. They are left out of `status.addresses`.
    #[schemars(length(max = 64), inner(length(max = 49)))]
    #[x_kube(validation = Rule::new("self.all(entry, isIP(entry) || isCIDR(entry))").message("must be IP addresses, or networks such as 192.0.2.128/25"))]
    pub excluded_addresses: Option<Vec<String>>,
}

/// Where a NIC's address of one family comes from. With no field set, it has none.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!(has(self.address) && has(self.fromPool))").message("takes an address or fromPool, not both"))]
#[x_kube(validation = Rule::new("!has(self.gateway) || has(self.fromPool) || (has(self.address) && self.address.contains('/'))").message("needs a static address or fromPool").field_path(".gateway"))]
pub struct AddressSource {
    /// An address with its prefix length, such as `192.0.2.10/24`; `dhcp`; or for IPv6, `auto` for
    /// router advertisements.
    #[schemars(length(max = 49))]
    #[x_kube(validation = Rule::new("self in ['dhcp', 'auto'] || isCIDR(self)").message("must be dhcp, auto, or an address with a prefix length such as 192.0.2.10/24"))]
    pub address: Option<String>,
    /// The IP pool to claim an address from. The address is released once the VM is gone.
    pub from_pool: Option<PoolRef>,
    /// The default gateway. Default: the pool's, or none.
    #[schemars(length(max = 45))]
    #[x_kube(validation = Rule::new("isIP(self)").message("must be an IP address"))]
    pub gateway: Option<String>,
}

/// A route in the guest.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("isCIDR(self.to) && (!has(self.via) || (isIP(self.via) && self.to.contains(':') == self.via.contains(':')))").message("needs a network in `to`, and a gateway of the same family in `via`"))]
pub struct Route {
    /// The destination network, such as `198.51.100.0/24`.
    #[schemars(length(max = 49))]
    pub to: String,
    /// The gateway. Default: none, as the network is on the link.
    #[schemars(length(max = 45))]
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub via: String,
    /// The metric; the lowest wins. Default: the guest's own.
    #[schemars(range(min = 1, max = 2147483647))]
    pub metric: Option<u32>,
    /// The routing table that gets the route. Default: the VRF's, or the main table.
    #[schemars(range(min = 1, max = 2147483647))]
    pub table: Option<u32>,
}

/// A rule of the guest's routing policy, as `ip rule` shows it. It needs `from`, `to` or both.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("has(self.from) || has(self.to)").message("needs from or to"))]
pub struct RoutingRule {
    /// The address or network that packets come from.
    #[schemars(length(max = 49), regex(pattern = r"^[0-9a-fA-F:.]+(/[0-9]+)?$"))]
    pub from: Option<String>,
    /// The address or network that packets go to.
    #[schemars(length(max = 49), regex(pattern = r"^[0-9a-fA-F:.]+(/[0-9]+)?$"))]
    pub to: Option<String>,
    /// The routing table to look those packets up in. In a VRF it is the VRF's.
    #[schemars(range(min = 1, max = 2147483647))]
    pub table: Option<u32>,
    /// The rule's place among all rules; the lowest comes first. Default: the guest's own.
    #[schemars(range(min = 1, max = 2147483647))]
    pub priority: Option<u32>,
}
