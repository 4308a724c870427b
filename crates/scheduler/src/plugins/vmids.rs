//! VMID plugins.

use capve_proxmox::VmId;

use super::{VmIdRule, plugin};
use crate::{VmIdRange, Wishes};

plugin!(
    /// Keeps VMIDs inside the user's range.
    Range = "Range"
);

impl VmIdRule for Range {
    fn describe(&self, wishes: &Wishes) -> Option<String> {
        wishes.vmid_range.map(|range| format!("in {range}"))
    }

    fn allows(&self, wishes: &Wishes, vmid: VmId) -> bool {
        wishes.vmid_range.is_none_or(|range| (range.first..=range.last).contains(&vmid))
    }

    fn bounds(&self, wishes: &Wishes) -> Option<VmIdRange> {
        wishes.vmid_range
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

    fn allows(&self, wishes: &Wishes, vmid: VmId) -> bool {
        wishes.vmid_regex.as_ref().is_none_or(|regex| regex.matches(&vmid.to_string()))
    }
}
