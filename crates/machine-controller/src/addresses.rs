//! A running machine's IP addresses: those that it was given, and those that its guest reports.

use std::{net::IpAddr, time::Duration};

use capve_api::{ProxmoxMachine, capi::MachineAddress, conditions::Reason};
use capve_diagnosis::ConditionDetail;
use capve_driver::{AddressQuery, AddressWatch, Addresses};
use capve_site::Site;
use capve_spec::CommonSpec;
use capve_vm::{Claim, Vm};

use crate::related::RelatedObjects;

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
    pub detail: Option<ConditionDetail>,
    /// Whether the agent was to be asked, and has not answered.
    pub is_agent_silent: bool,
    pub retry_after: Option<Duration>,
}

pub async fn look(
    watch: &mut AddressWatch,
    object: &ProxmoxMachine,
    claim: &Claim,
    related: &RelatedObjects,
    site: &Site,
    vm: &Vm,
) -> Found {
    let query = AddressQuery {
        endpoint: related.control_plane_endpoint().and_then(|it| it.host.parse().ok()),
        ..AddressQuery::of(
            claim,
            &CommonSpec::of_machine(&object.spec).excluded_addresses(),
            |_| false,
        )
    };
    if query.nics.is_empty() {
        return Found { addresses: query.fixed, ..Found::default() };
    }
    let lookup = watch.lookup(reported(object), &query);
    let retry_after = lookup.refresh(site, vm, related.has_joined(), &query).await;
    let waiting = |what: &str| {
        let message = format!("the QEMU guest agent has not reported {what}");
        Some(ConditionDetail::new(Reason::WaitingForGuestAgent, message))
    };
    let found = lookup.addresses();
    let detail = match found {
        Addresses::Known(_) => None,
        Addresses::Partial(_) => waiting("an address of every NIC"),
        Addresses::Pending => waiting("an address"),
        Addresses::Denied(error) => Some(error.into()),
    };
    Found {
        addresses: query.in_order(found),
        is_agent_silent: found.learnt().is_empty(),
        detail,
        retry_after,
    }
}
