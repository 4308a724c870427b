//! Searches a site for the VM of an owner that has no claim, or whose VM has gone from its VMID.

use std::{collections::BTreeSet, time::Duration};

use capve_proxmox::{Error, Fingerprint, GuestEntry, NodeName, TaskFilter, VmConfig, VmId};
use capve_scheduler::Constraints;
use capve_site::{
    Site,
    intervals::{POLL_INTERVAL, SETTINGS_TTL},
    reader::Inventory,
    with_site_timeout,
};
use capve_vm::{Binding, Claim, Desired, ExistingVm, Goal, Identity, OwnerLine, Vm};
use tokio::time::Instant;

/// How many of the VMIDs that follow from an owner's name are looked at. A VM gets a later one only
/// if all of these are taken, or were freed minutes ago.
const LIKELY_VMIDS: usize = 16;

/// What a search found.
#[derive(Default)]
pub struct Found {
    pub vm: Option<Vm>,
    /// Further VMs that match as well.
    pub lookalikes: Vec<VmId>,
    /// A VM that could not be read, and may be the owner's.
    pub unread: Option<(VmId, NodeName)>,
}

/// Whether a VM that is or may be that of `want`, which has no claim, is here.
pub async fn may_have_vm_of(site: &Site, want: &Desired) -> Result<bool, capve_site::Error> {
    with_site_timeout(async {
        let site_status = site.reader.status(SETTINGS_TTL).await?;
        let found = search_likely(site, want, site_status.site, POLL_INTERVAL).await?;
        if found.vm.is_none() && !site_status.quorate {
            return Err(capve_site::Error::NoQuorum);
        }
        let is_unknown = found.unread.is_some()
            || hidden_candidate(site, want, site_status.site).await?.is_some();
        Ok(found.vm.is_some() || (is_unknown && want.existing_vm != ExistingVm::Ignore))
    })
    .await
}

/// Searches for the VM of an owner with no claim. A search through every VM takes what was read
/// from `since` on.
pub async fn search(
    site: &Site,
    want: &Desired,
    identity: Fingerprint,
    since: Instant,
) -> Result<Found, Error> {
    match want.binding {
        Binding::Adoptee { vmid, .. } => {
            let inventory = site.reader.inventory(Duration::ZERO).await?;
            read_found(site, Vec::from_iter(inventory.vms.get(&vmid))).await
        }
        Binding::Uuid(_) => search_by_uuid(site, want, identity, since).await,
        _ => search_likely(site, want, identity, POLL_INTERVAL).await,
    }
}

/// The VMID that the VM of an owner with no claim would have got, if something has it that the
/// credentials may not see, and that could be that VM.
pub async fn hidden_candidate(
    site: &Site,
    want: &Desired,
    identity: Fingerprint,
) -> Result<Option<VmId>, Error> {
    if want.binding != Binding::Nothing || site.reader.recent_permissions().await?.sees_all_vms() {
        return Ok(None);
    }
    let reservations = &site.shared.reservations;
    let searched = site.reader.known_inventory();
    let is_unknown = |vmid: &VmId| {
        searched.as_ref().is_none_or(|inventory| inventory.guests().all(|it| it.vmid != *vmid))
            && reservations.other_holder(identity, *vmid, &want.owner).is_none()
            && !reservations.abandoned_vmids(identity).contains(vmid)
    };
    let request = want.goal.new_vm().map(|new_vm| &new_vm.request);
    let pinned = request.and_then(|request| request.constraints.vmid);
    // A ProxmoxVM's name comes again when it is applied anew, and a range does not say which VMID it got.
    if let Some(request) = request.filter(|it| pinned.is_none() && it.constraints.restrict_vmid())
        && want.is_kept_in_sync()
    {
        for vmid in site.reader.hidden_vms_of_ours().await?.iter().copied().filter(is_unknown) {
            if site.shared.scheduler.allows_vmid(request, vmid)
                && !site.client.is_vmid_free(vmid).await?
            {
                return Ok(Some(vmid));
            }
        }
    }
    let likely = pinned.or_else(|| default_vmids(want).next());
    let Some(vmid) = likely.filter(is_unknown) else { return Ok(None) };
    if site.client.is_vmid_free(vmid).await? {
        return Ok(None);
    }
    // No one is there to help a new machine past a stranger, and an identity's range may have many.
    // Those wait only for a VM that our user has had.
    let has_bounds = request.is_some_and(|it| it.constraints.allowed_vmids.is_some());
    if (want.is_kept_in_sync() && !has_bounds)
        || site.reader.hidden_vms_of_ours().await?.contains(&vmid)
    {
        return Ok(Some(vmid));
    }
    // Its VM may still be being made. Tasks first: it is listed once they end.
    for kind in ["qmcreate", "qmclone"] {
        let (tasks, is_complete) =
            site.reader.tasks_of_all_nodes(TaskFilter::RunningOfKind(kind)).await?;
        if !is_complete
            || tasks.iter().any(|it| it.outcome().is_none() && it.upid.is_by(site.reader.caller()))
        {
            return Ok(Some(vmid));
        }
    }
    Ok(site.reader.inventory(Duration::ZERO).await?.vms.contains_key(&vmid).then_some(vmid))
}

