//! What a cluster's specs ask of Proxmox.

use capve_api::{ProxmoxMachine, site::SiteSpec};
use capve_controller::{Finding, site_spec, translate};
use capve_scheduler::StorageWishes;
use capve_vm::Blueprint;

#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The storages that the cluster names.
    pub storages: StorageWishes,
    pub pool: Option<String>,
    /// A bridge that is needed besides those of the sets.
    pub bridge: Option<String>,
    /// In the order in which they would be made.
    pub sets: Vec<MachineSet>,
}

/// Machines of one spec.
#[derive(Clone, Debug)]
pub struct MachineSet {
    pub name: String,
    /// How many are yet to be made.
    pub replicas: u32,
    pub blueprint: Blueprint,
    /// Whether only the guest agent can tell their addresses.
    pub needs_agent: bool,
}

impl Needs {
    /// Of a cluster with no machines.
    pub fn new(site: &SiteSpec) -> Result<Self, Finding> {
        Ok(Self {
            storages: site_spec::storages(site)?,
            pool: site.pool.clone(),
            ..Self::default()
        })
    }
}

impl MachineSet {
    pub fn new(
        name: String,
        replicas: u32,
        machine: &ProxmoxMachine,
        blueprint: Blueprint,
    ) -> Result<Self, Finding> {
        Ok(Self {
            name,
            replicas,
            blueprint,
            needs_agent: translate::network(&machine.spec, &Default::default())?
                .0
                .iter()
                .any(|nic| nic.is_dynamic()),
        })
    }
}
