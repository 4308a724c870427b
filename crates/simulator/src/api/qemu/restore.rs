//! Makes a VM from a backup, or replaces one with it (`restore_vma_archive`).

use super::{Call, cloud_init, create, disks, power, settings};
use crate::{
    DiskSource,
    api::storage::check_volume_access,
    error::{Result, die},
    model::{
        storage::{Backup, Volume, format_of, storage_of},
        task::Transfer,
        vm::{Config, Drive, is_drive},
    },
};

/// Restores the call's `archive`. The keys in `overrides` take the place of the backup's.
pub async fn restore(call: Call, overrides: Config) -> Result {
    let (vmid, archive) = (call.vmid(), call.text("archive"));
    let volume = call.state().storages.get(call.node(), archive)?;
    check_volume_access(&call, archive, Some(&volume))?;
    let Volume::Backup(backup) = volume else { die!("unable to use volume {archive} as a backup") };
    let refusal = format!("unable to restore VM {vmid} -");
    create::reserve(&call).await.map_err(|error| error.prefixed(&refusal))?;

    Ok(call.fork("qmrestore", vmid, move |call| async move {
        let mut made = Vec::new();
        if let Err(error) = replace_vm(&call, &backup, overrides, &refusal, &mut made).await {
            // Whatever is left of the VM stays.
            disks::free_all(&call, &made).await;
            call.with_vm(|vm| Ok(vm.config.remove("lock")))?;
            return Err(error);
        }
        crate::api::pools::join(&call, vmid);
        if call.flag("start") {
            let _ = power::start(call).await;
        }
        Ok(0)
    }))
}

async fn replace_vm(
    call: &Call,
    backup: &Backup,
    overrides: Config,
    refusal: &str,
    made: &mut Vec<String>,
) -> Result<()> {
    call.with_vm(|vm| {
        vm.check_protection(refusal)?;
        if vm.is_running() {
            die!("{refusal} vm is running");
        }
        Ok(())
    })?;
    let _lock = call.simulator.locks.config(call.node(), call.vmid(), 1).await?;
    call.suffer().await?;
    clear_vm(call, backup).await?;

    let mut config = restore_drives(call, backup, made).await?;
    if config.get("vmgenid").is_some_and(|id| id != "0") {
        config.insert("vmgenid".into(), settings::normalize("vmgenid", "1"));
    }
    if call.flag("unique") {
        settings::renew_macs(&mut config);
        if config.contains_key("smbios1") {
            settings::renew_uuid(&mut config);
        }
    }
    config.extend(
        overrides.iter().map(|(key, value)| (key.clone(), settings::normalize(key, value))),
    );

    // Every other disk that is named for the VMID is listed as unused, whoever's it was (`rescan`).
    let own = call.state().storages.disks_of(call.node(), call.vmid());
    call.with_vm(|vm| {
        vm.config = config;
        own.iter().for_each(|volid| vm.add_unused(volid));
        Ok(())
    })
}

/// Leaves a config with no name, UUID or lock, and frees the disks that the backup has a drive for.
async fn clear_vm(call: &Call, backup: &Backup) -> Result<()> {
    let old = call.with_vm(|vm| {
        let drives = vm.drives();
        vm.config = [("memory".to_owned(), "128".to_owned())].into();
        vm.pending.clear();
        Ok(drives)
    })?;
    for (key, drive) in old {
        let is_replaced = backup.disks.contains_key(&key)
            || backup.config.get(&key).is_some_and(|new| Drive::read(new).is_cloud_init());
        if let Some(volid) =
            drive.volid().filter(|volid| is_replaced && disks::is_owned(call, volid))
        {
            let _ = disks::free(call, volid).await;
        }
    }
    Ok(())
}

/// The backup's config, with a new volume for each disk (`restore_update_config_line`).
async fn restore_drives(call: &Call, backup: &Backup, made: &mut Vec<String>) -> Result<Config> {
    let mut config = backup.config.clone();
    for (key, value) in backup.config.iter().filter(|(key, _)| is_drive(key)) {
        let mut drive = Drive::read(value);
        let storage =
            call.get("storage").or(drive.volid().map(storage_of)).unwrap_or("local").to_owned();
        if !drive.is_backed_up() {
            // The line becomes a comment, and comments are the VM's notes.
            config.remove(key);
            let notes = config.entry("description".into()).or_default();
            *notes = format!("{notes}\n{key}: {value}").trim_start().to_owned();
        } else if drive.is_cloud_init() {
            drive.0.insert("file".into(), format!("{storage}:cloudinit"));
            config.insert(key.clone(), cloud_init::allocate(call, drive, call.vmid(), made).await?);
        } else if let Some((original, size)) = backup.disks.get(key) {
            let storage = call.state().storages.definition(&storage)?;
            if !storage.allows("images") {
                die!("Content type 'images' is not available on storage '{}'", storage.name);
            }
            call.require_on_storage(&storage.name, &["Datastore.AllocateSpace"])?;
            let (volid, id, size) = disks::allocate(
                call,
                &storage,
                call.vmid(),
                *size,
                None,
                format_of(drive.volid().unwrap_or_default()),
            )
            .await?;
            made.push(volid.clone());
            call.transfer(Transfer::Copy, call.timing().copy).await;
            disks::fill(call, &volid, id, DiskSource::Copy(*original), size).await?;
            config.insert(key.clone(), drive.print(&volid, size));
        }
    }
    Ok(config)
}
