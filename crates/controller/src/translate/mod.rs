//! Turns a ProxmoxMachine's spec into the planner's and cloud-init's terms. Defaults are applied here.

mod hardware;
mod network;
mod user_config;

use std::time::Duration;

use capve_api::{ProxmoxMachine, image, keys, machine::ProxmoxMachineSpec, site::SiteSpec};
use capve_proxmox::{ByteSize, VmId};
use capve_scheduler::{Request, Wishes};
use capve_vm::{Blueprint, DiskSize, Image, ImageFormat, Nic, Teardown};
use kube::ResourceExt;

use crate::{
    Finding, Object,
    site_spec::{self, given, parse},
};

pub use self::{
    hardware::size,
    network::{Leases, excluded_addresses, network, wishes as address_wishes},
    user_config::user_config,
};

const DISK_SIZE: DiskSize = DiskSize::Absolute(ByteSize::gib(50));
/// Proxmox's own default. Cluster API has drained the Node by then.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);

pub fn blueprint(
    machine: &ProxmoxMachine,
    site: &SiteSpec,
    seed_digest: u64,
) -> Result<Blueprint, Finding> {
    let spec = &machine.spec;
    let hardware = spec.hardware.clone().unwrap_or_default();
    let (options, nics) = (spec.options.clone().unwrap_or_default(), nics(spec)?);
    let mut storages = site_spec::storages(site)?;
    storages.disk = parse("storage", given(&spec.storage))?.or(storages.disk);
    Ok(Blueprint {
        request: Request {
            size: size(spec),
            bridges: nics
                .iter()
                .filter_map(|nic| nic.settings.get("bridge"))
                .map(String::from)
                .collect(),
            wishes: wishes(machine)?,
            group: group(machine),
            storages,
        },
        image: image(spec)?,
        disk_size: parse("hardware.disk", given(&hardware.disk))?.unwrap_or(DISK_SIZE),
        settings: hardware::settings(&hardware, &options)
            .map_err(|problem| Finding::invalid("hardware.cpuType", problem))?,
        description: options.description.unwrap_or_default(),
        pool: site.pool.clone(),
        nics,
        seed_digest,
    })
}

/// The machines that should not share a host: one control plane, or one MachineDeployment.
pub fn group(machine: &ProxmoxMachine) -> Option<String> {
    let labels = machine.labels();
    let pool = match labels.contains_key(keys::capi::CONTROL_PLANE) {
        true => "",
        false => labels.get(keys::capi::DEPLOYMENT_NAME).or(labels.get(keys::capi::SET_NAME))?,
    };
    Some(format!("{}/{}/{pool}", machine.namespace_name(), labels.get(keys::capi::CLUSTER_NAME)?))
}

pub fn teardown(machine: &ProxmoxMachine) -> Teardown {
    Teardown {
        grace: SHUTDOWN_GRACE,
        lift_protection: machine
            .spec
            .options
            .as_ref()
            .and_then(|options| options.protection)
            .unwrap_or(false),
        destroy_attached_disks: machine
            .annotations()
            .get(keys::DESTROY_ATTACHED_DISKS)
            .is_some_and(|value| value == "true"),
    }
}

fn nics(spec: &ProxmoxMachineSpec) -> Result<Vec<Nic>, Finding> {
    let nic = |device| {
        let field = |name| {
            network::field_name(spec, device, name, &format!("hardware.networkDevice.{name}"))
        };
        Ok(Nic {
            settings: hardware::nic(&device.link)
                .map_err(|problem| Finding::invalid(&field("bridge or rate"), problem))?,
            mac: parse(&field("macAddr"), given(&device.link.mac_addr))?,
        })
    };
    network::devices(spec).iter().map(nic).collect()
}

fn wishes(machine: &ProxmoxMachine) -> Result<Wishes, Finding> {
    let annotation = |key| machine.annotations().get(key).map(String::as_str);
    let vmid = machine.spec.vm_id.filter(|vmid| *vmid != 0).map(VmId::try_from).transpose();
    Ok(Wishes {
        node: parse("node", given(&machine.spec.node))?,
        node_regex: parse(keys::NODE_REGEX, annotation(keys::NODE_REGEX))?,
        vmid: vmid.map_err(|problem| Finding::invalid("vmID", problem))?,
        vmid_range: parse(keys::VMID_RANGE, annotation(keys::VMID_RANGE))?,
        vmid_regex: parse(keys::VMID_REGEX, annotation(keys::VMID_REGEX))?,
    })
}

fn image(spec: &ProxmoxMachineSpec) -> Result<Image, Finding> {
    let format = spec.image.format.map(|format| match format {
        image::ImageFormat::Raw => ImageFormat::Raw,
        image::ImageFormat::Vmdk => ImageFormat::Vmdk,
        _ => ImageFormat::Qcow2,
    });
    let checksum = parse("image.checksum", given(&spec.image.checksum))?;
    Image::new(&spec.image.url, checksum, format)
        .map_err(|problem| Finding::invalid("image.url", problem))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn spec(mut fields: Value) -> ProxmoxMachineSpec {
        fields["image"] = json!({"url": "https://a.example/a.img"});
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_mac_follows_from_the_uuid_and_the_nics_place_and_never_changes() {
        let devices =
            json!([{"name": "a"}, {"name": "b"}, {"name": "c", "macAddr": "02:00:00:00:00:09"}]);
        let machine = ProxmoxMachine::new("m", spec(json!({"networkDevices": devices})));
        let macs = blueprint(&machine, &SiteSpec::default(), 0).unwrap().macs(Default::default());
        let macs = Vec::from_iter(macs.iter().map(ToString::to_string));
        assert_eq!(macs, ["02:de:91:59:ad:64", "02:3f:50:b2:9f:43", "02:00:00:00:00:09"]);
    }
}
