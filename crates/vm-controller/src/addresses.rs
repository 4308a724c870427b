//! A VM's IP addresses: those that its seed gave it, and those that its guest reports.

use std::{net::IpAddr, time::Duration};

use capve_api::ProxmoxVM;
use capve_driver::{AddressLookup, AddressQuery};
use capve_site::{Site, Wake};
use capve_spec::CommonSpec;
use capve_vm::{Claim, Vm};

pub struct AddressWatch {
    /// The lookup, once the given addresses are known. It starts from the status, which tells
    /// nothing before.
    lookup: Option<AddressLookup>,
    wake: Wake,
}

impl AddressWatch {
    pub fn new(wake: Wake) -> Self {
        Self { lookup: None, wake }
    }

    /// The VM's addresses, and when there may be more to learn.
    pub async fn look(
        &mut self,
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
        let lookup = self.lookup.get_or_insert_with(|| {
            AddressLookup::resume(reported.flat_map(|text| text.parse()), &query, self.wake.clone())
        });
        let retry_after = lookup.refresh(site, vm, true, &query).await;
        (query.in_order(lookup.addresses()), retry_after)
    }
}

fn query(object: &ProxmoxVM, claim: &Claim) -> AddressQuery {
    let common = CommonSpec::of_vm(&object.spec);
    let network = common.network(&Default::default()).unwrap_or_default();
    AddressQuery::of(claim, &common.excluded_addresses(), |nic| {
        let mut dynamic = network.0.iter().filter(|it| it.is_dynamic());
        !capve_spec::vm::has_seed(&object.spec) || dynamic.any(|it| nic.is_named(&it.name))
    })
}
