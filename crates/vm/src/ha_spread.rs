//! Whether Proxmox can keep a control plane's machines apart.
//!
//! A negative affinity rule is always strict: a member that has no free node stays down. So the
//! rule exists only while every member has a node to fail over to.

use std::collections::BTreeSet;

use crate::{HaSpec, HaView, Vm};

/// What is to become of a control plane's rule.
#[derive(Debug, PartialEq)]
pub(crate) enum Spread<'a> {
    /// The rule is to have these members.
    Wanted(BTreeSet<&'a str>),
    /// A member is about to move, or has yet to show, so the rule stays as it is.
    InFlux,
    /// There is no second member.
    Needless,
    /// There is to be no rule, for this reason.
    Impossible(&'static str),
}

/// The word by which a resource's comment says that it is of the control plane `id`.
pub(crate) fn comment_word(id: &str) -> String {
    format!("spread={id}")
}

pub(crate) fn judge<'a>(wanted: &HaSpec, vm: &Vm, view: &'a HaView) -> Spread<'a> {
    let Some(id) = &wanted.spread else { return Spread::Needless };
    let members = view.resources_with(&comment_word(id));
    if members.len() < 2 {
        return Spread::Needless;
    }
    if !view.config.has_rules {
        return Spread::Impossible("Proxmox VE 8.4 has no rule against that");
    }
    let mut taken = BTreeSet::new();
    for sid in &members {
        let Some(node) = view.layout.locations.get(*sid) else { return Spread::InFlux };
        // A rule would have the HA manager move one of them, which no one has asked for.
        if !taken.insert(node) {
            return Spread::Impossible("two of them share a node; run `capve rebalance`");
        }
    }
    if wanted.moving_to.as_ref().is_some_and(|to| *to != vm.node && taken.contains(to)) {
        return Spread::Impossible("it is being moved beside one");
    }
    for sid in &members {
        let node_rule = view.config.node_rule_of(sid);
        if node_rule.is_some_and(|rule| rule.has_priorities()) {
            return Spread::Impossible("Proxmox allows no such rule beside one with priorities");
        }
        let mut allowed = view.nodes.clone();
        if let Some(rule) = node_rule {
            allowed = rule.allowed(&view.nodes).into_keys().collect();
        }
        let mut usable = allowed.intersection(&view.layout.open_nodes);
        // One that is kept to its node has no failover to lose.
        if allowed.len() > 1 && usable.all(|node| taken.contains(node)) {
            return Spread::Impossible("no node is spare, and a rule would keep a failed one down");
        }
    }
    if taken.iter().any(|node| !view.layout.open_nodes.contains(*node)) {
        return Spread::InFlux;
    }
    Spread::Wanted(members)
}
