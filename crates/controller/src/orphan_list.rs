//! The orphans that the last sweep of each site has found.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use capve_api::conditions::Reason;
use capve_diagnosis::ConditionDetail;
use capve_proxmox::Fingerprint;
use capve_site::Unclaimed;
use parking_lot::Mutex;

/// How many orphans a condition names.
const NAMED: usize = 10;

/// What the last sweep found, by site.
#[derive(Default)]
pub struct Orphans(Mutex<HashMap<Fingerprint, Vec<Unclaimed>>>);

impl Orphans {
    pub(crate) fn of_site(&self, site: Fingerprint) -> Option<Vec<Unclaimed>> {
        self.0.lock().get(&site).cloned()
    }

    pub(crate) fn replace(&self, found: HashMap<Fingerprint, Vec<Unclaimed>>) {
        *self.0.lock() = found;
    }

    /// The number of orphans of each kind.
    pub(crate) fn counts(&self) -> BTreeMap<&'static str, i64> {
        let mut counts = BTreeMap::from([("vm", 0), ("seed", 0), ("disk", 0)]);
        for orphan in self.0.lock().values().flatten() {
            let kind = match orphan {
                Unclaimed::Vm { .. } => "vm",
                Unclaimed::Seed { .. } => "seed",
                Unclaimed::Disk(_) => "disk",
            };
            *counts.entry(kind).or_default() += 1;
        }
        counts
    }

    /// The orphans on `sites`, but for the VMs of other namespaces. `None` until the sites have
    /// been swept.
    pub fn outcome(
        &self,
        sites: &[Fingerprint],
        namespace: &str,
    ) -> Option<Result<(), ConditionDetail>> {
        let all = self.0.lock();
        let mut names = BTreeSet::new();
        for site in sites {
            let may_be_shown = |orphan: &&Unclaimed| match orphan {
                Unclaimed::Vm { line, .. } => line.is_of_namespace(namespace),
                _ => true,
            };
            names.extend(all.get(site)?.iter().filter(may_be_shown).map(describe));
        }
        if names.is_empty() {
            return Some(Ok(()));
        }
        let mut shown = Vec::from_iter(names.iter().take(NAMED).cloned());
        if names.len() > NAMED {
            shown.push(format!("{} more", names.len() - NAMED));
        }
        let message = format!(
            "no object names {}; remove each in Proxmox, or apply a VM's object again. To keep a VM, take its capve-owner line out of its notes",
            shown.join(", ")
        );
        Some(Err(ConditionDetail::new(Reason::OrphansFound, message)))
    }
}

pub(crate) fn describe(orphan: &Unclaimed) -> String {
    match orphan {
        Unclaimed::Vm { vmid, line } => format!("VM {vmid} of {}", line.owner),
        Unclaimed::Seed { volume, .. } => format!("the seed {volume}"),
        Unclaimed::Disk(volume) => format!("the disk {volume}"),
    }
}
