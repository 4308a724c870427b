//! Learns a guest's addresses from its agent. The pause doubles with every silence.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use backon::ExponentialBackoff;
use capve_proxmox::{Error, GuestInterface, Power};
use capve_site::{
    Site, Wake,
    backoff::doubling,
    intervals::{RESYNC, phase},
};
use capve_vm::{Claim, NicRecord, Vm};
use ipnet::IpNet;
use tokio::time::Instant;

use super::{FIRST_PAUSE, LONGEST_PAUSE, agent_permit};

/// How long addresses are trusted while the VM keeps running.
fn answer_ttl(vm: &Vm) -> Duration {
    RESYNC + phase(vm.vmid)
}

/// The last thing learnt about a guest's addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Addresses {
    /// The agent has not answered, or the guest has none yet.
    Pending,
    /// Some NIC has none yet.
    Partial(Vec<IpAddr>),
    Known(Vec<IpAddr>),
    /// Asking is not allowed, so waiting will not help.
    Denied(Error),
}

/// Which of a guest's addresses are wanted.
#[derive(Clone, Debug, Default)]
pub struct AddressQuery {
    /// The NICs whose addresses only the guest knows, by number, each with the networks to leave out.
    pub nics: Vec<(usize, Vec<IpNet>)>,
    /// The addresses that are known already.
    pub fixed: Vec<IpAddr>,
    /// Whether the first NIC has one of those.
    pub first_is_fixed: bool,
    /// The control plane's.
    pub endpoint: Option<IpAddr>,
}

/// The schedule and result of asking one guest.
pub struct AddressLookup {
    addresses: Addresses,
    /// Whether they are from before a restart, and yet to be given their time.
    is_inherited: bool,
    next: Instant,
    pauses: ExponentialBackoff,
    joined: Option<bool>,
    wake: Wake,
}

/// A lookup that is begun only once it is known which addresses the guest was given.
pub struct AddressWatch {
    lookup: Option<AddressLookup>,
    wake: Wake,
}

impl AddressWatch {
    pub fn new(wake: Wake) -> Self {
        Self { lookup: None, wake }
    }

    /// The lookup. A new one starts from the addresses that the status has `reported`. Unless those
    /// are all, the guest is soon asked.
    pub fn lookup(
        &mut self,
        reported: impl Iterator<Item = IpAddr>,
        query: &AddressQuery,
    ) -> &mut AddressLookup {
        self.lookup.get_or_insert_with(|| {
            let known = Vec::from_iter(reported.filter(|known| !query.fixed.contains(known)));
            if known.is_empty() || known.len() >= query.nics.len() {
                return AddressLookup::new(known, self.wake.clone());
            }
            AddressLookup {
                addresses: Addresses::Partial(known),
                ..AddressLookup::new(Vec::new(), self.wake.clone())
            }
        })
    }
}

impl AddressLookup {
    /// A lookup that starts from the `known` addresses, which spares the guest a call after a restart of the manager.
    pub fn new(known: Vec<IpAddr>, wake: Wake) -> Self {
        let is_inherited = !known.is_empty();
        let addresses = if is_inherited { Addresses::Known(known) } else { Addresses::Pending };
        let next = Instant::now() + FIRST_PAUSE;
        let pauses = doubling(2 * FIRST_PAUSE, LONGEST_PAUSE);
        Self { addresses, is_inherited, next, pauses, joined: None, wake }
    }

    pub fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    /// Asks if it is time, and returns how long until it is time again.
    pub async fn refresh(
        &mut self,
        site: &Site,
        vm: &Vm,
        joined: bool,
        query: &AddressQuery,
    ) -> Option<Duration> {
        if std::mem::take(&mut self.is_inherited) {
            self.next = Instant::now() + answer_ttl(vm);
        }
        if vm.power != Power::Running {
            // It may come back with another lease.
            self.start_over();
            return None;
        }
        // A guest that joins has its network up, and most likely its agent.
        let has_just_joined = self.joined.replace(joined) == Some(false) && joined;
        if has_just_joined && !matches!(self.addresses, Addresses::Known(_)) {
            self.start_over();
        }
        if Instant::now() >= self.next {
            let Some(_permit) = agent_permit(site, vm, &self.wake).await else {
                return Some(FIRST_PAUSE);
            };
            let wait = self.ask(site, vm, query).await;
            self.next = Instant::now() + wait;
        }
        Some(self.next.saturating_duration_since(Instant::now()))
    }

