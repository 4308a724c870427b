//! Counts what a namespace has on a site, and grants its VMs their share of a quota.
//!
//! A namespace can remove its objects and keep their VMs, so what counts is every VM whose owner
//! line names the namespace, and every claim that is yet to get one.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use capve_proxmox::{ByteSize, Error, Fingerprint, Power};
use capve_site::{Site, VmSize, intervals::POLL_INTERVAL, reader::SCAN_TTL};
use capve_vm::{
    BlockReason, Desired, Identity, NewVm, Observed, OwnerLine, QuotaExcess, QuotaRequest, Usage,
};
use tokio::time::Instant;
use uuid::Uuid;

/// The VMs of one namespace, as they were read.
struct NamespaceVms {
    by_uuid: HashMap<Uuid, Usage>,
    /// What each owner states whose claimed VM could not be read, or does not exist.
    by_claim: BTreeMap<String, Usage>,
}

impl NamespaceVms {
    async fn read(site: &Site, identity: Fingerprint, namespace: &str) -> Result<Self, Error> {
        let reservations = &site.shared.reservations;
        let known = reservations.sizes.of_namespace(identity, namespace);
        let settled = reservations.sizes.settled_vmids(identity);
        // A VM whose object has just gone may be newer than the last poll.
        let max_age = reservations.time_since_last_removal().min(POLL_INTERVAL);
        let inventory = site.reader.inventory(max_age).await?;
        let since = Instant::now().checked_sub(SCAN_TTL).unwrap_or_else(Instant::now);
        let scan =
            site.reader.scan(since, |vm| !vm.template && !settled.contains(&vm.vmid)).await?;

        let mut found = Vec::new();
        found.extend(known.values().filter_map(|it| Some((it.settled_at?, it.uuid, it.usage))));
        for (vm, config) in &scan.vms {
            if OwnerLine::of(config).is_some_and(|line| line.is_of_namespace(namespace))
                && let Some(uuid) = Identity::uuid_of(config)
            {
                found.push((vm.vmid, uuid, Usage::of_config(config)));
            }
        }
        let mut by_uuid = HashMap::new();
        let mut uuids = HashMap::new();
        for (vmid, uuid, mut usage) in found {
            // A VM runs with what it had until it is restarted, whatever its config says by now.
            if let Some(listed) =
                inventory.vms.get(&vmid).filter(|vm| vm.power() == Some(Power::Running))
            {
                usage.cpus = usage.cpus.max(listed.cpus);
                usage.memory = usage.memory.max(ByteSize(listed.memory_bytes));
            }
            by_uuid.insert(uuid, usage);
            uuids.insert(vmid, uuid);
        }
        let mut by_claim = BTreeMap::new();
        for (owner, reservation, is_set_up) in reservations.of_namespace(identity, namespace) {
            let stated = Usage::of_footprint(&reservation.footprint);
            match uuids.get(&reservation.vmid).and_then(|uuid| by_uuid.get_mut(uuid)) {
                Some(_) if is_set_up => {}
                // It is yet to get its hardware, or to be grown.
                Some(usage) => *usage = usage.max(stated),
                None => drop(by_claim.insert(owner, stated)),
            }
        }
        Ok(Self { by_uuid, by_claim })
    }

    /// The sum of these VMs and of the `sizes` that are known now, without the VM of `except`.
    fn total(mut self, sizes: BTreeMap<String, VmSize>, except: Option<&Desired>) -> Usage {
        for (owner, size) in sizes {
            self.by_claim.remove(&owner);
            let usage = self.by_uuid.entry(size.uuid).or_default();
            *usage = usage.max(size.usage);
        }
        if let Some(want) = except {
            self.by_uuid.remove(&want.uuid());
            self.by_claim.remove(&want.owner.to_string());
        }
        self.by_uuid.into_values().chain(self.by_claim.into_values()).sum()
    }
}

/// What `namespace` has on `site`.
pub async fn namespace_usage(site: &Site, namespace: &str) -> Result<Usage, Error> {
    let identity = site.reader.status(POLL_INTERVAL).await?.site;
    let vms = NamespaceVms::read(site, identity, namespace).await?;
    Ok(vms.total(site.shared.reservations.sizes.of_namespace(identity, namespace), None))
}

/// Checks that the identity of `want` would let it make its new VM, in place of any that it has.
/// Nothing is granted.
pub async fn check_allowed(
    site: &Site,
    want: &Desired,
) -> Result<Result<(), BlockReason>, capve_site::Error> {
    if let Some(refusal) = want.restrictions.as_ref().and_then(|it| it.refusal.clone()) {
        return Ok(Err(BlockReason::Refused(refusal)));
    }
    let (Some(limit), Some(new_vm)) = (want.quota(), want.goal.new_vm()) else { return Ok(Ok(())) };
    let identity = site.reader.status(POLL_INTERVAL).await?.site;
    let namespace = &want.owner.namespace;
    let request =
        QuotaRequest { wanted: expected_size(site, new_vm).await?, held: Usage::default() };
    let vms = NamespaceVms::read(site, identity, namespace).await?;
    let sizes = site.shared.reservations.sizes.of_namespace(identity, namespace);
    Ok(request.check(vms.total(sizes, Some(want)), limit).map_err(BlockReason::OverQuota))
}

/// Grants `request` to the owner, unless that would exceed its quota.
pub(crate) async fn request_quota(
    site: &Site,
    want: &Desired,
    seen: &Observed,
    mut request: QuotaRequest,
) -> Result<Result<Arc<VmSize>, QuotaExcess>, capve_site::Error> {
    if let (Some(new_vm), None) = (want.goal.new_vm(), &seen.vm) {
        request.wanted = request.wanted.max(expected_size(site, new_vm).await?);
    }
    let identity = seen.site_status.site;
    let limit = want.quota().unwrap_or(Usage::UNLIMITED);
    let vms = NamespaceVms::read(site, identity, &want.owner.namespace).await?;
    let usage = request.wanted.max(request.held);
    let size = VmSize { site: identity, uuid: want.uuid(), settled_at: None, usage };
    let check = |sizes| request.check(vms.total(sizes, Some(want)), limit);
    Ok(site.shared.reservations.sizes.grant(&want.owner, size, check))
}

/// Notes the size of a VM that has settled. Only an identity's Proxmox is believed: any other
/// endpoint is its user's own choice.
pub(crate) async fn note_size(site: &Site, want: &Desired, seen: &Observed) -> Option<Arc<VmSize>> {
    let vm = seen.vm.as_ref().filter(|_| want.restrictions.is_some())?;
    let size = Arc::new(VmSize {
        site: seen.site_status.site,
        uuid: want.uuid(),
        settled_at: Some(vm.vmid),
        usage: Usage::of_config(&vm.config),
    });
    site.shared.reservations.sizes.set(&want.owner, &size);
    // If the VM outlives its object, it must not count at a size that it had earlier.
    site.reader.forget_scan_of(vm.vmid).await;
    Some(size)
}

/// The size of `new_vm`, with the disks that its template or original would give it.
async fn expected_size(site: &Site, new_vm: &NewVm) -> Result<Usage, capve_site::Error> {
    let copies = site.request_for(new_vm).await?.storages.copies;
    let sizes = copies.iter().flatten().map(|copy| Usage::of_clone(new_vm, copy));
    Ok(sizes.min_by_key(|usage| usage.disk).unwrap_or(Usage::of_spec(&new_vm.spec)))
}
