//! Reads and edits a VM's config (`vm_config`, `update_vm_api`).

use std::collections::BTreeSet;

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route, disks, hardware, keys, settings};
use crate::{
    error::{ApiError, Result, die},
    model::{
        property,
        vm::{Drive, Vm, family, is_drive, print_boot_order},
    },
    schema::{
        Declared,
        Kind::{self, Bool, Integer, MaxLength, Text},
    },
};

const PATH: &str = "/nodes/{node}/qemu/{vmid}/config";
pub const DIGEST: (&str, Kind) = ("digest", MaxLength(40));
const UPDATE: Declared = &[DIGEST, ("delete", Text), ("force", Bool), ("skiplock", Bool)];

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
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/pending", pending)
            .needs(|call| call.require_on_vm("VM.Audit")),
        Route::new(Method::PUT, PATH, update).needs(may_configure).takes(UPDATE).takes_vm_config(),
        Route::new(Method::POST, PATH, update_in_task)
            .needs(may_configure)
            .takes(UPDATE)
            .takes_vm_config(),
    ]
}

fn may_configure(call: &Call) -> Result<()> {
    let any = ["Disk", "CDROM", "CPU", "Memory", "Network", "HWType", "Options", "Cloudinit"];
    let any = any.map(|area| format!("VM.Config.{area}"));
    call.require(&format!("/vms/{}", call.text("vmid")), &any.each_ref().map(String::as_str))
}

/// A value as JSON: integers and booleans are numbers; `memory` and `cpulimit` are strings.
fn typed(key: &str, value: &str) -> Value {
    let is_number = key == "template"
        || matches!(keys::find(key).map(|key| key.kind), Some(Bool | Integer(..)));
    value.parse::<u64>().ok().filter(|_| is_number).map_or(json!(value), Value::from)
}

async fn read(call: Call) -> Result {
    call.with_vm(|vm| {
        let config = if call.flag("current") { vm.config.clone() } else { vm.next_config() };
        let mut reply = json!({"digest": vm.digest()});
        for (key, value) in &config {
            reply[key] = typed(key, value);
        }
        Ok(reply)
    })
}

