//! What Proxmox knows of CPU and machine types (`QemuServer::CPUConfig`, `QemuServer::Machine`).

use super::Call;
use crate::{
    error::{ApiError, Result, die},
    model::{property, vm::Config},
    schema,
};

/// The built-in CPU types of x86 hosts, by family.
const X86_CPUS: &str = "host|max|kvm(32|64)|qemu(32|64)|x86-64-v(2|2-AES|3|4)|486|pentium[23]?|athlon|phenom|coreduo|core2duo|\
    (Conroe|Penryn|Nehalem|Westmere|SandyBridge|IvyBridge|Haswell|Broadwell|Skylake|Cascadelake|Cooperlake|Icelake|\
    SapphireRapids|GraniteRapids|SierraForest|ClearwaterForest|KnightsMill|EPYC|Opteron_G[1-5])(-[A-Za-z0-9]+)*";
const ARM_CPUS: &str = "host|max|a64fx|cortex-a[0-9]+|neoverse-[nv][0-9]";
/// The newest machine version of the QEMU that both releases have.
const MACHINE_VERSION: (u32, u32) = (10, 0);

pub fn qemu_version(call: &Call) -> &'static str {
    if call.is_v8() { "10.0.2" } else { "10.0.13" }
}

pub fn cpu_type(cpu: &str) -> Option<String> {
    property::read(cpu, "cputype").remove("cputype")
}

/// Refuses a value of `cpu` whose type does not exist.
pub fn check_cpu_type(call: &Call, cpu: &str) -> Result<()> {
    let Some(name) = cpu_type(cpu) else { return Ok(()) };
    let problem = match name.strip_prefix("custom-") {
        Some(custom) if call.state().cpu_models.contains(custom) => return Ok(()),
        Some(custom) => format!("Custom cputype '{custom}' not found"),
        None if schema::matches(X86_CPUS, &name) || schema::matches(ARM_CPUS, &name) => {
            return Ok(());
        }
        None => format!("Built-in cputype '{name}' is not defined (missing 'custom-' prefix?)"),
    };
    Err(ApiError::parameter("cpu", format!("invalid format - {problem}\n")))
}

/// Whether the caller may use the host's resource that `value` names, if it names one.
pub fn check_access(call: &Call, key: &str, value: &str) -> Result<()> {
    if key == "rng0" && value.contains("/dev/hwrng") {
        return call.require("/mapping/hwrng", &["Mapping.Use"]);
    }
    let name = cpu_type(value).filter(|_| key == "cpu").unwrap_or_default();
    match name.strip_prefix("custom-") {
        Some(_) if call.is_v8() => call.require("/nodes", &["Sys.Audit"]),
        Some(custom) => call.require(&format!("/mapping/cpu/{custom}"), &["Mapping.Use"]),
        None => Ok(()),
    }
}

/// The value of `machine` that a Windows guest gets in place of one with no version, if it needs one.
pub fn pinned_machine(call: &Call, machine: Option<&str>, system: &str) -> Option<String> {
    let family = match machine {
        _ if !system.starts_with('w') => return None,
        None | Some("pc") => "i440fx",
        Some("q35") => "q35",
        Some(_) => return None,
    };
    let (major, minor) = MACHINE_VERSION;
    Some(format!("pc-{family}-{major}.{minor}{}", if call.is_v8() { "" } else { "+pve1" }))
}

/// Refuses a start with a machine or CPU type that the node cannot run.
pub fn check_runnable(call: &Call, config: &Config, is_arm_host: bool) -> Result<()> {
    let machine = config.get("machine").map_or("", String::as_str);
    let version =
        machine.split('+').next().and_then(|name| name.rsplit('-').next()?.split_once('.'));
    let version =
        version.and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
    if version > Some(MACHINE_VERSION) {
        let revision = if machine.contains('+') { "" } else { "+pve0" };
        die!(
            "Installed QEMU version '{}' is too old to run machine type '{machine}{revision}', please upgrade node '{}'",
            qemu_version(call),
            call.node()
        );
    }
    let is_arm = config.get("arch").map_or(is_arm_host, |arch| arch == "aarch64");
    let (arch, known) = if is_arm { ("aarch64", ARM_CPUS) } else { ("x86_64", X86_CPUS) };
    match config.get("cpu").and_then(|cpu| cpu_type(cpu)) {
        Some(name) if !name.starts_with("custom-") && !schema::matches(known, &name) => {
            die!("CPU model '{name}' does not exist for configured vCPU architecture '{arch}'")
        }
        _ => Ok(()),
    }
}
