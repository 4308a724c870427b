//! What the driver must know of a volume that another VM could have too.

use capve_proxmox::{ByteSize, Error, VmId, VolumeId};
use capve_site::{Site, intervals::POLL_INTERVAL};
use capve_vm::{Claim, Vm};
use tokio::time::Instant;

/// A VM besides `vm` whose config named `volume` at some time from `since` on. It fails unless
/// every VM that can reach the volume, and that the credentials see, was read.
pub async fn other_user_of(
    site: &Site,
    volume: &VolumeId,
    vm: &Vm,
    since: Instant,
) -> Result<Option<VmId>, Error> {
    let is_shared = site.reader.inventory(POLL_INTERVAL).await?.is_shared(&volume.storage);
    let scan =
        site.reader.scan(since, |it| it.vmid != vm.vmid && (is_shared || it.node == vm.node));
    let scan = scan.await?;
    for (other, config) in &scan.vms {
        if config.drives().any(|drive| drive.volume.as_ref() == Some(volume)) {
            return Ok(Some(other.vmid));
        }
    }
    scan.unread.map_or(Ok(None), Err)
}

/// The volumes that moves of `vm`'s disks have left behind and that provably no other VM has,
/// with their sizes.
pub async fn spare_volumes(
    site: &Site,
    claim: &Claim,
    vm: &Vm,
    since: Instant,
) -> Result<Vec<(VolumeId, ByteSize)>, Error> {
    let mut spare = Vec::new();
    for (source, _) in claim.own_disks(&vm.config).into_iter().flat_map(|disk| disk.sources) {
        if site.reader.permissions().await?.sees_all_vms()
            && other_user_of(site, &source, vm, since).await?.is_none()
        {
            let listed =
                site.client.disks_of(&vm.node, &source.storage, source.owner().unwrap_or(vm.vmid));
            spare.extend(listed.await?.into_iter().find(|(volume, _)| *volume == source));
        }
    }
    Ok(spare)
}
