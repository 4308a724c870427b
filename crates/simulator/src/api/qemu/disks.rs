//! Makes, copies and frees the volumes behind drives.

use std::time::Duration;

use tokio::time::sleep;

use super::{Call, cloud_init};
use crate::{
    Effect,
    api::storage::check_volume_access,
    backend::{DiskId, DiskSource},
    error::{ApiError, Result, die},
    locks::Exclusive,
    model::{
        disk::DiskEvent,
        image, property,
        storage::{Volume, content_of, format_of, storage_of},
        task::Transfer,
        vm::{Drive, family},
    },
    profile::{StorageKind, StorageProfile},
    schema::{UNKNOWN, property_problem},
};

const EFI_VARIABLES: u64 = 528 << 10;
const TPM_STATE: u64 = 4 << 20;
/// The size of every host device that is passed through.
pub const HOST_DEVICE: u64 = 100 << 30;

/// The size in `<storage>:<GiB>`, which asks for a new disk.
fn new_size(volid: &str) -> Option<u64> {
    let gib: f64 = volid.split_once(':')?.1.parse().ok()?;
    Some((gib * f64::from(1 << 30)) as u64)
}

/// An option of the drive that the bus of `key` does not have.
pub fn foreign_option(key: &str, drive: &Drive) -> Option<&'static str> {
    let foreign: &[&str] = match family(key) {
        "virtio" => &["ssd", "wwn"],
        "ide" | "sata" => &["iothread"],
        _ => &[],
    };
    foreign.iter().copied().find(|name| drive.0.contains_key(*name))
}

/// The checks that come before the reply (`check_drive_param`, `check_storage_access`).
pub fn check(call: &Call, key: &str, drive: &Drive) -> Result<()> {
    let invalid = |problem: String| Err(ApiError::parameter(key, problem));
    if let Some(name) = foreign_option(key, drive) {
        return invalid(property_problem(key, name, UNKNOWN));
    }
    let source = drive.0.get("import-from");
    let paths =
        [drive.0.get("file"), source].into_iter().flatten().any(|file| file.starts_with('/'));
    if paths && !call.is_root() {
        die!("Only root can pass arbitrary filesystem paths.");
    }
    let Some(volid) = drive.volid() else { return Ok(()) };
    let size = new_size(volid).or(volid.ends_with(":cloudinit").then_some(cloud_init::SIZE));
    if source.is_some() && size != Some(0) {
        return invalid(
            "'import-from' requires special syntax - use <storage ID>:0,import-from=<source>"
                .into(),
        );
    }
    if size.is_none() {
        if content_of(volid) == "iso" && !drive.is_cdrom() {
            return invalid("explicit 'media=cdrom' is required for iso images".into());
        }
        let volume = call.state().storages.get(call.node(), volid).ok();
        return check_volume_access(call, volid, volume.as_ref());
    }

    let storage = storage_of(volid);
    call.require_on_storage(storage, &["Datastore.AllocateSpace"])?;
    if !call.state().storages.enabled(call.node(), storage)?.allows("images") {
        let problem = format!("storage '{storage}' does not support vm images");
        return Err(ApiError::parameter("storage", problem));
    }
    let Some(source) = source else { return Ok(()) };
    if content_of(source) == "iso" {
        return invalid(format!(
            "{source} has wrong type 'iso' - needs to be 'images' or 'import'"
        ));
    }
    let volume = call.state().storages.get(call.node(), source);
    match volume {
        Ok(Volume::Disk { owner, .. }) => call.require(&format!("/vms/{owner}"), &["VM.Clone"]),
        _ => check_volume_access(call, source, None),
    }
}

