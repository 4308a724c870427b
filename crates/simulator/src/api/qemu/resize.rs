//! Grows and moves a VM's disks (`resize_vm`, `move_vm_disk`).

use http::Method;
use tokio::time::sleep;

use super::{Call, Route, config::DIGEST, disks, keys, reassign};
use crate::{
    error::{ApiError, Result, die},
    model::{
        property,
        storage::{Volume, format_of, storage_of},
        vm::{Drive, family},
    },
    schema::{
        Kind::{self, Bool, Pattern, Required},
        STORAGE_ID, VMID,
    },
};

const DISK: (&str, Kind) = ("disk", Required(&Pattern(r"(ide|sata|scsi|virtio)\d+")));
const ANY_DRIVE: Kind = Pattern(r"(ide|sata|scsi|virtio|efidisk|tpmstate|unused)\d+");

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::PUT, "/nodes/{node}/qemu/{vmid}/resize", resize)
            .needs(|call| call.require_on_vm("VM.Config.Disk"))
            .takes(&[DIGEST, DISK, ("size", Required(&Pattern(r"\+?\d+(\.\d+)?[KMGT]?")))]),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/move_disk", move_disk)
            .needs(|call| call.require_on_vm("VM.Config.Disk"))
            .takes(&[
                DIGEST,
                ("disk", Required(&ANY_DRIVE)),
                ("storage", STORAGE_ID),
                ("delete", Bool),
                keys::FORMAT,
                ("target-vmid", VMID),
                ("target-disk", ANY_DRIVE),
            ]),
    ]
}

fn drive(call: &Call) -> Result<Drive> {
    let key = call.text("disk");
    call.with_vm(|vm| {
        vm.check_digest(call.get("digest"))?;
        Ok(Drive::read(vm.config.get(key).ok_or(format!("disk '{key}' does not exist"))?))
    })
}

/// Moves a disk under the VM's file lock, with no `lock` in its config.
async fn move_disk(call: Call) -> Result {
    let vmid = call.vmid();
    let storage = match (call.get("storage"), call.number("target-vmid")) {
        (Some(storage), None) => storage,
        (None, Some(target)) => return reassign::reassign(call, target),
        (Some(_), Some(_)) => {
            let problem = "either set 'storage' or 'target-vmid', but not both";
            return Err(ApiError::parameter("storage", problem));
        }
        (None, None) => {
            let problem = "both 'storage' and 'target-vmid' missing, either needs to be set";
            return Err(ApiError::parameter("storage", problem));
        }
    };
    call.require_on_storage(storage, &["Datastore.AllocateSpace"])?;
    call.with_vm(|vm| vm.check_lock())?;
    let before = drive(&call)?;
    if before.is_cdrom() {
        die!("you can't move a cdrom");
    }
    let is_unchanged = |volid: &str| {
        storage_of(volid) == storage
            && call.get("format").is_none_or(|format| format == format_of(volid))
    };
    if before.volid().is_some_and(is_unchanged) {
        die!("you can't move to the same storage with same format");
    }
    if !call.state().storages.definition(storage)?.allows("images") {
        return Err(ApiError::parameter(
            "storage",
            format!("storage '{storage}' does not support vm images"),
        ));
    }
    Ok(call.fork("qmmove", vmid, move |call| async move {
        let _lock = call.lock_vm().await?;
        let (drive, mut made) = (drive(&call)?, Vec::new());
        let original = drive.volid().unwrap_or_default().to_owned();
        let moved = match disks::copy(&call, drive, vmid, true, &mut made).await {
            Ok(moved) => moved,
            Err(error) => {
                disks::free_all(&call, &made).await;
                return Err(error.prefixed("storage migration failed:"));
            }
        };
        call.with_vm(|vm| {
            let key = call.text("disk");
            let volid = moved.split(',').next().unwrap_or_default();
            let value = if family(key) == "unused" { volid } else { &moved };
            vm.config.insert(key.to_owned(), value.to_owned());
            if !call.flag("delete") {
                vm.add_unused(&original);
            }
            Ok(())
        })?;
        Ok(if call.flag("delete") { disks::free_all(&call, &[original]).await } else { 0 })
    }))
}

/// Grows a disk. Everything but the permission on the VM is checked inside the task.
async fn resize(call: Call) -> Result {
    let vmid = call.vmid();
    Ok(call.fork("resize", vmid, |call| async move {
        let key = call.text("disk");
        let _lock = call.lock_vm().await?;
        let drive = drive(&call)?;
        let volid = drive.volid().unwrap_or_default().to_owned();
        let volume = call.state().storages.get(call.node(), &volid);
        let Ok(Volume::Disk { id, size: old_size, owner }) = volume else {
            die!("you can't resize a cdrom")
        };
        call.require_on_storage(storage_of(&volid), &["Datastore.AllocateSpace"])?;

        let asked = call.text("size");
        let base = if asked.starts_with('+') { old_size } else { 0 };
        let size =
            base.saturating_add(property::parse_size(asked).unwrap_or_default()).min(1 << 60);
        if size < old_size {
            die!("shrinking disks is not supported");
        }
        if format_of(&volid) == "vmdk" && size > old_size {
            die!("can't resize this image format");
        }
        let storage = call.state().storages.definition(storage_of(&volid))?;
        call.state().storages.check_room(call.node(), &storage, size - old_size)?;
        sleep(call.timing().small_task).await;
        call.simulator.backend.resize_disk(id, size).await?;
        let mut state = call.state();
        let granularity = storage.kind.granularity();
        state.storages.put(
            call.node(),
            &volid,
            Volume::Disk { id, size: size.next_multiple_of(granularity), owner },
        );
        state
            .vm(call.node(), call.vmid())?
            .config
            .insert(key.to_owned(), drive.print(&volid, size));
        Ok(0)
    }))
}
