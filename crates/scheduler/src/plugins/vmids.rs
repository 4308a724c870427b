//! VMID plugins.

use super::{VmIdRule, plugin};
use crate::Constraints;

plugin!(
    /// Keeps VMIDs inside the user's range.
    Range = "Range"
);

impl VmIdRule for Range {
    fn describe(&self, constraints: &Constraints) -> Option<String> {
        constraints.vmid_range.map(|range| format!("in {range}"))
    }

    fn next_allowed(&self, constraints: &Constraints, first: u32) -> Option<u32> {
        constraints.vmid_range.map_or(Some(first), |range| range.next_from(first))
    }
}

plugin!(
    /// Allows the VMIDs that match the user's regex.
    Regex = "Regex"
);

impl VmIdRule for Regex {
    fn describe(&self, constraints: &Constraints) -> Option<String> {
        constraints.vmid_regex.as_ref().map(|regex| format!("that matches {regex}"))
    }

    fn next_allowed(&self, constraints: &Constraints, first: u32) -> Option<u32> {
        match &constraints.vmid_regex {
            Some(regex) => regex.next_match(first),
            None => Some(first),
        }
    }
}
