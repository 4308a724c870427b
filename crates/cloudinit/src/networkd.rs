//! A guest's network as units of systemd-networkd.

use crate::{Addressing, Network, Nic, Route, RoutingRule, Vrf};

/// Each unit's file name and text. `nics` are those of `network`, each with its MAC address.
pub fn units(network: &Network, nics: &[(&Nic, &str)]) -> Vec<(String, String)> {
    let mut units = Vec::new();
    for (nic, mac) in nics {
        units.push((format!("{}.network", nic.name), unit(nic, mac, network.vrf_of(nic))));
    }
    for Vrf { name, table, routes, rules, .. } in &network.vrfs {
        let device = format!("[NetDev]\nName={name}\nKind=vrf\n[VRF]\nTable={table}\n");
        units.push((format!("{name}.netdev"), device));
        let mut lines = vec![format!(
            "[Match]\nName={name}\n[Link]\nRequiredForOnline=no\n[Network]\nConfigureWithoutCarrier=yes"
        )];
        lines.extend(routes.iter().flat_map(|it| route(&Route { table: Some(*table), ..*it })));
        lines.extend(rules.iter().flat_map(rule));
        units.push((format!("{name}.network"), lines.join("\n") + "\n"));
    }
    units
}

fn route(route: &Route) -> Vec<String> {
    let mut lines = vec!["[Route]".to_owned(), format!("Destination={}", route.to)];
    lines.push(route.via.map_or("Scope=link".to_owned(), |via| format!("Gateway={via}")));
    lines.extend(route.metric.map(|metric| format!("Metric={metric}")));
    lines.extend(route.table.map(|table| format!("Table={table}")));
    lines
}

fn rule(rule: &RoutingRule) -> Vec<String> {
    let mut lines = vec!["[RoutingPolicyRule]".to_owned()];
    lines.extend(rule.from.map(|network| format!("From={network}")));
    lines.extend(rule.to.map(|network| format!("To={network}")));
    lines.push(format!("Table={}", rule.table));
    lines.extend(rule.priority.map(|priority| format!("Priority={priority}")));
    lines
}

fn unit(nic: &Nic, mac: &str, vrf: Option<&Vrf>) -> String {
    let dhcp = match [nic.ipv4, nic.ipv6].map(|family| family == Some(Addressing::Dhcp)) {
        [true, true] => "yes",
        [true, false] => "ipv4",
        [false, true] => "ipv6",
        [false, false] => "no",
    };
    let metric = nic.metric.map(|metric| format!("RouteMetric={metric}"));

    // VLANs and bridges that the guest makes on top of the NIC have its current address too.
    let mut lines = vec!["[Match]".to_owned(), format!("PermanentMACAddress={mac}")];
    lines.push("[Link]".to_owned());
    lines.extend(nic.mtu.map(|mtu| format!("MTUBytes={mtu}")));
    if !nic.is_addressed() {
        lines.push("RequiredForOnline=no".to_owned());
    }
    lines.extend(["[Network]".to_owned(), format!("DHCP={dhcp}")]);
    lines.extend(vrf.map(|vrf| format!("VRF={}", vrf.name)));
    if nic.ipv6 == Some(Addressing::Slaac) {
        lines.push("IPv6AcceptRA=yes".to_owned());
    }
    lines.extend(nic.addresses().map(|address| format!("Address={address}")));
    lines.extend(nic.name_servers.iter().map(|server| format!("DNS={server}")));
    lines.extend(nic.search_domains.iter().map(|domain| format!("Domains={domain}")));
    if nic.ipv4 == Some(Addressing::Dhcp) {
        lines.extend(["[DHCPv4]", "ClientIdentifier=mac", "UseDomains=yes"].map(String::from));
        if nic.mtu.is_none() {
            lines.push("UseMTU=yes".to_owned());
        }
        lines.extend(metric.clone());
    }
    lines.extend(metric.into_iter().flat_map(|metric| ["[IPv6AcceptRA]".to_owned(), metric]));
    for own in nic.all_routes() {
        lines.extend(route(&own));
        if own.via.is_some_and(|via| nic.needs_on_link(via)) {
            lines.push("GatewayOnLink=yes".to_owned());
        }
    }
    lines.extend(nic.rules.iter().flat_map(rule));
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::tests::{MAC, fixed, leased};

    #[test]
    fn every_setting_lands_in_its_section() {
        let words = |nic| unit(&nic, MAC, None).replace('\n', " ").replace(MAC, "m");
        assert_eq!(
            words(Nic { metric: Some(7), ..leased() }),
            "[Match] PermanentMACAddress=m [Link] [Network] DHCP=ipv4 \
             [DHCPv4] ClientIdentifier=mac UseDomains=yes UseMTU=yes RouteMetric=7 [IPv6AcceptRA] RouteMetric=7 "
        );
        assert_eq!(
            words(fixed()),
            "[Match] PermanentMACAddress=m [Link] MTUBytes=1400 [Network] DHCP=no \
             Address=192.0.2.5/24 Address=2001:db8::5/64 DNS=192.0.2.53 [IPv6AcceptRA] RouteMetric=200 \
             [Route] Destination=::/0 Gateway=fe80::1 Metric=200 GatewayOnLink=yes \
             [Route] Destination=198.51.100.0/24 Gateway=192.0.2.9 "
        );
    }

    #[test]
    fn a_vrf_gets_a_device_its_nic_and_its_routes() {
        let (to, via) = ("198.51.100.0/24".parse().unwrap(), "192.0.2.9".parse().ok());
        let vrf = Vrf {
            name: "ext".into(),
            table: 500,
            nics: vec!["eth0".into()],
            routes: vec![Route { to, via, metric: None, table: None }],
            rules: vec![RoutingRule { from: Some(to), to: None, table: 500, priority: Some(9) }],
        };
        let units = units(&Network { nics: vec![leased()], vrfs: vec![vrf] }, &[(&leased(), MAC)]);
        let (names, texts): (Vec<_>, Vec<_>) = units.into_iter().unzip();
        assert_eq!(names, ["eth0.network", "ext.netdev", "ext.network"]);
        assert!(texts[0].contains("[Network]\nDHCP=ipv4\nVRF=ext\n"));
        assert_eq!(texts[1], "[NetDev]\nName=ext\nKind=vrf\n[VRF]\nTable=500\n");
        assert!(texts[2].replace('\n', " ").ends_with(
            "[Route] Destination=198.51.100.0/24 Gateway=192.0.2.9 Table=500 \
             [RoutingPolicyRule] From=198.51.100.0/24 Table=500 Priority=9 "
        ));
    }
}