/// The VMs on other VMIDs that are proven to be `claim`'s.
pub async fn search_restored(
    site: &Site,
    want: &Desired,
    claim: &Claim,
    since: Instant,
) -> Result<Vec<VmId>, Error> {
    let scan = site.reader.scan(since, |vm| vm.vmid != claim.vmid && !vm.template).await?;
    let mut restored = Vec::new();
    for (vm, _) in scan.vms.iter().filter(|(_, config)| config.uuid() == Some(claim.uuid)) {
        let config = site.reader.config_unless_gone(vm).await?;
        // A copy that someone has renamed was set aside on purpose.
        let is_meant = |config: &VmConfig| {
            config.get("name") == Some(&claim.owner.name)
                || claim.adopted
                || want.existing_vm == ExistingVm::TakeOver
        };
        if config.is_some_and(|it| want.identify(claim, &it) == Identity::Ours && is_meant(&it)) {
            restored.push(vm.vmid);
        }
    }
    Ok(restored)
}

/// Any VM may have the UUID, so its absence takes a look at all of them.
async fn search_by_uuid(
    site: &Site,
    want: &Desired,
    identity: Fingerprint,
    since: Instant,
) -> Result<Found, Error> {
    let abandoned = site.shared.reservations.abandoned_vmids(identity);
    let is_candidate = |vm: &GuestEntry| !abandoned.contains(&vm.vmid);
    let has_name = |vm: &GuestEntry| vm.name.as_ref() == Some(&want.owner.name);
    let mut unread = None;
    for is_named in [true, false] {
        let since = if is_named { Instant::now() } else { since };
        let scan =
            site.reader.scan(since, |vm| is_candidate(vm) && has_name(vm) == is_named).await?;
        let matches =
            scan.vms.iter().filter(|(_, config)| Identity::uuid_of(config) == Some(want.uuid()));
        let mut found = read_found(site, matches.map(|(vm, _)| vm).collect()).await?;
        found.vm.take_if(|vm| Identity::uuid_of(&vm.config) != Some(want.uuid()));
        if found.vm.is_some() {
            return Ok(found);
        }
        unread = unread.or(scan.unread);
    }
    if !site.reader.permissions().await?.sees_all_vms() {
        return Err(Error::Forbidden(
            "the VM is not among those that the credentials see, and searching all needs VM.Audit on /vms".to_owned().into(),
        ));
    }
    unread.map_or(Ok(Found::default()), Err)
}

