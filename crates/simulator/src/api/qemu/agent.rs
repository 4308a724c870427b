//! Passes calls on to the guest agent (`PVE::API2::Qemu::Agent`).

use std::time::Duration;

use base64::prelude::*;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Call, Route};
use crate::{
    error::{Result, die},
    schema::{
        COUNT,
        Kind::{Required, Text},
    },
};

const READ_LIMIT: usize = 16 << 20;

const PING_TIMEOUT: Duration = Duration::from_secs(3);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Vec<Route> {
    let may_audit = |call: &Call| may(call, "VM.GuestAgent.Audit");
    let may_execute = |call: &Call| may(call, "VM.GuestAgent.Unrestricted");
    vec![
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/agent/ping", |call| {
            plain(call, "guest-ping")
        })
        .needs(may_audit),
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/agent/network-get-interfaces", |call| {
            plain(call, "guest-network-get-interfaces")
        })
        .needs(may_audit),
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/agent/get-host-name", |call| {
            plain(call, "guest-get-host-name")
        })
        .needs(may_audit),
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/agent/file-read", read_file)
            .needs(|call| may(call, "VM.GuestAgent.FileRead"))
            .takes(&[("file", Required(&Text))]),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/agent/exec", execute)
            .needs(may_execute)
            .takes(&[("command", Required(&Text))]),
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/agent/exec-status", execution_status)
            .needs(may_execute)
            .takes(&[("pid", Required(&COUNT))]),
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

/// Decodes the agent's base64, as Proxmox does.
fn decode(data: &Value) -> String {
    String::from_utf8_lossy(
        &BASE64_STANDARD.decode(data.as_str().unwrap_or_default()).unwrap_or_default(),
    )
    .into()
}

async fn read_file(call: Call) -> Result {
    let handle = ask(&call, "guest-file-open", json!({"path": call.text("file")})).await?;
    let read =
        ask(&call, "guest-file-read", json!({"handle": handle, "count": READ_LIMIT})).await?;
    ask(&call, "guest-file-close", json!({"handle": handle})).await?;
    let mut reply = json!({"content": decode(&read["buf-b64"]), "bytes-read": read["count"]});
    if read["eof"] != true {
        reply["truncated"] = json!(1);
    }
    Ok(reply)
}

async fn execute(call: Call) -> Result {
    let mut words = call.text("command").split('\0');
    ask(
        &call,
        "guest-exec",
        json!({"path": words.next(), "arg": words.collect::<Vec<_>>(), "capture-output": true}),
    )
    .await
}

async fn execution_status(call: Call) -> Result {
    let mut status =
        ask(&call, "guest-exec-status", json!({"pid": call.number::<u64>("pid")})).await?;
    for (key, value) in status.as_object_mut().into_iter().flatten() {
        match value {
            Value::Bool(flag) => *value = json!(u8::from(*flag)),
            _ if key.ends_with("-data") => *value = json!(decode(value)),
            _ => {}
        }
    }
    Ok(status)
}

/// Runs an agent command. A silent agent holds the API worker for a whole ping (`qga_check_running`).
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
