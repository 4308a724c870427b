//! What the driver asks of a ProxmoxMachine: to keep its claim, and to render its seed.

use std::hash::{DefaultHasher, Hash, Hasher};

use async_trait::async_trait;
use capve_api::{ProxmoxMachine, keys};
use capve_cloudinit::{Bootstrap, CloudConfig, MetaData, Network, Seed};
use capve_controller::{claim, keeping};
use capve_proxmox::Mac;
use capve_site::{Keeper, KeeperError};
use capve_vm::{Claim, provider_id};
use kube::Client;

use crate::relatives::Relatives;

/// What the seed is made from.
pub struct Makings {
    pub bootstrap: Bootstrap,
    pub user_config: CloudConfig,
    pub network: Network,
}

impl Makings {
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.bootstrap, &self.user_config, &self.network).hash(&mut hasher);
        hasher.finish()
    }
}

pub struct MachineKeeper<'a> {
    pub client: &'a Client,
    /// Replaced by each write, so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxMachine,
    pub relatives: &'a Relatives,
    pub makings: Option<Makings>,
}

#[async_trait]
impl Keeper for MachineKeeper<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), KeeperError> {
        let has_provider_id = self.object.spec.provider_id.is_some();
        let written =
            claim::write(self.client, self.object, has_provider_id, keys::MACHINE_FINALIZER, claim)
                .await;
        *self.object = written.map_err(keeping::error)?;
        Ok(())
    }

    fn seed(&self, claim: &Claim, mac: Mac) -> Result<Vec<u8>, KeeperError> {
        let Makings { bootstrap, user_config, network } =
            self.makings.as_ref().ok_or(KeeperError::Stale)?;
        let meta_data = MetaData {
            instance_id: claim.uuid.to_string(),
            hostname: &claim.owner.name,
            provider_id: provider_id(claim.uuid),
            kubernetes_version: self
                .relatives
                .machine
                .as_ref()
                .and_then(|machine| machine.spec.version.as_deref()),
            control_plane_endpoint: self
                .relatives
                .control_plane_endpoint()
                .map(|endpoint| (endpoint.host.as_str(), endpoint.port)),
        };
        let seed = Seed { bootstrap, user_config, meta_data, network, mac: mac.to_string() };
        seed.iso().map_err(|error| KeeperError::Failed(error.to_string()))
    }
}
