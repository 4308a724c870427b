//! Looks for a new VM's addresses on the VMs that have CAPVE's owner line and no claim here: those
//! that were retained, orphans, and another installation's.

use capve_proxmox::{Error, Fingerprint, GuestEntry, VmConfig, VmId};
use capve_scheduler::DEFAULT_VMIDS;
use capve_site::{AddressHolder, Site, intervals::POLL_INTERVAL, reader::SCAN_TTL};
use capve_vm::{AddressConflict, AddressUse, Desired, Identity, OwnerLine};
use tokio::time::Instant;

/// A VM that cannot be read is passed over, so that a dead node holds up no one.
pub async fn unclaimed_address_conflict(
    site: &Site,
    want: &Desired,
    identity: Fingerprint,
) -> Result<Option<AddressConflict>, Error> {
    let wanted = want.new_addresses(identity);
    if wanted.is_empty() {
        return Ok(None);
    }
    let claimed = site.shared.reservations.claimed_vmids(identity);
    // Machines come in bursts, so they do not wait for a read of everyone else's VMs.
    let is_candidate = |vm: &GuestEntry| {
        let may_be_marked = want.is_kept_in_sync() || DEFAULT_VMIDS.contains(&vm.vmid.get());
        may_be_marked && !vm.template && !claimed.contains(&vm.vmid)
    };
    // A VM whose object has just gone may be newer than the last poll.
    let max_age = site.shared.reservations.time_since_last_removal().min(POLL_INTERVAL);
    let inventory = site.reader.inventory(max_age).await?;
    if !inventory.vms.values().any(is_candidate) {
        return Ok(None);
    }

    let conflict_with = |vm: &GuestEntry, config: &VmConfig| {
        let is_own = Identity::uuid_of(config) == Some(want.uuid());
        holder(identity, vm.vmid, config).filter(|_| !is_own)?.conflict(&wanted)
    };
    let since = Instant::now().checked_sub(SCAN_TTL).unwrap_or_else(Instant::now);
    for (vm, earlier) in site.reader.scan(since, is_candidate).await?.vms {
        let Some(earlier_conflict) = conflict_with(&vm, &earlier) else { continue };
        let conflict = match site.reader.config_if_reachable(&inventory, &vm).await {
            Ok(present) => present.and_then(|config| conflict_with(&vm, &config)),
            Err(_) => Some(earlier_conflict),
        };
        if conflict.is_some() {
            return Ok(conflict);
        }
    }
    Ok(None)
}

fn holder(identity: Fingerprint, vmid: VmId, config: &VmConfig) -> Option<AddressHolder> {
    let description = format!(
        "VM {vmid}, which was made for {}; give this one another, destroy that VM, or if it no longer has the address, take CAPVE's line out of its notes",
        OwnerLine::of(config)?.describe_owner()
    );
    Some(AddressHolder { description, uses: AddressUse::of_marked_vm(identity, config)? })
}
