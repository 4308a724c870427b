//! The nodes that are cordoned, and those where our work keeps failing.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use capve_proxmox::{Fingerprint, NodeName};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::Operation;

/// How long a node where work keeps failing is passed over.
pub const FAILING_TTL: Duration = Duration::from_secs(600);

/// A request to close a node to new VMs.
#[derive(Clone, Debug, PartialEq)]
pub struct Cordon {
    /// The name of the object that asks for it.
    pub name: String,
    pub node: String,
    /// The name of the Proxmox cluster or the fingerprint of its CA, or `None` for any.
    pub site: Option<String>,
}

impl Cordon {
    pub fn is_for_site(&self, identity: Fingerprint, name: &str) -> bool {
        let is_it = |site: &String| site.eq_ignore_ascii_case(name) || site.parse() == Ok(identity);
        self.site.as_ref().is_none_or(is_it)
    }

    pub fn is_for_node(&self, node: &NodeName) -> bool {
        self.node.eq_ignore_ascii_case(node.as_str())
    }
}

#[derive(Default)]
pub struct NodeStates {
    cordons: Mutex<Vec<Cordon>>,
    failures: Mutex<HashMap<(Fingerprint, NodeName), Failure>>,
    /// When each operation last succeeded on each node.
    successes: Mutex<HashMap<(Fingerprint, NodeName, Operation), Instant>>,
}

struct Failure {
    operation: Operation,
    cause: String,
    since: Instant,
}

/// The states of one site's nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteNodeStates {
    cordons: Vec<Cordon>,
    /// The nodes that are passed over, each with the failure that is the cause.
    pub failing: BTreeMap<NodeName, String>,
}

impl SiteNodeStates {
    pub fn cordon_of(&self, node: &NodeName) -> Option<&Cordon> {
        self.cordons.iter().find(|cordon| cordon.is_for_node(node))
    }
}

impl NodeStates {
    pub fn set_cordons(&self, mut cordons: Vec<Cordon>) {
        cordons.sort_by(|a, b| a.name.cmp(&b.name));
        *self.cordons.lock() = cordons;
    }

    /// The states at the site that has this identity and name. A site that has not answered has none.
    pub fn of(&self, site: Option<(Fingerprint, String)>) -> SiteNodeStates {
        let Some((identity, name)) = site else { return SiteNodeStates::default() };
        let mut cordons = self.cordons.lock().clone();
        cordons.retain(|cordon| cordon.is_for_site(identity, &name));
        let mut failures = self.failures.lock();
        failures.retain(|_, failure| failure.since.elapsed() < FAILING_TTL);
        let here = failures.iter().filter(|((site, _), _)| *site == identity);
        let failing = here.map(|((_, node), failure)| (node.clone(), failure.cause.clone()));
        SiteNodeStates { cordons, failing: failing.collect() }
    }

    /// Has `node` passed over, as `operation` has kept failing there from `first_failure` on. Returns
    /// false if it is passed over already, or if the operation has worked there since.
    pub fn blame(
        &self,
        site: Fingerprint,
        node: &NodeName,
        operation: Operation,
        cause: &str,
        first_failure: Instant,
    ) -> bool {
        let last_success = self.successes.lock().get(&(site, node.clone(), operation)).copied();
        let mut failures = self.failures.lock();
        let key = (site, node.clone());
        if failures.contains_key(&key) || last_success.is_some_and(|at| at > first_failure) {
            return false;
        }
        failures.insert(key, Failure { operation, cause: cause.to_owned(), since: Instant::now() });
        true
    }

    /// Notes that `operation` has worked on `node`, which ends any blame for that.
    pub fn note_success(&self, site: Fingerprint, node: &NodeName, operation: Operation) {
        self.successes.lock().insert((site, node.clone(), operation), Instant::now());
        let key = (site, node.clone());
        self.failures.lock().retain(|of, failure| *of != key || failure.operation != operation);
    }
}