/// Makes what the drive needs, and returns its config value (`create_disks`).
/// New volumes are added to `made`, for the caller to free if it fails later.
pub async fn realize(
    call: &Call,
    key: &str,
    drive: Drive,
    made: &mut Vec<String>,
) -> Result<String> {
    if let Some(path) = drive.host_path().filter(|_| !drive.is_cdrom()).map(String::from) {
        return Ok(drive.print(&path, HOST_DEVICE));
    }
    let Some(volid) = drive.volid().map(String::from) else {
        return Ok(property::print(drive.0, "file"));
    };
    if volid.ends_with(":cloudinit") {
        return cloud_init::allocate(call, drive, call.vmid(), made).await;
    }
    let Some(size) = new_size(&volid) else {
        if !["images", "iso"].contains(&content_of(&volid)) {
            die!("cannot use volume {volid} - content type needs to be 'images' or 'iso'");
        }
        let size = call.state().storages.get(call.node(), &volid)?.size();
        return Ok(if family(key) == "unused" { volid } else { drive.print(&volid, size) });
    };

    let storage = call.state().storages.definition(storage_of(&volid))?;
    let source = drive.0.get("import-from").map(|source| {
        let storages = &call.state().storages;
        let path = storages.enabled(call.node(), storage_of(source))?.path_of(source);
        let volume =
            storages.get(call.node(), source).map_err(|_| format!("failed to stat '{path}'"))?;
        Result::Ok((source, volume))
    });
    let source = source.transpose()?;
    // An import keeps its source's format wherever the storage can have that.
    let format = drive.0.get("format").map(String::as_str);
    let format = format.or(source.as_ref().map(|(name, _)| format_of(name))).unwrap_or("raw");
    let _source_lock = match &source {
        Some((name, Volume::Disk { owner, .. })) => {
            if call.state().vms.get(owner).is_some_and(|vm| vm.node != call.node()) {
                die!("cannot import from '{name}' - owner VM {owner} not on local node");
            }
            let is_running = call.state().vms.get(owner).is_some_and(|vm| vm.is_running());
            if is_running && key == "tpmstate0" {
                die!("cannot import from '{name}' - cannot move TPM state while VM is running");
            }
            Some(call.simulator.locks.config_shared(call.node(), *owner).await?)
        }
        _ => None,
    };
    let (size, source) = match source {
        Some((name, Volume::File(bytes))) => {
            let format = format_of(name);
            (
                image::virtual_size(name, format, &bytes)?,
                DiskSource::Image(bytes, format.to_owned()),
            )
        }
        Some((_, Volume::Disk { id, size, .. })) => (size, DiskSource::Copy(id)),
        Some((name, Volume::Backup(_))) => {
            die!("{name} has wrong type 'backup' - needs to be 'images' or 'import'")
        }
        None if key == "efidisk0" => (EFI_VARIABLES, DiskSource::Blank),
        None if key == "tpmstate0" => (TPM_STATE, DiskSource::Blank),
        None => (size, DiskSource::Blank),
    };
    // Only a copy falls back to a format that the storage has.
    if matches!(source, DiskSource::Blank) && format != "raw" && !storage.kind.holds_files() {
        die!("unsupported format '{format}'");
    }
    let (volid, id, size) = allocate(call, &storage, call.vmid(), size, None, format).await?;
    made.push(volid.clone());
    if !matches!(source, DiskSource::Blank) {
        copy_data(call).await?;
    }
    fill(call, &volid, id, source, size).await?;
    Ok(drive.print(&volid, size))
}

/// Gives `owner` a copy or a linked clone of the drive's disk, and returns the config value (`clone_disk`).
pub async fn copy(
    call: &Call,
    drive: Drive,
    owner: u32,
    full: bool,
    made: &mut Vec<String>,
) -> Result<String> {
    let source = drive.volid().unwrap_or_default();
    let volume = call.state().storages.get(call.node(), source)?;
    let Volume::Disk { id: original, size, .. } = volume else {
        die!("unable to parse volume ID '{source}'")
    };
    let storage =
        call.state().storages.definition(call.get("storage").unwrap_or(storage_of(source)))?;
    // An LVM-thin clone does not name its base, so nothing keeps that base from being destroyed.
    let base = source
        .split_once(':')
        .map(|(_, name)| name)
        .filter(|_| !full && storage.kind != StorageKind::LvmThin);
    let (volid, id, size) = allocate(
        call,
        &storage,
        owner,
        size,
        base,
        call.get("format").unwrap_or(format_of(source)),
    )
    .await?;
    made.push(volid.clone());
    match full {
        true => copy_data(call).await?,
        false => sleep(call.timing().link).await,
    }
    let source = if full { DiskSource::Copy(original) } else { DiskSource::Base(original) };
    fill(call, &volid, id, source, size).await?;
    Ok(drive.print(&volid, size))
}

