//! Gathers what a machine's seed is made from.

use std::time::Duration;

use capve_api::ProxmoxMachine;
use capve_cloudinit::{Bootstrap, Network};
use capve_controller::{
    Context, Finding, Object, ipam,
    makings::{Makings, read_bootstrap},
    translate::{self, Leases},
};
use tokio::time::Instant;

use crate::relatives::Relatives;

/// How long one read of the bootstrap data serves. A VM is made in several passes, seconds apart.
const BOOTSTRAP_TTL: Duration = Duration::from_secs(10);

/// A machine's bootstrap data, with when it was read.
#[derive(Default)]
pub struct BootstrapCache(Option<(Bootstrap, Instant)>);

impl BootstrapCache {
    pub async fn get(
        &mut self,
        context: &Context,
        object: &ProxmoxMachine,
        relatives: &Relatives,
    ) -> Result<Bootstrap, Finding> {
        let name = relatives.bootstrap_secret()?;
        self.0.take_if(|(_, read_at)| read_at.elapsed() >= BOOTSTRAP_TTL);
        if let Some((bootstrap, _)) = &self.0 {
            return Ok(bootstrap.clone());
        }
        let bootstrap = read_bootstrap(context, object.namespace_name(), name, "value").await?;
        self.0 = Some((bootstrap.clone(), Instant::now()));
        Ok(bootstrap)
    }
}

/// Claims the addresses that are missing, unless the machine `is_born`.
pub async fn gather(
    context: &Context,
    object: &ProxmoxMachine,
    bootstrap: Bootstrap,
    is_born: bool,
) -> Result<Makings, Finding> {
    let mut makings = Makings::new(&object.spec, bootstrap)?;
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
