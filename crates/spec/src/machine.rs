//! What is particular to a ProxmoxMachine: its instance type, its cluster and its Kubernetes version.

use std::time::Duration;

use capve_api::{ProxmoxInstanceType, ProxmoxMachine, keys};
use capve_cloudinit::Network;
use capve_scheduler::{Affinity, Footprint, Set};
use capve_vm::{DiskEntry, Disposal, FirstBoot, HaSpec, NewVm, Source, Teardown};
use kube::ResourceExt;
use sha2::{Digest, Sha256};

use crate::{
    CommonSpec, ResolvedFailureDomain, SpecContext, SpecError,
    fields::{is_annotated_true, namespace},
    hardware, prepared_source,
};

/// Proxmox's own default. Cluster API has drained the Node by then.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);
/// The least that any distribution's Node runs in. Less was meant as GiB.
const NODE_MEMORY_MIB: u32 = 512;

/// The VM to make for `machine` in `domain`.
pub fn new_vm(
    machine: &ProxmoxMachine,
    domain: &ResolvedFailureDomain,
    context: SpecContext,
) -> Result<NewVm, SpecError> {
    let image = &machine.spec.image;
    let source =
        prepared_source(image, context.kubernetes_version, namespace(machine), context.now)?;
    let common = CommonSpec::of_sized_machine(&machine.spec, context.instance_type)?
        .in_domain(&domain.network);
    if let Some(memory) = common.hardware.memory.filter(|memory| *memory < NODE_MEMORY_MIB)
        && machine.spec.expect_node != Some(false)
    {
        let problem = format!("{memory} MiB is too little for a Node; for GiB, write {memory}Gi");
        return Err(SpecError::invalid("hardware.memory", problem));
    }
    common.with_separate_ssh_keys()?;
    let settings = hardware::settings(&common.hardware, &common.options)?;
    let spec = common.vm_spec(settings, matches!(source, Source::Template(_)))?;
    let mut new_vm =
        common.new_vm(spec, source, Some(image), machine.annotations(), domain, context)?;
    new_vm.own_tags = cluster_tags(machine);
    add_cluster(&mut new_vm.request.affinity, machine, false);
    Ok(new_vm)
}

/// What a machine that has been placed means to others.
pub fn footprint(
    machine: &ProxmoxMachine,
    instance_type: Option<&ProxmoxInstanceType>,
    is_outdated: bool,
) -> Footprint {
    let mut footprint = sized_if_possible(machine, instance_type).footprint();
    add_cluster(&mut footprint.affinity, machine, is_outdated);
    footprint
}

/// How the machine's VM is to go. It never fails, so that a bad spec cannot hold a deletion.
pub fn teardown(machine: &ProxmoxMachine, instance_type: Option<&ProxmoxInstanceType>) -> Teardown {
    let common = sized_if_possible(machine, instance_type);
    let disks = common.disks.into_iter().map(|entry| DiskEntry {
        keep: entry.disk.keep == Some(true),
        name: entry.disk.name,
        key: None,
    });
    Teardown {
        disposal: Disposal::Destroy,
        grace: SHUTDOWN_GRACE,
        lift_protection: common.options.protection.unwrap_or(false),
        destroy_attached_disks: is_annotated_true(machine, keys::DESTROY_ATTACHED_DISKS),
        disks: disks.collect(),
    }
}

/// What the machine's guest is given once. `network` has its addresses from pools.
pub fn first_boot(machine: &ProxmoxMachine, common: &CommonSpec, network: &Network) -> FirstBoot {
    let namespace = machine.namespace().unwrap_or_default();
    let nics = common.guest_nics(&namespace, network);
    FirstBoot { nics, ..FirstBoot::default() }
}

/// The name of the machines that should not share a host: one control plane, or one MachineDeployment.
pub fn set_name(machine: &ProxmoxMachine) -> Option<String> {
    let labels = machine.labels();
    let pool = if is_control_plane(machine) {
        ""
    } else {
        labels.get(keys::capi::DEPLOYMENT_NAME).or(labels.get(keys::capi::SET_NAME))?
    };
    let namespace = machine.namespace().unwrap_or_default();
    Some(format!("{namespace}/{}/{pool}", labels.get(keys::capi::CLUSTER_NAME)?))
}

/// The HA entries that the machine is to have in `domain`, if HA is enabled.
pub fn ha_spec(
    machine: &ProxmoxMachine,
    domain: &ResolvedFailureDomain,
    installation: &str,
) -> Option<HaSpec> {
    let mut ha = CommonSpec::of_machine(&machine.spec).ha_spec(domain)?;
    if is_control_plane(machine)
        && let Some(set) = set_name(machine)
    {
        ha.spread = Some(hex::encode(&Sha256::digest(format!("{installation}/{set}"))[..6]));
    }
    Some(ha)
}

pub fn is_control_plane(machine: &ProxmoxMachine) -> bool {
    machine.labels().contains_key(keys::capi::CONTROL_PLANE)
}

/// The machine's spec, with its instance type's values if that exists.
pub fn sized_if_possible(
    machine: &ProxmoxMachine,
    instance_type: Option<&ProxmoxInstanceType>,
) -> CommonSpec {
    CommonSpec::of_sized_machine(&machine.spec, instance_type)
        .unwrap_or_else(|_| CommonSpec::of_machine(&machine.spec))
}

/// Adds the machine's set, and the tags of its cluster and role.
fn add_cluster(affinity: &mut Affinity, machine: &ProxmoxMachine, is_outdated: bool) {
    // A control plane has no MachineSets, and only its Machines' condition tells old from new.
    let generation = match machine.labels().get(keys::capi::SET_NAME) {
        Some(set) => set,
        None if is_outdated => "outdated",
        None => "",
    };
    if machine.metadata.deletion_timestamp.is_none() {
        affinity.set = set_name(machine).map(|name| Set {
            name,
            generation: generation.to_owned(),
            is_control_plane: is_control_plane(machine),
        });
    }
    affinity.tags.extend(cluster_tags(machine));
}

fn cluster_tags(machine: &ProxmoxMachine) -> Vec<String> {
    if machine.spec.options.as_ref().is_some_and(|options| options.cluster_tags == Some(false)) {
        return Vec::new();
    }
    let labels = machine.labels();
    let role = if is_control_plane(machine) { "control-plane" } else { "worker" };
    let cluster = labels.get(keys::capi::CLUSTER_NAME).map(|name| format!("cluster-{name}"));
    cluster.into_iter().chain([role.to_owned()]).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::common::tests::machine_spec;

    #[test]
    fn a_mac_follows_from_the_uuid_and_the_nics_place_and_never_changes() {
        let devices =
            json!([{"name": "a"}, {"name": "b"}, {"name": "c", "macAddr": "02:00:00:00:00:09"}]);
        let machine = ProxmoxMachine::new("m", machine_spec(json!({"networkDevices": devices})));
        let nics = new_vm(&machine, &Default::default(), Default::default()).unwrap().spec.nics;
        let macs =
            Vec::from_iter(nics.iter().map(|nic| nic.mac_in(Default::default()).to_string()));
        assert_eq!(macs, ["02:de:91:59:ad:64", "02:3f:50:b2:9f:43", "02:00:00:00:00:09"]);
    }
}
