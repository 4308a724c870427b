//! Reads and edits a VM's config (`vm_config`, `update_vm_api`, `resize_vm`).

use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Call, Route, disks, keys, settings};
use crate::{
    error::{ApiError, Result, die},
    model::{
        property,
        storage::{Volume, storage_of},
        vm::{Drive, Vm, family, is_drive},
    },
    schema::{
        Declared,
        Kind::{self, Bool, Integer, MaxLength, Pattern, Required, Text},
    },
};

const PATH: &str = "/nodes/{node}/qemu/{vmid}/config";
const DIGEST: (&str, Kind) = ("digest", MaxLength(40));
const UPDATE: Declared = &[DIGEST, ("delete", Text), ("skiplock", Bool)];

/// Keys whose change reaches a running VM at once, with the default `hotplug` setting.
const LIVE: [&str; 16] = [
    "cicustom",
    "citype",
    "ipconfig",
    "cpulimit",
    "cpuunits",
    "description",
    "lock",
    "name",
    "net",
    "onboot",
    "protection",
    "scsi",
    "shares",
    "tags",
    "unused",
    "virtio",
];

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, PATH, read)
            .needs(|call| call.require_on_vm("VM.Audit"))
            .takes(&[("current", Bool)]),
        Route::new(Method::PUT, PATH, update).needs(may_configure).takes(UPDATE).takes_vm_config(),
        Route::new(Method::POST, PATH, update_in_task)
            .needs(may_configure)
            .takes(UPDATE)
            .takes_vm_config(),
        Route::new(Method::PUT, "/nodes/{node}/qemu/{vmid}/resize", resize)
            .needs(|call| call.require_on_vm("VM.Config.Disk"))
            .takes(&[
                DIGEST,
                ("disk", Required(&Pattern(r"(ide|sata|scsi|virtio)\d+"))),
                ("size", Required(&Pattern(r"\+?\d+(\.\d+)?[KMGT]?"))),
            ]),
    ]
}

fn may_configure(call: &Call) -> Result<()> {
    let any = ["Disk", "CDROM", "CPU", "Memory", "Network", "HWType", "Options", "Cloudinit"];
    let any = any.map(|area| format!("VM.Config.{area}"));
    call.require(&format!("/vms/{}", call.text("vmid")), &any.each_ref().map(String::as_str))
}

/// Integers and booleans are numbers; `memory` and `cpulimit` are strings.
async fn read(call: Call) -> Result {
    call.with_vm(|vm| {
        let config = if call.flag("current") { vm.config.clone() } else { vm.next_config() };
        let mut reply = json!({"digest": vm.digest()});
        for (key, value) in config {
            let is_number = key == "template"
                || matches!(keys::find(&key).map(|key| key.kind), Some(Bool | Integer(..)));
            reply[key] =
                value.parse::<u64>().ok().filter(|_| is_number).map_or(json!(value), Value::from);
        }
        Ok(reply)
    })
}

async fn update(call: Call) -> Result {
    check_update(&call)?;
    apply(&call).await.map(|()| Value::Null)
}

async fn update_in_task(call: Call) -> Result {
    check_update(&call)?;
    let vmid = call.vmid();
    Ok(call.fork("qmconfig", vmid, |call| async move { apply(&call).await.map(|()| 0) }))
}

fn check_update(call: &Call) -> Result<()> {
    let requested = settings::requested(call);
    if requested.is_empty() && call.get("delete").is_none() {
        die!("no options specified");
    }
    if let Some(unknown) =
        property::split_list(call.text("delete")).find(|key| keys::find(key).is_none())
    {
        return Err(ApiError::parameter("delete", format!("unknown option '{unknown}'")));
    }
    for (key, value) in &requested {
        settings::check_permission(call, key, value)?;
        if is_drive(key) {
            disks::check(call, key, &Drive::read(value))?;
        }
    }
    let skips_lock = call.skips_lock()?;
    call.with_vm(|vm| {
        vm.check_digest(call.get("digest"))?;
        if skips_lock { Ok(()) } else { vm.check_lock() }
    })
}

