//! A guest's network settings, in no system's format.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Network {
    /// The NICs, in the VM's order.
    pub nics: Vec<Nic>,
    pub vrfs: Vec<Vrf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nic {
    pub name: String,
    /// Whether cloud-init is to rename the NIC to `name`.
    pub is_renamed: bool,
    pub ipv4: Option<Addressing>,
    pub ipv6: Option<Addressing>,
    pub mtu: Option<u32>,
    /// The metric of the NIC's default routes.
    pub metric: Option<u32>,
    /// The NIC's routes, other than the default routes.
    pub routes: Vec<Route>,
    pub rules: Vec<RoutingRule>,
    pub name_servers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
}

/// How a NIC gets its address of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Addressing {
    Dhcp,
    /// An address from router advertisements, for IPv6 only.
    Slaac,
    Static {
        address: IpNet,
        gateway: Option<IpAddr>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub to: IpNet,
    /// The gateway, or `None` for a network that is on the link.
    pub via: Option<IpAddr>,
    pub metric: Option<u32>,
    pub table: Option<u32>,
}

/// A rule that chooses the routing table for the packets that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RoutingRule {
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub table: u32,
    pub priority: Option<u32>,
}

/// A virtual routing domain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vrf {
    pub name: String,
    pub table: u32,
    /// The names of its NICs.
    pub nics: Vec<String>,
    pub routes: Vec<Route>,
    pub rules: Vec<RoutingRule>,
}

impl Network {
    pub fn static_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.nics.iter().flat_map(Nic::addresses).map(|address| address.addr())
    }

    pub fn vrf_of(&self, nic: &Nic) -> Option<&Vrf> {
        self.vrfs.iter().find(|vrf| vrf.nics.contains(&nic.name))
    }
}

impl Nic {
    /// Whether the NIC gets an address by DHCP or SLAAC, which only the guest can tell us.
    pub fn is_dynamic(&self) -> bool {
        self.families().any(|family| !matches!(family, Addressing::Static { .. }))
    }

    pub(crate) fn is_addressed(&self) -> bool {
        self.families().next().is_some()
    }

    /// The NIC's static addresses.
    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.statics().map(|(address, _)| address)
    }

    /// The default routes of the NIC's static addresses, followed by `routes`.
    pub(crate) fn all_routes(&self) -> impl Iterator<Item = Route> {
        let defaults = self.statics().filter_map(|(_, gateway)| {
            let to = IpNet::new(gateway?, 0).ok()?.trunc();
            Some(Route { to, via: gateway, metric: self.metric, table: None })
        });
        defaults.chain(self.routes.iter().copied())
    }

    /// Whether the guest must be told that `gateway` is on the link, as no address of the NIC says so.
    pub(crate) fn needs_on_link(&self, gateway: IpAddr) -> bool {
        let family = if gateway.is_ipv4() { self.ipv4 } else { self.ipv6 };
        matches!(family, Some(Addressing::Static { address, .. }) if !address.contains(&gateway))
    }

    fn families(&self) -> impl Iterator<Item = Addressing> {
        self.ipv4.into_iter().chain(self.ipv6)
    }

    fn statics(&self) -> impl Iterator<Item = (IpNet, Option<IpAddr>)> {
        self.families().filter_map(|family| match family {
            Addressing::Static { address, gateway } => Some((address, gateway)),
            Addressing::Dhcp | Addressing::Slaac => None,
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const MAC: &str = "02:00:00:00:00:01";

    pub fn leased() -> Nic {
        Nic { name: "eth0".into(), ipv4: Some(Addressing::Dhcp), ..Nic::default() }
    }

    pub fn fixed() -> Nic {
        let fixed = |address: &str, gateway: &str| {
            Some(Addressing::Static {
                address: address.parse().unwrap(),
                gateway: gateway.parse().ok(),
            })
        };
        let (to, via) = ("198.51.100.0/24".parse().unwrap(), "192.0.2.9".parse().ok());
        Nic {
            name: "eth1".into(),
            is_renamed: true,
            ipv4: fixed("192.0.2.5/24", ""),
            ipv6: fixed("2001:db8::5/64", "fe80::1"),
            mtu: Some(1400),
            metric: Some(200),
            routes: vec![Route { to, via, metric: None, table: None }],
            rules: vec![],
            name_servers: vec!["192.0.2.53".parse().unwrap()],
            search_domains: vec![],
        }
    }
}
