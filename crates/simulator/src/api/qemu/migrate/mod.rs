//! Moves a VM to another node (`migrate_vm` in `API2/Qemu.pm`).
//!
//! Little is checked before the reply. Most refusals are only in the task's log.

mod copies;
mod devices;
mod preconditions;
mod task;
mod volumes;

use http::Method;

use super::{Call, Route};
use crate::{
    api::ha,
    error::{ApiError, Result, die},
    model::{
        property::split_list,
        storage::{Storages, content_of, storage_of},
        vm::family,
    },
    schema::{
        COUNT,
        Kind::{self, Bool, Format, Required, Text},
        UNKNOWN,
    },
};

const PATH: &str = "/nodes/{node}/qemu/{vmid}/migrate";
const STORAGE_MAP: Kind = Format(
    r"(?i)1|([a-z][a-z0-9_.-]+(:[a-z][a-z0-9_.-]+)?(,|$))+",
    "storage ID contains illegal characters",
);

pub fn routes() -> Vec<Route> {
    let may_migrate = |call: &Call| call.require_on_vm("VM.Migrate");
    vec![
        Route::new(Method::GET, PATH, preconditions::read)
            .needs(may_migrate)
            .takes(&[("target", Text)]),
        Route::new(Method::POST, PATH, migrate).needs(may_migrate).takes(&[
            ("target", Required(&Text)),
            ("online", Bool),
            ("with-local-disks", Bool),
            ("targetstorage", STORAGE_MAP),
            ("force", Bool),
            ("bwlimit", COUNT),
            ("with-conntrack-state", Bool),
        ]),
    ]
}

async fn migrate(call: Call) -> Result {
    if !call.state().ha.manages(call.vmid()) {
        return start(call);
    }
    check(&call)?;
    Ok(ha::migration::request(call))
}

/// Starts the migration itself, and returns its task's UPID.
pub fn start(call: Call) -> Result {
    check(&call)?;
    let vmid = call.vmid();
    Ok(call.fork("qmigrate", vmid, task::run))
}

/// Makes the checks that come before the reply. That the target is up is not among them.
fn check(call: &Call) -> Result<()> {
    let target = call.text("target");
    if call.is_v8() && call.get("with-conntrack-state").is_some() {
        return Err(ApiError::parameter("with-conntrack-state", UNKNOWN));
    }
    if target == call.node() {
        return Err(ApiError::parameter("target", "target is local node."));
    }
    call.state().check_quorum()?;
    call.state().node(target)?;
    if call.flag("force") && !call.is_root() {
        return Err(ApiError::parameter("force", "Only root may use this option."));
    }
    call.with_vm(|vm| vm.check_lock())?;
    is_live(call)?;
    match call.get("targetstorage") {
        None | Some("1") => check_same_storages(call),
        Some(map) => check_storage_map(call, map),
    }
}

/// Whether the VM runs, which the call must have allowed for.
fn is_live(call: &Call) -> Result<bool> {
    let is_running = call.with_vm(|vm| Ok(vm.is_running()))?;
    if is_running && !call.flag("online") {
        die!("can't migrate running VM without --online");
    }
    Ok(is_running)
}

/// Checks that both nodes have the storage of each drive, which takes no privilege
/// (`check_storage_availability` in `QemuServer.pm`).
fn check_same_storages(call: &Call) -> Result<()> {
    let drives = call.with_vm(|vm| Ok(vm.drives()))?;
    let attached = drives.iter().filter(|(key, _)| family(key) != "unused");
    let storages = &call.state().storages;
    for volid in attached.filter_map(|(_, drive)| drive.volid()) {
        storages.enabled(call.node(), storage_of(volid))?;
        check_takes(storages, call.text("target"), storage_of(volid), volid)?;
    }
    Ok(())
}

/// Checks that `node` has `storage`, and that it allows the content type of `volid`.
fn check_takes(storages: &Storages, node: &str, storage: &str, volid: &str) -> Result<()> {
    let content = content_of(volid);
    if !storages.enabled(node, storage)?.allows(content) {
        die!("{volid}: content type '{content}' is not available on storage '{storage}'");
    }
    Ok(())
}

/// Checks that the caller may put disks on each storage that `map` leads to.
fn check_storage_map(call: &Call, map: &str) -> Result<()> {
    call.require_on_vm("VM.Config.Disk")?;
    for name in split_list(map).filter_map(|entry| entry.rsplit(':').next()) {
        let storage = call.state().storages.enabled(call.text("target"), name)?;
        call.require_on_storage(name, &["Datastore.AllocateSpace"])?;
        if !storage.allows("images") {
            die!("storage '{name}' does not support vm images");
        }
    }
    Ok(())
}

/// The storage that a local volume goes to: its entry in `targetstorage`, the default there, or
/// the one that it is on (`map_id` in `JSONSchema.pm`).
fn target_storage<'a>(call: &'a Call, volid: &'a str) -> &'a str {
    let own = storage_of(volid);
    let entries = || split_list(call.text("targetstorage")).filter(|entry| *entry != "1");
    let named = entries().find_map(|entry| entry.strip_prefix(own)?.strip_prefix(':'));
    let default = entries().find(|entry| !entry.contains(':'));
    named.or(default).unwrap_or(own)
}
