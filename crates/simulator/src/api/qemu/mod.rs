//! Calls about VMs (`PVE::API2::Qemu`).

mod agent;
mod backup;
mod clone;
mod cloud_init;
mod config;
mod create;
mod destroy;
pub mod disks;
mod hardware;
pub mod keys;
mod launch;
pub mod migrate;
pub mod power;
mod reassign;
mod resize;
mod restore;
mod settings;

use super::{Call, Route};
use crate::{
    error::Result,
    locks::Exclusive,
    model::{access::ROOT, vm::Vm},
};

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

    /// Checks that the VM is on the node, with the other message that some calls have for that.
    fn check_vm_is_here(&self) -> Result<()> {
        let (vmid, node) = (self.vmid(), self.node());
        (self.with_vm(|_| Ok(()))).map_err(|_| {
            format!("unable to find configuration file for VM {vmid} on node '{node}'").into()
        })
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

    /// Takes the VM's file lock as `lock_vm` does, but accepts a hibernated VM.
    async fn lock_vm_unless_hibernated(&self) -> Result<Exclusive> {
        if self.with_vm(|vm| Ok(vm.is_hibernated())).unwrap_or(false) {
            let mut call = self.about(self.vmid());
            (call.caller, call.effect) = (ROOT.to_owned(), self.effect);
            call.values.insert("skiplock".into(), "1".into());
            return call.lock_vm().await;
        }
        self.lock_vm().await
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
