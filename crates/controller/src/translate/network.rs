//! A machine's NICs, and their settings in the guest.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use capve_api::{
    interface::{AddressSource, Interface},
    machine::ProxmoxMachineSpec,
};
use capve_cloudinit::{Addressing, Network, Nic, Route};
use ipnet::IpNet;

use crate::{
    ConditionDetail,
    fields::{given, parse},
    ipam::{AddressRequest, AllocatedAddress},
};

/// Proxmox's word for "the bridge's MTU", which the guest learns from its NIC.
const INHERITED_MTU: u32 = 1;
/// Above the metric that cloud-init's and Flatcar's guests give any default route of the first NIC.
const LATER_METRICS: u32 = 2000;

/// The addresses from pools, by the purpose of their request.
pub type AllocatedAddresses = HashMap<String, AllocatedAddress>;

#[derive(Clone, Copy, PartialEq)]
enum Family {
    V4,
    V6,
}

impl Family {
    fn field(self) -> &'static str {
        if self == Self::V4 { "ipv4" } else { "ipv6" }
    }

    fn has(self, address: IpAddr) -> bool {
        address.is_ipv4() == (self == Self::V4)
    }

    fn source(self, device: &Interface) -> Option<&AddressSource> {
        if self == Self::V4 { device.ipv4.as_ref() } else { device.ipv6.as_ref() }
    }

    fn purpose(self, device: &Interface) -> String {
        format!("{}-{}", device.name, self.field())
    }
}

/// The NICs, with the shorthand and the first one's defaults written out.
pub fn devices(spec: &ProxmoxMachineSpec) -> Vec<Interface> {
    let network = spec.network.clone().unwrap_or_default();
    let mut devices = spec.network_devices.clone().unwrap_or_else(|| {
        let (mut only, config) = (Interface::default(), network.ip_config.unwrap_or_default());
        only.name = "eth0".to_owned();
        only.link = spec.hardware.clone().and_then(|all| all.network_device).unwrap_or_default();
        only.ipv4 = given(&config.ip).map(|address| source(address, &config.gateway));
        only.ipv6 = given(&config.ip6).map(|address| source(address, &config.gateway6));
        vec![only]
    });
    if let Some(first) = devices.first_mut() {
        if first.ipv4.is_none() && first.ipv6.is_none() {
            first.ipv4 = Some(source("dhcp", &None));
        }
        first.name_servers.get_or_insert_with(|| words(&network.name_server));
        first.search_domains.get_or_insert_with(|| words(&network.search_domain));
    }
    devices
}

fn source(address: &str, gateway: &Option<String>) -> AddressSource {
    let mut source = AddressSource::default();
    (source.address, source.gateway) = (Some(address.to_owned()), gateway.clone());
    source
}

fn words(list: &Option<String>) -> Vec<String> {
    let words = given(list).unwrap_or_default().split([' ', ',', ';']);
    words.filter(|word| !word.is_empty()).map(String::from).collect()
}

/// How errors name a NIC's `field`, which the user may have given by its `shorthand`.
pub fn field_name(
    spec: &ProxmoxMachineSpec,
    device: &Interface,
    field: &str,
    shorthand: &str,
) -> String {
    match spec.network_devices {
        Some(_) => format!("networkDevices[{}].{field}", device.name),
        None => shorthand.to_owned(),
    }
}

/// The addresses that the machine wants from pools.
pub fn address_requests(spec: &ProxmoxMachineSpec) -> Vec<AddressRequest> {
    let of_device = |device: &Interface| {
        [Family::V4, Family::V6].map(|family| {
            let pool = family.source(device)?.from_pool.clone()?;
            Some(AddressRequest { purpose: family.purpose(device), pool })
        })
    };
    spec.network_devices.iter().flatten().flat_map(of_device).flatten().collect()
}

/// An address from a pool that is not among `addresses` is left out.
pub fn network(
    spec: &ProxmoxMachineSpec,
    addresses: &AllocatedAddresses,
) -> Result<Network, ConditionDetail> {
    let nics = devices(spec).into_iter().zip(0..).map(|(device, index)| {
        let field = |field, shorthand| field_name(spec, &device, field, shorthand);
        let addressing = |family: Family, shorthand| {
            let allocated = addresses.get(&family.purpose(&device));
            addressing(&field(family.field(), shorthand), family, family.source(&device), allocated)
        };
        let servers = field("nameServers", "network.nameServer");
        let name_servers = device.name_servers.iter().flatten().map(|server| ip(&servers, server));
        let routes = device.routes.iter().flatten().map(|route| {
            let field = field("routes", "");
            let (to, via) = (network_of(&field, &route.to)?, ip(&field, &route.via)?);
            Ok(Route { to, via, metric: route.metric })
        });
        Ok(Nic {
            name: device.name.clone(),
            is_renamed: device.rename.unwrap_or(false),
            ipv4: addressing(Family::V4, "network.ipConfig.ip")?,
            ipv6: addressing(Family::V6, "network.ipConfig.ip6")?,
            mtu: device.link.mtu.filter(|mtu| *mtu > INHERITED_MTU),
            metric: device.metric.or((index > 0).then_some(LATER_METRICS + 100 * index)),
            routes: routes.collect::<Result<_, ConditionDetail>>()?,
            name_servers: name_servers.collect::<Result<_, _>>()?,
            search_domains: device.search_domains.clone().unwrap_or_default(),
        })
    });
    nics.collect::<Result<_, _>>().map(Network)
}

