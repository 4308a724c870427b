//! What the driver asks of a ProxmoxVM: to keep its claim, and to render its seed.

use async_trait::async_trait;
use capve_api::ProxmoxVM;
use capve_cloudinit::{Bootstrap, Documents};
use capve_controller::{
    Context, Finding, Object, claim,
    makings::{Makings, meta_data, read_bootstrap},
    translate,
};
use capve_proxmox::Mac;
use capve_site::{Keeper, KeeperError};
use capve_vm::Claim;

pub struct VmKeeper<'a> {
    pub context: &'a Context,
    /// Replaced by each write, so that the next is guarded by the right version.
    pub object: &'a mut ProxmoxVM,
    /// A VM that is set up needs them only when its snippets must be put back.
    pub makings: Option<Makings>,
}

/// `None` for a VM that has no seed.
pub async fn gather(context: &Context, vm: &ProxmoxVM) -> Result<Option<Makings>, Finding> {
    if !translate::vm::has_seed(&vm.spec) {
        return Ok(None);
    }
    let own = vm.spec.cloud_init.clone().unwrap_or_default();
    let bootstrap = match own.secret_ref {
        Some(secret) => {
            let key = secret.key.as_deref().unwrap_or("value");
            read_bootstrap(context, vm.namespace_name(), &secret.name, key).await?
        }
        None => Bootstrap::new(own.user_data.unwrap_or("#cloud-config\n{}\n".to_owned()).into()),
    };
    let machine = translate::vm::as_machine(vm).spec;
    let mut makings = Makings::new(&machine, bootstrap)?;
    makings.network = translate::network(&machine, &Default::default())?;
    Ok(Some(makings))
}

#[async_trait]
impl Keeper for VmKeeper<'_> {
    async fn record(&mut self, claim: &Claim) -> Result<(), KeeperError> {
        claim::write(self.context, self.object, claim).await
    }

    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, KeeperError> {
        let failed =
            |why: &str| KeeperError::Failed(format!("cannot put the seed in place: {why}"));
        if self.makings.is_none() {
            self.makings =
                gather(self.context, self.object).await.map_err(|it| failed(&it.message))?;
        }
        let makings = self
            .makings
            .as_ref()
            .ok_or_else(|| failed("the spec has no cloudInit; put that back"))?;
        Ok(makings.render(meta_data(claim), macs))
    }
}
