//! What a Node that is made from a machine template will have.

use std::collections::BTreeMap;

use capve_api::{
    ProxmoxInstanceType, machine::ProxmoxMachineSpec, options::Arch,
    template::ProxmoxMachineTemplateStatus,
};
use capve_vm::DiskSize;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::{disks::disks, hardware, instance_type::sized};
use crate::ConditionDetail;

/// `instance_type` is the one that `spec` names, if that exists.
pub fn template_status(
    spec: &ProxmoxMachineSpec,
    instance_type: Option<&ProxmoxInstanceType>,
) -> Result<ProxmoxMachineTemplateStatus, ConditionDetail> {
    let spec = sized(spec, instance_type)?;
    let (size, options) = (hardware::size(&spec), spec.options.clone().unwrap_or_default());
    let cpus = options.vcpus.filter(|count| *count > 0).map_or(size.cpus, u64::from);
    let mut counts = BTreeMap::from([("cpu".to_owned(), cpus)]);
    let devices = spec.hardware.iter().flat_map(|hardware| hardware.pci_devices.iter().flatten());
    for name in devices.filter_map(|device| device.resource_name.clone()) {
        *counts.entry(name).or_default() += 1;
    }
    // The size of the image, which a relative size adds to, is not known.
    let disk = match disks(&spec)?.size {
        DiskSize::Absolute(size) => Some(("ephemeral-storage", size)),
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
    use crate::translate::tests::spec;

    #[test]
    fn only_plugged_cpus_and_a_known_disk_size_count() {
        let fields = json!({"hardware": {"cpu": 4, "sockets": 2, "disk": "+5G"}, "options": {"vcpus": 6, "arch": "aarch64", "osType": "win11"}});
        assert_eq!(
            json!(template_status(&spec(fields), None).unwrap()),
            json!({"capacity": {"cpu": "6", "memory": "4096Mi"}, "nodeInfo": {"architecture": "arm64", "operatingSystem": "windows"}})
        );
    }
}
