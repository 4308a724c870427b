//! Creates a VM (`create_vm`).

use http::Method;

use super::{Call, Route, disks, hardware, power, restore, settings};
use crate::{
    api::pools::{self, POOL_ID},
    error::{ApiError, Result, die},
    model::vm::{Config, Drive, Vm, is_drive, print_boot_order},
    schema::{
        Kind::{Bool, Required, Text},
        STORAGE_ID, VMID,
    },
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/nodes/{node}/qemu", create)
            .takes(&[
                ("vmid", Required(&VMID)),
                ("start", Bool),
                ("pool", POOL_ID),
                ("archive", Text),
                ("force", Bool),
                ("unique", Bool),
                ("storage", STORAGE_ID),
            ])
            .takes_vm_config(),
    ]
}

async fn create(call: Call) -> Result {
    let vmid = call.vmid();
    call.state().check_quorum()?;
    pools::check_exists(&call)?;
    pools::require_for_new_vm(&call, vmid, &["VM.Allocate"]).map_err(|_| pools::denial())?;
    if call.flag("start") {
        pools::require_for_new_vm(&call, vmid, &["VM.PowerMgmt"])?;
    }
    let is_restore = call.get("archive").is_some();
    if let Some(name) =
        ["force", "unique"].iter().find(|name| !is_restore && call.get(name).is_some())
    {
        let problem = format!("missing property - '{name}' requires this property");
        return Err(ApiError::parameter("archive", problem));
    }
    let requested = settings::requested(&call)?;
    for (key, value) in &requested {
        if is_drive(key) && is_restore {
            return Err(ApiError::parameter(key, "option conflicts with option 'archive'"));
        } else if is_drive(key) {
            disks::check(&call, key, &Drive::read(value))?;
        } else {
            settings::check_permission(&call, key, value)?;
        }
    }

    if is_restore {
        return restore::restore(call, requested).await;
    }

    let refusal = format!("unable to create VM {vmid} -");
    reserve(&call).await.map_err(|error| error.prefixed(&refusal))?;
    Ok(call.fork("qmcreate", vmid, move |call| async move {
        let mut made = Vec::new();
        if let Err(error) = build(&call, requested, &mut made).await {
            disks::free_all(&call, &made).await;
            call.state().vms.remove(&vmid);
            return Err(error.prefixed(&refusal));
        }
        pools::join(&call, vmid);
        if call.flag("start") {
            // A task of its own, whose failure is not this one's.
            let _ = power::start(call).await;
        }
        Ok(0)
    }))
}

/// Takes the VMID before the reply, with a config that holds only a lock (`create_and_lock_config`).
pub async fn reserve(call: &Call) -> Result<()> {
    let vmid = call.vmid();
    let _lock = call.simulator.locks.config(call.node(), vmid, 5).await?;
    if let Some(container) = call.state().containers.get(&vmid) {
        die!("CT {vmid} already exists on node '{}'", container.node);
    }
    let vms = &mut call.state().vms;
    match vms.get_mut(&vmid) {
        Some(existing) if call.flag("force") && existing.node == call.node() => {
            existing.check_lock()?;
            existing.config.insert("lock".into(), "create".into());
        }
        Some(existing) => die!("VM {vmid} already exists on node '{}'", existing.node),
        None => drop(vms.insert(vmid, Vm::locked(call.node(), "create"))),
    }
    Ok(())
}

/// Makes the disks, and only then writes the name and every other key.
async fn build(call: &Call, requested: Config, made: &mut Vec<String>) -> Result<()> {
    let _lock = call.simulator.locks.config(call.node(), call.vmid(), 1).await?;
    call.suffer().await?;
    let mut config = Config::new();
    for (key, value) in requested {
        let stored = match key.as_str() {
            drive if is_drive(drive) => {
                disks::realize(call, drive, Drive::read(&value), made).await?
            }
            "tags" if call.is_v8() => value,
            _ => settings::normalize(&key, &value),
        };
        config.insert(key, stored);
    }
    // By a slip, 9 passes a reference as the old tags. Where only some are allowed, that is not.
    if let Some(tags) = call.get("tags").filter(|_| !call.is_v8()) {
        // The VM is not in its pool yet.
        call.require_on_vm("VM.Config.Options")?;
        settings::check_tags(call, "HASH(0x55d0c0ffee00)", tags)?;
    }
    if !config.contains_key("boot") {
        config.insert("boot".into(), print_boot_order(&default_boot_order(&config)));
    }
    let machine = hardware::pinned_machine(call, call.get("machine"), call.text("ostype"));
    config.extend(machine.map(|machine| ("machine".to_owned(), machine)));
    if !config.contains_key("smbios1") {
        settings::renew_uuid(&mut config);
    }
    config.entry("vmgenid".into()).or_insert_with(|| settings::normalize("vmgenid", "1"));
    config.insert(
        "meta".into(),
        format!("creation-qemu={},ctime={}", hardware::qemu_version(call), call.simulator.now()),
    );
    call.state().vm(call.node(), call.vmid())?.config = config;
    Ok(())
}

/// The first disk, the first CD-ROM and the first NIC (`get_default_bootdevices`).
fn default_boot_order(config: &Config) -> Vec<String> {
    let keys = |families: &'static [&str]| {
        let all =
            families.iter().flat_map(|family| (0..32).map(move |slot| format!("{family}{slot}")));
        all.filter(|key| config.contains_key(key))
    };
    let first_drive = |is_cdrom| {
        keys(&["ide", "scsi", "virtio", "sata"])
            .find(|key| Drive::read(&config[key]).is_cdrom() == is_cdrom)
    };
    [first_drive(false), first_drive(true), keys(&["net"]).next()].into_iter().flatten().collect()
}
