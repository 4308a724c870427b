//! Calls about VMs (`PVE::API2::Qemu`).

mod agent;
mod backup;
mod clone;
mod cloud_init;
mod config;
mod create;
mod destroy;
pub mod disks;
pub mod keys;
mod migrate;
pub mod power;
mod reassign;
mod resize;
mod restore;
mod settings;

use super::{Call, Route};
use crate::{error::Result, locks::Exclusive, model::vm::Vm};

pub fn routes() -> Vec<Route> {
    let modules = [
        agent::routes,
        backup::routes,
        clone::routes,
        config::routes,
        create::routes,
        destroy::routes,
        migrate::routes,
        power::routes,
        resize::routes,
    ];
    modules.into_iter().flat_map(|routes| routes()).collect()
}

impl Call {
    /// Reads or changes the VM that the call names.
    fn with_vm<T>(&self, work: impl FnOnce(&mut Vm) -> Result<T>) -> Result<T> {
        work(self.state().vm(self.node(), self.vmid())?)
    }

    /// A call by the same caller about another VM of the same node, with no other parameter.
    fn about(&self, vmid: u32) -> Self {
        let values = [("node", self.node().to_owned()), ("vmid", vmid.to_string())];
        Self {
            simulator: self.simulator.clone(),
            caller: self.caller.clone(),
            values: values.map(|(name, value)| (name.to_owned(), value)).into(),
            file: None,
            effect: None,
            task: self.task,
        }
    }

    /// Takes the VM's file lock, and then refuses a VM that has a `lock` in its config.
    async fn lock_vm(&self) -> Result<Exclusive> {
        let lock =
            self.simulator.locks.config(self.node(), self.vmid(), crate::locks::USUAL_WAIT).await?;
        self.suffer().await?;
        self.state().check_quorum()?;
        if !self.skips_lock()? {
            self.with_vm(|vm| vm.check_lock())?;
        }
        Ok(lock)
    }

    fn skips_lock(&self) -> Result<bool> {
        if self.flag("skiplock") && !self.is_root() {
            return Err(crate::error::ApiError::parameter(
                "skiplock",
                "Only root may use this option.",
            ));
        }
        Ok(self.flag("skiplock"))
    }
}
