//! What a cluster's specs ask of Proxmox.

use capve_api::ProxmoxMachine;
use capve_scheduler::{NodeList, Reservation, StorageRequest};
use capve_spec::{Bounds, CommonSpec, OpenSize, ResolvedFailureDomain, SpecError};
use capve_vm::NewVm;

/// What one failure domain needs, or the machines that are in none, or one site of ProxmoxVMs.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// The storages that the cluster names.
    pub storages: StorageRequest,
    pub pool: Option<String>,
    /// The nodes that may be used, or `None` for all.
    pub nodes: Option<NodeList>,
    /// What other failure domains would put on the same Proxmox cluster first.
    pub promised: Vec<Reservation>,
    /// A bridge that is needed besides those of the sets.
    pub bridge: Option<String>,
    /// The sets of machines, in the order in which they would be made.
    pub sets: Vec<MachineSet>,
}

/// Machines of one spec.
#[derive(Clone, Debug)]
pub struct MachineSet {
    pub name: String,
    /// How many are yet to be made.
    pub replicas: u32,
    pub new_vm: NewVm,
    /// Whether only the guest agent can tell their addresses.
    pub needs_agent: bool,
    /// What is stated of a size that their template completes.
    pub open_size: Option<OpenSize>,
}

impl Needs {
    /// The needs of a cluster with no machines.
    pub fn new(domain: &ResolvedFailureDomain) -> Result<Self, SpecError> {
        capve_spec::site::vmid_range(&domain.site)?;
        Ok(Self {
            storages: capve_spec::site::storages(&domain.site)?,
            pool: domain.site.pool.clone(),
            nodes: domain.nodes.clone(),
            bridge: domain.network.bridge.clone(),
            ..Self::default()
        })
    }

    /// These needs, with the pool and the nodes of `bounds` where they name none.
    pub fn within(self, bounds: &Bounds) -> Self {
        let pool = self.pool.or(bounds.pool().cloned());
        Self { pool, nodes: self.nodes.or(bounds.nodes()), ..self }
    }
}

impl MachineSet {
    /// The set of the one ProxmoxVM `name`, which can do without an agent.
    pub fn of_vm(name: String, new_vm: NewVm) -> Self {
        Self { name, replicas: 1, new_vm, needs_agent: false, open_size: None }
    }

    pub fn new(
        name: String,
        replicas: u32,
        machine: &ProxmoxMachine,
        domain: &ResolvedFailureDomain,
        new_vm: NewVm,
    ) -> Result<Self, SpecError> {
        Ok(Self {
            name,
            replicas,
            new_vm,
            open_size: OpenSize::of(&machine.spec),
            needs_agent: CommonSpec::of_machine(&machine.spec)
                .in_domain(&domain.network)
                .network(&Default::default())?
                .nics
                .iter()
                .any(|nic| nic.is_dynamic()),
        })
    }
}
