//! Starts, stops and reports on VMs.

use std::{sync::Arc, time::Duration};

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Call, Route, disks,
    launch::{self, launch},
};
use crate::{
    DiskSource, Guest, Simulator,
    api::ha::manager,
    error::{Result, die},
    model::{storage::storage_of, vm::Vm},
    schema::{COUNT, Kind::Bool},
};

const SHUTDOWN_POLL: Duration = Duration::from_millis(200);

pub fn routes() -> Vec<Route> {
    let may_switch = |call: &Call| call.require_on_vm("VM.PowerMgmt");
    vec![
        Route::new(Method::GET, "/nodes/{node}/qemu", list),
        Route::new(Method::GET, "/nodes/{node}/qemu/{vmid}/status/current", status)
            .needs(|call| call.require_on_vm("VM.Audit")),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/start", start).needs(may_switch),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/stop", stop)
            .needs(may_switch)
            .takes(&[("skiplock", Bool)]),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/shutdown", shut_down)
            .needs(may_switch)
            .takes(&[("timeout", COUNT), ("forceStop", Bool)]),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/reboot", reboot)
            .needs(may_switch)
            .takes(&[("timeout", COUNT)]),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/suspend", suspend)
            .needs(may_switch)
            .takes(&[("todisk", Bool)]),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/resume", |call| {
            hold(call, "qmresume", None)
        })
        .needs(may_switch),
    ]
}

/// A VM's status. A paused one's `status` is `running`; only `qmpstatus` tells.
fn describe(vmid: u32, vm: &Vm) -> Value {
    let mut status = json!({
        "vmid": vmid, "name": vm.name(vmid), "cpus": vm.cpus(), "maxmem": vm.memory_bytes(),
        "status": if vm.is_running() { "running" } else { "stopped" },
    });
    for (key, value) in vm.config.iter().filter(|(key, _)| ["lock", "tags"].contains(&key.as_str()))
    {
        status[key] = json!(value);
    }
    status
}

async fn list(call: Call) -> Result {
    let state = call.state();
    let visible = state.vms.iter().filter(|(vmid, vm)| {
        vm.node == call.node()
            && state.access.check(&call.caller, &format!("/vms/{vmid}"), &["VM.Audit"]).is_ok()
    });
    Ok(visible.map(|(vmid, vm)| describe(*vmid, vm)).collect())
}

async fn status(call: Call) -> Result {
    let managed = u8::from(call.state().ha.manages(call.vmid()));
    call.with_vm(|vm| {
        let mut status = describe(call.vmid(), vm);
        (status["qmpstatus"], status["ha"]) = (json!(vm.run_state()), json!({"managed": managed}));
        Ok(status)
    })
}

pub async fn start(call: Call) -> Result {
    let vmid = call.vmid();
    if !call.state().ha.manages(vmid) {
        return Ok(launch(call));
    }
    Ok(call.fork("hastart", vmid, move |call| async move {
        call.state().ha.request(vmid, "started").map(|()| 0)
    }))
}

/// Starts a VM as root, for the HA manager or a node that boots.
pub fn start_unasked(simulator: &Simulator, node: &str, vmid: u32) {
    launch(Call::by_root(simulator, node, vmid));
}

/// Files a request to stop, in a task that ends `OK`. The HA manager acts in its next round.
fn request_ha_stop(call: Call) -> Value {
    let vmid = call.vmid();
    call.fork("hastop", vmid, move |call| async move {
        call.state().ha.request(vmid, "stopped")?;
        let guest = call.with_vm(|vm| Ok(vm.running_guest()))?;
        tokio::spawn(async move {
            sleep(manager::ROUND).await;
            if let Some(guest) = guest {
                let _ = power_off(&call, guest).await;
            }
        });
        Ok(0)
    })
}

async fn stop(call: Call) -> Result {
    let vmid = call.vmid();
    call.skips_lock()?;
    if call.state().ha.manages(vmid) {
        return Ok(request_ha_stop(call));
    }
    Ok(call.fork("qmstop", vmid, |call| async move {
        let _lock = call.lock_vm().await?;
        if let Some(guest) = call.with_vm(|vm| Ok(vm.running_guest()))? {
            power_off(&call, guest).await?;
        }
        Ok(0)
    }))
}

