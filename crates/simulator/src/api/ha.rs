//! High availability, as far as it bears on a VM that someone has enrolled (`PVE::API2::HA::Resources`).

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route, qemu};
use crate::{
    error::{Result, die},
    schema::Kind::{Pattern, Required},
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/cluster/ha/resources", list)
            .needs(|call| call.require("/", &["Sys.Audit"])),
        Route::new(Method::POST, "/cluster/ha/resources", enrol)
            .needs(|call| call.require("/", &["Sys.Console"]))
            .takes(&[("sid", Required(&Pattern(r"vm:\d{3,9}")))]),
    ]
}

async fn list(call: Call) -> Result {
    Ok(call
        .state()
        .ha
        .iter()
        .map(|vmid| json!({"sid": format!("vm:{vmid}"), "type": "vm", "state": "started"}))
        .collect())
}

/// The wanted state is `started`, so this starts a VM that is off.
async fn enrol(mut call: Call) -> Result {
    let sid = call.text("sid").to_owned();
    call.values.insert("vmid".into(), sid.replace("vm:", ""));
    let found = call.state().vms.get(&call.vmid()).map(|vm| (vm.node.clone(), vm.is_running()));
    let Some((node, is_running)) = found else {
        die!("resource '{sid}' does not exist in cluster")
    };
    if !call.state().ha.insert(call.vmid()) {
        die!("create resource failed: resource ID '{sid}' already defined");
    }
    if !is_running {
        call.values.insert("node".into(), node);
        qemu::power::start(call).await?;
    }
    Ok(Value::Null)
}
