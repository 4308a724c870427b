//! What the driver asks of a ProxmoxMachine: to keep its claim, and to render its seed.

use async_trait::async_trait;
use capve_api::ProxmoxMachine;
use capve_cloudinit::{Documents, MetaData};
use capve_controller::{
    Context, claim,
    makings::{Makings, meta_data},
};
use capve_proxmox::Mac;
use capve_site::{Keeper, KeeperError};
use capve_vm::Claim;

use crate::{makings, relatives::Relatives};

pub struct MachineKeeper<'a> {
    pub context: &'a Context,
    /// Replaced by each write, so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxMachine,
    pub relatives: &'a Relatives,
    /// A machine that has run needs them only for a seed disk, or to put snippets back.
    pub makings: Option<Makings>,
}

#[async_trait]
impl Keeper for MachineKeeper<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), KeeperError> {
        claim::write(self.context, self.object, claim).await
    }

    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, KeeperError> {
        let makings = match self.makings.take() {
            Some(makings) => makings,
            None => makings::gather(self.context, self.object, self.relatives, true)
                .await
                .map_err(|finding| {
                    KeeperError::Failed(format!(
                        "cannot put the seed in place: {}",
                        finding.message
                    ))
                })?,
        };
        let machine = self.relatives.machine.as_ref();
        let meta_data = MetaData {
            zone: Some(self.relatives.zone().unwrap_or(claim.node.as_str())),
            kubernetes_version: machine.and_then(|machine| machine.spec.version.as_deref()),
            control_plane_endpoint: (self.relatives.control_plane_endpoint())
                .map(|endpoint| (endpoint.host.as_str(), endpoint.port)),
            ..meta_data(claim)
        };
        Ok(self.makings.insert(makings).render(meta_data, macs))
    }
}
