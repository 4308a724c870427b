//! Makes and attaches the disks that outlive their VM, and leaves one alone that another VM has.

use std::time::Duration;

use capve_proxmox::{Params, VmId, VolumeId};
use capve_scheduler::VOLUME_OWNER;
use capve_site::{Error, Site, intervals::POLL_INTERVAL};
use capve_vm::{Claim, Disk, Vm, Write};
use tokio::time::Instant;

use super::Driver;
use crate::volumes::other_user_of;

/// How long another VM is taken to have a disk that it was seen with. Each new look reads every VM.
const IN_USE_TTL: Duration = Duration::from_secs(120);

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
        let is_free = |vmid: &_| {
            !inventory.vms.contains_key(vmid) && !inventory.containers.contains_key(vmid)
        };
        let owner = Disk::kept_owners(claim.uuid).find(is_free);
        let owner = owner.ok_or_else(|| invalid(&"no VMID is free to name a kept disk for"))?;
        // It may have been named for a VMID that was free at the time, or by the first release.
        let earlier = Disk::kept_owners(claim.uuid).take_while(|earlier| *earlier <= owner);
        let mut listed = Vec::new();
        for owner in earlier.chain(VmId::try_from(VOLUME_OWNER)) {
            listed.extend(site.client.disks_of(&vm.node, &storage, owner).await?);
        }
        let volume = match listed
            .into_iter()
            .find(|(volume, _)| disk.is_kept_as(volume, claim.uuid))
        {
            Some((volume, _)) => {
                self.check_unused(site, vm, &volume).await?;
                volume
            }
            None => {
                let entry = inventory.storages.iter().find(|entry| entry.storage == storage);
                let kind = entry.map(|entry| entry.kind).unwrap_or_default();
                let name = disk.kept_name(owner, claim.uuid, kind);
                let wanted = VolumeId { storage, name };
                match site.client.allocate_volume(&vm.node, &wanted, owner, disk.size.bytes()).await
                {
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
