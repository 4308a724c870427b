//! The plugin interfaces, and the plugins in the order in which they run.

mod affinity;
mod filters;
mod scores;
mod vmids;

use crate::{Constraints, Node, Rejection, Request};

pub const FILTERS: &[&dyn Filter] = &[
    &filters::NodeName,
    &filters::NodeRegex,
    &affinity::Affinity,
    &filters::CpuOvercommit,
    &filters::MemoryOvercommit,
];
pub const SCORES: &[&dyn Score] = &[
    &affinity::Affinity,
    &scores::Spread,
    &scores::NodeResource,
    &scores::ImageLocality,
    &scores::Random,
];
pub const VMID_RULES: &[&dyn VmIdRule] = &[&vmids::Range, &vmids::Regex];

pub trait Plugin: Sync {
    /// The plugin's name in the config file.
    fn name(&self) -> &'static str;

    fn on_by_default(&self) -> bool {
        true
    }
}

/// Rules nodes out. The first rejection is the one that the user reads.
pub trait Filter: Plugin {
    /// Checks whether `node`, which is one of `all`, can take the VM.
    fn check(&self, request: &Request, node: &Node, all: &[Node]) -> Result<(), Rejection>;
}

/// Ranks the nodes that passed every filter.
pub trait Score: Plugin {
    /// The score of each of `nodes`, from 0 to 100; higher is better.
    fn scores(&self, request: &Request, nodes: &[&Node], seed: u64) -> Vec<f64>;

    /// The reason that `capve plan` gives for a node that this plugin scores highest.
    fn merit(&self) -> &'static str;

    fn weight(&self) -> f64 {
        1.0
    }
}

/// Narrows the choice of VMID. A VMID must satisfy every rule.
pub trait VmIdRule: Plugin {
    /// The user's constraint for this rule, in words for a message, or `None` if there is none.
    fn describe(&self, constraints: &Constraints) -> Option<String>;

    /// The lowest number from `first` on that the rule allows.
    fn next_allowed(&self, constraints: &Constraints, first: u32) -> Option<u32>;
}

macro_rules! plugin {
    ($(#[$doc:meta])* $type:ident = $name:literal) => {
        $(#[$doc])*
        pub struct $type;

        impl super::Plugin for $type {
            fn name(&self) -> &'static str {
                $name
            }
        }
    };
}

use plugin;
