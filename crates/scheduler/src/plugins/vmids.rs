//! VMID plugins.

use super::{VmIdRule, plugin};
use crate::Wishes;

plugin!(
    /// Keeps VMIDs inside the user's range.
    Range = "Range"
);

impl VmIdRule for Range {
    fn describe(&self, wishes: &Wishes) -> Option<String> {
        wishes.vmid_range.map(|range| format!("in {range}"))
    }

    fn next_allowed(&self, wishes: &Wishes, first: u32) -> Option<u32> {
        match wishes.vmid_range {
            Some(range) if first > range.last.get() => None,
            Some(range) => Some(first.max(range.first.get())),
            None => Some(first),
        }
    }
}

plugin!(
    /// Allows the VMIDs that match the user's regex.
    Regex = "Regex"
);

impl VmIdRule for Regex {
    fn describe(&self, wishes: &Wishes) -> Option<String> {
        wishes.vmid_regex.as_ref().map(|regex| format!("that matches {regex}"))
    }

    fn next_allowed(&self, wishes: &Wishes, first: u32) -> Option<u32> {
        match &wishes.vmid_regex {
            Some(regex) => regex.next_match(first),
            None => Some(first),
        }
    }
}
