//! Finds what has CAPVE's marks at a site, and no claim among the reservations.

use std::collections::BTreeSet;

use capve_proxmox::{Content, Error, Fingerprint, VmId, VolumeId};
use capve_scheduler::DEFAULT_VMIDS;
use capve_vm::{Claim, OwnerLine};
use tokio::time::Instant;
use uuid::Uuid;

use crate::{intervals::POLL_INTERVAL, reader::Reader, reservations::ReservationCache};

/// Something that may be an orphan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unclaimed {
    /// A VM whose owner line was written for it, and does not release it.
    Vm { vmid: VmId, line: OwnerLine },
    /// A file of the seed for `uuid`, which no VM uses.
    Seed { uuid: Uuid, volume: VolumeId },
    /// A disk that no VM has, named for a free VMID of the range that CAPVE hands out.
    Disk(VolumeId),
}

/// What may be orphans at the site with the identity `site`. `known` has the UUIDs that objects
/// name. What cannot be read just now is left out.
pub async fn unclaimed(
    reader: &Reader,
    reservations: &ReservationCache,
    site: Fingerprint,
    known: &BTreeSet<Uuid>,
) -> Result<Vec<Unclaimed>, Error> {
    let start = Instant::now();
    let inventory = reader.inventory(POLL_INTERVAL).await?;
    let mut files = Vec::new();
    for (storage, content) in inventory.file_storages() {
        for volume in reader.all_volumes(storage, content).await.unwrap_or_default() {
            let is_free = |vmid: VmId| {
                DEFAULT_VMIDS.contains(&vmid.get())
                    && !inventory.vms.contains_key(&vmid)
                    && !inventory.containers.contains_key(&vmid)
            };
            match Claim::uuid_of_seed(&volume) {
                Some(uuid) if !known.contains(&uuid) => {
                    files.push(Unclaimed::Seed { uuid, volume })
                }
                None if content == Content::Images && volume.owner().is_some_and(is_free) => {
                    files.push(Unclaimed::Disk(volume))
                }
                _ => {}
            }
        }
    }

    // A claimed VM is read only if it could have one of those disks.
    let has_disks = files.iter().any(|file| matches!(file, Unclaimed::Disk(_)));
    let claimed = reservations.claimed_vmids(site);
    let scan = reader.scan(start, |vm| has_disks || !claimed.contains(&vm.vmid)).await?;
    let mut found = Vec::new();
    for (vm, config) in &scan.vms {
        files.retain(|file| match file {
            Unclaimed::Seed { uuid, .. } if config.uuid() == Some(*uuid) => false,
            Unclaimed::Seed { volume, .. } | Unclaimed::Disk(volume) => {
                config.drives().all(|drive| drive.volume.as_ref() != Some(volume))
            }
            Unclaimed::Vm { .. } => true,
        });
        let line = OwnerLine::of(config).filter(|line| !line.is_released);
        let line = line.filter(|line| line.uuid.is_some_and(|uuid| !known.contains(&uuid)));
        found.extend(line.map(|line| Unclaimed::Vm { vmid: vm.vmid, line }));
    }
    // A VM that was not read, or cannot be seen, may have any of the files.
    if !files.is_empty() && scan.unread.is_none() && reader.permissions().await?.sees_all_vms() {
        found.extend(files);
    }
    Ok(found)
}
