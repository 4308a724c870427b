//! What the driver asks of a ProxmoxMachine: to keep its claim, and to render its seed.

use async_trait::async_trait;
use capve_api::ProxmoxMachine;
use capve_cloudinit::{Documents, MetaData};
use capve_controller::{
    Context, Finding, Object,
    claim::{self, OwnerKind},
    makings::{Makings, meta_data},
    progress,
};
use capve_proxmox::Mac;
use capve_site::{OwnerError, VmOwner};
use capve_vm::{Claim, Stage};
use serde_json::json;

use crate::{
    makings::{self, BootstrapCache},
    relatives::Relatives,
    status::{self, Outcome},
};

pub struct MachineOwner<'a> {
    pub context: &'a Context,
    /// Replaced by each write, so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxMachine,
    pub relatives: &'a Relatives,
    /// A machine that has run needs them only for a seed disk, or to put snippets back.
    pub makings: Option<Makings>,
}

impl MachineOwner<'_> {
    async fn gather(&self) -> Result<Makings, Finding> {
        let bootstrap =
            BootstrapCache::default().get(self.context, self.object, self.relatives).await?;
        makings::gather(self.context, self.object, bootstrap, true).await
    }

    /// Stores a first claim. Its copy goes with the status that the pass would write anyway.
    async fn record_placement(&mut self, claim: &Claim) -> kube::Result<()> {
        claim::write_annotation(self.context, self.object, claim).await?;
        let creating = progress::creating(claim.vmid.get(), claim.node.as_str());
        let (mut status, _) = status::derive(self.object, &Outcome::Held(creating));
        status.claim = Some(claim.to_string());
        *self.object =
            self.object.patch_status_unchanged(&self.context.client, json!(status)).await?;
        Ok(())
    }
}

#[async_trait]
impl VmOwner for MachineOwner<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), OwnerError> {
        if self.object.claim_in_status().is_none() && claim.stage == Stage::Claimed {
            return self.record_placement(claim).await.map_err(claim::owner_error);
        }
        claim::write(self.context, self.object, claim).await
    }

    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, OwnerError> {
        let makings = match self.makings.take() {
            Some(makings) => makings,
            None => self.gather().await.map_err(|finding| {
                OwnerError::Failed(format!("cannot put the seed in place: {}", finding.message))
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
