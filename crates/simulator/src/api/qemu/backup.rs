//! Backs up one VM (`PVE::VZDump::QemuServer`).

use std::{collections::BTreeMap, sync::Arc};

use http::Method;
use jiff::Timestamp;

use super::{Call, Route, disks};
use crate::{
    DiskSource,
    error::{Result, die},
    model::{
        storage::{Backup, Volume},
        task::Transfer,
        vm::{Config, Drive, family, is_drive},
    },
    schema::{
        Kind::{OneOf, Required},
        STORAGE_ID, VMID,
    },
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/nodes/{node}/vzdump", back_up)
            .needs(|call| call.require_on_vm("VM.Backup"))
            .takes(&[
                ("vmid", Required(&VMID)),
                ("storage", STORAGE_ID),
                ("mode", OneOf(&["snapshot"])),
            ]),
    ]
}

async fn back_up(call: Call) -> Result {
    let vmid = call.vmid();
    let storage = call.state().storages.definition(call.get("storage").unwrap_or("local"))?;
    call.require_on_storage(&storage.name, &["Datastore.AllocateSpace"])?;
    if !storage.allows("backup") {
        die!("can't use storage '{}' for backups - wrong content type", storage.name);
    }
    let time = Timestamp::from_second(call.simulator.now()).unwrap_or_default();
    let time = time.strftime("%Y_%m_%d-%H_%M_%S");
    let archive = format!("{}:backup/vzdump-qemu-{vmid}-{time}.vma", storage.name);

    Ok(call.fork("vzdump", vmid, move |call| async move {
        // The cause goes to the task's log only.
        write_archive(&call, &archive).await.map_err(|_| "job errors".to_owned())?;
        Ok(0)
    }))
}

async fn write_archive(call: &Call, archive: &str) -> Result<()> {
    let lock = call.lock_vm().await?;
    // Pending changes and unused disks are left out (`assemble`).
    let mut config = call.with_vm(|vm| Ok(vm.config.clone()))?;
    config.retain(|key, _| family(key) != "unused");
    let sources = included_disks(call, &config)?;
    call.with_vm(|vm| Ok(vm.config.insert("lock".into(), "backup".into())))?;
    drop(lock);

    call.transfer(Transfer::Copy, call.timing().copy).await;
    let (mut copies, mut outcome) = (BTreeMap::new(), Ok(()));
    for (key, source, size) in sources {
        let id = call.state().storages.new_disk_id();
        outcome = outcome.and(disks::fill(call, archive, id, source, size).await);
        copies.insert(key, (id, size));
    }
    call.with_vm(|vm| Ok(vm.config.remove("lock")))?;
    outcome?;
    let backup = Backup { vmid: call.vmid(), config, disks: copies };
    call.state().storages.put(call.node(), archive, Volume::Backup(Arc::new(backup)));
    Ok(())
}

/// The key, contents and size of each drive that goes into the archive (`get_backup_volumes`).
fn included_disks(call: &Call, config: &Config) -> Result<Vec<(String, DiskSource, u64)>> {
    let is_running = call.with_vm(|vm| Ok(vm.is_running()))?;
    let uses_uefi = config.get("bios").is_some_and(|bios| bios == "ovmf");
    let mut included = Vec::new();
    for (key, value) in config.iter().filter(|(key, _)| is_drive(key)) {
        let drive = Drive::read(value);
        let volume = drive.volid().map(|volid| call.state().storages.get(call.node(), volid));
        if drive.is_cdrom() || !drive.is_backed_up() || (key == "efidisk0" && !uses_uefi) {
            // A stopped VM is started, paused, to read its disks. That needs every volume.
            volume.filter(|_| !is_running).transpose()?;
            continue;
        }
        included.push(match volume.transpose()? {
            Some(Volume::Disk { id, size, .. }) => (key.clone(), DiskSource::Copy(id), size),
            _ => (key.clone(), DiskSource::Blank, disks::HOST_DEVICE),
        });
    }
    Ok(included)
}
