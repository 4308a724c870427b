//! Keeps VMs with, or away from, the members of their groups.

use super::{Filter, Score, plugin};
use crate::{GroupRule, Node, Rejection, Request};

plugin!(
    /// The plugin for affinity rules. As a filter it enforces the required ones, and as a score it
    /// follows all.
    Affinity = "Affinity"
);

impl Filter for Affinity {
    fn check(&self, request: &Request, node: &Node, all: &[Node]) -> Result<(), Rejection> {
        let affinity = &request.affinity;
        for GroupRule { group, together, .. } in affinity.rules.iter().filter(|rule| rule.required)
        {
            let has_member = |node: &Node| node.load.members(group) > 0;
            match (together, has_member(node)) {
                (false, true) => return Err(Rejection::HasMember(group.clone())),
                // A group's first member may go anywhere.
                (true, false) if all.iter().any(has_member) => {
                    return Err(Rejection::NoMember(group.clone()));
                }
                _ => {}
            }
        }
        // What another VM requires binds this one too.
        let unwelcome = affinity.tags.iter().find(|tag| node.load.shuns(tag));
        unwelcome.map_or(Ok(()), |tag| Err(Rejection::HasMember(tag.clone())))
    }
}

impl Score for Affinity {
    fn merit(&self) -> &'static str {
        "best for its groups"
    }

    fn scores(&self, request: &Request, nodes: &[&Node], _seed: u64) -> Vec<f64> {
        let rules = &request.affinity.rules;
        let mut met = vec![0.0; nodes.len()];
        for GroupRule { group, together, .. } in rules {
            let members = nodes.iter().map(|node| node.load.members(group));
            let best = if *together { members.clone().max() } else { members.clone().min() };
            for (met, own) in met.iter_mut().zip(members) {
                *met += f64::from(Some(own) == best);
            }
        }
        met.iter().map(|met| 100.0 * met / rules.len().max(1) as f64).collect()
    }

    /// A weight at which one rule of sixteen outweighs the default spread: the user asked for it.
    fn weight(&self) -> f64 {
        1000.0
    }
}
