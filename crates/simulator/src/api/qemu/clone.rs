//! Templates and clones (`template`, `clone_vm`).

use std::collections::btree_map::Entry;

use http::Method;
use tokio::time::sleep;

use super::{Call, Route, cloud_init, disks, hardware, keys, settings};
use crate::{
    api::{
        mappings,
        pools::{self, POOL_ID},
    },
    error::{Result, die},
    model::{
        storage::storage_of,
        vm::{Config, Drive, Vm, family, is_drive},
    },
    schema::{
        DNS_NAME,
        Kind::{Bool, Required, Text},
        STORAGE_ID, VMID,
    },
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/template", make_template)
            .needs(|call| call.require_on_vm("VM.Allocate")),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/clone", clone)
            .needs(|call| {
                call.require_on_vm("VM.Clone")?;
                let new_id = call.number("newid").unwrap_or_default();
                pools::require_for_new_vm(call, new_id, &["VM.Allocate"])
                    .map_err(|_| pools::denial())
            })
            .takes(&[
                ("newid", Required(&VMID)),
                ("name", DNS_NAME),
                ("description", Text),
                ("full", Bool),
                keys::FORMAT,
                ("pool", POOL_ID),
                ("storage", STORAGE_ID),
                ("target", Text),
            ]),
    ]
}

async fn make_template(call: Call) -> Result {
    let vmid = call.vmid();
    call.with_vm(|vm| match (vm.is_set("template"), vm.is_running()) {
        (true, _) => die!("you can't convert a template to a template"),
        (_, true) => die!("you can't convert a VM to template if VM is running"),
        _ => vm.check_lock(),
    })?;
    Ok(call.fork("qmtemplate", vmid, move |call| async move {
        let _lock = call.lock_vm().await?;
        // The flag is written before the disks are renamed.
        let drives = call.with_vm(|vm| {
            vm.config.insert("template".into(), "1".into());
            Ok(vm.drives())
        })?;
        sleep(call.timing().small_task).await;
        for (key, drive) in drives.into_iter().filter(|(_, drive)| !drive.is_cdrom()) {
            let Some(volid) = drive.volid().filter(|volid| disks::is_owned(&call, volid)) else {
                continue;
            };
            let mut state = call.state();
            if !state.storages.definition(storage_of(volid))?.kind.has_bases() {
                continue;
            }
            let base = volid.replace(&format!("vm-{vmid}-"), &format!("base-{vmid}-"));
            if let Some(volume) = state.storages.remove(call.node(), volid) {
                state
                    .vm(call.node(), vmid)?
                    .config
                    .insert(key, drive.clone().print(&base, volume.size()));
                state.storages.put(call.node(), &base, volume);
            }
        }
        Ok(0)
    }))
}

/// Clones a VM. The new VMID is not taken before the reply, whose check sees only the source's node.
async fn clone(call: Call) -> Result {
    let (vmid, new_id) = (call.vmid(), call.number::<u32>("newid").unwrap_or_default());
    load_and_check(&call, new_id)?;
    Ok(call.fork("qmclone", vmid, move |call| async move {
        let _source_lock = call.simulator.locks.config_shared(call.node(), vmid).await?;
        let _lock = call.simulator.locks.config(call.node(), new_id, 1).await?;
        let (source, full) = load_and_check(&call, new_id)?;
        match call.state().vms.entry(new_id) {
            Entry::Vacant(slot) => slot.insert(Vm::locked(call.node(), "clone")),
            Entry::Occupied(_) => {
                die!("close (rename) atomic file '/etc/pve/nodes/{}/qemu-server/{new_id}.conf' failed: File exists", call.node())
            }
        };
        let mut made = Vec::new();
        match copy_config(&call, source, new_id, full, &mut made).await {
            Ok(config) => {
                let node = call.get("target").unwrap_or(call.node());
                call.state().vms.insert(new_id, Vm { config, ..Vm::locked(node, "clone") });
                pools::join(&call, new_id);
                Ok(0)
            }
            Err(error) => {
                disks::free_all(&call, &made).await;
                call.state().vms.remove(&new_id);
                Err(error.prefixed("clone failed:"))
            }
        }
    }))
}

