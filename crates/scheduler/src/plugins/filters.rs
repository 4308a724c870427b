//! Filter plugins.

use super::{Filter, plugin};
use crate::{Node, Rejection, Request};

plugin!(
    /// Passes only the node that the user named.
    NodeName = "NodeName"
);

impl Filter for NodeName {
    fn check(&self, request: &Request, node: &Node, _all: &[Node]) -> Result<(), Rejection> {
        match &request.constraints.node {
            Some(named) if *named != node.name => Err(Rejection::NotNamed(named.clone())),
            _ => Ok(()),
        }
    }
}

plugin!(
    /// Passes the nodes whose name matches the user's regex.
    NodeRegex = "NodeRegex"
);

impl Filter for NodeRegex {
    fn check(&self, request: &Request, node: &Node, _all: &[Node]) -> Result<(), Rejection> {
        match &request.constraints.node_regex {
            Some(regex) if !regex.matches(node.name.as_str()) => {
                Err(Rejection::NoMatch(regex.to_string()))
            }
            _ => Ok(()),
        }
    }
}

plugin!(
    /// Passes the nodes that would stay within their limit of vCPUs for each physical CPU.
    CpuOvercommit = "CPUOvercommit"
);

impl Filter for CpuOvercommit {
    fn check(&self, request: &Request, node: &Node, _all: &[Node]) -> Result<(), Rejection> {
        let wanted = request.size.cpus;
        let committed = node.load.committed.cpus;
        let limit = request.limits.of(node.capacity).cpus;
        if wanted > limit.saturating_sub(committed) {
            return Err(Rejection::CpuOvercommit { wanted, committed, limit });
        }
        Ok(())
    }
}

plugin!(
    /// Passes the nodes that would stay within their limit of committed memory.
    MemoryOvercommit = "MemoryOvercommit"
);

impl Filter for MemoryOvercommit {
    fn check(&self, request: &Request, node: &Node, _all: &[Node]) -> Result<(), Rejection> {
        let limit = request.limits.of(node.capacity).memory;
        let wanted = request.size.memory.0;
        let free = limit.0.saturating_sub(node.load.committed.memory.0);
        if wanted > free {
            return Err(Rejection::MemoryOvercommit {
                wanted_mib: wanted >> 20,
                free_mib: free >> 20,
            });
        }
        Ok(())
    }
}
