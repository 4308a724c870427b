//! Storages as a node sees them, and their content (`PVE::API2::Storage`).

use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Call, Route,
    qemu::{disks, keys},
};
use crate::{
    StorageKind, StorageProfile,
    backend::DiskSource,
    error::{ApiError, Result, die},
    model::{
        property,
        storage::{Volume, content_of, format_of, storage_of},
    },
    schema::{
        self,
        Kind::{Pattern, Required, Text},
        VMID,
    },
};

pub const READ: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/nodes/{node}/storage", storages).takes(&[("content", Text)]),
        Route::new(Method::GET, "/nodes/{node}/storage/{storage}/content", volumes)
            .needs(|call| call.require_on_storage(call.text("storage"), READ))
            .takes(&[("content", Text), ("vmid", VMID)]),
        Route::new(Method::POST, "/nodes/{node}/storage/{storage}/content", allocate)
            .needs(|call| {
                call.require_on_storage(call.text("storage"), &["Datastore.AllocateSpace"])
            })
            .takes(&[
                ("filename", Required(&Text)),
                ("vmid", Required(&VMID)),
                ("size", Required(&Pattern(r"\d+[MG]?"))),
                keys::FORMAT,
            ]),
        Route::new(Method::GET, "/nodes/{node}/storage/{storage}/status", status)
            .needs(|call| call.require_on_storage(call.text("storage"), READ)),
        Route::new(Method::GET, "/nodes/{node}/storage/{storage}/content/{*volume}", describe),
        Route::new(Method::DELETE, "/nodes/{node}/storage/{storage}/content/{*volume}", delete),
    ]
}

/// Checks that the caller may read or attach a volume (`PVE::Storage::check_volume_access`).
pub fn check_volume_access(call: &Call, volid: &str, volume: Option<&Volume>) -> Result<()> {
    let storage = storage_of(volid);
    if call.require_on_storage(storage, &["Datastore.Allocate"]).is_ok() {
        return Ok(());
    }
    match volume {
        _ if content_of(volid) == "snippets" => die!("missing privileges to access {volid}"),
        Some(Volume::Disk { owner, .. }) => {
            call.require_on_storage(storage, &["Datastore.Audit"])?;
            call.require(&format!("/vms/{owner}"), &["VM.Config.Disk"])
        }
        Some(Volume::Backup(backup)) => {
            call.require_on_storage(storage, &["Datastore.AllocateSpace"])?;
            call.require(&format!("/vms/{}", backup.vmid), &["VM.Backup"])
        }
        _ => call.require_on_storage(storage, READ),
    }
}

async fn storages(call: Call) -> Result {
    let mut definitions = call.state().storages.definitions.clone();
    definitions.retain(|storage| {
        call.require_on_storage(&storage.name, READ).is_ok()
            && call.get("content").is_none_or(|content| storage.allows(content))
    });
    let entries = definitions.iter().map(|storage| {
        let mut entry = usage(&call, storage);
        entry["storage"] = json!(storage.name);
        entry
    });
    Ok(entries.collect())
}

async fn status(call: Call) -> Result {
    let storage = call.state().storages.enabled(call.node(), call.text("storage"))?;
    Ok(usage(&call, &storage))
}

fn usage(call: &Call, storage: &StorageProfile) -> Value {
    let (mut total, mut used) = (0, 0);
    if storage.is_enabled_on(call.node()) {
        (total, used) =
            (storage.size_gib << 30, call.state().storages.used_bytes(call.node(), storage));
    }
    let is_on = u8::from(storage.is_enabled_on(call.node()));
    json!({
        "type": storage.kind.plugin(), "content": storage.content,
        "shared": u8::from(storage.is_shared()), "enabled": is_on, "active": is_on,
        "total": total, "used": used, "avail": total - used,
    })
}

async fn describe(call: Call) -> Result {
    let (storage, volid) = named_volume(&call)?;
    let volume = call.state().storages.get(call.node(), &volid);
    check_volume_access(&call, &volid, volume.as_ref().ok())?;
    let Ok(volume) = volume else { die!("volume_size_info on '{volid}' failed") };
    let (path, size) = (storage.path_of(&volid), volume.size());
    Ok(json!({"path": path, "size": size, "used": size, "format": format_of(&volid)}))
}

