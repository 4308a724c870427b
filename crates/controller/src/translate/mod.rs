//! Turns a ProxmoxMachine's or ProxmoxVM's spec into the planner's and cloud-init's terms. Defaults are applied here.

mod capacity;
mod disks;
pub mod first_boot;
mod hardware;
mod instance_type;
mod network;
mod placement;
mod source;
mod user_config;
pub mod vm;
mod vm_disks;

use std::time::Duration;

use capve_api::{
    ProxmoxInstanceType, ProxmoxMachine, interface::Interface, keys, machine::ProxmoxMachineSpec,
};
use capve_scheduler::{Footprint, Request};
use capve_vm::{Blueprint, DiskEntry, Disposal, Nic, ROOT_DISK, Source, Teardown};

use crate::{
    ConditionDetail, Object, ResolvedFailureDomain,
    fields::{given, parse},
    site_spec,
};

pub use self::{
    capacity::template_status,
    network::{AllocatedAddresses, address_requests, excluded_addresses, network},
    placement::{ha_spec, set_name},
    source::source,
    user_config::user_config,
};

/// Proxmox's own default. Cluster API has drained the Node by then.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);

/// What a blueprint depends on, besides the machine and its site.
#[derive(Clone, Copy, Default)]
pub struct SpecContext<'a> {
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
    domain: &ResolvedFailureDomain,
    spec_context: SpecContext,
) -> Result<Blueprint, ConditionDetail> {
    let source = source(&machine.spec.image, spec_context.kubernetes_version, spec_context.now)?;
    blueprint_from(source, machine, domain, spec_context)
}

fn blueprint_from(
    source: Source,
    machine: &ProxmoxMachine,
    domain: &ResolvedFailureDomain,
    spec_context: SpecContext,
) -> Result<Blueprint, ConditionDetail> {
    let (spec, site) =
        (&instance_type::sized(&machine.spec, spec_context.instance_type)?, &domain.site);
    let (hardware, disks) = (spec.hardware.clone().unwrap_or_default(), disks::disks(spec)?);
    let is_from_template = matches!(source, Source::Template(_));
    let mut options = spec.options.clone().unwrap_or_default();
    let nics = nics(spec, domain, is_from_template)?;
    options.tags = Some(placement::named_tags(spec));
    let ha = placement::high_availability(spec);
    let mut storages = site_spec::storages(site)?;
    (storages.disks, storages.fails_over) = (disks.room(), ha.is_some());
    storages.disk = disks.storage.or(storages.disk);
    storages.clone_mode = source::clone_mode(&spec.image);
    Ok(Blueprint {
        request: Request {
            arch: hardware::arch(&options),
            is_emulated: false,
            size: hardware::size(spec),
            devices: hardware::devices(spec),
            bridges: nics
                .iter()
                .filter_map(|nic| nic.settings.get("bridge"))
                .map(String::from)
                .collect(),
            constraints: placement::constraints(machine, domain)?,
            affinity: placement::affinity(machine, false),
            limits: site_spec::limits(site),
            warm_nodes: Default::default(),
            storages,
        },
        root_key: ROOT_DISK.to_owned(),
        inherits_root_key: is_from_template,
        inherited_keys: hardware::inherited_keys(&hardware, &options)?,
        source,
        disk_format: disks.format,
        installation: spec_context.installation.to_owned(),
        disk_size: disks.size,
        disk_options: disks.options,
        data_disks: disks.data,
        tpm: hardware.tpm,
        secure_boot: hardware.secure_boot,
        settings: hardware::settings(&hardware, &options)?,
        own_tags: placement::cluster_tags(machine),
        description: options.description.unwrap_or_default(),
        pool: spec.pool.clone().or(site.pool.clone()),
        ha_group: ha.and_then(|ha| ha.group.clone()),
        ha_rules: ha.and_then(|ha| ha.rules.clone()).unwrap_or_default(),
        nics,
        seed_digest: spec_context.seed_digest,
    })
}

/// What a machine that has been placed means to others. It never fails, as its VM is there regardless.
pub fn footprint(
    machine: &ProxmoxMachine,
    instance_type: Option<&ProxmoxInstanceType>,
    is_outdated: bool,
) -> Footprint {
    let sized = instance_type::sized(&machine.spec, instance_type);
    let spec = sized.as_ref().unwrap_or(&machine.spec);
    Footprint {
        size: hardware::size(spec),
        devices: hardware::devices(spec),
        disks: disks::disks(spec).map(|disks| disks.room()).unwrap_or_default(),
        affinity: placement::affinity(machine, is_outdated),
    }
}

/// It never fails: a spec that cannot be used must not keep its object from going.
pub fn teardown(machine: &ProxmoxMachine, instance_type: Option<&ProxmoxInstanceType>) -> Teardown {
    let sized = instance_type::sized(&machine.spec, instance_type);
    let spec = sized.as_ref().unwrap_or(&machine.spec);
    Teardown {
        disposal: Disposal::Destroy,
        grace: SHUTDOWN_GRACE,
        lift_protection: machine
            .spec
            .options
            .as_ref()
            .and_then(|options| options.protection)
            .unwrap_or(false),
        destroy_attached_disks: machine.is_annotated_true(keys::DESTROY_ATTACHED_DISKS),
        disks: Vec::from_iter(spec.disks.iter().flatten().map(|disk| DiskEntry {
            name: disk.name.clone(),
            key: None,
            keep: disk.keep == Some(true),
        })),
    }
}

fn nics(
    spec: &ProxmoxMachineSpec,
    domain: &ResolvedFailureDomain,
    is_from_template: bool,
) -> Result<Vec<Nic>, ConditionDetail> {
    let mut devices = network::devices(spec);
    if let Some((first, bridge)) = devices.first_mut().zip(domain.bridge.clone()) {
        first.link.bridge = Some(bridge);
    }
    let nic = |(slot, device): (usize, &Interface)| {
        let field = |name| {
            network::field_name(spec, device, name, &format!("hardware.networkDevice.{name}"))
        };
        let invalid = |problem| ConditionDetail::invalid(&field("bridge or rate"), problem);
        Ok(Nic {
            name: device.name.clone(),
            slot,
            has_named_mac: false,
            inherits_model: is_from_template && slot == 0 && device.link.model.is_none(),
            settings: hardware::nic(&device.link).map_err(invalid)?,
            stated: hardware::stated_nic(&device.link).map_err(invalid)?,
            mac: parse(&field("macAddr"), given(&device.link.mac_addr))?,
        })
    };
    devices.iter().enumerate().map(nic).collect()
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
        let nics = blueprint(&machine, &ResolvedFailureDomain::default(), SpecContext::default())
            .unwrap()
            .nics;
        let macs =
            Vec::from_iter(nics.iter().map(|nic| nic.mac_in(Default::default()).to_string()));
        assert_eq!(macs, ["02:de:91:59:ad:64", "02:3f:50:b2:9f:43", "02:00:00:00:00:09"]);
    }
}
