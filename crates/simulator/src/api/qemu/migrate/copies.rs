//! The volumes that a migration makes on its target.

use super::{Call, target_storage, volumes::Reference};
use crate::{
    DiskId, DiskSource, StorageKind, StorageProfile,
    api::qemu::disks,
    error::{Result, die},
    model::{
        State, property,
        storage::{Volume, format_of, storage_of},
        vm::{Drive, is_drive},
    },
};

/// A volume on the target. It is a blank disk until it takes its original's place.
pub struct Replica {
    pub original: String,
    pub volid: String,
    pub is_mirror: bool,
    id: DiskId,
    size: u64,
}

/// Fails if the node cannot activate the storage (`activate_storage` in `Storage.pm`).
pub fn activate(call: &Call, node: &str, storage: &str) -> Result<StorageProfile> {
    let state = call.state();
    if state.node(node)?.inactive_storages.contains(storage) {
        die!("storage '{storage}' is not online");
    }
    state.storages.enabled(node, storage)
}

/// Makes the volume that a disk is mirrored to. It gets the first free name, whatever the
/// disk's was (`vm_migrate_alloc_nbd_disks` in `QemuServer.pm`).
pub async fn allocate_mirror(call: &Call, on_target: &Call, original: &str) -> Result<Replica> {
    let storage = activate(call, on_target.node(), target_storage(call, original))?;
    let size = call.state().storages.get(call.node(), original)?.size();
    let (volid, id, size) =
        disks::allocate(on_target, &storage, call.vmid(), size, None, format_of(original)).await?;
    Ok(Replica { original: original.to_owned(), volid, is_mirror: true, id, size })
}

/// Makes the volume that one not in use is copied to. It keeps its name if that is free
/// (`storage_migrate` in `Storage.pm`).
pub fn allocate_copy(call: &Call, reference: &Reference) -> Result<Replica> {
    let (original, target, vmid) = (&reference.file, call.text("target"), call.vmid());
    let to = activate(call, target, target_storage(call, original))?;
    let storages = &mut call.state().storages;
    let from = storages.definition(storage_of(original))?;
    let (size, format) = (storages.get(call.node(), original)?.size(), format_of(original));
    if format != "raw" && !to.kind.holds_files() {
        die!("unsupported format '{format}' for storage type {}", to.kind.plugin());
    }
    // ZFS sends and takes only its own streams (`volume_export_formats` in `ZFSPoolPlugin.pm`).
    if (from.kind == StorageKind::Zfs) != (to.kind == StorageKind::Zfs) {
        die!("cannot migrate from storage type '{}' to '{}'", from.kind.plugin(), to.kind.plugin());
    }
    storages.check_room(target, &to, size)?;

    let file = original.rsplit([':', '/']).next().unwrap_or_default();
    let stem = file.trim_end_matches(&format!(".{format}"));
    let name = if to.kind.holds_files() { format!("{vmid}/{stem}.{format}") } else { stem.into() };
    let is_taken = storages.get(target, &format!("{}:{name}", to.name)).is_ok();
    // 9 does not rename a cloud-init drive (`sync_offline_local_volumes` in `QemuMigrate.pm`).
    if is_taken && reference.is_cloud_init && !call.is_v8() {
        die!("volume '{name}' already exists");
    }
    let (volid, id, size) = match is_taken {
        true => storages.allocate(target, &to, vmid, size, None, format),
        false => storages.allocate_named(target, &to, vmid, size, &name),
    };
    Ok(Replica { original: original.clone(), volid, is_mirror: false, id, size })
}

/// Leaves volumes on the target that no config names.
pub async fn abandon(on_target: &Call, replicas: Vec<Replica>) -> Result<()> {
    for Replica { volid, id, size, .. } in replicas {
        disks::fill(on_target, &volid, id, DiskSource::Blank, size).await?;
    }
    Ok(())
}

/// Moves each disk into its replica, and has the config name that. A mirrored drive gains a
/// `format` (`phase3_cleanup` in `QemuMigrate.pm`).
pub fn adopt(call: &Call, state: &mut State, replicas: &[Replica]) -> Result<()> {
    for Replica { original, volid, size, .. } in replicas {
        if let Some(Volume::Disk { id, owner, .. }) = state.storages.remove(call.node(), original) {
            state.storages.put(call.text("target"), volid, Volume::Disk { id, size: *size, owner });
        }
    }
    let vm = state.vm(call.node(), call.vmid())?;
    let pending = vm.pending.iter_mut().filter_map(|(key, text)| Some((key, text.as_mut()?)));
    let lines = vm.config.iter_mut().chain(pending).chain(vm.snapshots.values_mut().flatten());
    for (_, text) in lines.filter(|(key, _)| is_drive(key)) {
        let mut drive = Drive::read(text);
        let Some(replica) = replicas.iter().find(|it| drive.volid() == Some(&it.original)) else {
            continue;
        };
        drive.0.insert("file".into(), replica.volid.clone());
        if replica.is_mirror {
            drive.0.insert("format".into(), format_of(&replica.volid).into());
        }
        *text = property::print(drive.0, "file");
    }
    Ok(())
}
