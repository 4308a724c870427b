//! Asks guest agents, as seldom as will do: a call to a silent one blocks a Proxmox worker for 3 s.

mod addresses;
mod build;
mod file;

use std::time::Duration;

use capve_site::{
    Site, Wake,
    limits::{LimitKey, Permit},
};
use capve_vm::Vm;

pub use self::{
    addresses::{AddressLookup, AddressQuery, AddressWatch, Addresses},
    build::BuildWatch,
    file::{FileLookup, FileState},
};

/// No guest boots faster.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// The permit to call an agent on `vm`'s node, unless another call has it.
async fn agent_permit(site: &Site, vm: &Vm, wake: &Wake) -> Option<Permit> {
    let identity = site.reader.status(LONGEST_PAUSE).await.ok()?.site;
    site.shared.limiters.acquire(
        &(identity, LimitKey::AgentCalls(vm.node.clone())),
        Default::default(),
        wake,
    )
}
