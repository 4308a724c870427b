//! A NIC's settings as a unit of systemd-networkd.

use crate::{Addressing, Nic};

pub fn unit(nic: &Nic, mac: &str) -> String {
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
    for route in nic.all_routes() {
        let to = route.to;
        let via = route.via;
        lines.extend(["[Route]".to_owned(), format!("Destination={to}"), format!("Gateway={via}")]);
        lines.extend(route.metric.map(|metric| format!("Metric={metric}")));
        if nic.needs_on_link(via) {
            lines.push("GatewayOnLink=yes".to_owned());
        }
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::tests::{MAC, fixed, leased};

    #[test]
    fn every_setting_lands_in_its_section() {
        let words = |nic| unit(&nic, MAC).replace('\n', " ").replace(MAC, "m");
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
}