/// Lists volumes. On a storage of files, that runs `qemu-img info` on each candidate disk.
async fn volumes(call: Call) -> Result {
    let storage = call.state().storages.enabled(call.node(), call.text("storage"))?;
    let all: Vec<_> = (call.state().storages.list(call.node(), &storage.name))
        .map(|(volid, volume)| (volid.to_owned(), volume.clone()))
        .collect();
    if storage.kind.holds_files() && call.get("content").is_none_or(|wanted| wanted == "images") {
        let is_meant = |owner| call.number("vmid").is_none_or(|vmid: u32| vmid == owner);
        let disks = all
            .iter()
            .filter(|(_, it)| matches!(it, Volume::Disk { owner, .. } if is_meant(*owner)));
        sleep(call.timing().inspect * disks.count() as u32).await;
    }
    let entries = all.iter().filter_map(|(volid, volume)| {
        // Proxmox's pattern for files leaves hidden ones out.
        if volid.contains("/.") {
            return None;
        }
        check_volume_access(&call, volid, Some(volume)).ok()?;
        let content = content_of(volid);
        let format = volid.rsplit_once('.').map_or("raw", |(_, extension)| extension);
        let mut entry =
            json!({"volid": volid, "content": content, "format": format, "size": volume.size()});
        match volume {
            Volume::Disk { owner, .. } => entry["vmid"] = json!(owner),
            Volume::Backup(backup) => entry["vmid"] = json!(backup.vmid),
            Volume::File(_) => {}
        }
        let wanted = storage.allows(content)
            && call.get("content").is_none_or(|wanted| wanted == content)
            && call
                .number::<u32>("vmid")
                .is_none_or(|vmid| entry.get("vmid") == Some(&Value::from(vmid)));
        wanted.then_some(entry)
    });
    Ok(entries.collect())
}

/// The names that LINSTOR's plugin takes for a new volume.
const LINSTOR_NAMES: &str =
    "pm-[0-9a-f]{8}_[0-9]+|vm-[0-9]+-(disk-[0-9]+|cloudinit|(state|pvc|fleece)-.+)";

/// Makes a disk, whose owner need not exist. Its name needs the VMID, or on a directory a format.
async fn allocate(call: Call) -> Result {
    let (storage, file, owner) = (
        call.state().storages.enabled(call.node(), call.text("storage"))?,
        call.text("filename"),
        call.vmid(),
    );
    let name = match storage.kind.holds_files() {
        true if file.ends_with(".raw") => format!("{owner}/{file}"),
        true => die!("unable to parse volume filename '{file}'"),
        false if storage.kind == StorageKind::Linstor => {
            if !schema::matches(LINSTOR_NAMES, file) {
                die!(
                    "allocated name ('{file}') has to be a valid UUID, legacy, state, or cloud-init name"
                );
            }
            file.to_owned()
        }
        false if file.starts_with(&format!("vm-{owner}-")) => file.to_owned(),
        false => die!("illegal name '{file}' - should be 'vm-{owner}-*'"),
    };
    let asked = call.text("size");
    let size = property::parse_size(asked).unwrap_or_default();
    let size =
        if asked.ends_with(['M', 'G']) { size } else { size.saturating_mul(1024) }.min(1 << 60);

    let _lock = call.simulator.locks.storage(call.node(), &storage).await?;
    call.suffer().await?;
    sleep(call.timing().allocate).await;
    if call.state().storages.get(call.node(), &format!("{}:{name}", storage.name)).is_ok() {
        let name = if storage.kind.holds_files() { storage.path_of(&name) } else { name };
        die!("disk image '{name}' already exists");
    }
    call.state().storages.check_room(call.node(), &storage, size)?;
    let (volid, id, size) =
        call.state().storages.allocate_named(call.node(), &storage, owner, size, &name);
    disks::fill(&call, &volid, id, DiskSource::Blank, size).await?;
    Ok(volid.into())
}

/// The storage and the ID of the volume in the call's path.
fn named_volume(call: &Call) -> Result<(StorageProfile, String)> {
    let (storage, volume) = (call.text("storage"), call.text("volume"));
    let volid =
        if volume.contains(':') { volume.to_owned() } else { format!("{storage}:{volume}") };
    if storage_of(&volid) != storage {
        let problem = format!("storage ID mismatch ({} != {storage})", storage_of(&volid));
        return Err(ApiError::parameter("storage", problem));
    }
    Ok((call.state().storages.enabled(call.node(), storage)?, volid))
}

/// Deletes a volume, even one that a VM uses. A missing one ends `OK`.
async fn delete(call: Call) -> Result {
    let (storage, volid) = named_volume(&call)?;
    call.require_on_storage(&storage.name, &["Datastore.Allocate"])?;
    Ok(call.fork("imgdel", storage.name.clone(), |call| async move {
        call.suffer().await?;
        sleep(call.timing().small_task).await;
        let was_there = call.state().storages.get(call.node(), &volid).is_ok();
        disks::free(&call, &volid).await?;
        if was_there && content_of(&volid) == "snippets" {
            call.simulator.remake_if_empty(call.node(), &storage);
        }
        Ok(0)
    }))
}
