//! The network-config document, in cloud-init's version 2.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::document;

/// How a NIC gets its address of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Addressing {
    Dhcp,
    /// From router advertisements; IPv6 only.
    Slaac,
    Static {
        address: IpNet,
        gateway: Option<IpAddr>,
    },
}

/// The settings of one NIC.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Network {
    pub ipv4: Option<Addressing>,
    pub ipv6: Option<Addressing>,
    pub mtu: Option<u32>,
    pub name_servers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
}

impl Network {
    pub fn static_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.statics().map(|(address, _)| address.addr())
    }

    /// Whether the guest gets an address that only it can tell us.
    pub fn is_dynamic(&self) -> bool {
        [self.ipv4, self.ipv6]
            .iter()
            .flatten()
            .any(|family| !matches!(family, Addressing::Static { .. }))
    }

    fn statics(&self) -> impl Iterator<Item = (IpNet, Option<IpAddr>)> {
        [self.ipv4, self.ipv6].into_iter().filter_map(|family| match family? {
            Addressing::Static { address, gateway } => Some((address, gateway)),
            Addressing::Dhcp | Addressing::Slaac => None,
        })
    }

    pub(crate) fn render(&self, mac: &str) -> String {
        let mut nic = json!({"match": {"macaddress": mac}, "set-name": "eth0"});
        if self.ipv4 == Some(Addressing::Dhcp) {
            // The default identifier comes from the machine ID, which copies of an image may share.
            (nic["dhcp4"], nic["dhcp-identifier"]) = (json!(true), json!("mac"));
        }
        match self.ipv6 {
            Some(Addressing::Dhcp) => nic["dhcp6"] = json!(true),
            Some(Addressing::Slaac) => nic["accept-ra"] = json!(true),
            _ => {}
        }
        if let Some(mtu) = self.mtu {
            nic["mtu"] = json!(mtu);
        }
        set_list(&mut nic, "addresses", self.statics().map(|(address, _)| address.to_string()));
        set_list(
            &mut nic,
            "routes",
            self.statics().filter_map(|(address, gateway)| Some(default_route(address, gateway?))),
        );
        let mut resolver = Value::Null;
        set_list(&mut resolver, "addresses", self.name_servers.iter().map(IpAddr::to_string));
        set_list(&mut resolver, "search", self.search_domains.iter().cloned());
        if !resolver.is_null() {
            nic["nameservers"] = resolver;
        }
        document::render(&json!({"version": 2, "ethernets": {"eth0": nic}}))
    }
}

fn set_list(object: &mut Value, key: &str, items: impl Iterator<Item: Into<Value>>) {
    let items: Vec<Value> = items.map(Into::into).collect();
    if !items.is_empty() {
        object[key] = items.into();
    }
}

/// Older cloud-init releases do not know `to: default`.
fn default_route(address: IpNet, gateway: IpAddr) -> Value {
    let mut route =
        json!({"to": if gateway.is_ipv4() { "0.0.0.0/0" } else { "::/0" }, "via": gateway});
    if !address.contains(&gateway) {
        route["on-link"] = json!(true);
    }
    route
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nic(network: &Network) -> Value {
        serde_json::from_str::<Value>(&network.render("02:00:00:00:00:01")).unwrap()["ethernets"]["eth0"].take()
    }

    #[test]
    fn dhcp_identifies_the_client_by_its_mac() {
        assert_eq!(
            nic(&Network { ipv4: Some(Addressing::Dhcp), ..Network::default() }),
            json!({"match": {"macaddress": "02:00:00:00:00:01"}, "set-name": "eth0", "dhcp4": true, "dhcp-identifier": "mac"})
        );
    }

    #[test]
    fn static_addresses_get_their_routes_and_resolver() {
        let fixed = |address: &str, gateway: &str| {
            Some(Addressing::Static {
                address: address.parse().unwrap(),
                gateway: gateway.parse().ok(),
            })
        };
        let nic = nic(&Network {
            ipv4: fixed("192.0.2.5/24", "192.0.2.1"),
            ipv6: fixed("2001:db8::5/64", "fe80::1"),
            mtu: Some(1400),
            name_servers: vec!["192.0.2.53".parse().unwrap()],
            search_domains: vec![],
        });
        assert_eq!(nic["addresses"], json!(["192.0.2.5/24", "2001:db8::5/64"]));
        assert_eq!(
            nic["routes"],
            json!([{"to": "0.0.0.0/0", "via": "192.0.2.1"}, {"to": "::/0", "via": "fe80::1", "on-link": true}])
        );
        assert_eq!(nic["nameservers"], json!({"addresses": ["192.0.2.53"]}));
        assert_eq!((&nic["mtu"], &nic["dhcp4"]), (&json!(1400), &Value::Null));
    }
}
