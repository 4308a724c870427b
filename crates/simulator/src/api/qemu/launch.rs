//! Starts a VM's process (`vm_start`).

use serde_json::Value;
use tokio::time::sleep;

use super::{Call, cloud_init, disks, hardware};
use crate::{
    NodeProfile,
    api::mappings,
    backend::{Launch, LaunchDrive, LaunchNic, Medium},
    error::{Result, die},
    model::{
        property,
        storage::Volume,
        vm::{Config, Drive, family, is_drive},
    },
    worker::Warnings,
};

/// Returns the UPID of the task that starts the VM.
pub fn launch(call: Call) -> Value {
    let vmid = call.vmid();
    call.fork("qmstart", vmid, move |call| async move {
        let _lock = call.lock_vm_unless_hibernated().await?;
        start(&call).await
    })
}

/// Starts the VM. The caller holds its file lock.
pub async fn start(call: &Call) -> Result<Warnings> {
    call.with_vm(|vm| match (vm.is_set("template"), vm.is_running()) {
        (true, _) => die!("you can't start a vm if it's a template"),
        (_, true) => die!("VM {} already running", call.vmid()),
        _ => Ok(()),
    })?;
    call.state().apply_pending(call.node(), call.vmid())?;
    let config = call.with_vm(|vm| Ok(vm.config.clone()))?;
    let host = call.state().node(call.node())?.profile.clone();
    check_hardware(call, &config, &host)?;
    let (drives, nics) = (drives(call, &config)?, nics(call, &config, &host)?);
    let warnings = warnings(&config);
    warnings.iter().for_each(|warning| call.print(format!("WARN: {warning}")));

    sleep(call.timing().start).await;
    let uuid = config.get("smbios1").and_then(|smbios| property::read(smbios, "").remove("uuid"));
    let launch = Launch { config, uuid, drives, nics };
    let guest = call.simulator.backend.start(launch).await;
    let guest = guest.map_err(|why| format!("start failed: {why}"))?;
    let saved_memory = call.with_vm(|vm| {
        (vm.guest, vm.held, vm.started_on) = (Some(guest), None, None);
        if vm.is_hibernated() {
            vm.config.remove("lock");
        }
        Ok(vm.config.remove("vmstate"))
    })?;
    disks::free_all(call, saved_memory.as_slice()).await;
    Ok(warnings.len() as Warnings)
}

/// Checks that the call's node can run a VM with `config` that migrates to it.
pub fn check_incoming(call: &Call, config: &Config) -> Result<()> {
    let host = call.state().node(call.node())?.profile.clone();
    check_hardware(call, config, &host)?;
    nics(call, config, &host).map(drop)
}

/// Fails a start, with QEMU's own complaint only in the task's log.
fn qemu_fails<T>(call: &Call, complaint: String) -> Result<T> {
    match call.get("migratedfrom") {
        Some(_) => call.log(&format!("[{}] {complaint}", call.node())),
        None => call.print(complaint),
    }
    die!("start failed: QEMU exited with code 1")
}

fn check_hardware(call: &Call, config: &Config, host: &NodeProfile) -> Result<()> {
    hardware::check_runnable(call, config, host.is_arm)?;
    if config.get("kvm").is_none_or(|on| on == "1") {
        check_kvm(call, config)?;
    }
    let count = |key: &str| config.get(key).and_then(|count| count.parse::<u64>().ok());
    let most = count("cores").unwrap_or(1).saturating_mul(count("sockets").unwrap_or(1));
    if most > host.cores {
        die!("MAX {} vcpus allowed per VM on this node", host.cores);
    }
    mappings::check_free(&call.state(), call.node(), config)?;
    let has_numa = count("numa") == Some(1);
    if config.contains_key("hugepages") && !has_numa {
        die!("numa needs to be enabled to use hugepages");
    }
    if config.get("hotplug").is_some_and(|list| list.contains("memory")) && !has_numa {
        die!("NUMA needs to be enabled for memory hotplug");
    }
    if count("vcpus") > Some(most) {
        return qemu_fails(
            call,
            "kvm: Invalid CPU topology: maxcpus must be equal to or greater than smp".into(),
        );
    }
    Ok(())
}

