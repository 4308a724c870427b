//! Where a VM may go, and how it relates to other guests.

use std::collections::{BTreeMap, BTreeSet};

use capve_api::keys;
use capve_proxmox::split_tags;
use capve_scheduler::{Affinity, Constraints, GroupRule, Limits, NodeList};
use capve_vm::HaSpec;

use crate::{
    CommonSpec, ResolvedFailureDomain, SpecError,
    fields::{parse, vmid},
    site,
};

/// Where an existing VM may be moved to.
#[derive(Clone, Debug)]
pub struct MoveRules {
    pub constraints: Constraints,
    pub limits: Limits,
    pub ha: Option<HaSpec>,
}

impl CommonSpec {
    /// The rules for a move within `domain`. `node` says only where a VM is made, so it is not among them.
    pub fn move_rules(
        &self,
        annotations: &BTreeMap<String, String>,
        domain: &ResolvedFailureDomain,
    ) -> Result<MoveRules, SpecError> {
        Ok(MoveRules {
            constraints: Constraints { node: None, ..self.constraints(annotations, domain)? },
            limits: site::limits(&domain.site),
            ha: self.ha_spec(domain),
        })
    }

    /// The user's say in the node and the VMID, by the spec and by the object's `annotations`.
    pub(crate) fn constraints(
        &self,
        annotations: &BTreeMap<String, String>,
        domain: &ResolvedFailureDomain,
    ) -> Result<Constraints, SpecError> {
        let annotation = |key| annotations.get(key).map(String::as_str);
        let own_range = parse(keys::VMID_RANGE, annotation(keys::VMID_RANGE))?;
        Ok(Constraints {
            node: parse("node", self.node.as_deref())?,
            node_regex: parse(keys::NODE_REGEX, annotation(keys::NODE_REGEX))?,
            node_lists: self.node_lists(domain),
            vmid: self.vmid.map(|number| vmid("vmID", number)).transpose()?,
            vmid_range: own_range.or(site::vmid_range(&domain.site)?),
            vmid_regex: parse(keys::VMID_REGEX, annotation(keys::VMID_REGEX))?,
            allowed_vmids: None,
        })
    }

    pub(crate) fn node_lists(&self, domain: &ResolvedFailureDomain) -> Vec<NodeList> {
        let own =
            self.placement.nodes.as_ref().map(|names| NodeList::new("placement.nodes", names));
        domain.nodes.iter().cloned().chain(own).collect()
    }

    fn group_rules(&self) -> Vec<GroupRule> {
        let mut rules = Vec::new();
        for (list, together) in
            [(&self.placement.affinity, true), (&self.placement.anti_affinity, false)]
        {
            for rule in list.iter().flatten() {
                let required = rule.required.unwrap_or(false);
                rules.push(GroupRule { group: rule.group.to_lowercase(), together, required });
            }
        }
        rules
    }

    /// The tags in `options.tags`, and one for each of the VM's groups.
    pub(crate) fn tags(&self) -> Vec<String> {
        let mut tags = self.options.tags.clone().unwrap_or_default();
        let groups = self.group_rules().into_iter().map(|rule| rule.group);
        tags.extend(BTreeSet::from_iter(groups.filter(|group| !tags.contains(group))));
        tags
    }

    /// The groups that the VM is in, and its rules for them.
    pub(crate) fn affinity(&self) -> Affinity {
        let tags = self.tags();
        Affinity {
            set: None,
            tags: tags.iter().flat_map(|tags| split_tags(tags)).map(str::to_lowercase).collect(),
            rules: self.group_rules(),
        }
    }

    /// The HA entries that the VM is to have in `domain`, if HA is enabled.
    pub fn ha_spec(&self, domain: &ResolvedFailureDomain) -> Option<HaSpec> {
        let ha = self.high_availability.as_ref()?;
        let lists = self.node_lists(domain).into_iter().map(|list| list.nodes);
        Some(HaSpec {
            nodes: lists.reduce(|one, other| &one & &other),
            allowed_nodes: None,
            group: ha.group.clone(),
            rules: ha.rules.clone().unwrap_or_default(),
            spread: None,
            moving_to: None,
            apart: self.affinity().required_anti_affinity().cloned().collect(),
        })
    }
}
