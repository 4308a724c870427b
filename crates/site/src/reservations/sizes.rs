//! The size of each owner's VM, as far as this manager has seen or granted it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
};

use capve_proxmox::{Fingerprint, VmId};
use capve_vm::{Owner, Usage};
use parking_lot::Mutex;
use uuid::Uuid;

/// Spares a quota the read of every VM, and holds the share of those that are yet to be made or
/// grown. Each size counts for as long as its owner's driver holds it.
#[derive(Default)]
pub struct VmSizes(Mutex<HashMap<Owner, Weak<VmSize>>>);

#[derive(Clone, Copy, Debug)]
pub struct VmSize {
    pub site: Fingerprint,
    pub uuid: Uuid,
    /// Where the VM is, if this is the size that it had when nothing was left to do.
    pub settled_at: Option<VmId>,
    pub usage: Usage,
}

impl VmSizes {
    /// Notes the size of a VM that has settled, in place of any share that it was granted.
    pub fn set(&self, owner: &Owner, size: &Arc<VmSize>) {
        self.0.lock().insert(owner.clone(), Arc::downgrade(size));
    }

    pub(super) fn remove(&self, owner: &Owner) {
        self.0.lock().remove(owner);
    }

    /// The size that `owner`'s VM may have on `site` without asking again.
    pub fn granted(&self, owner: &Owner, site: Fingerprint) -> Usage {
        let size = self.0.lock().get(owner).and_then(Weak::upgrade);
        size.filter(|size| size.site == site).map(|size| size.usage).unwrap_or_default()
    }

    /// The VMIDs on `site` whose sizes are known.
    pub fn settled_vmids(&self, site: Fingerprint) -> HashSet<VmId> {
        let sizes = self.0.lock();
        let on_site = sizes.values().filter_map(Weak::upgrade).filter(|size| size.site == site);
        on_site.filter_map(|size| size.settled_at).collect()
    }

    /// The sizes in `namespace` on `site`, by owner.
    pub fn of_namespace(&self, site: Fingerprint, namespace: &str) -> BTreeMap<String, VmSize> {
        of_namespace(&self.0.lock(), site, namespace)
    }

    /// Grants `owner` the `size` if `check` passes, with no other grant in between. It is given the
    /// sizes in the owner's namespace.
    pub fn grant<E>(
        &self,
        owner: &Owner,
        size: VmSize,
        check: impl FnOnce(BTreeMap<String, VmSize>) -> Result<(), E>,
    ) -> Result<Arc<VmSize>, E> {
        let mut sizes = self.0.lock();
        check(of_namespace(&sizes, size.site, &owner.namespace))?;
        let size = Arc::new(size);
        sizes.insert(owner.clone(), Arc::downgrade(&size));
        Ok(size)
    }
}

fn of_namespace(
    sizes: &HashMap<Owner, Weak<VmSize>>,
    site: Fingerprint,
    namespace: &str,
) -> BTreeMap<String, VmSize> {
    let mut found = BTreeMap::new();
    for (owner, size) in sizes.iter().filter(|(owner, _)| owner.namespace == namespace) {
        if let Some(size) = size.upgrade().filter(|size| size.site == site) {
            found.insert(owner.to_string(), *size);
        }
    }
    found
}
