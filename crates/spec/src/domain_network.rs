//! What a failure domain changes about each machine's first NIC.

use capve_api::{interface::AddressSource, ipam::PoolRef};
use capve_vm::{Claim, Stage};

use crate::{CommonSpec, fields::given};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DomainNetwork {
    pub bridge: Option<String>,
    pub vlan: Option<u32>,
    pub ipv4_pool: Option<PoolRef>,
    pub ipv6_pool: Option<PoolRef>,
    pub name_servers: Option<Vec<String>>,
}

impl DomainNetwork {
    /// This network as it applies to a machine with `claim`. One that was made before the domain
    /// had a pool has no address from it.
    pub fn for_claim(&self, claim: Option<&Claim>) -> Self {
        let mut network = self.clone();
        let Some(claim) = claim.filter(|claim| claim.stage > Stage::Claimed) else {
            return network;
        };
        let first_nic = claim.first_boot.as_ref().and_then(|given| given.nics.first());
        let has_pool_address = |is_ipv4: bool| {
            let mut addresses = first_nic.into_iter().flat_map(|nic| &nic.addresses);
            addresses.any(|address| address.pool.is_some() && address.ip.is_ipv4() == is_ipv4)
        };
        network.ipv4_pool.take_if(|_| !has_pool_address(true));
        network.ipv6_pool.take_if(|_| !has_pool_address(false));
        network
    }
}

impl CommonSpec {
    /// This spec as it is in a failure domain with `network`.
    pub fn in_domain(mut self, network: &DomainNetwork) -> Self {
        let Some(first) = self.nics.first_mut() else { return self };
        first.link.bridge = network.bridge.clone().or(first.link.bridge.take());
        first.link.tag = network.vlan.or(first.link.tag);
        first.name_servers = network.name_servers.clone().or(first.name_servers.take());
        take_from(&network.ipv4_pool, &mut first.ipv4);
        take_from(&network.ipv6_pool, &mut first.ipv6);
        self
    }
}

/// Has an address that is not static come from `pool`, and with it the gateway.
fn take_from(pool: &Option<PoolRef>, source: &mut Option<AddressSource>) {
    let address = source.as_ref().and_then(|source| given(&source.address));
    if pool.is_some() && address.is_none_or(|address| ["dhcp", "auto"].contains(&address)) {
        source.insert(AddressSource::default()).from_pool = pool.clone();
    }
}
