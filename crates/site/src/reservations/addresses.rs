//! Which of this installation's VMs has which IP and MAC addresses, or is about to get them.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use capve_vm::{Address, AddressConflict, AddressUse, Claim, Owner};
use parking_lot::Mutex;

/// A VM that has addresses.
pub struct AddressHolder {
    /// What a message calls it, and what would free its addresses.
    pub description: String,
    pub uses: Vec<AddressUse>,
}

/// The addresses of one owner's VM.
pub struct OwnedAddresses {
    owner: Owner,
    uses: Vec<AddressUse>,
}

/// Addresses that are promised to an owner for as long as this is kept.
pub type AddressReservation = Arc<OwnedAddresses>;

/// A view of the claims, which are the truth, and of the reservations that are yet to show in one.
#[derive(Default)]
pub struct AddressLedger(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    claimed: HashMap<Owner, AddressReservation>,
    /// Every reservation, claimed or not, under each of its addresses.
    by_address: HashMap<Address, Vec<Weak<OwnedAddresses>>>,
    /// The addresses of abandoned VMs, by the object that keeps their records.
    abandoned: HashMap<Owner, Vec<AddressHolder>>,
}

impl AddressHolder {
    pub fn conflict(&self, wanted: &[AddressUse]) -> Option<AddressConflict> {
        let taken = wanted.iter().find(|it| self.uses.iter().any(|own| own.collides_with(it)))?;
        Some(AddressConflict { address: taken.address, holder: self.description.clone() })
    }
}

impl OwnedAddresses {
    fn holder(&self) -> AddressHolder {
        let owner = &self.owner;
        AddressHolder {
            description: format!(
                "the VM of {owner}; give this one another, or wait until that is gone"
            ),
            uses: self.uses.clone(),
        }
    }
}

impl Entries {
    /// A reservation of `uses`, which is that of the owner's claim if they are the same.
    fn add(&mut self, owner: &Owner, mut uses: Vec<AddressUse>) -> AddressReservation {
        if let Some(claimed) = self.claimed.get(owner).filter(|claimed| claimed.uses == uses) {
            return claimed.clone();
        }
        uses.shrink_to_fit();
        let reservation = Arc::new(OwnedAddresses { owner: owner.clone(), uses });
        for used in &reservation.uses {
            let holders = self.by_address.entry(used.address).or_default();
            holders.retain(|holder| holder.strong_count() > 0);
            holders.push(Arc::downgrade(&reservation));
        }
        reservation
    }
}

impl AddressLedger {
    pub(crate) fn insert(&self, claim: &Claim) {
        let entries = &mut *self.0.lock();
        let reservation = entries.add(&claim.owner, claim.addresses());
        entries.claimed.insert(claim.owner.clone(), reservation);
    }

    pub(crate) fn remove(&self, owner: &Owner) {
        let entries = &mut *self.0.lock();
        entries.claimed.remove(owner);
        entries.by_address.retain(|_, holders| holders.iter().any(|it| it.strong_count() > 0));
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
        let known = uses.iter().filter_map(|used| entries.by_address.get(&used.address)).flatten();
        let reserved = known.filter_map(Weak::upgrade).filter(|held| held.owner != *owner);
        let reserved = Vec::from_iter(reserved.map(|held| held.holder()));
        let others = entries.abandoned.values().flatten().chain(&reserved);
        // With several holders, the same one is named each time.
        let conflicts = others.filter_map(|holder| holder.conflict(&uses));
        if let Some(conflict) = conflicts.min_by(|a, b| a.holder.cmp(&b.holder)) {
            return Err(conflict);
        }
        Ok(entries.add(owner, uses))
    }
}
