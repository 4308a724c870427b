//! Starts, stops and reports on VMs.

use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Call, Route, cloud_init};
use crate::{
    Simulator,
    api::{ha::manager, mappings},
    backend::{Launch, LaunchDrive, LaunchNic, Medium},
    error::{Result, die},
    model::{
        access::ROOT,
        property,
        storage::Volume,
        vm::{Vm, family},
    },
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
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/suspend", |call| {
            hold(call, "qmpause", Some("paused"))
        })
        .needs(may_switch),
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/status/resume", |call| {
            hold(call, "qmresume", None)
        })
        .needs(may_switch),
    ]
}

/// A paused VM's `status` is `running`; only `qmpstatus` tells.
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

/// As the HA manager does, and a node that boots.
pub fn start_unasked(simulator: &Simulator, node: &str, vmid: u32) {
    let values =
        [("node".to_owned(), node.to_owned()), ("vmid".to_owned(), vmid.to_string())].into();
    launch(Call {
        simulator: simulator.clone(),
        caller: ROOT.to_owned(),
        values,
        file: None,
        effect: None,
        task: None,
    });
}

fn launch(call: Call) -> Value {
    let vmid = call.vmid();
    call.fork("qmstart", vmid, move |call| async move {
        let _lock = call.lock_vm().await?;
        let launch = prepare_launch(&call)?;
        // Without an EFI disk, UEFI settings do not last; Proxmox warns of that.
        let warns = launch.config.get("bios").is_some_and(|bios| bios == "ovmf")
            && !launch.config.contains_key("efidisk0");
        sleep(call.timing().start).await;
        let guest = call
            .simulator
            .backend
            .start(launch)
            .await
            .map_err(|why| format!("start failed: {why}"))?;
        call.with_vm(|vm| {
            (vm.guest, vm.held) = (Some(guest), None);
            Ok(u32::from(warns))
        })
    })
}

fn prepare_launch(call: &Call) -> Result<Launch> {
    let mut state = call.state();
    let host = state.node(call.node())?.profile.clone();
    let vm = state.vm(call.node(), call.vmid())?;
    if vm.is_set("template") {
        die!("you can't start a vm if it's a template");
    }
    if vm.is_running() {
        die!("VM {} already running", call.vmid());
    }
    let before = vm.drives();
    vm.config = vm.next_config();
    vm.pending.clear();
    // A disk that could not be unplugged is detached now (`vmconfig_apply_pending`).
    let own = state.storages.disks_of(call.node(), call.vmid());
    let vm = state.vm(call.node(), call.vmid())?;
    for (_, drive) in before.iter().filter(|(_, drive)| !drive.is_cdrom()) {
        if let Some(volid) = own.iter().find(|volid| drive.volid() == Some(volid)) {
            vm.add_unused(volid);
        }
    }
    if vm.cpus() > host.cores {
        die!("MAX {} vcpus allowed per VM on this node", host.cores);
    }

    let (config, attached) = (vm.config.clone(), vm.drives());
    mappings::check_free(&state, call.node(), &config)?;
    if config.contains_key("hugepages") && config.get("numa").is_none_or(|on| on != "1") {
        die!("numa needs to be enabled to use hugepages");
    }
    let mut drives = Vec::new();
    for (key, drive) in attached.into_iter().filter(|(key, _)| family(key) != "unused") {
        // No guest gets at a real device of the machine that the simulator runs on.
        if drive.host_path().is_some() {
            continue;
        }
        let medium =
            match drive.volid().map(|volid| state.storages.get(call.node(), volid)).transpose()? {
                Some(_) if drive.is_cloud_init() => Medium::Cdrom(Some(cloud_init::generate(
                    &state.storages,
                    call.node(),
                    &config,
                )?)),
                Some(Volume::Disk { id, .. }) => Medium::Disk(id, state.disks.contents(id)),
                Some(Volume::File(bytes)) => Medium::Cdrom(Some(bytes)),
                Some(Volume::Backup(_)) | None => Medium::Cdrom(None),
            };
        drives.push(LaunchDrive { key, medium });
    }
    let mut nics = Vec::new();
    for (_, text) in config.iter().filter(|(key, _)| family(key) == "net") {
        let mut nic = property::read(text, "model");
        let bridge = nic.remove("bridge");
        let exists = |bridge| host.bridges.contains(bridge) || state.vnets.contains_key(bridge);
        if !bridge.as_ref().is_none_or(exists) {
            // Proxmox's network script names the bridge in the task's log only.
            die!("start failed: QEMU exited with code 1");
        }
        let (model, mac) =
            (nic.remove("model").unwrap_or_default(), nic.remove("macaddr").unwrap_or_default());
        nics.push(LaunchNic { model, mac: mac.to_lowercase(), bridge });
    }
    let uuid = config.get("smbios1").and_then(|smbios| property::read(smbios, "").remove("uuid"));
    Ok(Launch { config, uuid, drives, nics })
}

/// The task only files a request, and ends `OK`. The HA manager acts on it in its next round.
fn request_ha_stop(call: Call) -> Value {
    let vmid = call.vmid();
    call.fork("hastop", vmid, move |call| async move {
        call.state().ha.request(vmid, "stopped")?;
        let guest = call.with_vm(|vm| Ok(vm.running_guest()))?;
        tokio::spawn(async move {
            sleep(manager::ROUND).await;
            if let Some(guest) = guest {
                guest.kill().await;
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
            guest.kill().await;
        }
        Ok(0)
    }))
}

/// Holds the VM's file lock throughout, so that a stop meanwhile times out (`_do_vm_stop`).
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
        let _lock = call.lock_vm().await?;
        let (guest, held) = call.with_vm(|vm| Ok((vm.running_guest(), vm.held.is_some())))?;
        let Some(guest) = guest else { return Ok(0) };
        let (asked, patience) =
            (Instant::now(), if paused { 0 } else { call.number("timeout").unwrap_or(60) });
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
        guest.kill().await;
        Ok(0)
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
