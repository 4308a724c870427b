//! A guest's routes, routing policy and VRFs.

use std::net::IpAddr;

use capve_api::{interface, network};
use capve_cloudinit::{Nic, Route, RoutingRule, Vrf};
use ipnet::IpNet;

use crate::SpecError;

/// Linux keeps these tables for itself: `default`, `main` and `local`.
const RESERVED_TABLES: [u32; 3] = [253, 254, 255];

pub fn ip(field: &str, text: &str) -> Result<IpAddr, SpecError> {
    text.parse()
        .map_err(|_| SpecError::invalid(field, format_args!("{text:?} is not an IP address")))
}

/// The network in `text`. A lone address is a network of its own.
pub fn network_of(field: &str, text: &str) -> Result<IpNet, SpecError> {
    text.parse().map(|network: IpNet| network.trunc()).or_else(|_| ip(field, text).map(IpNet::from))
}

pub fn routes(
    field: &str,
    listed: &Option<Vec<interface::Route>>,
) -> Result<Vec<Route>, SpecError> {
    let mut routes = Vec::new();
    for route in listed.iter().flatten() {
        let via = if route.via.is_empty() { None } else { Some(ip(field, &route.via)?) };
        let to = network_of(field, &route.to)?;
        routes.push(Route { to, via, metric: route.metric, table: route.table });
    }
    Ok(routes)
}

/// The rules of a NIC, or of the VRF that has `vrf_table`.
pub fn rules(
    field: &str,
    listed: &Option<Vec<interface::RoutingRule>>,
    vrf_table: Option<u32>,
) -> Result<Vec<RoutingRule>, SpecError> {
    let mut rules = Vec::new();
    for rule in listed.iter().flatten() {
        let read =
            |text: &Option<String>| text.as_ref().map(|it| network_of(field, it)).transpose();
        let (from, to) = (read(&rule.from)?, read(&rule.to)?);
        if from.zip(to).is_some_and(|(from, to)| from.addr().is_ipv4() != to.addr().is_ipv4()) {
            return Err(SpecError::invalid(field, "a rule's from and to must be of one family"));
        }
        let Some(table) = rule.table.or(vrf_table) else {
            return Err(SpecError::invalid(field, "each rule needs a table"));
        };
        rules.push(RoutingRule { from, to, table, priority: rule.priority });
    }
    Ok(rules)
}

/// The VRFs of a guest with `nics`. netplan would refuse the whole network for one that is unsound.
pub fn vrfs(listed: &[network::Vrf], nics: &[Nic]) -> Result<Vec<Vrf>, SpecError> {
    let mut vrfs = Vec::new();
    for entry in listed {
        let field = format!("network.vrfs[{}]", entry.name);
        let vrf = Vrf {
            name: entry.name.clone(),
            table: entry.table,
            nics: entry.interfaces.clone().unwrap_or_default(),
            routes: routes(&field, &entry.routes)?,
            rules: rules(&field, &entry.routing_policy, Some(entry.table))?,
        };
        check_vrf(&vrf, &vrfs, nics).map_err(|problem| SpecError::invalid(&field, problem))?;
        vrfs.push(vrf);
    }
    Ok(vrfs)
}

fn check_vrf(vrf: &Vrf, earlier: &[Vrf], nics: &[Nic]) -> Result<(), String> {
    let is_nic = |name: &String| nics.iter().any(|nic| nic.name == *name);
    if is_nic(&vrf.name) {
        return Err("a NIC has that name; give the VRF another".to_owned());
    }
    if RESERVED_TABLES.contains(&vrf.table) || earlier.iter().any(|it| it.table == vrf.table) {
        return Err(format!("table {} is taken; choose another", vrf.table));
    }
    for name in &vrf.nics {
        if !is_nic(name) {
            return Err(format!("there is no NIC {name}; name one of networkDevices"));
        }
        if let Some(other) = earlier.iter().find(|other| other.nics.contains(name)) {
            return Err(format!("{name} is in {} already; leave it in one VRF", other.name));
        }
    }
    let of_routes = vrf.routes.iter().filter_map(|route| route.table);
    match of_routes.chain(vrf.rules.iter().map(|rule| rule.table)).find(|it| *it != vrf.table) {
        Some(table) => Err(format!("its routes and rules cannot name table {table}; remove that")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::common::tests::common;

    #[test]
    fn what_netplan_would_refuse_is_refused_with_its_cause() {
        let first = json!({"name": "a", "table": 10, "interfaces": ["eth0"]});
        let mixed = json!([{"from": "192.0.2.0/24", "to": "2001:db8::/32"}]);
        for (second, cause) in [
            (json!({"name": "eth0", "table": 11}), "a NIC has that name"),
            (json!({"name": "b", "table": 10}), "table 10 is taken"),
            (json!({"name": "b", "table": 254}), "table 254 is taken"),
            (json!({"name": "b", "table": 11, "interfaces": ["net1"]}), "no NIC net1"),
            (json!({"name": "b", "table": 11, "interfaces": ["eth0"]}), "in a already"),
            (json!({"name": "b", "table": 11, "routes": [{"to": "::/0", "table": 9}]}), "table 9"),
            (json!({"name": "b", "table": 11, "routingPolicy": mixed}), "one family"),
        ] {
            let spec = common(json!({"network": {"vrfs": [first, second]}}));
            let error = spec.network(&Default::default()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let nic = json!({"name": "a", "routingPolicy": [{"from": "192.0.2.1"}]});
        let error = common(json!({"networkDevices": [nic]})).network(&Default::default());
        assert!(error.unwrap_err().to_string().ends_with("each rule needs a table"));
    }
}
