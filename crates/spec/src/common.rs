//! The fields that both kinds of spec have, in one form.

use capve_api::{
    cloud_init::UserData,
    disk::Disk,
    hardware::Hardware,
    interface::Interface,
    machine::ProxmoxMachineSpec,
    network::Vrf,
    options::Options,
    placement::{HighAvailability, Placement},
    vm::ProxmoxVMSpec,
    vm_parts::VmDisk,
};

use crate::{disks, fields::given, nics};

/// What the spec of either kind says of its VM. Shorthand is written out, and empty values are left out.
#[derive(Clone, Debug)]
pub struct CommonSpec {
    pub(crate) node: Option<String>,
    pub(crate) vmid: Option<u32>,
    pub(crate) storage: Option<String>,
    pub(crate) pool: Option<String>,
    pub(crate) placement: Placement,
    /// The HA settings, if HA is enabled.
    pub(crate) high_availability: Option<HighAvailability>,
    pub(crate) hardware: Hardware,
    pub(crate) options: Options,
    /// The disks that the spec lists, each with its slot.
    pub(crate) disks: Vec<VmDisk>,
    pub(crate) nics: Vec<Interface>,
    /// Whether the NICs are from `networkDevices`, and not from its shorthand.
    pub(crate) lists_nics: bool,
    pub(crate) vrfs: Vec<Vrf>,
    pub(crate) ssh_keys: Vec<String>,
    pub(crate) user_data: Option<UserData>,
}

/// Reads the fields that have the same name in both kinds.
macro_rules! common_spec {
    ($spec:ident, $disks:expr) => {{
        let hardware = $spec.hardware.clone().unwrap_or_default();
        CommonSpec {
            node: given(&$spec.node).map(String::from),
            vmid: $spec.vm_id.filter(|vmid| *vmid != 0),
            storage: given(&$spec.storage).map(String::from),
            pool: $spec.pool.clone(),
            placement: $spec.placement.clone().unwrap_or_default(),
            high_availability: $spec.high_availability.clone().filter(|ha| ha.enabled),
            options: $spec.options.clone().unwrap_or_default(),
            disks: $disks,
            nics: nics::interfaces(&$spec.network_devices, &$spec.network, &hardware),
            lists_nics: $spec.network_devices.is_some(),
            vrfs: $spec.network.as_ref().and_then(|it| it.vrfs.clone()).unwrap_or_default(),
            ssh_keys: $spec.ssh_authorized_keys.clone().unwrap_or_default(),
            user_data: $spec.cloud_init.as_ref().and_then(|cloud_init| cloud_init.user.clone()),
            hardware,
        }
    }};
}

impl CommonSpec {
    pub fn of_machine(spec: &ProxmoxMachineSpec) -> Self {
        let disks: &[Disk] = spec.disks.as_deref().unwrap_or_default();
        common_spec!(spec, disks::in_order(disks))
    }

    pub fn of_vm(spec: &ProxmoxVMSpec) -> Self {
        common_spec!(spec, spec.disks.clone().unwrap_or_default())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn machine_spec(mut fields: Value) -> ProxmoxMachineSpec {
        fields["image"] = json!({"url": "https://a.example/a.img"});
        serde_json::from_value(fields).unwrap()
    }

    pub fn common(fields: Value) -> CommonSpec {
        CommonSpec::of_machine(&machine_spec(fields))
    }
}
