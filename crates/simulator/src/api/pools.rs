//! Resource pools, as far as VMs can be made in them (`PVE::API2::Pool`). Grants on a pool do not
//! reach its members here.

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{
    error::{ApiError, Result, die},
    schema::Kind::{Pattern, Required},
};

pub const POOL_ID: crate::schema::Kind = Pattern(r"[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}");

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/pools", create).takes(&[("poolid", Required(&POOL_ID))]),
        Route::new(Method::GET, "/pools", read).takes(&[("poolid", Required(&POOL_ID))]),
    ]
}

/// Checks that the pool that the call names, if any, exists (`check_pool_exist`).
pub fn check_exists(call: &Call) -> Result<()> {
    match call.get("pool").filter(|pool| !call.state().pools.contains_key(*pool)) {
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
    let pools = &mut call.state().pools;
    if pools.contains_key(name) {
        die!("create pool failed: pool '{name}' already exists");
    }
    pools.insert(name.to_owned(), Default::default());
    Ok(Value::Null)
}

/// Reads pools. Proxmox's `index` checks for `Pool.Audit` here, and ignores the result.
async fn read(call: Call) -> Result {
    let name = call.text("poolid");
    let Some(members) = call.state().pools.get(name).cloned() else {
        die!("pool '{name}' does not exist");
    };
    let members: Vec<_> =
        members.iter().map(|vmid| json!({"type": "qemu", "vmid": vmid})).collect();
    Ok(json!([{"poolid": name, "members": members}]))
}