/// By the NIC's name, the networks that are left out of the machine's status.
pub fn excluded_addresses(spec: &ProxmoxMachineSpec) -> BTreeMap<String, Vec<IpNet>> {
    let of_device = |device: Interface| {
        let networks = device.excluded_addresses.iter().flatten();
        (device.name.clone(), networks.flat_map(|text| network_of("", text)).collect())
    };
    devices(spec).into_iter().map(of_device).collect()
}

fn addressing(
    field: &str,
    family: Family,
    source: Option<&AddressSource>,
    allocated: Option<&AllocatedAddress>,
) -> Result<Option<Addressing>, ConditionDetail> {
    let Some(source) = source else { return Ok(None) };
    let address = match given(&source.address) {
        Some("dhcp") => return Ok(Some(Addressing::Dhcp)),
        Some("auto") => return Ok(Some(Addressing::Slaac)),
        address => parse(field, address)?.or(allocated.map(|allocated| allocated.address)),
    };
    if let Some(address) = address.filter(|address| !family.has(address.addr())) {
        let problem = format!("{address} is of the other family; name another address or pool");
        return Err(ConditionDetail::invalid(field, problem));
    }
    let gateway = parse(&format!("the gateway of {field}"), given(&source.gateway))?
        .or(allocated.and_then(|allocated| allocated.gateway));
    Ok(address.map(|address| Addressing::Static { address, gateway }))
}

fn ip(field: &str, text: &str) -> Result<IpAddr, ConditionDetail> {
    text.parse()
        .map_err(|_| ConditionDetail::invalid(field, format_args!("{text:?} is not an IP address")))
}

/// A lone address is a network of its own.
fn network_of(field: &str, text: &str) -> Result<IpNet, ConditionDetail> {
    text.parse().map(|network: IpNet| network.trunc()).or_else(|_| ip(field, text).map(IpNet::from))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::translate::tests::spec;

    fn nics(fields: Value) -> Result<Vec<Nic>, ConditionDetail> {
        network(&spec(fields), &AllocatedAddresses::new()).map(|network| network.0)
    }

    #[test]
    fn dhcp_is_the_default_of_the_first_nic_unless_it_has_only_ipv6() {
        assert_eq!(nics(json!({})).unwrap()[0].ipv4, Some(Addressing::Dhcp));
        let only_ipv6 = nics(json!({"network": {"ipConfig": {"ip": "", "ip6": "auto"}}})).unwrap();
        assert_eq!((only_ipv6[0].ipv4, only_ipv6[0].ipv6), (None, Some(Addressing::Slaac)));
        let two = nics(json!({"networkDevices": [{"name": "a"}, {"name": "b"}]})).unwrap();
        let settings = Vec::from_iter(two.iter().map(|nic| (nic.ipv4, nic.metric)));
        assert_eq!(settings, [(Some(Addressing::Dhcp), None), (None, Some(2100))]);
    }

    #[test]
    fn name_servers_are_split_as_proxmox_splits_them() {
        let servers = |list| {
            nics(json!({"network": {"nameServer": list}})).map(|nics| nics[0].name_servers.len())
        };
        assert_eq!(servers("192.0.2.1, 192.0.2.2;2001:db8::1 "), Ok(3));
        assert_eq!(
            servers("192.0.2").unwrap_err().message,
            r#"network.nameServer: "192.0.2" is not an IP address"#
        );
    }

    #[test]
    fn a_pools_gateway_yields_to_the_specs_and_its_family_must_fit() {
        let pool = json!({"apiGroup": "g", "kind": "K", "name": "p"});
        let with = |family: &str, source: Value| {
            let (address, gateway) = ("192.0.2.5/24".parse().unwrap(), "192.0.2.1".parse().ok());
            let addresses = AllocatedAddresses::from([(
                format!("a-{family}"),
                AllocatedAddress { address, gateway },
            )]);
            network(&spec(json!({"networkDevices": [{"name": "a", family: source}]})), &addresses)
        };
        for (own, used) in [(None, "192.0.2.1"), (Some("192.0.2.2"), "192.0.2.2")] {
            let found = with("ipv4", json!({"fromPool": pool, "gateway": own})).unwrap().0[0].ipv4;
            assert!(
                matches!(found, Some(Addressing::Static { gateway, .. }) if gateway == used.parse().ok())
            );
        }
        assert_eq!(
            with("ipv6", json!({"fromPool": pool})).unwrap_err().message,
            "networkDevices[a].ipv6: 192.0.2.5/24 is of the other family; name another address or pool"
        );
    }
}
