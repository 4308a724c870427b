//! What was last found of the places of the VMs that are watched.

use std::collections::BTreeMap;

use capve_proxmox::Fingerprint;
use capve_scheduler::Violation;
use capve_vm::Owner;
use parking_lot::Mutex;

/// What is wrong with the place of each watched VM of one site, if anything, by its owner.
type OfSite = BTreeMap<String, Option<Violation>>;

#[derive(Default)]
pub struct Violations(Mutex<Vec<(Fingerprint, OfSite)>>);

impl Violations {
    /// Whether the owner's VM is well placed, or `None` if that has not been looked at.
    pub fn of(&self, owner: &Owner) -> Option<Result<(), Violation>> {
        let name = owner.to_string();
        let found = self.0.lock().iter().find_map(|(_, owners)| owners.get(&name).cloned())?;
        Some(found.map_or(Ok(()), Err))
    }

    /// Stores what was `found` at `site`, and returns the owners for which that is new.
    pub fn replace(&self, site: Fingerprint, found: OfSite) -> Vec<Owner> {
        let mut sites = self.0.lock();
        let earlier = sites.extract_if(.., |(known, _)| *known == site).next().map(|(_, it)| it);
        let earlier = earlier.unwrap_or_default();
        let changed = found.iter().filter(|(owner, now)| earlier.get(*owner) != Some(now));
        let changed = changed.flat_map(|(owner, _)| owner.parse()).collect();
        sites.push((site, found));
        changed
    }
}
