//! The combinations of HA rules that Proxmox refuses (`PVE::HA::Rules::check_feasibility`).

use std::collections::BTreeSet;

use super::ha::{Ha, Section, is_resource_rule, items, priorities, says};

/// A conflict between a resource rule and its members' node rules, as worded for each kind.
struct Clash {
    for_resource_rule: &'static str,
    for_node_rule: &'static str,
}

impl Ha {
    /// What is wrong with the rule `id` among the others.
    pub fn conflict(&self, id: &str) -> Option<String> {
        let rule = self.rules.0.get(id).filter(|rule| !says(rule, "disable", "1"))?;
        if says(rule, "type", "node-affinity") {
            self.node_rule_conflict(rule)
        } else {
            self.resource_rule_conflict(rule)
        }
    }

    /// The rules of `kind` that are in force, and have one of `members`.
    fn rules_with(&self, kind: &str, members: &BTreeSet<String>) -> Vec<&Section> {
        let of_kind = self
            .rules
            .0
            .values()
            .filter(|rule| says(rule, "type", kind) && !says(rule, "disable", "1"));
        of_kind.filter(|rule| !items(rule, "resources").is_disjoint(members)).collect()
    }

    fn node_rule_conflict(&self, rule: &Section) -> Option<String> {
        let members = items(rule, "resources");
        for sid in &members {
            if self.rules_with("node-affinity", &[sid.clone()].into()).len() > 1 {
                return Some(format!(
                    "resource '{sid}' is already used in another node affinity rule"
                ));
            }
        }
        let others = self.rules_with("resource-affinity", &members);
        others.into_iter().find_map(|other| self.clash(other)).map(|it| it.for_node_rule.to_owned())
    }

    fn resource_rule_conflict(&self, rule: &Section) -> Option<String> {
        let (members, is_negative) = (items(rule, "resources"), is_resource_rule(rule, "negative"));
        let opposite = if is_negative { "positive" } else { "negative" };
        Some(if members.len() < 2 {
            "rule is ineffective as there are less than two resources".to_owned()
        } else if is_negative && members.len() > self.known_nodes {
            "rule defines more resources than available nodes".to_owned()
        } else if members.iter().any(|sid| !self.partners(sid, opposite).is_disjoint(&members)) {
            format!("rule shares two or more resources with a {opposite} resource affinity rule")
        } else {
            self.clash(rule)?.for_resource_rule.to_owned()
        })
    }

    fn clash(&self, resource_rule: &Section) -> Option<Clash> {
        let members = items(resource_rule, "resources");
        let node_rules = self.rules_with("node-affinity", &members);
        let has_priorities =
            |rule: &&Section| BTreeSet::from_iter(priorities(rule).into_values()).len() > 1;
        if node_rules.iter().any(has_priorities) {
            return Some(Clash {
                for_resource_rule: "resources are in node affinity rules with multiple priorities",
                for_node_rule: "resources are in a resource affinity rule and cannot be in a node affinity rule with multiple priorities",
            });
        }
        if is_resource_rule(resource_rule, "positive") {
            return (node_rules.len() > 1).then_some(Clash {
                for_resource_rule: "resources are in multiple node affinity rules",
                for_node_rule: "at least one resource is in a positive resource affinity rule and there are other resources in at least one other node affinity rule already",
            });
        }
        let listing = Vec::from_iter(
            node_rules.into_iter().filter(|rule| !says(rule, "affinity", "negative")),
        );
        let nodes = BTreeSet::from_iter(listing.iter().flat_map(|rule| items(rule, "nodes")));
        let bound = BTreeSet::from_iter(listing.iter().flat_map(|rule| items(rule, "resources")));
        (nodes.len() < bound.intersection(&members).count()).then_some(Clash {
            for_resource_rule: "two or more resources are restricted to less nodes than available to the resources",
            for_node_rule: "at least one resource is in a negative resource affinity rule and this rule would restrict these to less nodes than available to the resources",
        })
    }
}