/// Checks that the node has KVM (`config_to_command`), and the flags of the VM's CPU type, which
/// Proxmox has QEMU `enforce` (`get_cpu_options`).
fn check_kvm(call: &Call, config: &Config) -> Result<()> {
    let (has_kvm, cpu) = call.state().node(call.node()).map(|it| (it.has_kvm, it.cpu.clone()))?;
    if !has_kvm {
        let advice = "Either disable in VM configuration or enable in BIOS.";
        die!("KVM virtualisation configured, but not available. {advice}");
    }
    let name = config.get("cpu").and_then(|cpu| hardware::cpu_type(cpu)).unwrap_or_default();
    if !cpu.supports(&name) {
        return qemu_fails(call, "kvm: Host doesn't support requested features".into());
    }
    Ok(())
}

fn drives(call: &Call, config: &Config) -> Result<Vec<LaunchDrive>> {
    let (state, mut drives) = (call.state(), Vec::new());
    for (key, text) in config.iter().filter(|(key, _)| is_drive(key) && family(key) != "unused") {
        let drive = Drive::read(text);
        // No guest gets at a real device of the machine that the simulator runs on.
        if drive.host_path().is_some() {
            continue;
        }
        let volume = drive.volid().map(|volid| state.storages.get(call.node(), volid));
        let medium = match volume.transpose()? {
            Some(_) if drive.is_cloud_init() => {
                Medium::Cdrom(Some(cloud_init::generate(&state.storages, call.node(), config)?))
            }
            Some(Volume::Disk { id, .. }) => Medium::Disk(id, state.disks.contents(id)),
            Some(Volume::File(bytes)) => Medium::Cdrom(Some(bytes)),
            Some(Volume::Backup(_)) | None => Medium::Cdrom(None),
        };
        drives.push(LaunchDrive { key: key.clone(), medium });
    }
    Ok(drives)
}

fn nics(call: &Call, config: &Config, host: &NodeProfile) -> Result<Vec<LaunchNic>> {
    let mut nics = Vec::new();
    for (key, text) in config.iter().filter(|(key, _)| family(key) == "net") {
        let mut nic = property::read(text, "model");
        let mut take = |name| nic.remove(name).unwrap_or_default();
        let (model, mac, mtu, bridge) =
            (take("model"), take("macaddr"), take("mtu"), take("bridge"));
        let exists = host.bridges.contains(&bridge) || call.state().vnets.contains_key(&bridge);
        if !bridge.is_empty() && !exists {
            let complaint = format!("bridge '{bridge}' does not exist");
            return if call.is_v8() { qemu_fails(call, complaint) } else { Err(complaint.into()) };
        }
        if model == "virtio" && mtu.parse().is_ok_and(|mtu: u32| mtu > host.mtu) {
            let advice = " - adjust the MTU for the network device in the VM configuration, while ensuring that the bridge is configured as desired.";
            die!("netdev {key}: MTU '{mtu}' is bigger than the bridge MTU '{}'{advice}", host.mtu);
        }
        let bridge = Some(bridge).filter(|bridge| !bridge.is_empty());
        nics.push(LaunchNic { model, mac: mac.to_lowercase(), bridge });
    }
    Ok(nics)
}

fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    if config.get("bios").is_some_and(|bios| bios == "ovmf") && !config.contains_key("efidisk0") {
        warnings.push("no efidisk configured! Using temporary efivars disk.".to_owned());
    }
    for (key, nic) in config.iter().filter(|(key, _)| family(key) == "net") {
        if nic.contains(",mtu=") && !nic.starts_with("virtio") {
            warnings.push(format!("netdev {key}: ignoring MTU, not using VirtIO"));
        }
    }
    warnings
}