/// Looks for the VM that the object itself has made, or else for a namesake. Only VMs that have
/// the name, no name yet, or a likely VMID are read, so a dead node holds up no one else.
pub async fn search_likely(
    site: &Site,
    want: &Desired,
    identity: Fingerprint,
    max_age: Duration,
) -> Result<Found, Error> {
    // The VM of an earlier object of this name may be newer than the last poll.
    let reservations = &site.shared.reservations;
    let has_predecessor = reservations.was_removed_lately(&want.owner);
    let inventory =
        site.reader.inventory(if has_predecessor { Duration::ZERO } else { max_age }).await?;
    let mut released = Vec::new();
    let mut unmarked = Vec::new();
    let mut own = Vec::new();
    let mut namesakes = Vec::new();
    let mut unread = None;
    for (vm, is_likely) in candidates(site, want, identity, &inventory) {
        let config = match site.reader.config_if_reachable(&inventory, vm).await {
            Ok(Some(config)) => config,
            Ok(None) => continue,
            Err(Error::NodeUnreachable(_)) => {
                if is_likely {
                    unread.get_or_insert(vm);
                }
                continue;
            }
            Err(error) => return Err(error),
        };
        match Identity::uuid_of(&config) {
            Some(uuid) if uuid == want.uuid() => own.push(vm),
            _ if want.is_namesake(&config) => match OwnerLine::of(&config) {
                Some(line) if line.is_released => released.push(vm),
                Some(_) => namesakes.push(vm),
                // Another kind or namespace has this name too, and its VM is known to be its own.
                None if reservations.other_holder(identity, vm.vmid, &want.owner).is_some() => {}
                None => unmarked.push(vm),
            },
            // It is being made or restored, and does not say whose it is yet.
            None if is_likely && config.get("lock").is_some() => unread = Some(vm),
            _ => {}
        }
    }
    let best = [own, namesakes, released, unmarked].into_iter().find(|vms| !vms.is_empty());
    let found = read_found(site, best.unwrap_or_default()).await?;
    let is_still_it = |vm: &Vm| {
        Identity::uuid_of(&vm.config) == Some(want.uuid()) || want.is_namesake(&vm.config)
    };
    match &found.vm {
        Some(vm) if !is_still_it(vm) => {
            Ok(Found { unread: Some((vm.vmid, vm.node.clone())), ..Found::default() })
        }
        _ => Ok(Found { unread: unread.map(|vm| (vm.vmid, vm.node.clone())), ..found }),
    }
}

/// The VMs to read, each with whether it is so likely the owner's that it must be waited for.
fn candidates<'a>(
    site: &Site,
    want: &Desired,
    identity: Fingerprint,
    inventory: &'a Inventory,
) -> Vec<(&'a GuestEntry, bool)> {
    let mut likely = BTreeSet::from_iter(default_vmids(want).take(LIKELY_VMIDS));
    // One that was sampled while it was being made is listed as `VM <vmid>`.
    let nameless = inventory.vms_named(None).chain(inventory.vms_named(Some("VM ")));
    let nameless = BTreeSet::from_iter(nameless.map(|vm| vm.vmid));
    if let Goal::Provision(new_vm) = &want.goal {
        let request = &new_vm.request;
        likely.extend(request.constraints.vmid);
        // A ProxmoxVM outlives management clusters, and a range does not say which VMID it got.
        if want.is_kept_in_sync() && request.constraints.restrict_vmid() {
            let scheduler = &site.shared.scheduler;
            likely.extend(nameless.iter().filter(|vmid| scheduler.allows_vmid(request, **vmid)));
        }
    }
    let mut vmids = &likely | &nameless;
    vmids.retain(|vmid| {
        site.shared.reservations.other_holder(identity, *vmid, &want.owner).is_none()
    });
    for vm in inventory.vms_called(&want.owner.name) {
        vmids.insert(vm.vmid);
        likely.insert(vm.vmid);
    }
    for vmid in site.shared.reservations.abandoned_vmids(identity) {
        vmids.remove(&vmid);
    }
    let listed = vmids.iter().filter_map(|vmid| inventory.vms.get(vmid));
    listed.map(|vm| (vm, likely.contains(&vm.vmid))).collect()
}

/// The VMIDs that follow from the owner's name.
fn default_vmids(want: &Desired) -> impl Iterator<Item = VmId> + use<> {
    match want.goal.new_vm() {
        Some(new_vm) => new_vm.request.constraints.default_vmids(want.owner.seed()),
        None => Constraints::default().default_vmids(want.owner.seed()),
    }
}

async fn read_found(site: &Site, matches: Vec<&GuestEntry>) -> Result<Found, Error> {
    let Some((first, others)) = matches.split_first() else { return Ok(Found::default()) };
    Ok(Found {
        vm: Some(site.reader.read_vm(&first.node, first.vmid).await?),
        lookalikes: others.iter().map(|vm| vm.vmid).collect(),
        unread: None,
    })
}
