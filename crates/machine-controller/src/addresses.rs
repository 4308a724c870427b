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

/// How the addresses that a guest has now differ from the one that it is expected to keep.
pub struct Comparison {
    /// The address to expect from now on.
    pub expected: Option<IpAddr>,
    pub change: Option<ConditionDetail>,
}

/// Compares `found`, which has an address for every NIC, with the machine's status.
pub fn compare(object: &ProxmoxMachine, found: &[IpAddr]) -> Comparison {
    let recorded = object.status.as_ref().and_then(|status| status.expected_address.as_ref());
    let expected: Option<IpAddr> = recorded.and_then(|address| address.parse().ok());
    let Some(expected) = expected else {
        return Comparison { expected: found.first().copied(), change: None };
    };
    // A guest with none of that family may still be waiting for its lease.
    let successor = found.iter().find(|address| address.is_ipv4() == expected.is_ipv4());
    let Some(&successor) = successor.filter(|_| !found.contains(&expected)) else {
        return Comparison { expected: Some(expected), change: None };
    };
    let (next, advice) = match capve_spec::machine::is_control_plane(object) {
        true => (
            expected,
            "etcd and the certificates name the old one, so give it back through DHCP, or delete the Machine",
        ),
        false => (successor, "for addresses that last, take them from a pool"),
    };
    let message =
        format!("the guest's address has changed from {expected} to {successor}; {advice}");
    Comparison {
        expected: Some(next),
        change: Some(ConditionDetail::new(Reason::AddressChanged, message)),
    }
}
