//! A VM's IP addresses: those that its seed gave it, and those that its guest reports.

use std::{net::IpAddr, time::Duration};

use capve_api::ProxmoxVM;
use capve_driver::{AddressQuery, AddressWatch};
use capve_site::Site;
use capve_spec::CommonSpec;
use capve_vm::{Claim, Vm};

/// The VM's addresses, and when there may be more to learn.
pub async fn look(
    watch: &mut AddressWatch,
    object: &ProxmoxVM,
    site: &Site,
    claim: &Claim,
    vm: &Vm,
) -> (Vec<IpAddr>, Option<Duration>) {
    let query = query(object, claim);
    if query.nics.is_empty() || !vm.config.has_agent() {
        return (query.fixed, None);
    }
    let reported = object.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let lookup = watch.lookup(reported.flat_map(|text| text.parse()), &query);
    let retry_after = lookup.refresh(site, vm, true, &query).await;
    (query.in_order(lookup.addresses()), retry_after)
}

fn query(object: &ProxmoxVM, claim: &Claim) -> AddressQuery {
    let common = CommonSpec::of_vm(&object.spec);
    let network = common.network(&Default::default()).unwrap_or_default();
    AddressQuery::of(claim, &common.excluded_addresses(), |nic| {
        let mut dynamic = network.nics.iter().filter(|it| it.is_dynamic());
        !capve_spec::vm::has_seed(&object.spec) || dynamic.any(|it| nic.is_named(&it.name))
    })
}
