//! Tells a node's fault from a spec's, by trying the same VM on another node.

use std::time::Duration;

use capve_proxmox::{Fingerprint, NodeName};
use capve_site::{Error, NodeStates, Operation, SiteNodeStates};
use tokio::time::Instant;

use crate::report::DriverEvent;

/// How often, and for how long, an operation must fail before another node is tried.
const FAILURES: u32 = 3;
const FAILING_FOR: Duration = Duration::from_secs(30);
/// How many nodes a VM leaves. One that fails on the next as well is itself at fault.
const MOST_MOVES: usize = 2;

/// One VM's failures, on its node and on those that it has left.
#[derive(Default)]
pub struct NodeFailures {
    current: Option<Streak>,
    left: Vec<Streak>,
}

/// The failures in a row of one operation on one node.
struct Streak {
    node: NodeName,
    operation: Operation,
    count: u32,
    since: Instant,
    cause: String,
    /// Whether other VMs would fail there too, if the node is at fault.
    concerns_others: bool,
}

impl Streak {
    fn is_long(&self) -> bool {
        self.count >= FAILURES && self.since.elapsed() >= FAILING_FOR
    }

    fn blame(&self, site: Fingerprint, states: &NodeStates) -> Option<DriverEvent> {
        let Self { node, operation, cause, since, .. } = self;
        if !self.concerns_others || !states.blame(site, node, *operation, cause, *since) {
            return None;
        }
        Some(DriverEvent::NodeFailing { node: node.clone(), cause: cause.clone() })
    }
}

impl NodeFailures {
    /// Counts `error`, if `node` could be its cause. Returns the event if that is now proven.
    pub fn note_failure(
        &mut self,
        site: Fingerprint,
        node: &NodeName,
        error: &Error,
        states: &NodeStates,
    ) -> Option<DriverEvent> {
        use Operation::{BuildBase, ConfigureClone, Create, Download, MoveDisk, Start, UploadSeed};
        let Error::Task { operation, cause, .. } = error else { return None };
        let makes_vm = matches!(
            operation,
            Download | BuildBase | UploadSeed | Create | ConfigureClone | MoveDisk | Start
        );
        if !makes_vm || cause.is_lock_timeout() || cause.is_about_image() {
            return None;
        }
        self.note_node(node);
        self.current.take_if(|streak| streak.operation != *operation);
        let streak = self.current.get_or_insert_with(|| Streak {
            node: node.clone(),
            operation: *operation,
            count: 0,
            since: Instant::now(),
            cause: error.to_string(),
            concerns_others: !cause.is_about_vm_on_node(),
        });
        streak.count += 1;
        if cause.is_about_node() && streak.count >= FAILURES {
            streak.blame(site, states)
        } else {
            None
        }
    }

    /// Blames the nodes where the same VM failed at what has now worked on `node`.
    pub fn note_success(
        &mut self,
        site: Fingerprint,
        node: &NodeName,
        operation: Operation,
        states: &NodeStates,
    ) -> Vec<DriverEvent> {
        states.note_success(site, node, operation);
        self.note_node(node);
        // A VM that has been made shows that its image could be fetched.
        let is_passed = |streak: &mut Streak| match streak.operation {
            Operation::Download | Operation::BuildBase => operation == Operation::Create,
            failed => failed == operation,
        };
        self.current.take_if(is_passed);
        let passed = self.left.extract_if(.., is_passed).filter(|streak| streak.node != *node);
        passed.filter_map(|streak| streak.blame(site, states)).collect()
    }

    /// Notes that the VM is on `node`, which it may have been moved to.
    fn note_node(&mut self, node: &NodeName) {
        if let Some(streak) = self.current.take_if(|streak| streak.node != *node)
            && streak.is_long()
        {
            self.left.push(streak);
        }
    }

    /// Whether the VM had better be on another node than the one where it last failed.
    pub fn is_failing(&self, states: &SiteNodeStates) -> bool {
        let is_bad =
            |streak: &Streak| streak.is_long() || states.failing.contains_key(&streak.node);
        self.left.len() < MOST_MOVES && self.current.as_ref().is_some_and(is_bad)
    }

    /// Ends the streak of a VM that is being placed again. Returns the event that says why.
    pub fn leave(&mut self) -> Option<DriverEvent> {
        let streak = self.current.take()?;
        let event =
            DriverEvent::LeftNode { node: streak.node.clone(), cause: streak.cause.clone() };
        self.left.push(streak);
        Some(event)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeName> {
        self.left.iter().chain(&self.current).map(|streak| streak.node.clone())
    }
}
