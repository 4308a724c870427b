//! Passes calls on to the guest agent (`PVE::API2::Qemu::Agent`).

use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Call, Route};
use crate::error::{Result, die};

const PING_TIMEOUT: Duration = Duration::from_secs(3);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Vec<Route> {
    let may_audit = |call: &Call| may(call, "VM.GuestAgent.Audit");
    vec![
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/agent/ping", |call| {
            plain(call, "guest-ping")
        })
        .needs(may_audit),
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/agent/network-get-interfaces", |call| {
            plain(call, "guest-network-get-interfaces")
        })
        .needs(may_audit),
    ]
}

fn may(call: &Call, privilege: &str) -> Result<()> {
    if call.is_v8() {
        return call.require_on_vm("VM.Monitor");
    }
    call.require(&format!("/vms/{}", call.text("vmid")), &[privilege, "VM.GuestAgent.Unrestricted"])
}

async fn plain(call: Call, command: &str) -> Result {
    Ok(json!({"result": ask(&call, command, json!({})).await?}))
}

/// A silent agent keeps the node's API worker waiting for the whole ping (`qga_check_running`).
async fn ask(call: &Call, command: &str, arguments: Value) -> Result {
    let vmid = call.vmid();
    let (guest, held) = call.with_vm(|vm| {
        if !vm.config.contains_key("agent") {
            die!("No QEMU guest agent configured");
        }
        Ok((vm.running_guest().ok_or(format!("VM {vmid} is not running"))?, vm.held.is_some()))
    })?;
    let deadline = Instant::now() + PING_TIMEOUT;
    if held
        || !matches!(timeout(PING_TIMEOUT, guest.agent("guest-ping", json!({}))).await, Ok(Some(_)))
    {
        sleep_until(deadline).await;
        die!("QEMU guest agent is not running");
    }
    match timeout(COMMAND_TIMEOUT, guest.agent(command, arguments)).await {
        Ok(Some(answer)) => Ok(answer.map_err(|why| format!("Agent error: {why}"))?),
        _ => die!("VM {vmid} qga command '{command}' failed - got timeout"),
    }
}