/// Checks the call, before the reply and in the task. Returns the source's config, and whether to copy.
fn load_and_check(call: &Call, new_id: u32) -> Result<(Config, bool)> {
    pools::check_exists(call)?;
    call.state().check_quorum()?;
    call.check_vm_is_here()?;
    let (source, is_template) =
        call.with_vm(|vm| vm.check_lock().map(|()| (vm.config.clone(), vm.is_set("template"))))?;
    let full = call.get("full").map_or(!is_template, |full| full == "1");
    check_clone(call, &source, full)?;
    if call.state().vm(call.node(), new_id).is_ok() {
        die!("unable to create VM {new_id}: config file already exists");
    }
    Ok((source, full))
}

fn check_clone(call: &Call, source: &Config, full: bool) -> Result<()> {
    if let Some(name) = ["storage", "format"].iter().find(|name| !full && call.get(name).is_some())
    {
        die!("parameter '{name}' not allowed for linked clones");
    }
    let elsewhere = call.get("target").filter(|target| *target != call.node());
    if let Some(target) = elsewhere {
        call.state().node(target)?;
        if let Some(storage) =
            call.get("storage").filter(|storage| !call.state().storages.is_shared(storage))
        {
            die!("can't clone to non-shared storage '{storage}'");
        }
    }
    for (key, value) in source {
        settings::check_bridge_access(call, key, value)?;
        hardware::check_access(call, key, value)?;
        mappings::check_access(call, key, value)?;
        let drive = Drive::read(value);
        if let Some(path) = drive.host_path().filter(|_| is_drive(key) && !drive.is_cdrom()) {
            let kind = if full { "Full" } else { "Linked" };
            die!("{kind} clone feature is not supported for '{path}' ({key})");
        }
        let Some(volid) = drive.volid().filter(|_| is_drive(key) && family(key) != "unused") else {
            continue;
        };
        if let Some(target) = elsewhere.filter(|_| !call.state().storages.is_shared(volid)) {
            die!("can't clone VM to node '{target}' (VM uses local storage)");
        }
        if !drive.is_cdrom() {
            call.require_on_storage(
                call.get("storage").unwrap_or(storage_of(volid)),
                &["Datastore.AllocateSpace"],
            )?;
            let is_base =
                volid.rsplit([':', '/']).next().is_some_and(|name| name.starts_with("base-"));
            if !full && !is_base && key != "tpmstate0" {
                die!("Linked clone feature is not supported for '{volid}' ({key})");
            }
        }
    }
    Ok(())
}

/// Copies the config with new MACs and UUIDs. The description and protection are inherited too.
async fn copy_config(
    call: &Call,
    mut config: Config,
    new_id: u32,
    full: bool,
    made: &mut Vec<String>,
) -> Result<Config> {
    config.retain(|key, _| key != "template" && family(key) != "unused");
    let default_name =
        format!("Copy-of-VM-{}", config.get("name").map_or(call.text("vmid"), String::as_str));
    config.insert("name".into(), call.get("name").map_or(default_name, String::from));
    config
        .extend(call.get("description").map(|text| ("description".into(), text.trim_end().into())));
    settings::renew_uuid(&mut config);
    settings::renew_macs(&mut config);
    config.entry("vmgenid".into()).and_modify(|id| *id = settings::normalize("vmgenid", "1"));

    call.suffer().await?;
    let has_volume = |key: &String, value: &mut String| {
        is_drive(key) && (Drive::read(value).is_cloud_init() || !Drive::read(value).is_cdrom())
    };
    for (key, value) in Vec::from_iter(config.extract_if(.., has_volume)) {
        let mut drive = Drive::read(&value);
        let copy = if drive.is_cloud_init() {
            drive.0.extend(
                call.get("storage").map(|storage| ("file".into(), format!("{storage}:cloudinit"))),
            );
            cloud_init::allocate(call, drive, new_id, made).await?
        } else {
            disks::copy(call, drive, new_id, full || key == "tpmstate0", made).await?
        };
        config.insert(key, copy);
        // From the first disk on, the locked config shows all that is done.
        call.state().vm(call.node(), new_id)?.config.extend(config.clone());
    }
    Ok(config)
}
