//! Finds an owner's VM, or proves that there is none.

use std::time::Duration;

use capve_proxmox::{Error, Fingerprint, GuestEntry, NodeName, Power, VmConfig, VmId};
use capve_vm::{Claim, Desired, Identity, Record, Vm};

use crate::{Site, inventory::Inventory, site::Reading, watch::POLL_INTERVAL};

/// Whatever has the claimed VMID, on any node. No error text is taken to mean that nothing has.
pub async fn locate(
    site: &Site,
    claim: &Claim,
    last_node: Option<NodeName>,
    reading: Reading,
) -> Result<Option<Vm>, Error> {
    let vmid = claim.vmid;
    let likely_node = match last_node {
        Some(node) => Some(node),
        None => site.inventory(POLL_INTERVAL).await?.vms.get(&vmid).map(|vm| vm.node.clone()),
    };
    let mut first_try = None;
    if let Some(node) = likely_node {
        match site.read(&node, vmid, reading).await {
            Ok(vm) => return Ok(Some(vm)),
            Err(error) => first_try = Some((node, error)),
        }
    }
    if site.client.is_vmid_free(vmid).await? {
        return Ok(None);
    }
    let inventory = site.inventory(Duration::ZERO).await?;
    if let Some(container) = inventory.containers.get(&vmid) {
        return Ok(Some(Vm {
            vmid,
            node: container.node.clone(),
            config: VmConfig::default(),
            power: Power::Stopped,
            pending: Vec::new(),
        }));
    }
    let node = inventory.vms.get(&vmid).map_or(&claim.node, |vm| &vm.node);
    match first_try {
        Some((tried, error)) if tried == *node => Err(error),
        _ => site.read(node, vmid, reading).await.map(Some),
    }
}

/// The VM of an owner that has no claim: the one with its UUID, or else with its name and stamp.
/// Any others that match as well come second.
pub async fn search(
    site: &Site,
    want: &Desired,
    site_id: Fingerprint,
) -> Result<(Option<Vm>, Vec<VmId>), Error> {
    if let Record::Adoptee { vmid, .. } = want.record {
        let inventory = site.inventory(Duration::ZERO).await?;
        let Some(listed) = inventory.vms.get(&vmid) else { return Ok((None, Vec::new())) };
        return Ok((Some(site.read_vm(&listed.node, vmid).await?), Vec::new()));
    }
    let uuid = if let Record::Uuid(uuid) = want.record { Some(uuid) } else { None };
    let is_sought = |config: &VmConfig| match uuid {
        Some(uuid) => Identity::uuid_of(config) == Some(uuid),
        None => want.owner.is_stamped_on(config),
    };
    let inventory =
        site.inventory(if uuid.is_some() { Duration::ZERO } else { POLL_INTERVAL }).await?;
    let abandoned = site.commons.books.abandoned_vmids(site_id);
    let is_listed = |vm: &&GuestEntry| !abandoned.contains(&vm.vmid);
    let has_name = |vm: &&GuestEntry| vm.name.as_ref() == Some(&want.owner.name);
    let named = inventory.vms_called(&want.owner.name);
    let (mut named, mut others) = (Vec::from_iter(named.filter(is_listed)), Vec::new());
    if uuid.is_some() {
        others.extend(inventory.vms.values().filter(|vm| is_listed(vm) && !has_name(vm)));
    } else {
        let unsampled = Vec::from_iter(inventory.vms_named(None).filter(is_listed));
        named.extend(unsampled_matches(site, &inventory, &unsampled, site_id, is_sought).await?);
    }

    let mut unread = None;
    for candidates in [named, others] {
        let mut found = Vec::new();
        for candidate in candidates {
            match site.config_unless_gone(candidate).await {
                Ok(config) => found.extend(config.filter(is_sought).map(|_| candidate)),
                Err(error) => unread = Some(error),
            }
        }
        if let [first, lookalikes @ ..] = &found[..] {
            return Ok((
                Some(site.read_vm(&first.node, first.vmid).await?),
                lookalikes.iter().map(|vm| vm.vmid).collect(),
            ));
        }
    }
    if uuid.is_some() && !site.permissions().await?.allows("/vms/any", "VM.Audit") {
        return Err(Error::Forbidden("searching for the VM needs VM.Audit on /vms".to_owned()));
    }
    unread.map_or(Ok((None, Vec::new())), Err)
}

/// A VM is listed with no name until Proxmox has sampled it. Those that no one has claimed are read,
/// as far as their nodes answer: one that is down must not keep every new machine waiting.
async fn unsampled_matches<'a>(
    site: &Site,
    inventory: &Inventory,
    vms: &[&'a GuestEntry],
    site_id: Fingerprint,
    is_sought: impl Fn(&VmConfig) -> bool,
) -> Result<Vec<&'a GuestEntry>, Error> {
    let mut matches = Vec::new();
    for vm in vms.iter().filter(|vm| inventory.is_online(&vm.node)) {
        if site.commons.books.with(site_id, |book| book.ledger().holds(vm.vmid)) {
            continue;
        }
        let read = site.config_unless_gone(vm);
        let config = site.silent_nodes.unless_silent(&vm.node, read).await?;
        matches.extend(config.flatten().filter(&is_sought).map(|_| *vm));
    }
    Ok(matches)
}
