//! The one mapping from hardware and option fields to Proxmox's config keys.

use capve_api::{
    hardware::{Bios, Hardware, PciDevice},
    options::{Arch, EXTRA_CONFIG_KEYS, Options},
};
use capve_proxmox::{ByteSize, InvalidValue, Params, PropertyString};
use capve_scheduler::{Devices, Resources};
use capve_vm::INHERITED_KEYS;

use crate::{SpecError, fields::given};

const CORES: u32 = 2;
const MEMORY_MIB: u32 = 4096;
/// The API's default, `kvm64`, lacks instructions that current distributions and images need.
const CPU_TYPE: &str = "x86-64-v2-AES";

/// `number` unless it is 0, for the few keys where Proxmox has no 0 and CAPPX's means "not set".
pub fn nonzero(number: Option<u32>) -> Option<u32> {
    number.filter(|number| *number != 0)
}

pub fn size(hardware: &Hardware) -> Resources {
    Resources {
        cpus: u64::from(hardware.cpu.unwrap_or(CORES)) * u64::from(hardware.sockets.unwrap_or(1)),
        memory: ByteSize::mib(hardware.memory.unwrap_or(MEMORY_MIB)),
    }
}

/// How many devices of each mapping the machine takes whole.
pub fn devices(hardware: &Hardware) -> Devices {
    let mut devices = Devices::new();
    for device in hardware.pci_devices.iter().flatten() {
        *devices.entry(device.mapping.clone()).or_default() += usize::from(device.mdev.is_none());
    }
    devices
}

pub fn settings(hardware: &Hardware, options: &Options) -> Result<Params, SpecError> {
    check_bounds(hardware, options)?;
    Ok(default_settings(options).and(&stated_settings(hardware, options)?))
}

/// The keys that a VM takes from its template, as these fields do not state them.
pub fn inherited_keys(
    hardware: &Hardware,
    options: &Options,
) -> Result<Vec<&'static str>, SpecError> {
    let stated = stated_settings(hardware, options)?;
    Ok(INHERITED_KEYS.into_iter().filter(|key| stated.get(key).is_none()).collect())
}

pub fn arch(options: &Options) -> capve_proxmox::Arch {
    match options.arch {
        Some(Arch::Aarch64) => capve_proxmox::Arch::Aarch64,
        _ => capve_proxmox::Arch::X86_64,
    }
}

fn default_settings(options: &Options) -> Params {
    let is_arm = options.arch == Some(Arch::Aarch64);
    Params::new()
        .with("cores", CORES)
        .with("cpu", (!is_arm).then(|| format!("cputype={CPU_TYPE}")))
        .with("memory", MEMORY_MIB)
        .with("bios", is_arm.then_some(<&str>::from(Bios::Ovmf)))
        .with("onboot", true)
        .with("ostype", "l26")
        .with("agent", true)
        .with("scsihw", "virtio-scsi-single")
        // Cloud images log to the serial port, and some do not boot without one.
        .with("serial0", "socket")
        .with("vga", "serial0")
}

pub fn stated_settings(hardware: &Hardware, options: &Options) -> Result<Params, SpecError> {
    if hardware.secure_boot == Some(true) && hardware.bios == Some(Bios::Seabios) {
        return Err(SpecError::invalid(
            "hardware.secureBoot",
            "it needs UEFI; remove hardware.bios",
        ));
    }
    let mut settings = plain_settings(hardware, options)
        .map_err(|problem| SpecError::invalid("hardware.cpuType", problem))?;
    for (index, device) in hardware.pci_devices.iter().flatten().enumerate() {
        let device = pci_device(device)
            .map_err(|problem| SpecError::invalid("hardware.pciDevices", problem))?;
        settings = settings.with(format!("hostpci{index}"), device);
    }
    for (key, value) in options.extra_config.iter().flatten() {
        let refuse = |problem: &str| {
            Err(SpecError::invalid(&format!("options.extraConfig[{key}]"), problem))
        };
        if !EXTRA_CONFIG_KEYS.contains(&key.as_str()) {
            return refuse(&format!("it takes only the keys {}", EXTRA_CONFIG_KEYS.join(", ")));
        }
        if value.is_empty() || value.contains(char::is_control) {
            return refuse("its value must be one line of text");
        }
        settings = settings.with(key.clone(), value);
    }
    Ok(settings)
}

/// What the CRD's rules cannot check of an amount with a unit, or of a machine that has an instance type.
fn check_bounds(hardware: &Hardware, options: &Options) -> Result<(), SpecError> {
    let cpus = size(hardware).cpus;
    let memory = hardware.memory.unwrap_or(MEMORY_MIB).into();
    if !(16..=1 << 30).contains(&memory) {
        return Err(SpecError::invalid("hardware.memory", "must be from 16Mi to 1024Ti"));
    }
    for (field, value, limit) in
        [("options.balloon", options.balloon, memory), ("options.vcpus", options.vcpus, cpus)]
    {
        if value.is_some_and(|value| u64::from(value) > limit) {
            return Err(SpecError::invalid(
                field,
                format_args!("must not exceed the machine's {limit}"),
            ));
        }
    }
    Ok(())
}

fn pci_device(device: &PciDevice) -> Result<PropertyString, InvalidValue> {
    PropertyString::new()
        .with("mapping", &device.mapping)?
        .with("mdev", given(&device.mdev))?
        .with("pcie", device.pcie)?
        .with("rombar", device.rom_bar)
}

fn plain_settings(hardware: &Hardware, options: &Options) -> Result<Params, InvalidValue> {
    let cpu = given(&hardware.cpu_type)
        .map(|model| PropertyString::new().with("cputype", model))
        .transpose()?;
    let bios = hardware.bios.or((hardware.secure_boot == Some(true)).then_some(Bios::Ovmf));
    let huge_pages =
        options.huge_pages.map(|size| if size == 0 { "any".to_owned() } else { size.to_string() });
    Ok(Params::new()
        .with("cores", hardware.cpu)
        .with("sockets", hardware.sockets)
        .with("cpu", cpu)
        .with("cpulimit", hardware.cpu_limit)
        .with("memory", hardware.memory)
        .with("bios", bios.map(<&str>::from))
        .with("machine", given(&hardware.machine))
        .with("affinity", given(&options.cpu_affinity))
        .with("acpi", options.acpi)
        .with("arch", options.arch.map(<&str>::from))
        .with("balloon", options.balloon)
        .with("hugepages", huge_pages)
        .with("keephugepages", options.keep_huge_pages)
        .with("kvm", options.kvm)
        .with("localtime", options.local_time)
        .with("numa", options.numa.or(options.huge_pages.map(|_| true)))
        .with("onboot", options.on_boot)
        .with("ostype", options.os_type.map(<&str>::from))
        .with("protection", options.protection)
        .with("reboot", options.reboot)
        .with("shares", options.shares)
        .with("tablet", options.tablet)
        .with("tdf", options.time_drift_fix)
        .with("vcpus", nonzero(options.vcpus))
        .with("vmgenid", given(&options.vm_generation_id)))
}
