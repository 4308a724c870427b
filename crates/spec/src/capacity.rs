//! What a Node that is made from a machine template will have.

use std::collections::BTreeMap;

use capve_api::{
    ProxmoxInstanceType, machine::ProxmoxMachineSpec, options::Arch,
    template::ProxmoxMachineTemplateStatus,
};
use capve_vm::DiskSize;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::{CommonSpec, OpenSize, SpecError, hardware};

/// The status of a template with `spec`. `instance_type` is the one that `spec` names, if that exists.
pub fn template_status(
    spec: &ProxmoxMachineSpec,
    instance_type: Option<&ProxmoxInstanceType>,
) -> Result<ProxmoxMachineTemplateStatus, SpecError> {
    // A guess would mislead the autoscaler.
    if OpenSize::of(spec).is_some() {
        return Ok(ProxmoxMachineTemplateStatus::default());
    }
    let spec = CommonSpec::of_sized_machine(spec, instance_type)?;
    let size = hardware::size(&spec.hardware);
    let options = &spec.options;
    let cpus = options.vcpus.filter(|count| *count > 0).map_or(size.cpus, u64::from);
    let mut counts = BTreeMap::from([("cpu".to_owned(), cpus)]);
    let devices = spec.hardware.pci_devices.iter().flatten();
    for name in devices.filter_map(|device| device.resource_name.clone()) {
        *counts.entry(name).or_default() += 1;
    }
    spec.data_disks()?;
    // The size of the image, which a relative size adds to, is not known.
    let disk = match spec.root_disk()?.size {
        DiskSize::Absolute(size) | DiskSize::Default(size) => Some(("ephemeral-storage", size)),
        DiskSize::Extra(_) => None,
    };
    let bytes = [("memory", size.memory)].into_iter().chain(disk);
    let capacity = (counts.into_iter().map(|(name, count)| (name, count.to_string())))
        .chain(bytes.map(|(name, size)| (name.to_owned(), format!("{}Mi", size.0 >> 20))));

    let mut status = ProxmoxMachineTemplateStatus::default();
    status.capacity = Some(capacity.map(|(name, amount)| (name, Quantity(amount))).collect());
    let is_windows = options.os_type.is_some_and(|system| <&str>::from(system).starts_with('w'));
    let platform = status.node_info.get_or_insert_default();
    platform.architecture =
        Some(if options.arch == Some(Arch::Aarch64) { "arm64" } else { "amd64" }.to_owned());
    platform.operating_system = Some(if is_windows { "windows" } else { "linux" }.to_owned());
    Ok(status)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::common::tests::machine_spec;

    #[test]
    fn only_plugged_cpus_and_a_known_disk_size_count() {
        let fields = json!({"hardware": {"cpu": 4, "sockets": 2, "disk": "+5G"}, "options": {"vcpus": 6, "arch": "aarch64", "osType": "win11"}});
        assert_eq!(
            json!(template_status(&machine_spec(fields), None).unwrap()),
            json!({"capacity": {"cpu": "6", "memory": "4096Mi"}, "nodeInfo": {"architecture": "arm64", "operatingSystem": "windows"}})
        );
    }
}
