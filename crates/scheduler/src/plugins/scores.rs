//! Score plugins.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Plugin, Score, plugin};
use crate::{Node, Request};

plugin!(
    /// Prefers the nodes with the fewest VMs of the request's group.
    Spread = "Spread"
);

impl Score for Spread {
    fn merit(&self) -> &'static str {
        "fewest of its set"
    }

    fn score(&self, _request: &Request, node: &Node, fitting: &[&Node], _seed: u64) -> f64 {
        if fitting.iter().any(|other| other.peers < node.peers) { 0.0 } else { 100.0 }
    }

    /// More than all other scores together: losing a host must not take a quorum with it.
    fn weight(&self) -> f64 {
        10.0
    }
}

plugin!(
    /// Prefers the node that is least loaded once it has the VM, by CPU and memory alike.
    NodeResource = "NodeResource"
);

impl Score for NodeResource {
    fn merit(&self) -> &'static str {
        "lowest load"
    }

    fn score(&self, request: &Request, node: &Node, _fitting: &[&Node], _seed: u64) -> f64 {
        let (after, capacity) = (node.committed + request.size, node.capacity);
        // Falls from 1 towards 0, and still tells overcommitted nodes apart.
        let room = |used: u64, total: u64| total as f64 / (total as f64 + used as f64).max(1.0);
        50.0 * (room(after.cpus, capacity.cpus) + room(after.memory.0, capacity.memory.0))
    }
}

/// Scores at random.
pub struct Random;

impl Plugin for Random {
    fn name(&self) -> &'static str {
        "Random"
    }

    fn on_by_default(&self) -> bool {
        false
    }
}

impl Score for Random {
    fn merit(&self) -> &'static str {
        "drawn by lot"
    }

    fn score(&self, _request: &Request, node: &Node, _fitting: &[&Node], seed: u64) -> f64 {
        let mut hasher = DefaultHasher::new();
        (seed, &node.name).hash(&mut hasher);
        100.0 * hasher.finish() as f64 / u64::MAX as f64
    }
}
