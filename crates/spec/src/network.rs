//! The settings of a VM's NICs in its guest.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use capve_api::{
    interface::{AddressSource, Interface},
    ipam::PoolRef,
};
use capve_cloudinit::{Addressing, Network, Nic};
use ipnet::IpNet;

use crate::{
    CommonSpec, SpecError,
    fields::{given, parse},
    routing::{self, ip, network_of},
};

/// Proxmox's word for "the bridge's MTU", which the guest learns from its NIC.
const INHERITED_MTU: u32 = 1;
/// Above the metric that cloud-init's and Flatcar's guests give any default route of the first NIC.
const LATER_METRICS: u32 = 2000;

/// An address that an object wants from a pool.
#[derive(Clone, Debug)]
pub struct AddressRequest {
    /// What tells it from the object's others. It ends the name of its IPAddressClaim.
    pub purpose: String,
    pub pool: PoolRef,
}

/// An address that a pool has handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocatedAddress {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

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

impl CommonSpec {
    /// The addresses that the spec wants from pools.
    pub fn address_requests(&self) -> Vec<AddressRequest> {
        let mut requests = Vec::new();
        for device in &self.nics {
            for family in [Family::V4, Family::V6] {
                if let Some(pool) = family.source(device).and_then(|it| it.from_pool.clone()) {
                    requests.push(AddressRequest { purpose: family.purpose(device), pool });
                }
            }
        }
        requests
    }

    /// The guest's network. An address from a pool that is not among `addresses` is left out.
    pub fn network(&self, addresses: &AllocatedAddresses) -> Result<Network, SpecError> {
        let mut nics = Vec::new();
        for (device, index) in self.nics.iter().zip(0..) {
            let field = |field, shorthand| self.nic_field(device, field, shorthand);
            let addressing = |family: Family, shorthand| {
                let field = field(family.field(), shorthand);
                let allocated = addresses.get(&family.purpose(device));
                addressing(&field, family, family.source(device), allocated)
            };
            let mut name_servers = Vec::new();
            for server in device.name_servers.iter().flatten() {
                name_servers.push(ip(&field("nameServers", "network.nameServer"), server)?);
            }
            nics.push(Nic {
                name: device.name.clone(),
                is_renamed: device.rename.unwrap_or(false),
                ipv4: addressing(Family::V4, "network.ipConfig.ip")?,
                ipv6: addressing(Family::V6, "network.ipConfig.ip6")?,
                mtu: device.guest_mtu.or(device.link.mtu.filter(|mtu| *mtu > INHERITED_MTU)),
                metric: device.metric.or((index > 0).then_some(LATER_METRICS + 100 * index)),
                routes: routing::routes(&field("routes", ""), &device.routes)?,
                rules: routing::rules(&field("routingPolicy", ""), &device.routing_policy, None)?,
                name_servers,
                search_domains: device.search_domains.clone().unwrap_or_default(),
            });
        }
        Ok(Network { vrfs: routing::vrfs(&self.vrfs, &nics)?, nics })
    }

    /// The networks that are left out of the status, by the name of their NIC.
    pub fn excluded_addresses(&self) -> BTreeMap<String, Vec<IpNet>> {
        let of_device = |device: &Interface| {
            let networks = device.excluded_addresses.iter().flatten();
            (device.name.clone(), networks.flat_map(|text| network_of("", text)).collect())
        };
        self.nics.iter().map(of_device).collect()
    }
}

fn addressing(
    field: &str,
    family: Family,
    source: Option<&AddressSource>,
    allocated: Option<&AllocatedAddress>,
) -> Result<Option<Addressing>, SpecError> {
    let Some(source) = source else { return Ok(None) };
    let address = match given(&source.address) {
        Some("dhcp") => return Ok(Some(Addressing::Dhcp)),
        Some("auto") => return Ok(Some(Addressing::Slaac)),
        address => parse(field, address)?.or(allocated.map(|allocated| allocated.address)),
    };
    if let Some(address) = address.filter(|address| !family.has(address.addr())) {
        let problem = format!("{address} is of the other family; name another address or pool");
        return Err(SpecError::invalid(field, problem));
    }
    let gateway = parse(&format!("the gateway of {field}"), given(&source.gateway))?
        .or(allocated.and_then(|allocated| allocated.gateway));
    Ok(address.map(|address| Addressing::Static { address, gateway }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::common::tests::common;

    fn nics(fields: Value) -> Result<Vec<Nic>, SpecError> {
        common(fields).network(&AllocatedAddresses::new()).map(|network| network.nics)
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
            servers("192.0.2").unwrap_err().to_string(),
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
            common(json!({"networkDevices": [{"name": "a", family: source}]})).network(&addresses)
        };
        for (own, used) in [(None, "192.0.2.1"), (Some("192.0.2.2"), "192.0.2.2")] {
            let found =
                with("ipv4", json!({"fromPool": pool, "gateway": own})).unwrap().nics[0].ipv4;
            assert!(
                matches!(found, Some(Addressing::Static { gateway, .. }) if gateway == used.parse().ok())
            );
        }
        assert_eq!(
            with("ipv6", json!({"fromPool": pool})).unwrap_err().to_string(),
            "networkDevices[a].ipv6: 192.0.2.5/24 is of the other family; name another address or pool"
        );
    }
}
