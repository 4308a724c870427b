//! Turns a ProxmoxMachine's spec into the planner's and cloud-init's terms. Defaults are applied here.

mod disks;
mod hardware;
mod instance_type;
mod network;
mod source;
mod user_config;

use std::time::Duration;

use capve_api::{
    ProxmoxInstanceType, ProxmoxMachine, keys, machine::ProxmoxMachineSpec, site::SiteSpec,
};
use capve_proxmox::VmId;
use capve_scheduler::{Footprint, Request, Wishes};
use capve_vm::{Blueprint, Nic, Teardown};
use kube::ResourceExt;

use crate::{
    Finding, Object,
    site_spec::{self, given, parse},
};

pub use self::{
    network::{Leases, excluded_addresses, network, wishes as address_wishes},
    source::source,
    user_config::user_config,
};

/// Proxmox's own default. Cluster API has drained the Node by then.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);

/// What a blueprint depends on, besides the machine and its site.
#[derive(Clone, Copy, Default)]
pub struct Surroundings<'a> {
    /// The one that the machine names, if that exists.
    pub instance_type: Option<&'a ProxmoxInstanceType>,
    pub kubernetes_version: Option<&'a str>,
    pub installation: &'a str,
    /// Seconds since 1970.
    pub now: u64,
    pub seed_digest: u64,
}

pub fn blueprint(
    machine: &ProxmoxMachine,
    site: &SiteSpec,
    around: Surroundings,
) -> Result<Blueprint, Finding> {
    let spec = &instance_type::sized(&machine.spec, around.instance_type)?;
    let (hardware, disks) = (spec.hardware.clone().unwrap_or_default(), disks::disks(spec)?);
    let (options, nics) = (spec.options.clone().unwrap_or_default(), nics(spec)?);
    let mut storages = site_spec::storages(site)?;
    storages.disk = disks.storage.or(storages.disk);
    storages.data = disks.data.iter().filter_map(|disk| disk.storage.clone()).collect();
    storages.clone_mode = source::clone_mode(&spec.image);
    Ok(Blueprint {
        request: Request {
            size: hardware::size(spec),
            devices: hardware::devices(spec),
            bridges: nics
                .iter()
                .filter_map(|nic| nic.settings.get("bridge"))
                .map(String::from)
                .collect(),
            wishes: wishes(machine)?,
            group: group(machine),
            storages,
        },
        source: source(&spec.image, around.kubernetes_version, around.now)?,
        installation: around.installation.to_owned(),
        disk_size: disks.size,
        disk_options: disks.options,
        data_disks: disks.data,
        tpm: hardware.tpm.unwrap_or(false),
        settings: hardware::settings(&hardware, &options)?,
        own_tags: if options.cluster_tags.unwrap_or(true) { own_tags(machine) } else { Vec::new() },
        description: options.description.unwrap_or_default(),
        pool: spec.pool.clone().or(site.pool.clone()),
        nics,
        seed_digest: around.seed_digest,
    })
}

/// What a machine that has been placed means to others. It never fails, as its VM is there regardless.
pub fn footprint(
    machine: &ProxmoxMachine,
    instance_type: Option<&ProxmoxInstanceType>,
) -> Footprint {
    let sized = instance_type::sized(&machine.spec, instance_type);
    let spec = sized.as_ref().unwrap_or(&machine.spec);
    let group = group(machine).filter(|_| !machine.is_deleting());
    Footprint { size: hardware::size(spec), devices: hardware::devices(spec), group }
}

fn own_tags(machine: &ProxmoxMachine) -> Vec<String> {
    let labels = machine.labels();
    let role =
        if labels.contains_key(keys::capi::CONTROL_PLANE) { "control-plane" } else { "worker" };
    let cluster = labels.get(keys::capi::CLUSTER_NAME).map(|name| format!("cluster-{name}"));
    cluster.into_iter().chain([role.to_owned()]).collect()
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
        let macs = blueprint(&machine, &SiteSpec::default(), Surroundings::default())
            .unwrap()
            .macs(Default::default());
        let macs = Vec::from_iter(macs.iter().map(ToString::to_string));
        assert_eq!(macs, ["02:de:91:59:ad:64", "02:3f:50:b2:9f:43", "02:00:00:00:00:09"]);
    }
}
