//! What the driver asks of a ProxmoxVM: to keep its claim, and to render its seed.

use async_trait::async_trait;
use capve_api::ProxmoxVM;
use capve_cloudinit::{Bootstrap, Documents};
use capve_controller::{Context, bootstrap::read_bootstrap, claim, ipam};
use capve_diagnosis::ConditionDetail;
use capve_driver::{OwnerError, VmOwner};
use capve_proxmox::Mac;
use capve_runtime::Object;
use capve_spec::{CommonSpec, SeedInputs, meta_data};
use capve_vm::{Claim, SeedForm, Stage};

pub struct ProxmoxVmOwner<'a> {
    pub context: &'a Context,
    /// The object, which each write replaces so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxVM,
    /// The inputs of the seed. A VM that is set up needs them only for a seed disk, or to put snippets back.
    pub seed_inputs: Option<SeedInputs>,
}

/// The inputs of the VM's seed, or `None` if it has no seed.
pub async fn gather(
    context: &Context,
    vm: &ProxmoxVM,
    is_born: bool,
) -> Result<Option<SeedInputs>, ConditionDetail> {
    if !capve_spec::vm::has_seed(&vm.spec) {
        return Ok(None);
    }
    from_bootstrap(context, vm, user_data(context, vm).await?, is_born).await.map(Some)
}

pub async fn user_data(context: &Context, vm: &ProxmoxVM) -> Result<Bootstrap, ConditionDetail> {
    let own = vm.spec.cloud_init.clone().unwrap_or_default();
    match own.secret_ref {
        Some(secret) => {
            let key = secret.key.as_deref().unwrap_or("value");
            read_bootstrap(context, vm.namespace_name(), &secret.name, key).await
        }
        None => {
            Ok(Bootstrap::new(own.user_data.unwrap_or("#cloud-config\n{}\n".to_owned()).into()))
        }
    }
}

async fn from_bootstrap(
    context: &Context,
    vm: &ProxmoxVM,
    bootstrap: Bootstrap,
    is_born: bool,
) -> Result<SeedInputs, ConditionDetail> {
    let common = CommonSpec::of_vm(&vm.spec);
    let mut seed_inputs = SeedInputs::new(&common, bootstrap)?;
    seed_inputs.network = ipam::network(context, vm, &common, is_born).await?;
    Ok(seed_inputs)
}

#[async_trait]
impl VmOwner for ProxmoxVmOwner<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), OwnerError> {
        claim::write(self.context, self.object, claim).await
    }

    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, OwnerError> {
        let failed = |why: &str| OwnerError::Failed(format!("cannot put the seed in place: {why}"));
        if self.seed_inputs.is_none() {
            self.seed_inputs = match gather(self.context, self.object, true).await {
                Ok(Some(seed_inputs)) => Some(seed_inputs),
                // A seed disk for a guest that has booted has no user-data, so that need not exist.
                _ if claim.stage == Stage::Started && claim.seed_form() == Some(SeedForm::Disk) => {
                    let mut bare = self.object.clone();
                    bare.spec.cloud_init = None;
                    bare.spec.ssh_authorized_keys = None;
                    from_bootstrap(self.context, &bare, Bootstrap::new(Vec::new()), true).await.ok()
                }
                gathered => gathered.map_err(|it| failed(&it.message))?,
            };
        }
        let seed_inputs = self
            .seed_inputs
            .as_ref()
            .ok_or_else(|| failed("the spec has no cloudInit; put that back"))?;
        Ok(seed_inputs.render(meta_data(claim), macs))
    }
}
