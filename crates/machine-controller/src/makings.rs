//! Gathers what a machine's seed is made from.

use capve_api::ProxmoxMachine;
use capve_cloudinit::Network;
use capve_controller::{
    Context, Finding, ipam,
    makings::Makings,
    translate::{self, Leases},
};

use crate::relatives::Relatives;

/// Claims the addresses that are missing, unless the machine `is_born`.
pub async fn gather(
    context: &Context,
    object: &ProxmoxMachine,
    relatives: &Relatives,
    is_born: bool,
) -> Result<Makings, Finding> {
    let mut makings = Makings::new(&object.spec, relatives.bootstrap(context).await?)?;
    makings.network = network(context, object, is_born).await?;
    Ok(makings)
}

/// The guest's network, with its addresses from pools. All of those are claimed in one pass.
pub async fn network(
    context: &Context,
    object: &ProxmoxMachine,
    is_born: bool,
) -> Result<Network, Finding> {
    let (mut leases, mut findings) = (Leases::new(), Vec::new());
    for wish in translate::address_wishes(&object.spec) {
        match ipam::lease(context, object, &wish, is_born).await {
            Ok(lease) => drop(leases.insert(wish.purpose, lease)),
            Err(finding) => findings.push(finding),
        }
    }
    match findings.into_iter().min_by_key(|finding| !finding.is_fault()) {
        Some(finding) => Err(finding),
        None => translate::network(&object.spec, &leases),
    }
}
