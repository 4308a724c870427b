//! `PVE::API2::HA::Resources`.

use http::Method;
use serde_json::{Value, json};

use super::{COMMENT, Call, ID, Route, manager, may_read, may_write, section};
use crate::{
    error::{ApiError, Result, die},
    schema::{
        Kind::{Bool, OneOf, Pattern, Required},
        UNKNOWN,
    },
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/cluster/ha/resources", list).needs(may_read),
        Route::new(Method::POST, "/cluster/ha/resources", create).needs(may_write).takes(&[
            ("sid", Required(&Pattern(r"vm:\d{3,9}"))),
            ("state", OneOf(&["started", "stopped", "disabled", "ignored"])),
            ("group", ID),
            ("failback", Bool),
            ("auto-rebalance", Bool),
            ("comment", COMMENT),
        ]),
        Route::new(Method::DELETE, "/cluster/ha/resources/{sid}", delete).needs(may_write),
    ]
}

async fn list(call: Call) -> Result {
    let ha = &call.state().ha;
    let mut list = ha.resources.list("sid");
    for resource in list.as_array_mut().into_iter().flatten() {
        if let Some(group) = resource["group"].as_str().filter(|it| !ha.groups.0.contains_key(*it))
        {
            resource["errors"] = json!({"group": format!("group '{group}' does not exist")});
        }
    }
    Ok(list)
}

/// Adds a resource, which by default starts its VM. That its group exists is not checked.
async fn create(call: Call) -> Result {
    let sid = call.text("sid").to_owned();
    let vmid = sid.replace("vm:", "").parse().unwrap_or_default();
    if call.get("group").is_some() && !call.is_v8() {
        die!("invalid parameter 'group': ha groups have been migrated to rules");
    }
    if let Some(name) =
        ["failback", "auto-rebalance"].iter().find(|it| call.is_v8() && call.get(it).is_some())
    {
        return Err(ApiError::parameter(name, UNKNOWN));
    }
    let mut resource = section(&call, "sid");
    resource.insert("type".into(), "vm".into());
    {
        let mut state = call.state();
        state.check_quorum()?;
        if !state.vms.contains_key(&vmid) {
            die!("resource '{sid}' does not exist in cluster");
        }
        if state.ha.resources.0.contains_key(&sid) {
            die!("create resource failed: resource ID '{sid}' already defined");
        }
        state.ha.resources.0.insert(sid, resource);
    }
    manager::keep_running(&call.simulator, vmid);
    Ok(Value::Null)
}

async fn delete(call: Call) -> Result {
    let (sid, mut state) = (call.text("sid"), call.state());
    state.check_quorum()?;
    if !state.ha.remove(sid) {
        die!("cannot delete service '{sid}', not HA managed!");
    }
    Ok(Value::Null)
}
