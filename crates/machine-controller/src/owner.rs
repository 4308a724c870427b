//! What the driver asks of a ProxmoxMachine: to keep its claim, and to render its seed.

use async_trait::async_trait;
use capve_api::ProxmoxMachine;
use capve_cloudinit::{Documents, MetaData};
use capve_controller::{
    Context,
    claim::{self, OwnerKind},
    progress,
    reconciler::Outcome,
};
use capve_diagnosis::ConditionDetail;
use capve_driver::{OwnerError, VmOwner};
use capve_proxmox::Mac;
use capve_runtime::Object;
use capve_spec::{CommonSpec, SeedInputs, meta_data};
use capve_vm::{Claim, Stage};
use serde_json::json;

use crate::{
    related::RelatedObjects,
    seed::{self, BootstrapCache},
    status,
};

pub struct MachineOwner<'a> {
    pub context: &'a Context,
    /// The object, which each write replaces so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxMachine,
    pub related: &'a RelatedObjects,
    /// The object's spec, as it is in its failure domain.
    pub common: &'a CommonSpec,
    /// The inputs of the seed. A machine that has run needs them only for a seed disk, or to put snippets back.
    pub seed_inputs: Option<SeedInputs>,
}

impl MachineOwner<'_> {
    async fn gather(&self) -> Result<SeedInputs, ConditionDetail> {
        let bootstrap =
            BootstrapCache::default().get(self.context, self.object, self.related).await?;
        seed::gather(self.context, self.object, self.common, bootstrap, true).await
    }

    /// Stores a first claim. Its copy goes with the status that the reconcile would write anyway.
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
        let seed_inputs = match self.seed_inputs.take() {
            Some(seed_inputs) => seed_inputs,
            None => self.gather().await.map_err(|detail| {
                OwnerError::Failed(format!("cannot put the seed in place: {}", detail.message))
            })?,
        };
        let machine = self.related.machine.as_ref();
        let meta_data = MetaData {
            zone: Some(self.related.zone().unwrap_or(claim.node.as_str())),
            kubernetes_version: machine.and_then(|machine| machine.spec.version.as_deref()),
            control_plane_endpoint: (self.related.control_plane_endpoint())
                .map(|endpoint| (endpoint.host.as_str(), endpoint.port)),
            ..meta_data(claim)
        };
        Ok(self.seed_inputs.insert(seed_inputs).render(meta_data, macs))
    }
}
