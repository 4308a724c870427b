//! Finds the VMs that are not where their rules want them, whoever has moved them.

use std::collections::{BTreeMap, BTreeSet};

use capve_proxmox::{NodeName, VmId};

use crate::Affinity;

/// A guest, and where it is.
pub struct Resident<'a> {
    pub vmid: VmId,
    pub node: &'a NodeName,
    /// The guest's tags, in lower case.
    pub tags: BTreeSet<String>,
    /// The rules of a VM of ours.
    pub affinity: Option<&'a Affinity>,
}

/// What is wrong with a VM's place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it shares {node} with VM {other} of its control plane")]
    SharesNode { node: NodeName, other: VmId },
    #[error("it shares {node} with VM {other} of its anti-affinity group {group}")]
    NotApart { node: NodeName, other: VmId, group: String },
    #[error("VM {other} of its affinity group {group} is on another node, {node}")]
    NotTogether { node: NodeName, other: VmId, group: String },
}

/// The first violation of each of `residents` that has any.
pub fn violations(residents: &[Resident]) -> BTreeMap<VmId, Violation> {
    let mut groups = BTreeMap::<&str, Vec<&Resident>>::new();
    let mut control_planes = BTreeMap::<&str, Vec<&Resident>>::new();
    for resident in residents {
        for tag in &resident.tags {
            groups.entry(tag).or_default().push(resident);
        }
        if let Some(name) = control_plane_of(resident) {
            control_planes.entry(name).or_default().push(resident);
        }
    }
    let violation_of = |vm: &Resident| {
        let other_in = |members: Option<&Vec<&Resident>>, is_beside: bool| {
            let mut others = members.into_iter().flatten().filter(|other| other.vmid != vm.vmid);
            let other = others.find(|other| (other.node == vm.node) == is_beside)?;
            Some((other.node.clone(), other.vmid))
        };
        for group in vm.affinity?.required_anti_affinity().cloned() {
            if let Some((node, other)) = other_in(groups.get(&*group), true) {
                return Some(Violation::NotApart { node, other, group });
            }
        }
        for group in vm.affinity?.required_affinity().cloned() {
            if let Some((node, other)) = other_in(groups.get(&*group), false) {
                return Some(Violation::NotTogether { node, other, group });
            }
        }
        let (node, other) = other_in(control_planes.get(control_plane_of(vm)?), true)?;
        Some(Violation::SharesNode { node, other })
    };
    residents.iter().filter_map(|vm| Some((vm.vmid, violation_of(vm)?))).collect()
}

fn control_plane_of<'a>(resident: &Resident<'a>) -> Option<&'a str> {
    let set = resident.affinity?.set.as_ref().filter(|set| set.is_control_plane)?;
    Some(&set.name)
}
