//! Which of this installation's VMs has which IP and MAC addresses, or is about to get them.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use capve_vm::{AddressConflict, AddressUse, Claim, Owner};
use parking_lot::Mutex;

/// A VM that has addresses.
pub struct AddressHolder {
    /// What a message calls it, and what would free its addresses.
    pub description: String,
    pub uses: Vec<AddressUse>,
}

/// Addresses that are promised to an owner for as long as this is kept.
pub type AddressReservation = Arc<AddressHolder>;

/// A view of the claims, which are the truth, and of the reservations that are yet to show in one.
#[derive(Default)]
pub struct AddressLedger(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    claimed: HashMap<Owner, AddressHolder>,
    reserved: HashMap<Owner, Weak<AddressHolder>>,
    /// The addresses of abandoned VMs, by the object that keeps their records.
    abandoned: HashMap<Owner, Vec<AddressHolder>>,
}

impl AddressHolder {
    pub fn conflict(&self, wanted: &[AddressUse]) -> Option<AddressConflict> {
        let taken = wanted.iter().find(|it| self.uses.iter().any(|own| own.collides_with(it)))?;
        Some(AddressConflict { address: taken.address, holder: self.description.clone() })
    }
}

fn describe(owner: &Owner) -> String {
    format!("the VM of {owner}; give this one another, or wait until that is gone")
}

impl AddressLedger {
    pub(crate) fn insert(&self, claim: &Claim) {
        let holder = AddressHolder { description: describe(&claim.owner), uses: claim.addresses() };
        self.0.lock().claimed.insert(claim.owner.clone(), holder);
    }

    pub(crate) fn remove(&self, owner: &Owner) {
        self.0.lock().claimed.remove(owner);
    }

    /// Replaces what `record_owner` holds for VMs whose owners have gone.
    pub fn set_abandoned(&self, record_owner: Owner, holders: Vec<AddressHolder>) {
        let abandoned = &mut self.0.lock().abandoned;
        abandoned.insert(record_owner, holders);
        abandoned.retain(|_, holders| !holders.is_empty());
    }

    /// Promises `uses` to `owner`, unless another has one of them.
    pub fn reserve(
        &self,
        owner: &Owner,
        uses: Vec<AddressUse>,
    ) -> Result<AddressReservation, AddressConflict> {
        let entries = &mut *self.0.lock();
        entries.reserved.retain(|other, holder| other != owner && holder.strong_count() > 0);
        let reserved = Vec::from_iter(entries.reserved.values().filter_map(Weak::upgrade));
        let claimed = entries.claimed.iter().filter(|(other, _)| *other != owner);
        let others = (entries.abandoned.values().flatten())
            .chain(claimed.map(|(_, holder)| holder))
            .chain(reserved.iter().map(Arc::as_ref));
        // With several holders, the same one is named each time.
        let conflicts = others.filter_map(|holder| holder.conflict(&uses));
        if let Some(conflict) = conflicts.min_by(|a, b| a.holder.cmp(&b.holder)) {
            return Err(conflict);
        }
        let reservation = Arc::new(AddressHolder { description: describe(owner), uses });
        entries.reserved.insert(owner.clone(), Arc::downgrade(&reservation));
        Ok(reservation)
    }
}
