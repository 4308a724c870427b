//! A running machine's IP addresses: those that it was given, and those that its guest reports.

use std::{net::IpAddr, time::Duration};

use capve_api::{ProxmoxMachine, capi::MachineAddress, conditions::Reason};
use capve_cloudinit::{Network, Nic};
use capve_controller::{Finding, translate};
use capve_site::{AddressLookup, AddressQuery, Addresses, Site, Wake};
use capve_vm::Vm;

use crate::relatives::Relatives;

/// The IP addresses in the machine's status.
pub fn reported(object: &ProxmoxMachine) -> impl Iterator<Item = IpAddr> {
    let addresses = object.status.iter().flat_map(|status| status.addresses.iter().flatten());
    addresses
        .filter(|entry| entry.kind == MachineAddress::INTERNAL_IP)
        .filter_map(|entry| entry.address.parse().ok())
}

#[derive(Default)]
pub struct Found {
    pub addresses: Vec<IpAddr>,
    /// Why they may not be all.
    pub finding: Option<Finding>,
    /// Whether the agent was to be asked, and has not answered.
    pub is_agent_silent: bool,
    pub retry_after: Option<Duration>,
}

pub struct AddressWatch {
    /// It starts from the status, which tells nothing until the given addresses are known.
    lookup: Option<AddressLookup>,
    wake: Wake,
}

impl AddressWatch {
    pub fn new(wake: Wake) -> Self {
        Self { lookup: None, wake }
    }

    pub async fn look(
        &mut self,
        object: &ProxmoxMachine,
        network: &Network,
        relatives: &Relatives,
        site: &Site,
        vm: &Vm,
    ) -> Found {
        let query = query(object, network, relatives);
        if query.nics.is_empty() {
            return Found { addresses: query.fixed, ..Found::default() };
        }
        let lookup = self.lookup.get_or_insert_with(|| {
            let known =
                Vec::from_iter(reported(object).filter(|known| !query.fixed.contains(known)));
            let is_whole = known.len() >= query.nics.len();
            AddressLookup::new(if is_whole { known } else { Vec::new() }, self.wake.clone())
        });
        let retry_after = lookup.refresh(site, vm, relatives.has_joined(), &query).await;
        let waiting = |what: &str| {
            let message = format!("the QEMU guest agent has not reported {what}");
            Some(Finding::new(Reason::WaitingForGuestAgent, message))
        };
        let (learnt, finding) = match lookup.addresses() {
            Addresses::Known(learnt) => (&learnt[..], None),
            Addresses::Partial(learnt) => (&learnt[..], waiting("an address of every NIC")),
            Addresses::Pending => (&[][..], waiting("an address")),
            Addresses::Denied(error) => (&[][..], Some(error.into())),
        };
        // Readers take the first address for the machine's own, so it must be the first NIC's.
        let addresses = match network.0.first().and_then(|nic| nic.addresses().next()) {
            Some(_) => [&query.fixed, learnt].concat(),
            None => [learnt, &query.fixed].concat(),
        };
        Found { addresses, is_agent_silent: learnt.is_empty(), finding, retry_after }
    }
}

fn query(object: &ProxmoxMachine, network: &Network, relatives: &Relatives) -> AddressQuery {
    let excluded = translate::excluded_addresses(&object.spec).into_iter().enumerate();
    AddressQuery {
        nics: excluded
            .filter(|(nic, _)| network.0.get(*nic).is_some_and(Nic::is_dynamic))
            .collect(),
        fixed: network.static_addresses().collect(),
        endpoint: relatives
            .control_plane_endpoint()
            .and_then(|endpoint| endpoint.host.parse().ok()),
    }
}
