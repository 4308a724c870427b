//! Where the HA manager wants a resource, and where it lets one be sent.

use std::collections::{BTreeMap, BTreeSet};

use super::{State, ha::sid};

/// Why 9 refuses to migrate a resource to a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// The resource's own node rule.
    NodeAffinity,
    /// The resource there that it must be away from.
    ResourceAffinity(String),
}

impl State {
    /// Whether HA may put a resource on the node: it is up, and not in maintenance.
    pub fn takes_resources(&self, node: &str) -> bool {
        self.node(node).is_ok_and(|node| node.online && !node.maintenance)
    }

    /// The managed VMs that `vmid` must be with, or away from.
    pub fn partners(&self, vmid: u32, affinity: &str) -> Vec<u32> {
        let sids = self.ha.partners(&sid(vmid), affinity);
        let is_partner = |other: &u32| sids.contains(&sid(*other)) && self.ha.manages(*other);
        self.vms.keys().copied().filter(is_partner).collect()
    }

    /// The nodes that the VM's group or node rule allows, and those of them with the highest
    /// priority (`get_node_affinity` in `Rules/NodeAffinity.pm`).
    fn allowed_and_preferred(&self, vmid: u32) -> (BTreeSet<&str>, BTreeSet<&str>) {
        let names = self.nodes.iter().map(|node| node.profile.name.as_str());
        let priorities: BTreeMap<_, _> = names
            .filter(|name| self.takes_resources(name))
            .filter_map(|name| Some((name, self.ha.priority(&sid(vmid), name)?)))
            .collect();
        let highest = priorities.values().max();
        let preferred = priorities.iter().filter(|(_, priority)| Some(*priority) == highest);
        (priorities.keys().copied().collect(), preferred.map(|(name, _)| *name).collect())
    }

    /// The node of a resource that is not stopped, and then the one that it migrates to
    /// (`get_used_service_nodes` in `Usage.pm`).
    fn used_nodes(&self, vmid: u32) -> Vec<&str> {
        if !self.ha.manages(vmid)
            || matches!(self.ha.state(&sid(vmid)), Some("stopped" | "disabled"))
        {
            return Vec::new();
        }
        let own = self.vms.get(&vmid).map(|vm| vm.node.as_str());
        own.into_iter().chain(self.ha.migration_target(vmid)).collect()
    }

    /// The node that the VM belongs on, if there is one (`select_service_node` in `Manager.pm`).
    /// Priorities are applied first, so a negative rule can leave none though a lesser node is free.
    pub fn select_node(&self, vmid: u32) -> Option<&str> {
        let own = self.vms.get(&vmid)?.node.as_str();
        let (allowed, mut candidates) = self.allowed_and_preferred(vmid);
        let used_by = |affinity| {
            self.partners(vmid, affinity).into_iter().map(|other| self.used_nodes(other))
        };
        let shunned = Vec::from_iter(used_by("negative").flatten());
        let sought = Vec::from_iter(used_by("positive").filter_map(|mut nodes| nodes.pop()));
        let suits_partners = sought.contains(&own) || !shunned.contains(&own);
        if !self.ha.fails_back(&sid(vmid)) && allowed.contains(own) && suits_partners {
            return Some(own);
        }

        candidates.retain(|name| !shunned.contains(name));
        let partners_on = |name: &&str| sought.iter().filter(|other| *other == name).count();
        let fullest = candidates.iter().copied().rev().max_by_key(partners_on);
        if let Some(fullest) = fullest.filter(|name| partners_on(name) > 0) {
            return Some(fullest);
        }
        let service = self.ha.services.get(&vmid);
        let fallback = service.and_then(|service| service.maintenance_node.as_deref());
        let familiar = fallback.into_iter().chain([own]).find(|name| candidates.contains(name));
        let load = |name: &&str| {
            self.vms.keys().filter(|other| self.used_nodes(**other).contains(name)).count()
        };
        familiar.or_else(|| candidates.into_iter().min_by_key(load))
    }

    /// What keeps 9 from migrating the VM to `node` (`get_resource_motion_info` in `HA/Helpers.pm`).
    /// A stopped partner counts, and one that is migrating counts on neither node.
    pub fn blockers(&self, vmid: u32, node: &str) -> Vec<Blocker> {
        if !self.ha.manages(vmid) || !self.takes_resources(node) {
            return Vec::new();
        }
        let (allowed, preferred) = self.allowed_and_preferred(vmid);
        let open = if self.ha.fails_back(&sid(vmid)) { preferred } else { allowed };
        let by_node_rule = (!open.contains(node)).then_some(Blocker::NodeAffinity);
        let rivals = self.partners(vmid, "negative").into_iter().filter(|other| {
            self.vms[other].node == node && self.ha.migration_target(*other).is_none()
        });
        let by_rivals = rivals.map(|other| Blocker::ResourceAffinity(sid(other)));
        by_node_rule.into_iter().chain(by_rivals).collect()
    }
}