    async fn ask(&mut self, site: &Site, vm: &Vm, query: &AddressQuery) -> Duration {
        match site.client.guest_interfaces(&vm.node, vm.vmid).await {
            Ok(interfaces) => {
                let found = query.pick(vm, &interfaces);
                if found.iter().all(|of_nic| !of_nic.is_empty()) {
                    self.addresses = Addresses::Known(found.concat());
                    return answer_ttl(vm);
                } else if found.iter().any(|of_nic| !of_nic.is_empty()) {
                    self.addresses = Addresses::Partial(found.concat());
                }
            }
            // A refusal costs Proxmox nothing, so its end is looked for often.
            Err(denied @ Error::Forbidden(_)) => {
                self.addresses = Addresses::Denied(denied);
                return 3 * FIRST_PAUSE;
            }
            Err(_) => {}
        }
        if matches!(self.addresses, Addresses::Denied(_)) {
            self.addresses = Addresses::Pending;
        }
        self.pauses.next().unwrap_or(LONGEST_PAUSE)
    }

    fn start_over(&mut self) {
        self.next = Instant::now();
        self.pauses = doubling(FIRST_PAUSE, LONGEST_PAUSE);
    }
}

impl Addresses {
    pub fn learnt(&self) -> &[IpAddr] {
        match self {
            Self::Known(learnt) | Self::Partial(learnt) => learnt,
            Self::Pending | Self::Denied(_) => &[],
        }
    }
}

impl AddressQuery {
    /// The query for the claim's VM. `is_dynamic` tells which of the NICs that its guest was told
    /// nothing of are asked about. `excluded` has the networks to leave out, by the NIC's name.
    pub fn of(
        claim: &Claim,
        excluded: &BTreeMap<String, Vec<IpNet>>,
        is_dynamic: impl Fn(&NicRecord) -> bool,
    ) -> Self {
        let mut query = Self::default();
        for (index, nic) in claim.nics.iter().flatten().enumerate() {
            let given = claim.first_boot.as_ref().and_then(|given| given.of_nic(nic));
            query.fixed.extend(given.iter().flat_map(|it| &it.addresses).map(|address| address.ip));
            query.first_is_fixed |= index == 0 && !query.fixed.is_empty();
            if given.map_or_else(|| is_dynamic(nic), |given| given.dynamic) {
                let name = nic.name.as_ref().or(given.map(|given| &given.name));
                let networks = name.and_then(|name| excluded.get(name));
                query.nics.push((nic.slot, networks.cloned().unwrap_or_default()));
            }
        }
        query
    }

    /// Readers take the first address for the VM's own, so it must be the first NIC's.
    pub fn in_order(&self, found: &Addresses) -> Vec<IpAddr> {
        match self.first_is_fixed {
            true => [&self.fixed, found.learnt()].concat(),
            false => [found.learnt(), &self.fixed].concat(),
        }
    }

    /// The wanted addresses of each NIC.
    fn pick(&self, vm: &Vm, interfaces: &[GuestInterface]) -> Vec<Vec<IpAddr>> {
        let of_nic = |(nic, excluded): &(usize, Vec<IpNet>)| {
            let mac = vm.config.mac(*nic);
            let ours = interfaces.iter().filter(|interface| mac.is_some() && interface.mac == mac);
            let listed = (ours.flat_map(|interface| interface.addresses.iter().copied()))
                .filter(|(address, _)| !excluded.iter().any(|network| network.contains(address)));
            let mut found = own_addresses(listed.collect(), self.endpoint);
            found.retain(|address| !self.fixed.contains(address));
            found
        };
        self.nics.iter().map(of_nic).collect()
    }
}

/// Leaves out what kube-vip adds to the NIC of whichever machine leads: the control plane's
/// `endpoint`, or a /32 where that is a name. A family's only address is the machine's own.
fn own_addresses(mut listed: Vec<(IpAddr, Option<u8>)>, endpoint: Option<IpAddr>) -> Vec<IpAddr> {
    listed.retain(|(address, _)| is_routable(address));
    let floats = |(address, prefix): &(IpAddr, Option<u8>)| {
        Some(*address) == endpoint || (address.is_ipv4() && *prefix == Some(32))
    };
    let has_another = |address: &IpAddr| {
        listed.iter().any(|other| other.0.is_ipv4() == address.is_ipv4() && !floats(other))
    };
    listed
        .iter()
        .filter(|entry| !(floats(entry) && has_another(&entry.0)))
        .map(|(address, _)| *address)
        .collect()
}

fn is_routable(address: &IpAddr) -> bool {
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(link_local || address.is_loopback() || address.is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_floating_address_is_left_out_unless_it_is_the_only_one() {
        let [vip, lease]: [IpAddr; 2] =
            ["192.0.2.10", "192.0.2.55"].map(|address| address.parse().unwrap());
        assert_eq!(own_addresses(vec![(vip, Some(32)), (lease, Some(24))], None), [lease]);
        assert_eq!(own_addresses(vec![(vip, Some(24)), (lease, Some(24))], Some(vip)), [lease]);
        assert_eq!(own_addresses(vec![(lease, Some(24))], Some(lease)), [lease]);
    }
}
