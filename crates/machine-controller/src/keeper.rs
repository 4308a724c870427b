//! What the driver asks of a ProxmoxMachine: to keep its claim, and to render its seed.

use async_trait::async_trait;
use capve_api::{ProxmoxMachine, keys};
use capve_cloudinit::{Documents, MetaData, Seed};
use capve_controller::{Context, claim, keeping};
use capve_proxmox::Mac;
use capve_site::{Keeper, KeeperError};
use capve_vm::{Claim, provider_id};

use crate::{makings::Makings, relatives::Relatives};

pub struct MachineKeeper<'a> {
    pub context: &'a Context,
    /// Replaced by each write, so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxMachine,
    pub relatives: &'a Relatives,
    /// A machine that has run needs them only when its snippets must be put back.
    pub makings: Option<Makings>,
}

#[async_trait]
impl Keeper for MachineKeeper<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), KeeperError> {
        let (client, has_provider_id) =
            (&self.context.client, self.object.spec.provider_id.is_some());
        let written =
            claim::write(client, self.object, has_provider_id, keys::MACHINE_FINALIZER, claim)
                .await;
        *self.object = written.map_err(keeping::error)?;
        Ok(())
    }

    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, KeeperError> {
        let makings = match self.makings.take() {
            Some(makings) => makings,
            None => Makings::gather(self.context, self.object, self.relatives, true)
                .await
                .map_err(|finding| {
                    KeeperError::Failed(format!(
                        "cannot put the snippets back: {}",
                        finding.message
                    ))
                })?,
        };
        let Makings { bootstrap, user_config, ssh_keys, network } = self.makings.insert(makings);
        let machine = self.relatives.machine.as_ref();
        let meta_data = MetaData {
            instance_id: claim.uuid.to_string(),
            hostname: &claim.owner.name,
            provider_id: provider_id(claim.uuid),
            kubernetes_version: machine.and_then(|machine| machine.spec.version.as_deref()),
            control_plane_endpoint: (self.relatives.control_plane_endpoint())
                .map(|endpoint| (endpoint.host.as_str(), endpoint.port)),
        };
        let macs = macs.iter().map(Mac::to_string).collect();
        Ok(Seed { bootstrap, user_config, ssh_keys, meta_data, network, macs }.render())
    }
}
