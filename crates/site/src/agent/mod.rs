//! Asks guest agents, as seldom as will do: a call to a silent one blocks a Proxmox worker for 3 s.

mod addresses;
mod file;

use std::time::Duration;

use capve_vm::Vm;

pub use self::{
    addresses::{AddressLookup, AddressQuery, Addresses},
    file::{FileLookup, FileState},
};
use crate::{
    Site, Wake,
    limits::{Permit, Scarce},
};

/// No guest boots faster.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

impl Site {
    /// The turn to call an agent on `vm`'s node, unless another call has it.
    async fn agent_turn(&self, vm: &Vm, wake: &Wake) -> Option<Permit> {
        let site = self.status(LONGEST_PAUSE).await.ok()?.site;
        self.commons.gates.enter(
            &(site, Scarce::AgentCalls(vm.node.clone())),
            Default::default(),
            wake,
        )
    }
}