/// Waits as long as a copy takes. Why one fails is only in the task's log.
async fn copy_data(call: &Call) -> Result<()> {
    call.transfer(Transfer::Copy, call.timing().copy).await;
    if call.effect == Some(Effect::DiskFull) {
        call.print("qemu-img: error while writing at byte 1073741824: No space left on device");
        die!("copy failed: command '/usr/bin/qemu-img convert -p -n' failed: exit code 1");
    }
    Ok(())
}

/// A line for the disk log.
pub fn event(call: &Call, volid: &str) -> DiskEvent {
    DiskEvent {
        second: call.simulator.second(),
        user: call.caller.clone(),
        volid: volid.to_owned(),
    }
}

/// Gives a new disk its contents.
pub async fn fill(
    call: &Call,
    volid: &str,
    id: DiskId,
    source: DiskSource,
    size: u64,
) -> Result<()> {
    let event = event(call, volid);
    call.state().disks.record(id, event, &source);
    Ok(call.simulator.backend.make_disk(id, source, size).await?)
}

/// Takes the storage's lock, and the time that making or freeing a volume takes.
async fn work_on(call: &Call, storage: &StorageProfile) -> Result<Exclusive> {
    while call.state().storages.hanging.contains(&storage.name) {
        sleep(Duration::from_secs(1)).await;
    }
    let lock = call.simulator.locks.storage(call.node(), storage).await?;
    sleep(call.timing().allocate).await;
    Ok(lock)
}

pub async fn allocate(
    call: &Call,
    storage: &StorageProfile,
    owner: u32,
    size: u64,
    base: Option<&str>,
    format: &str,
) -> Result<(String, DiskId, u64)> {
    let _lock = work_on(call, storage).await?;
    let storages = &mut call.state().storages;
    storages.check_room(call.node(), storage, if base.is_some() { 0 } else { size })?;
    Ok(storages.allocate(call.node(), storage, owner, size, base, format))
}

pub async fn free(call: &Call, volid: &str) -> Result<()> {
    if call.effect == Some(Effect::KeepDisks) {
        die!("error during cfs-locked operation: rbd error");
    }
    let storage = call.state().storages.definition(storage_of(volid))?;
    let _lock = work_on(call, &storage).await?;
    let freed = match call.simulator.remove_volume(call.node(), volid) {
        Some(Volume::Disk { id, .. }) => vec![id],
        Some(Volume::Backup(backup)) => backup.disks.values().map(|(id, _)| *id).collect(),
        Some(Volume::File(_)) | None => Vec::new(),
    };
    for id in freed {
        let event = event(call, volid);
        call.state().disks.record_freed(id, event);
        call.simulator.backend.free_disk(id).await;
    }
    Ok(())
}

/// Frees each volume, and returns how many could not be freed.
pub async fn free_all(call: &Call, volids: &[String]) -> u32 {
    let mut failures = 0;
    for volid in volids {
        failures += u32::from(free(call, volid).await.is_err());
    }
    failures
}

/// Whether `volid` is a disk named for the call's VM, and so goes with it.
pub fn is_owned(call: &Call, volid: &str) -> bool {
    let volume = call.state().storages.get(call.node(), volid);
    matches!(volume, Ok(Volume::Disk { owner, .. }) if owner == call.vmid())
}
