//! Finds the VM on a claim's VMID, or proves that there is none.

use std::time::Duration;

use capve_proxmox::{Error, NodeName};
use capve_site::{Site, intervals::POLL_INTERVAL, reader::Reading};
use capve_vm::{Claim, Vm};

pub enum Located {
    Nothing,
    Seen(Vm),
    /// Something has the VMID, and the credentials are for a pool that it is not in.
    Hidden,
}

/// Whatever has the claimed VMID, on any node. No error text is taken to mean that nothing has.
pub async fn locate(
    site: &Site,
    claim: &Claim,
    last_node: Option<NodeName>,
    reading: Reading,
) -> Result<Located, Error> {
    let vmid = claim.vmid;
    let likely_node = match last_node {
        Some(node) => Some(node),
        None => {
            site.reader.inventory(POLL_INTERVAL).await?.vms.get(&vmid).map(|vm| vm.node.clone())
        }
    };
    let mut first_try = None;
    if let Some(node) = likely_node {
        match site.reader.read(&node, vmid, reading).await {
            Ok(vm) => return Ok(Located::Seen(vm)),
            Err(error) => first_try = Some((node, error)),
        }
    }
    if site.client.is_vmid_free(vmid).await? {
        return Ok(Located::Nothing);
    }
    let inventory = site.reader.inventory(Duration::ZERO).await?;
    if let Some(container) = inventory.containers.get(&vmid) {
        return Ok(Located::Seen(Vm::unreadable(vmid, container.node.clone())));
    }
    if !inventory.vms.contains_key(&vmid) && is_kept_to_pools(site).await? {
        return Ok(Located::Hidden);
    }
    let node = inventory.vms.get(&vmid).map_or(&claim.node, |vm| &vm.node);
    match first_try {
        Some((tried, error)) if tried == *node => Err(error),
        _ => site.reader.read(node, vmid, reading).await.map(Located::Seen),
    }
}

async fn is_kept_to_pools(site: &Site) -> Result<bool, Error> {
    let held = site.reader.permissions().await?;
    Ok(!held.sees_all_vms() && held.allows_on_own_vms("VM.Audit"))
}
