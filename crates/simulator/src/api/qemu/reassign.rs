//! Gives a disk to another VM (`move_vm_disk` with `target-vmid`).

use super::{Call, config, disks};
use crate::{
    error::{ApiError, Result, die},
    locks::USUAL_WAIT,
    model::{
        storage::storage_of,
        vm::{Drive, family, print_boot_order},
    },
};

/// Renames the volume for `target`. The drive keeps its options, unless it ends up as unused.
pub fn reassign(call: Call, target: u32) -> Result {
    let (vmid, key) = (call.vmid(), call.text("disk").to_owned());
    let target_key = call.get("target-disk").unwrap_or(&key).to_owned();
    call.about(target).require_on_vm("VM.Config.Disk")?;
    if target == vmid {
        let problem = "must be different than source VMID to reassign disk";
        return Err(ApiError::parameter("target-vmid", problem));
    }
    let (_, volid) = load_and_check(&call, target, &target_key)?;
    call.require_on_storage(storage_of(&volid), &["Datastore.AllocateSpace"])?;

    let subject = format!("{vmid}-{key}>{target}-{target_key}");
    Ok(call.fork("qmmove", subject, move |call| async move {
        let _lock = call.lock_vm().await?;
        let _target_lock = call.simulator.locks.config(call.node(), target, USUAL_WAIT).await?;
        let (drive, volid) = load_and_check(&call, target, &target_key)?;
        let size = call.state().storages.get(call.node(), &volid)?.size();
        let renamed = call.state().storages.rename(call.node(), &volid, target)?;
        call.with_vm(|vm| {
            let mut boot_order = vm.boot_order();
            if boot_order.contains(&key) {
                boot_order.retain(|device| *device != key);
                vm.config.insert("boot".into(), print_boot_order(&boot_order));
            }
            Ok(vm.config.remove(&key))
        })?;
        let value =
            if family(&target_key) == "unused" { renamed } else { drive.print(&renamed, size) };
        config::change(&call.about(target), &target_key, Some(value)).await.map(|()| 0)
    }))
}

/// Checks the call, before the reply and again in the task. Returns the drive and its volume.
fn load_and_check(call: &Call, target: u32, target_key: &str) -> Result<(Drive, String)> {
    let (vmid, key, state) = (call.vmid(), call.text("disk"), call.state());
    let Some(from) = state.vms.get(&vmid) else { die!("could not find VM {vmid}") };
    let Some(to) = state.vms.get(&target) else { die!("could not find target VM {target}") };
    if from.node != to.node {
        die!("Both VMs need to be on the same node ({} != {})", from.node, to.node);
    }
    from.check_lock()?;
    to.check_lock()?;
    if from.is_set("template") || to.is_set("template") {
        die!("Can't move disks from or to template VMs");
    }
    from.check_digest(call.get("digest"))?;
    let Some(drive) = from.config.get(key).map(|text| Drive::read(text)) else {
        die!("Disk '{key}' for VM '{vmid}' does not exist");
    };
    if to.config.contains_key(target_key) {
        die!("Target disk key '{target_key}' is already in use for VM '{target}'");
    }
    if drive.is_cdrom() && !drive.is_cloud_init() {
        die!("CD drive contents can't be moved to another VM");
    }
    let Some(volid) = drive.volid().map(String::from) else {
        die!("Volume '{}' not managed by PVE", drive.host_path().unwrap_or_default());
    };
    if from.is_running() && family(key) != "unused" {
        die!("Cannot move disk to another VM while the source VM is running - detach first");
    }
    if disks::foreign_option(target_key, &drive).is_some() {
        die!("failed to parse source disk for target disk format");
    }
    Ok((drive, volid))
}
