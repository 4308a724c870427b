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
    limits::{LimitKey, Permit},
};

/// No guest boots faster.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

impl Site {
    /// The permit to call an agent on `vm`'s node, unless another call has it.
    async fn agent_permit(&self, vm: &Vm, wake: &Wake) -> Option<Permit> {
        let site = self.status(LONGEST_PAUSE).await.ok()?.site;
        self.shared.limiters.acquire(
            &(site, LimitKey::AgentCalls(vm.node.clone())),
            Default::default(),
            wake,
        )
    }
}
