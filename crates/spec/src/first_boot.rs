//! Puts what a seed tells a guest about its NICs into the words that a claim stores.

use capve_api::interface::Interface;
use capve_cloudinit::{Addressing, Network, Nic, Route, RoutingRule, Vrf};
use capve_vm::{GuestNic, StaticAddress};

use crate::CommonSpec;

impl CommonSpec {
    /// The NICs of `network`, which is this spec's, for an object in `namespace`.
    pub(crate) fn guest_nics(&self, namespace: &str, network: &Network) -> Vec<GuestNic> {
        let pairs = self.nics.iter().zip(&network.nics);
        pairs.map(|(device, nic)| guest_nic(namespace, device, nic, network.vrf_of(nic))).collect()
    }
}

fn guest_nic(namespace: &str, device: &Interface, nic: &Nic, vrf: Option<&Vrf>) -> GuestNic {
    let mut addresses = Vec::new();
    let mut words = Vec::new();
    for (addressing, source, dhcp) in
        [(nic.ipv4, &device.ipv4, "dhcp"), (nic.ipv6, &device.ipv6, "dhcp6")]
    {
        match addressing {
            Some(Addressing::Static { address, gateway }) => {
                let pool = source.as_ref().and_then(|source| source.from_pool.as_ref());
                let pool = pool.map(|pool| format!("{namespace}/{}/{}", pool.kind, pool.name));
                addresses.push(StaticAddress { ip: address.addr(), pool });
                words.push(address.to_string());
                words.extend(gateway.map(|gateway| format!("via {gateway}")));
            }
            Some(Addressing::Dhcp) => words.push(dhcp.to_owned()),
            Some(Addressing::Slaac) => words.push("auto".to_owned()),
            None => {}
        }
    }
    words.extend(device.metric.map(|metric| format!("metric {metric}")));
    words.extend(device.guest_mtu.map(|mtu| format!("mtu {mtu}")));
    words.extend(routing_words(&nic.routes, &nic.rules));
    if let Some(vrf) = vrf {
        words.push(format!("vrf {} table {}", vrf.name, vrf.table));
        words.extend(routing_words(&vrf.routes, &vrf.rules));
    }
    words.extend(nic.name_servers.iter().map(|server| format!("dns {server}")));
    words.extend(nic.search_domains.iter().map(|domain| format!("search {domain}")));
    if nic.is_renamed {
        words.push("renamed".to_owned());
    }
    let settings = words.join(" ");
    let is_stated = !["", "dhcp"].contains(&settings.as_str());
    GuestNic {
        name: nic.name.clone(),
        mac: None,
        addresses,
        dynamic: nic.is_dynamic(),
        settings,
        is_stated,
    }
}

fn routing_words(routes: &[Route], rules: &[RoutingRule]) -> Vec<String> {
    let mut words = Vec::new();
    for route in routes {
        words.push(format!("route {}", route.to));
        words.extend(route.via.map(|via| format!("via {via}")));
        words.extend(route.metric.map(|metric| format!("metric {metric}")));
        words.extend(route.table.map(|table| format!("table {table}")));
    }
    for rule in rules {
        words.push("rule".to_owned());
        words.extend(rule.from.map(|from| format!("from {from}")));
        words.extend(rule.to.map(|to| format!("to {to}")));
        words.push(format!("table {}", rule.table));
        words.extend(rule.priority.map(|priority| format!("priority {priority}")));
    }
    words
}
