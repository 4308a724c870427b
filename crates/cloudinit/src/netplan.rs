//! The network-config document, in cloud-init's version 2. Talos reads it too.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{Addressing, Nic, Route, RoutingRule, Vrf, document};

/// The network config for `nics`, each of which is paired with its MAC address.
pub fn render(nics: &[(&Nic, &str)], vrfs: &[Vrf]) -> String {
    let ethernets: Value = nics.iter().map(|(nic, mac)| (&*nic.name, ethernet(nic, mac))).collect();
    let mut config = json!({"version": 2, "ethernets": ethernets});
    for vrf in vrfs {
        let keys = &mut config["vrfs"][&vrf.name];
        keys["table"] = json!(vrf.table);
        set(keys, "interfaces", list(vrf.nics.iter().cloned()));
        set(keys, "routes", list(vrf.routes.iter().map(route)));
        set(keys, "routing-policy", list(vrf.rules.iter().map(rule)));
    }
    document::render(&config)
}

/// The network config for Talos, with every NIC renamed.
pub fn render_for_talos(nics: &[(&Nic, &str)]) -> String {
    let renamed =
        Vec::from_iter(nics.iter().map(|(nic, _)| Nic { is_renamed: true, ..(*nic).clone() }));
    render(&Vec::from_iter(renamed.iter().zip(nics.iter().map(|(_, mac)| *mac))), &[])
}

fn route(route: &Route) -> Value {
    // Older releases of cloud-init and Talos do not know `to: default`.
    let mut keys = json!({"to": route.to.to_string()});
    match route.via {
        Some(via) => keys["via"] = json!(via),
        None => keys["scope"] = json!("link"),
    }
    set(&mut keys, "metric", route.metric);
    set(&mut keys, "table", route.table);
    keys
}

fn rule(rule: &RoutingRule) -> Value {
    let mut keys = json!({"table": rule.table});
    set(&mut keys, "from", rule.from.map(|network| network.to_string()));
    set(&mut keys, "to", rule.to.map(|network| network.to_string()));
    set(&mut keys, "priority", rule.priority);
    keys
}

fn ethernet(nic: &Nic, mac: &str) -> Value {
    let mut keys = json!({"match": {"macaddress": mac}});
    // cloud-init renames no link that is up, and netplan then applies nothing to it.
    set(&mut keys, "set-name", nic.is_renamed.then_some(&*nic.name));
    for (family, dhcp) in [(nic.ipv4, "dhcp4"), (nic.ipv6, "dhcp6")] {
        // netplan has no metric for router advertisements, and networkd gives them that of DHCPv6.
        let needs_metric = family == Some(Addressing::Slaac) && nic.metric.is_some();
        if family == Some(Addressing::Dhcp) || needs_metric {
            keys[dhcp] = json!(true);
            let overrides = nic.metric.map(|metric| json!({"route-metric": metric}));
            set(&mut keys, &format!("{dhcp}-overrides"), overrides);
        }
    }
    // The default identifier comes from the machine ID, which copies of an image may share.
    set(&mut keys, "dhcp-identifier", (nic.ipv4 == Some(Addressing::Dhcp)).then_some("mac"));
    set(&mut keys, "accept-ra", (nic.ipv6 == Some(Addressing::Slaac)).then_some(true));
    // The boot would wait for an address that never comes.
    set(&mut keys, "optional", (!nic.is_addressed()).then_some(true));
    set(&mut keys, "mtu", nic.mtu);
    set(&mut keys, "addresses", list(nic.addresses().map(|address| address.to_string())));

    let routes = nic.all_routes().map(|own| {
        let mut keys = route(&own);
        set(
            &mut keys,
            "on-link",
            own.via.is_some_and(|via| nic.needs_on_link(via)).then_some(true),
        );
        keys
    });
    set(&mut keys, "routes", list(routes));
    set(&mut keys, "routing-policy", list(nic.rules.iter().map(rule)));
    let mut resolver = Value::Null;
    set(&mut resolver, "addresses", list(nic.name_servers.iter().map(IpAddr::to_string)));
    set(&mut resolver, "search", list(nic.search_domains.iter().cloned()));
    set(&mut keys, "nameservers", Some(resolver).filter(|resolver| !resolver.is_null()));
    keys
}

fn set(object: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        object[key] = value.into();
    }
}

fn list(items: impl Iterator<Item: Into<Value>>) -> Option<Vec<Value>> {
    Some(Vec::from_iter(items.map(Into::into))).filter(|items| !items.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::tests::{MAC, fixed, leased};

    #[test]
    fn dhcp_identifies_the_client_by_its_mac() {
        assert_eq!(
            ethernet(&leased(), MAC),
            json!({"match": {"macaddress": MAC}, "dhcp4": true, "dhcp-identifier": "mac"})
        );
    }

    #[test]
    fn static_addresses_get_their_routes_and_resolver_and_need_no_gateway() {
        assert_eq!(
            ethernet(&fixed(), MAC),
            json!({
                "match": {"macaddress": MAC}, "set-name": "eth1", "mtu": 1400,
                "addresses": ["192.0.2.5/24", "2001:db8::5/64"],
                "routes": [
                    {"to": "::/0", "via": "fe80::1", "metric": 200, "on-link": true},
                    {"to": "198.51.100.0/24", "via": "192.0.2.9"},
                ],
                "nameservers": {"addresses": ["192.0.2.53"]},
            })
        );
    }
}