/// Every key, with the value that is in force and any that waits (`config_with_pending_array`).
/// They come from a Perl hash, so their order changes from one call to the next.
async fn pending(call: Call) -> Result {
    let calls = call.simulator.log.lock().len();
    call.with_vm(|vm| {
        let mut entries = vec![json!({"key": "digest", "value": vm.digest()})];
        for key in BTreeSet::from_iter(vm.config.keys().chain(vm.pending.keys())) {
            let mut entry = json!({"key": key});
            if let Some(value) = vm.config.get(key) {
                entry["value"] = typed(key, value);
            }
            match vm.pending.get(key) {
                Some(Some(value)) => entry["pending"] = typed(key, value),
                Some(None) => entry["delete"] = json!(1),
                None => {}
            }
            entries.push(entry);
        }
        let first = calls % entries.len();
        entries.rotate_left(first);
        Ok(entries.into())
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
    let requested = settings::requested(call)?;
    if requested.is_empty() && call.get("delete").is_none() {
        die!("no options specified");
    }
    for key in property::split_list(call.text("delete")) {
        if requested.contains_key(key) {
            let problem = format!("you can't use '-{key}' and -delete {key}' at the same time");
            return Err(ApiError::parameter("delete", problem));
        }
        match keys::find(key) {
            None => return Err(ApiError::parameter("delete", format!("unknown option '{key}'"))),
            Some(known) if known.privilege.is_none() => settings::check_permission(call, key, "")?,
            Some(_) => {}
        }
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

/// Writes the keys one at a time, so that a failure keeps those before it.
async fn apply(call: &Call) -> Result<()> {
    let _lock = call.lock_vm().await?;
    call.with_vm(|vm| vm.check_digest(call.get("digest")))?;
    let mut boot_order = call.with_vm(|vm| Ok(vm.boot_order()))?;
    for key in property::split_list(call.text("delete")) {
        let changed = change(call, key, None).await;
        let is_gone = call.with_vm(|vm| Ok(!vm.next_config().contains_key(key)))?;
        if is_gone && boot_order.iter().any(|device| device == key) {
            boot_order.retain(|device| device != key);
            let order = Some(print_boot_order(&boot_order));
            store(call.state().vm(call.node(), call.vmid())?, "boot", order, false);
        }
        changed?;
    }
    let mut requested = settings::requested(call)?;
    let is_machine_named = requested.contains_key("machine")
        || property::split_list(call.text("delete")).any(|key| key == "machine");
    if !is_machine_named {
        let machine = call.with_vm(|vm| Ok(vm.next_config().remove("machine")))?;
        let pinned = hardware::pinned_machine(call, machine.as_deref(), call.text("ostype"));
        requested.extend(pinned.map(|machine| ("machine".to_owned(), machine)));
    }
    for (key, value) in requested {
        if key == "boot" {
            check_boot_order(call, &value)?;
        }
        let stored = if is_drive(&key) {
            disks::realize(call, &key, Drive::read(&value), &mut Vec::new()).await?
        } else {
            settings::normalize(&key, &value)
        };
        change(call, &key, Some(stored)).await?;
    }
    Ok(())
}

fn check_boot_order(call: &Call, boot: &str) -> Result<()> {
    let config = call.with_vm(|vm| Ok(vm.next_config()))?;
    let mut devices = property::split_list(boot.strip_prefix("order=").unwrap_or_default());
    match devices.find(|device| !config.contains_key(*device) && call.get(device).is_none()) {
        Some(device) => die!("invalid bootorder: device '{device}' does not exist'"),
        None => Ok(()),
    }
}

/// Sets or deletes one key. The caller holds the VM's file lock.
pub async fn change(call: &Call, key: &str, new: Option<String>) -> Result<()> {
    let old = call.with_vm(|vm| Ok(vm.config.get(key).cloned()))?;
    if let Some(old) = &old {
        settings::check_permission(call, key, old)?;
    }
    if key == "tags" {
        settings::check_tags(
            call,
            old.as_deref().unwrap_or_default(),
            new.as_deref().unwrap_or_default(),
        )?;
    }
    let [old_drive, new_drive] =
        [&old, &new].map(|value| value.as_deref().filter(|_| is_drive(key)).map(Drive::read));
    if old_drive.is_some() && new.is_none() {
        call.with_vm(|vm| vm.check_protection(&format!("can't remove drive '{key}'")))?;
        // The deletion stays pending (`vm_deviceunplug`).
        call.with_vm(|vm| {
            let is_hot_pluggable = LIVE.contains(&family(key));
            if vm.is_running() && is_hot_pluggable && vm.boot_order().iter().any(|it| it == key) {
                store(vm, key, None, false);
                let problem = format!("hotplug problem - can't unplug bootdisk '{key}'");
                return Err(ApiError::parameter(key, problem));
            }
            Ok(())
        })?;
    }
    if old.is_some() && new.is_none() {
        unplug(call, key)?;
    }
    let detached = (old_drive.as_ref().and_then(Drive::volid)).filter(|volid| {
        new_drive.as_ref().and_then(Drive::volid) != Some(volid) && disks::is_owned(call, volid)
    });
    // The cloud-init drive is never kept as unused (`vmconfig_register_unused_drive`).
    let is_forced = call.flag("force") && new.is_none();
    let is_freed = is_forced
        || family(key) == "unused"
        || old_drive.as_ref().is_some_and(Drive::is_cloud_init);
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

    // A disk that is in use cannot be told to work in another way (`vmconfig_update_disk`).
    let is_retuned = old_drive.as_ref().zip(new_drive.as_ref()).is_some_and(|(old, new)| {
        let fixed = ["cache", "discard", "iothread", "ssd"];
        old.volid() == new.volid() && fixed.iter().any(|key| old.0.get(*key) != new.0.get(*key))
    });
    call.with_vm(|vm| {
        let is_live = (LIVE.contains(&family(key)) && !is_retuned) || (was_cdrom && is_cdrom);
        store(vm, key, new, is_live);
        // A CD-ROM that is set joins the boot order, even if only its medium changed.
        let order = vm.next_config().remove("boot");
        if let Some(order) = order.filter(|order| {
            is_cdrom
                && !new_drive.as_ref().is_some_and(Drive::is_cloud_init)
                && order.starts_with("order=")
                && !order.split(['=', ';']).any(|entry| entry == key)
        }) {
            store(vm, "boot", Some(format!("{order};{key}")), false);
        }
        if let Some(volid) = detached.filter(|_| !is_freed) {
            vm.add_unused(volid);
        }
        // A volume that some drive has is not unused (`write_vm_config`).
        let drives = vm.drives().into_iter().filter(|(key, _)| family(key) != "unused");
        let in_use: Vec<_> =
            drives.filter_map(|(_, drive)| drive.volid().map(String::from)).collect();
        vm.config.retain(|key, volid| family(key) != "unused" || !in_use.contains(volid));
        Ok(())
    })
}

/// Asks a running guest to let go of a PCI device. If it does not, the deletion stays pending.
fn unplug(call: &Call, key: &str) -> Result<()> {
    call.with_vm(|vm| {
        let is_pci = ["net", "virtio"].contains(&family(key));
        if is_pci && vm.running_guest().is_some_and(|guest| !guest.releases_devices()) {
            store(vm, key, None, false);
            let hint = if call.is_v8() { "" } else { " - still busy in guest?" };
            let problem =
                format!("hotplug problem - error on hot-unplugging device '{key}'{hint}\n");
            return Err(ApiError::parameter(key, problem));
        }
        Ok(())
    })
}

fn store(vm: &mut Vm, key: &str, value: Option<String>, live: bool) {
    vm.pending.remove(key);
    // A change back to what is in force does not wait (`cleanup_pending`).
    if vm.is_running() && !live && vm.config.get(key) != value.as_ref() {
        vm.pending.insert(key.to_owned(), value);
    } else if let Some(value) = value {
        vm.config.insert(key.to_owned(), value);
    } else {
        vm.config.remove(key);
    }
}
