//! Score plugins.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Plugin, Score, plugin};
use crate::{Node, Request};

plugin!(
    /// Prefers the nodes with the fewest VMs of the request's set.
    Spread = "Spread"
);

impl Score for Spread {
    fn merit(&self) -> &'static str {
        "fewest of its set"
    }

    fn scores(&self, request: &Request, nodes: &[&Node], _seed: u64) -> Vec<f64> {
        let Some(set) = &request.affinity.set else { return vec![0.0; nodes.len()] };
        // Its own generation counts first: that is what a rollout leaves.
        let crowding = |node: &&Node| node.load.peers(set).map(|peers| node.crowding(peers));
        let least = nodes.iter().map(crowding).reduce(|a, b| if b < a { b } else { a });
        nodes.iter().map(|node| if Some(crowding(node)) > least { 0.0 } else { 100.0 }).collect()
    }

    /// More than load and chance together: losing a host must not take a quorum with it.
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

    fn scores(&self, request: &Request, nodes: &[&Node], _seed: u64) -> Vec<f64> {
        // Falls from 1 towards 0, and still tells overcommitted nodes apart.
        let room = |used: u64, total: u64| total as f64 / (total as f64 + used as f64).max(1.0);
        let score = |node: &&Node| {
            let after = node.load.committed + request.size;
            let capacity = node.capacity;
            50.0 * (room(after.cpus, capacity.cpus) + room(after.memory.0, capacity.memory.0))
        };
        nodes.iter().map(score).collect()
    }
}

plugin!(
    /// Prefers a node that has the image already.
    ImageLocality = "ImageLocality"
);

impl Score for ImageLocality {
    fn merit(&self) -> &'static str {
        "has the image"
    }

    fn scores(&self, request: &Request, nodes: &[&Node], _seed: u64) -> Vec<f64> {
        let is_warm = |node: &Node| request.warm_nodes.contains(&node.name);
        nodes.iter().map(|node| if is_warm(node) { 100.0 } else { 0.0 }).collect()
    }

    /// A weight that decides only among equals: a download is soon over, and a VM stays.
    fn weight(&self) -> f64 {
        0.0001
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

    fn scores(&self, _request: &Request, nodes: &[&Node], seed: u64) -> Vec<f64> {
        let draw = |node: &&Node| {
            let mut hasher = DefaultHasher::new();
            (seed, &node.name).hash(&mut hasher);
            100.0 * hasher.finish() as f64 / u64::MAX as f64
        };
        nodes.iter().map(draw).collect()
    }
}
