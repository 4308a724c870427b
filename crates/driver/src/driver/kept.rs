//! Makes and attaches the disks that outlive their VM, and leaves one alone that another VM has.

use std::time::Duration;

use capve_proxmox::{ByteSize, Params, Permissions, StorageId, VmId, VolumeId};
use capve_scheduler::VOLUME_OWNER;
use capve_site::{Error, Site, intervals::POLL_INTERVAL, reader::Inventory};
use capve_vm::{Claim, Disk, Stage, Vm, Write};
use tokio::time::Instant;

use super::Driver;
use crate::volumes::other_user_of;

/// How long another VM is taken to have a disk that it was seen with. Each new look reads every VM.
const IN_USE_TTL: Duration = Duration::from_secs(120);
/// The size at which a disk is made if a later try must be able to tell that it was never used. It
/// is grown once it is attached. It is one extent of LVM, so no storage rounds it up.
const UNUSED_SIZE: ByteSize = ByteSize(4 << 20);

/// The VMID to name a new kept disk for, and the others that an existing one may be named for.
fn kept_owners(
    claim: &Claim,
    storage: &StorageId,
    inventory: &Inventory,
    held: &Permissions,
) -> Result<(VmId, Vec<VmId>), Error> {
    let pools = held.own_pools();
    if !pools.is_empty() {
        let may_use = |owner: &VmId| {
            held.allows(&format!("/vms/{owner}"), "VM.Config.Disk")
                || held.allows(&format!("/storage/{storage}"), "Datastore.Allocate")
        };
        let mut owners = pools.iter().filter_map(|pool| Disk::kept_owner_in(pool)).filter(may_use);
        let problem = "a kept disk needs a right of its own, which `capve role --pool` grants";
        let owner =
            owners.next().ok_or(capve_proxmox::Error::Forbidden(problem.to_owned().into()))?;
        return Ok((owner, owners.collect()));
    }
    let is_free =
        |vmid: &_| !inventory.vms.contains_key(vmid) && !inventory.containers.contains_key(vmid);
    let owner = Disk::kept_owners(claim.uuid).find(is_free);
    let owner = owner.ok_or(Error::Invalid("no VMID is free to name a kept disk for".into()))?;
    // It may have been named for a VMID that was free at the time, or by the first release.
    let earlier = Disk::kept_owners(claim.uuid).take_while(|earlier| *earlier < owner);
    Ok((owner, earlier.chain(VmId::try_from(VOLUME_OWNER)).collect()))
}

impl Driver {
    /// The inner result is Proxmox's answer to a write. Attaching fails if the VM is no longer as it was read.
    pub(super) async fn attach_kept(
        &mut self,
        site: &Site,
        claim: &Claim,
        vm: &Vm,
        disk: &Disk,
    ) -> Result<Result<(), capve_proxmox::Error>, Error> {
        let invalid = |problem: &dyn ToString| Error::Invalid(problem.to_string());
        let beside_root = vm.config.boot_disk().and_then(|root| Some(root.volume?.storage));
        let storage = disk.storage.clone().or(beside_root).ok_or_else(|| {
            invalid(&"there is no root disk for a kept disk to go beside; give the disk a storage")
        })?;
        let inventory = site.reader.inventory(POLL_INTERVAL).await?;
        let held = site.reader.permissions().await?;
        let (owner, earlier) = kept_owners(claim, &storage, &inventory, &held)?;
        let mut listed = Vec::new();
        for owner in earlier.into_iter().chain([owner]) {
            listed.extend(site.client.disks_of(&vm.node, &storage, owner).await?);
        }
        // A disk of a VM that is set up may have been given to another, which a search could miss.
        let needs_proof = !held.sees_all_vms() && claim.stage == Stage::Started;
        let volume =
            match listed.into_iter().find(|(volume, _)| disk.is_kept_as(volume, claim.uuid)) {
                Some((volume, size)) => {
                    self.check_unused(site, vm, &volume).await?;
                    if needs_proof && size > UNUSED_SIZE {
                        return Err(Error::VolumeUnproven {
                            volume,
                            vmid: vm.vmid,
                            key: disk.key.clone(),
                        });
                    }
                    volume
                }
                None => {
                    let entry = inventory.storages.iter().find(|entry| entry.storage == storage);
                    let kind = entry.map(|entry| entry.kind).unwrap_or_default();
                    let wanted =
                        VolumeId { storage, name: disk.kept_name(owner, claim.uuid, kind) };
                    let size = if needs_proof { UNUSED_SIZE } else { disk.size.bytes() };
                    match site.client.allocate_volume(&vm.node, &wanted, owner, size).await {
                        Ok(volume) => volume,
                        Err(refusal) => return Ok(Err(refusal)),
                    }
                }
            };
        let drive = disk.drive(&volume.to_string()).map_err(|problem| invalid(&problem))?;
        let change = Params::new().with(disk.key.clone(), drive);
        Ok(site.client.update_vm(&vm.node, vm.vmid, &vm.config, change).await)
    }

    /// Fails if `write` would grow a disk that is not named for `vm`, and that another VM has too.
    pub(super) async fn check_shared_disks(
        &mut self,
        site: &Site,
        vm: &Vm,
        write: &Write,
    ) -> Result<(), Error> {
        let Write::Resize(key, _) = write else { return Ok(()) };
        match vm.config.drive(key).and_then(|drive| drive.volume) {
            Some(volume) if volume.owner().is_some_and(|owner| owner != vm.vmid) => {
                self.check_unused(site, vm, &volume).await
            }
            _ => Ok(()),
        }
    }

    async fn check_unused(&mut self, site: &Site, vm: &Vm, volume: &VolumeId) -> Result<(), Error> {
        let known = &mut self.requests.volume_in_use;
        known.take_if(|(of, _, since)| of != volume || since.elapsed() > IN_USE_TTL);
        if known.is_none() {
            let user = other_user_of(site, volume, vm, Instant::now()).await?;
            *known = user.map(|vmid| (volume.clone(), vmid, Instant::now()));
        }
        match known.clone() {
            Some((volume, vmid, _)) => Err(Error::VolumeInUse { volume, vmid }),
            None => Ok(()),
        }
    }
}
