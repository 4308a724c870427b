//! Resource pools of VMs (`PVE::API2::Pool`). They hold no storages here.

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{
    error::{ApiError, Result, die},
    schema::Kind::{Bool, Pattern, Required},
};

pub const POOL_ID: crate::schema::Kind = Pattern(r"[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}");

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/pools", create).takes(&[("poolid", Required(&POOL_ID))]),
        Route::new(Method::GET, "/pools", read).takes(&[("poolid", Required(&POOL_ID))]),
        Route::new(Method::PUT, "/pools", update).takes(&[
            ("poolid", Required(&POOL_ID)),
            ("vms", Pattern(r"\d+(,\d+)*")),
            ("delete", Bool),
        ]),
    ]
}

/// Passes if the caller has one of `privileges` on the pool that the call names, or else on `vmid`
/// (`check_vm_perm`). Only a call that makes a VM names a pool.
pub fn require_for_new_vm(call: &Call, vmid: u32, privileges: &[&str]) -> Result<()> {
    match call.get("pool") {
        Some(pool) if call.require(&format!("/pool/{pool}"), privileges).is_ok() => Ok(()),
        _ => call.require(&format!("/vms/{vmid}"), privileges),
    }
}

/// The refusal of a check that has alternatives, which names no privilege.
pub fn denial() -> ApiError {
    ApiError::new(403, "Permission check failed")
}

/// Adds a VM that has just been made to the pool that the call names, if any.
pub fn join(call: &Call, vmid: u32) {
    if let Some(members) = call.state().access.pools.get_mut(call.text("pool")) {
        members.insert(vmid);
    }
}

/// Checks that the pool that the call names, if any, exists (`check_pool_exist`).
pub fn check_exists(call: &Call) -> Result<()> {
    match call.get("pool").filter(|pool| !call.state().access.pools.contains_key(*pool)) {
        Some(pool) => Err(ApiError::new(
            403,
            format!("Permission check failed (pool '{pool}' does not exist)"),
        )),
        None => Ok(()),
    }
}

async fn create(call: Call) -> Result {
    let name = call.text("poolid");
    call.require(&format!("/pool/{name}"), &["Pool.Allocate"])?;
    let pools = &mut call.state().access.pools;
    if pools.contains_key(name) {
        die!("create pool failed: pool '{name}' already exists");
    }
    pools.insert(name.to_owned(), Default::default());
    Ok(Value::Null)
}

/// Reads pools. Proxmox's `index` checks for `Pool.Audit` here, and ignores the result.
async fn read(call: Call) -> Result {
    let name = call.text("poolid");
    let Some(members) = call.state().access.pools.get(name).cloned() else {
        die!("pool '{name}' does not exist");
    };
    let members: Vec<_> =
        members.iter().map(|vmid| json!({"type": "qemu", "vmid": vmid})).collect();
    Ok(json!([{"poolid": name, "members": members}]))
}

async fn update(call: Call) -> Result {
    let name = call.text("poolid");
    call.require(&format!("/pool/{name}"), &["Pool.Allocate"])?;
    let Some(mut members) = call.state().access.pools.get(name).cloned() else {
        die!("update pools failed: pool '{name}' does not exist");
    };
    for vmid in call.text("vms").split(',').filter_map(|number| number.parse::<u32>().ok()) {
        call.require(&format!("/vms/{vmid}"), &["Permissions.Modify", "VM.Allocate"])?;
        if call.flag("delete") {
            if !members.remove(&vmid) {
                die!("update pools failed: VM {vmid} is not a pool member");
            }
        } else if !members.insert(vmid) {
            die!("update pools failed: VM {vmid} is already a pool member");
        } else if let Some(other) = call.state().access.pool_of(vmid) {
            die!(
                "update pools failed: VM {vmid} belongs already to pool '{other}' and 'allow-move' is not set"
            );
        }
    }
    call.state().access.pools.insert(name.to_owned(), members);
    Ok(Value::Null)
}
