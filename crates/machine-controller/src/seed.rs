//! Gathers what a machine's seed is made from.

use std::time::Duration;

use capve_api::ProxmoxMachine;
use capve_cloudinit::Bootstrap;
use capve_controller::{Context, bootstrap::read_bootstrap, ipam};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::{CommonSpec, SeedInputs};
use tokio::time::Instant;

use crate::related::RelatedObjects;

/// How long one read of the bootstrap data serves. A VM is made in several reconciles, seconds apart.
const BOOTSTRAP_TTL: Duration = Duration::from_secs(10);

/// A machine's bootstrap data, with when it was read.
#[derive(Default)]
pub struct BootstrapCache(Option<(Bootstrap, Instant)>);

impl BootstrapCache {
    pub async fn get(
        &mut self,
        context: &Context,
        object: &ProxmoxMachine,
        related: &RelatedObjects,
    ) -> Result<Bootstrap, ConditionDetail> {
        let name = related.bootstrap_secret()?;
        self.0.take_if(|(_, read_at)| read_at.elapsed() >= BOOTSTRAP_TTL);
        if let Some((bootstrap, _)) = &self.0 {
            return Ok(bootstrap.clone());
        }
        let bootstrap = read_bootstrap(context, object.namespace_name(), name, "value").await?;
        self.0 = Some((bootstrap.clone(), Instant::now()));
        Ok(bootstrap)
    }
}

/// The inputs of the machine's seed. It claims the addresses that are missing, unless the machine `is_born`.
pub async fn gather(
    context: &Context,
    object: &ProxmoxMachine,
    common: &CommonSpec,
    bootstrap: Bootstrap,
    is_born: bool,
) -> Result<SeedInputs, ConditionDetail> {
    let mut seed_inputs = SeedInputs::new(common, bootstrap)?;
    seed_inputs.network = ipam::network(context, object, common, is_born).await?;
    Ok(seed_inputs)
}