/// Not atomic: keys are written one at a time, and a failure keeps those before it.
async fn apply(call: &Call) -> Result<()> {
    let _lock = call.lock_vm().await?;
    call.with_vm(|vm| vm.check_digest(call.get("digest")))?;
    for key in property::split_list(call.text("delete")) {
        change(call, key, None).await?;
    }
    for (key, value) in settings::requested(call) {
        let stored = if is_drive(&key) {
            disks::realize(call, Drive::read(&value), &mut Vec::new()).await?
        } else {
            settings::normalize(&key, &value)
        };
        change(call, &key, Some(stored)).await?;
    }
    Ok(())
}

async fn change(call: &Call, key: &str, new: Option<String>) -> Result<()> {
    let old = call.with_vm(|vm| Ok(vm.config.get(key).cloned()))?;
    if let Some(old) = &old {
        settings::check_permission(call, key, old)?;
    }
    let [old_drive, new_drive] =
        [&old, &new].map(|value| value.as_deref().filter(|_| is_drive(key)).map(Drive::read));
    if old_drive.is_some() && new.is_none() {
        call.with_vm(|vm| vm.check_protection(&format!("can't remove drive '{key}'")))?;
    }
    let detached = (old_drive.as_ref().and_then(Drive::volid)).filter(|volid| {
        new_drive.as_ref().and_then(Drive::volid) != Some(volid) && disks::is_owned(call, volid)
    });
    // The cloud-init drive is never kept as unused (`vmconfig_register_unused_drive`).
    let is_freed = family(key) == "unused" || old_drive.as_ref().is_some_and(Drive::is_cloud_init);
    if let Some(volid) = detached.filter(|_| is_freed) {
        disks::free(call, volid).await?;
    }

    let [was_cdrom, is_cdrom] =
        [&old_drive, &new_drive].map(|drive| drive.as_ref().is_some_and(Drive::is_cdrom));
    if let Some(guest) =
        call.with_vm(|vm| Ok(vm.running_guest()))?.filter(|_| was_cdrom && is_cdrom)
    {
        let medium =
            new_drive.as_ref().and_then(|drive| call.simulator.file(call.node(), drive.volid()?));
        guest
            .change_medium(key, medium)
            .await
            .map_err(|why| ApiError::parameter(key, format!("hotplug problem - {why}")))?;
    }

    call.with_vm(|vm| {
        store(vm, key, new, LIVE.contains(&family(key)) || (was_cdrom && is_cdrom));
        // A CD-ROM that is set joins the boot order, even if only its medium changed.
        let order = vm.next_config().remove("boot");
        if let Some(order) =
            order.filter(|order| is_cdrom && !order.split(['=', ';']).any(|entry| entry == key))
        {
            store(vm, "boot", Some(format!("{order};{key}")), false);
        }
        if let Some(volid) = detached.filter(|_| !is_freed) {
            let slot = (0..)
                .map(|index| format!("unused{index}"))
                .find(|slot| !vm.config.contains_key(slot));
            vm.config.extend(slot.map(|slot| (slot, volid.to_owned())));
        }
        Ok(())
    })
}

fn store(vm: &mut Vm, key: &str, value: Option<String>, live: bool) {
    vm.pending.remove(key);
    if vm.is_running() && !live {
        vm.pending.insert(key.to_owned(), value);
    } else if let Some(value) = value {
        vm.config.insert(key.to_owned(), value);
    } else {
        vm.config.remove(key);
    }
}

/// Everything but the permission on the VM is checked inside the task.
async fn resize(call: Call) -> Result {
    let vmid = call.vmid();
    Ok(call.fork("resize", vmid, |call| async move {
        let key = call.text("disk");
        let _lock = call.lock_vm().await?;
        let drive = call.with_vm(|vm| {
            vm.check_digest(call.get("digest"))?;
            Ok(Drive::read(vm.config.get(key).ok_or(format!("disk '{key}' does not exist"))?))
        })?;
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
        sleep(call.timing().small_task).await;
        call.simulator.backend.resize_disk(id, size).await?;
        let mut state = call.state();
        let granularity = state.storages.definition(storage_of(&volid))?.kind.granularity();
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
