//! Moves a VM to another node (`migrate_vm`, `PVE::QemuMigrate`).

use http::Method;
use tokio::time::sleep;

use super::{Call, Route, disks};
use crate::{
    error::{ApiError, Result, die},
    schema::Kind::{Bool, Required, Text},
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/nodes/{node}/qemu/{vmid}/migrate", migrate)
            .needs(|call| call.require_on_vm("VM.Migrate"))
            .takes(&[("target", Required(&Text)), ("online", Bool), ("with-local-disks", Bool)]),
    ]
}

async fn migrate(call: Call) -> Result {
    let (vmid, target) = (call.vmid(), call.text("target").to_owned());
    if target == call.node() {
        return Err(ApiError::parameter("target", "target is local node."));
    }
    call.state().check_quorum()?;
    let reachable = call.state().node(&target)?.online;
    let running = call.with_vm(|vm| vm.check_lock().map(|()| vm.is_running()))?;
    if running && !call.flag("online") {
        die!("can't migrate running VM without --online");
    }

    Ok(call.fork("qmigrate", vmid, move |call| async move {
        let lock = call.lock_vm().await?;
        let mut local = call.with_vm(|vm| Ok(vm.drives()))?;
        let uses_host_device = local.iter().any(|(_, drive)| drive.host_path().is_some());
        local.retain(|(_, drive)| {
            drive.volid().is_some_and(|volid| !call.state().storages.is_shared(volid))
        });
        let needs_consent = running && !local.is_empty() && !call.flag("with-local-disks");
        // An ISO, a linked clone and another VM's disk cannot be copied. That goes to the task's log only.
        let is_tied = |volid: &str| {
            volid.contains("base-") && volid.contains("/vm-") || !disks::is_owned(&call, volid)
        };
        if !reachable
            || uses_host_device
            || needs_consent
            || local.iter().any(|(_, drive)| drive.volid().is_some_and(is_tied))
        {
            die!("migration aborted");
        }
        call.with_vm(|vm| Ok(vm.config.insert("lock".into(), "migrate".into())))?;
        drop(lock);
        sleep(call.timing().migrate).await;

        let mut state = call.state();
        for volid in local.iter().filter_map(|(_, drive)| drive.volid()) {
            if let Some(volume) = state.storages.remove(call.node(), volid) {
                state.storages.put(&target, volid, volume);
            }
        }
        let vm = state.vm(call.node(), vmid)?;
        vm.config.remove("lock");
        vm.node = target;
        Ok(0)
    }))
}
