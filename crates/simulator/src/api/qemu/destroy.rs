//! Destroys a VM (`destroy_vm`).

use http::Method;

use super::{Call, Route, disks};
use crate::{
    error::{Result, die},
    model::{ha::sid, vm::Vm},
    schema::Kind::Bool,
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::DELETE, "/nodes/{node}/qemu/{vmid}", destroy)
            .needs(|call| call.require_on_vm("VM.Allocate"))
            .takes(&[("purge", Bool), ("destroy-unreferenced-disks", Bool), ("skiplock", Bool)]),
    ]
}

fn check(call: &Call) -> Result<()> {
    let vmid = call.vmid();
    let is_under_ha = call.state().ha.state(&sid(vmid)).is_some();
    call.with_vm(|vm| {
        vm.check_protection(&format!("can't remove VM {vmid}"))?;
        if is_under_ha && !call.flag("purge") {
            die!("unable to remove VM {vmid} - used in HA resources and purge parameter not set.");
        }
        if vm.is_running() {
            die!("VM {vmid} is running - destroy failed");
        }
        Ok(())
    })
}

async fn destroy(call: Call) -> Result {
    let vmid = call.vmid();
    call.skips_lock()?;
    check(&call)?;
    Ok(call.fork("qmdestroy", vmid, move |call| async move {
        let _lock = call.lock_vm_unless_hibernated().await?;
        check(&call)?;
        let doomed = doomed_volumes(&call)?;
        // A disk that cannot be freed stays behind, and the VM still goes.
        let failures = disks::free_all(&call, &doomed).await;
        call.state().vms.insert(vmid, Vm::locked(call.node(), "destroyed"));
        tokio::time::sleep(call.timing().destroy).await;
        call.state().access.forget_vm(vmid);
        call.state().ha.remove(&sid(vmid));
        call.state().vms.remove(&vmid);
        Ok(if call.is_v8() { 0 } else { failures })
    }))
}

/// The disks that the config names and that are named for this VMID. ISOs are left alone.
fn doomed_volumes(call: &Call) -> Result<Vec<String>> {
    let drives = call.with_vm(|vm| Ok(vm.drives_with_pending()))?;
    let mut doomed: Vec<_> =
        drives.iter().filter_map(|(_, drive)| drive.volid()).map(String::from).collect();
    doomed.extend(call.with_vm(|vm| Ok(vm.config.get("vmstate").cloned()))?);
    if call.flag("destroy-unreferenced-disks") {
        doomed.extend(call.state().storages.disks_of(call.node(), call.vmid()));
    }
    doomed.retain(|volid| disks::is_owned(call, volid));

    let storages = &call.state().storages;
    for base in &doomed {
        let clones = format!("{base}/");
        if storages.volumes.keys().any(|(_, volid)| volid.starts_with(&clones)) {
            die!("base volume '{base}' is still in use by linked cloned");
        }
    }
    Ok(doomed)
}
