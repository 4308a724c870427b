//! Where a machine may go, and how it stands to other guests.

use std::collections::BTreeSet;

use capve_api::{
    ProxmoxMachine, keys,
    machine::ProxmoxMachineSpec,
    placement::{GroupRule as GroupRuleSpec, HighAvailability},
};
use capve_proxmox::{VmId, split_tags};
use capve_scheduler::{Affinity, Constraints, GroupRule, NodeList, Set};
use capve_vm::HaSpec;
use kube::ResourceExt;

use crate::{
    ConditionDetail, Object, ResolvedFailureDomain,
    fields::{given, parse},
    site_spec,
};

pub fn constraints(
    machine: &ProxmoxMachine,
    domain: &ResolvedFailureDomain,
) -> Result<Constraints, ConditionDetail> {
    let annotation = |key| machine.annotations().get(key).map(String::as_str);
    let vmid = machine.spec.vm_id.filter(|vmid| *vmid != 0).map(VmId::try_from).transpose();
    let own_range = parse(keys::VMID_RANGE, annotation(keys::VMID_RANGE))?;
    Ok(Constraints {
        node: parse("node", given(&machine.spec.node))?,
        node_regex: parse(keys::NODE_REGEX, annotation(keys::NODE_REGEX))?,
        node_lists: node_lists(&machine.spec, domain),
        vmid: vmid.map_err(|problem| ConditionDetail::invalid("vmID", problem))?,
        vmid_range: own_range.or(site_spec::vmid_range(&domain.site)?),
        vmid_regex: parse(keys::VMID_REGEX, annotation(keys::VMID_REGEX))?,
    })
}

fn node_lists(spec: &ProxmoxMachineSpec, domain: &ResolvedFailureDomain) -> Vec<NodeList> {
    let own = spec.placement.as_ref().and_then(|placement| placement.nodes.as_ref());
    let own = own.map(|names| NodeList::new("placement.nodes", names));
    domain.nodes.iter().cloned().chain(own).collect()
}

/// The name of the machines that should not share a host: one control plane, or one MachineDeployment.
pub fn set_name(machine: &ProxmoxMachine) -> Option<String> {
    let labels = machine.labels();
    let pool = match labels.contains_key(keys::capi::CONTROL_PLANE) {
        true => "",
        false => labels.get(keys::capi::DEPLOYMENT_NAME).or(labels.get(keys::capi::SET_NAME))?,
    };
    Some(format!("{}/{}/{pool}", machine.namespace_name(), labels.get(keys::capi::CLUSTER_NAME)?))
}

pub fn affinity(machine: &ProxmoxMachine, is_outdated: bool) -> Affinity {
    // A control plane has no MachineSets, and only its Machines' condition tells old from new.
    let generation = match machine.labels().get(keys::capi::SET_NAME) {
        Some(set) => set.clone(),
        None => if is_outdated { "outdated" } else { "" }.to_owned(),
    };
    let name = set_name(machine).filter(|_| !machine.is_deleting());
    let (rules, named) = (rules(&machine.spec), named_tags(&machine.spec));
    let tags = (named.iter().flat_map(|tags| split_tags(tags)).map(str::to_lowercase))
        .chain(cluster_tags(machine));
    Affinity { set: name.map(|name| Set { name, generation }), tags: tags.collect(), rules }
}

fn rules(spec: &ProxmoxMachineSpec) -> Vec<GroupRule> {
    let placement = spec.placement.clone().unwrap_or_default();
    let read = |list: Option<Vec<GroupRuleSpec>>, together| {
        list.into_iter().flatten().map(move |rule| GroupRule {
            group: rule.group,
            together,
            required: rule.required.unwrap_or(false),
        })
    };
    read(placement.affinity, true).chain(read(placement.anti_affinity, false)).collect()
}

/// Those in `options.tags`, and those of its groups.
pub fn named_tags(spec: &ProxmoxMachineSpec) -> Vec<String> {
    let mut tags =
        spec.options.iter().flat_map(|all| all.tags.clone()).flatten().collect::<Vec<_>>();
    let groups = rules(spec).into_iter().map(|rule| rule.group);
    tags.extend(BTreeSet::from_iter(groups.filter(|group| !tags.contains(group))));
    tags
}

pub fn cluster_tags(machine: &ProxmoxMachine) -> Vec<String> {
    if machine.spec.options.as_ref().is_some_and(|options| options.cluster_tags == Some(false)) {
        return Vec::new();
    }
    let labels = machine.labels();
    let role =
        if labels.contains_key(keys::capi::CONTROL_PLANE) { "control-plane" } else { "worker" };
    let cluster = labels.get(keys::capi::CLUSTER_NAME).map(|name| format!("cluster-{name}"));
    cluster.into_iter().chain([role.to_owned()]).collect()
}

pub fn high_availability(spec: &ProxmoxMachineSpec) -> Option<&HighAvailability> {
    spec.high_availability.as_ref().filter(|ha| ha.enabled)
}

pub fn ha_spec(spec: &ProxmoxMachineSpec, domain: &ResolvedFailureDomain) -> Option<Box<HaSpec>> {
    let ha = high_availability(spec)?;
    let lists = node_lists(spec, domain).into_iter().map(|list| list.nodes);
    let affinity = Affinity { rules: rules(spec), ..Affinity::default() };
    Some(Box::new(HaSpec {
        nodes: lists.reduce(|one, other| &one & &other),
        group: ha.group.clone(),
        rules: ha.rules.clone().unwrap_or_default(),
        apart: affinity.required_anti_affinity().cloned().collect(),
    }))
}
