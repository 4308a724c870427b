//! The one mapping from hardware and option fields to Proxmox's config keys.

use capve_api::{
    hardware::{Hardware, NetworkDevice},
    machine::ProxmoxMachineSpec,
    options::{Arch, Options},
};
use capve_proxmox::{ByteSize, InvalidValue, Params, PropertyString};
use capve_scheduler::Resources;

use crate::site_spec::given;

const CORES: u32 = 2;
const MEMORY_MIB: u32 = 4096;
/// The API's default, `kvm64`, lacks instructions that current distributions and images need.
const CPU_TYPE: &str = "x86-64-v2-AES";

/// For the few keys where Proxmox has no 0, and CAPPX's 0 means "not set".
fn nonzero(number: Option<u32>) -> Option<u32> {
    number.filter(|number| *number != 0)
}

/// A Proxmox list; an empty one leaves its key out.
fn list<T: ToString>(items: &Option<Vec<T>>) -> Option<String> {
    let items: Vec<_> = items.iter().flatten().map(T::to_string).collect();
    (!items.is_empty()).then(|| items.join(";"))
}

pub fn size(spec: &ProxmoxMachineSpec) -> Resources {
    let hardware = spec.hardware.clone().unwrap_or_default();
    Resources {
        cpus: u64::from(hardware.cpu.unwrap_or(CORES)) * u64::from(hardware.sockets.unwrap_or(1)),
        memory: ByteSize::mib(hardware.memory.unwrap_or(MEMORY_MIB)),
    }
}

pub fn settings(hardware: &Hardware, options: &Options) -> Result<Params, InvalidValue> {
    let cpu_type =
        given(&hardware.cpu_type).or((options.arch != Some(Arch::Aarch64)).then_some(CPU_TYPE));
    let cpu = cpu_type.map(|model| PropertyString::new().with("cputype", model)).transpose()?;
    let huge_pages =
        options.huge_pages.map(|size| if size == 0 { "any".to_owned() } else { size.to_string() });
    Ok(Params::new()
        .with("cores", hardware.cpu.unwrap_or(CORES))
        .with("sockets", hardware.sockets)
        .with("cpu", cpu)
        .with("cpulimit", hardware.cpu_limit)
        .with("memory", hardware.memory.unwrap_or(MEMORY_MIB))
        .with("bios", hardware.bios.map(<&str>::from))
        .with("acpi", options.acpi)
        .with("arch", options.arch.map(<&str>::from))
        .with("balloon", options.balloon)
        .with("hugepages", huge_pages)
        .with("keephugepages", options.keep_huge_pages)
        .with("kvm", options.kvm)
        .with("localtime", options.local_time)
        .with("numa", options.numa)
        .with("onboot", options.on_boot.unwrap_or(true))
        .with("ostype", options.os_type.map_or("l26", <&str>::from))
        .with("protection", options.protection)
        .with("reboot", options.reboot)
        .with("shares", options.shares)
        .with("tablet", options.tablet)
        .with("tags", list(&options.tags))
        .with("tdf", options.time_drift_fix)
        .with("vcpus", nonzero(options.vcpus))
        .with("vmgenid", given(&options.vm_generation_id))
        .with("agent", true)
        .with("scsihw", "virtio-scsi-single")
        // Cloud images log to the serial port, and some do not boot without one.
        .with("serial0", "socket")
        .with("vga", "serial0"))
}

pub fn nic(device: &NetworkDevice) -> Result<PropertyString, InvalidValue> {
    PropertyString::new()
        .with("model", device.model.map_or("virtio", <&str>::from))?
        .with("bridge", given(&device.bridge).unwrap_or("vmbr0"))?
        .with("firewall", device.firewall.unwrap_or(true))?
        .with("link_down", device.link_down)?
        .with("mtu", nonzero(device.mtu))?
        .with("queues", device.queues)?
        .with("rate", given(&device.rate).map(|rate| rate.trim_end_matches('.')))?
        .with("tag", nonzero(device.tag))?
        .with("trunks", list(&device.trunks))
}