/// Shuts a VM down under its file lock, so that a stop meanwhile times out (`_do_vm_stop`).
async fn shut_down(call: Call) -> Result {
    let (vmid, forced) = (call.vmid(), call.flag("forceStop"));
    let paused = call.with_vm(|vm| Ok(vm.run_state() == "paused")).unwrap_or(false);
    if paused && !forced {
        die!("VM is paused - cannot shutdown");
    }
    if call.state().ha.manages(vmid) {
        return Ok(request_ha_stop(call));
    }
    Ok(call.fork("qmshutdown", vmid, move |call| async move {
        call.check_vm_is_here()?;
        let _lock = call.lock_vm().await?;
        let patience = if paused { 0 } else { call.number("timeout").unwrap_or(60) };
        ask_to_shut_down(&call, patience, forced).await.map(|()| 0)
    }))
}

/// Gives the guest `patience` seconds to shut down. The caller holds the VM's file lock.
async fn ask_to_shut_down(call: &Call, patience: u64, forced: bool) -> Result<()> {
    let (guest, held) = call.with_vm(|vm| Ok((vm.running_guest(), vm.held.is_some())))?;
    let (Some(guest), asked) = (guest, Instant::now()) else { return Ok(()) };
    if !held {
        sleep(call.timing().shutdown.min(Duration::from_secs(patience))).await;
        guest.press_power_button().await;
    }
    while guest.is_running() && asked.elapsed().as_secs() < patience {
        sleep(SHUTDOWN_POLL).await;
    }
    if guest.is_running() && !forced {
        die!("VM quit/powerdown failed - got timeout");
    }
    power_off(call, guest).await
}

/// Ends the VM's process, which puts its pending changes in force (`vm_stop_cleanup`).
async fn power_off(call: &Call, guest: Arc<dyn Guest>) -> Result<()> {
    guest.kill().await;
    call.state().apply_pending(call.node(), call.vmid())
}

async fn reboot(call: Call) -> Result {
    let vmid = call.vmid();
    if !call.with_vm(|vm| Ok(vm.is_running()))? {
        die!("VM {vmid} not running");
    }
    Ok(call.fork("qmreboot", vmid, move |call| async move {
        let _lock = call.lock_vm().await?;
        ask_to_shut_down(&call, call.number("timeout").unwrap_or(60), false).await?;
        launch::start(&call).await
    }))
}

/// Pauses a VM, or with `todisk` leaves it off and locked, with its memory in a volume.
async fn suspend(call: Call) -> Result {
    if !call.flag("todisk") {
        return hold(call, "qmpause", Some("paused")).await;
    }
    let vmid = call.vmid();
    let Some(guest) = call.with_vm(|vm| Ok(vm.running_guest()))? else {
        die!("VM {vmid} not running")
    };
    Ok(call.fork("qmsuspend", vmid, move |call| async move {
        let _lock = call.lock_vm().await?;
        let (drives, size) = call.with_vm(|vm| Ok((vm.drives(), vm.memory_bytes())))?;
        let disk =
            drives.iter().filter(|(_, drive)| !drive.is_cdrom()).find_map(|(_, it)| it.volid());
        let storage =
            call.state().storages.enabled(call.node(), disk.map_or("local", storage_of))?;
        let name = match storage.kind.holds_files() {
            true => format!("{vmid}/vm-{vmid}-state-suspend.raw"),
            false => format!("vm-{vmid}-state-suspend"),
        };
        let (volid, id, size) =
            call.state().storages.allocate_named(call.node(), &storage, vmid, size, &name);
        disks::fill(&call, &volid, id, DiskSource::Blank, size).await?;
        guest.kill().await;
        call.with_vm(|vm| {
            vm.config.extend([("lock".into(), "suspended".into()), ("vmstate".into(), volid)]);
            Ok(0)
        })
    }))
}

async fn hold(call: Call, kind: &'static str, held: Option<&'static str>) -> Result {
    let vmid = call.vmid();
    if !call.with_vm(|vm| Ok(vm.is_running()))? {
        die!("VM {vmid} not running");
    }
    Ok(call.fork(kind, vmid, move |call| async move {
        let _lock = call.lock_vm().await?;
        call.state().vm(call.node(), vmid)?.held = held;
        Ok(0)
    }))
}
