//! What has been promised on each Proxmox cluster, across all credentials.

mod addresses;
mod sizes;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use capve_proxmox::{ByteSize, Fingerprint, NodeName, Permissions, StorageId, VmId};
use capve_scheduler::{Footprint, Ledger, NoFit, Placement, Request, Reservation, Snapshot};
use capve_vm::{Claim, Owner, Stage};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::addresses::AddressLedger;
use crate::{intervals::POLL_INTERVAL, node_states::SiteNodeStates, reader::Inventory};

pub use self::{
    addresses::{AddressHolder, AddressReservation},
    sizes::{VmSize, VmSizes},
};

/// Long enough for every request and sample about a VMID's last owner to have passed.
pub(crate) const VMID_REUSE_DELAY: Duration = Duration::from_secs(600);

/// A view of the claims on the owners' objects, which are the truth. The controller enters every
/// claim before its first reconcile.
#[derive(Default)]
pub struct ReservationCache {
    pub addresses: AddressLedger,
    pub sizes: VmSizes,
    by_site: Mutex<HashMap<Fingerprint, SiteReservations>>,
    removed: Mutex<HashMap<Owner, Instant>>,
    /// VMs whose owners have gone, by the object that keeps their records.
    abandoned: Mutex<HashMap<Owner, Vec<(Fingerprint, VmId)>>>,
}

#[derive(Default)]
pub(crate) struct SiteReservations {
    ledger: Ledger,
    /// The owners whose VMs are set up, so that Proxmox's own figures count them.
    set_up: HashSet<String>,
    freed: HashMap<VmId, Instant>,
    /// The room that each migrating VM takes on its target. Proxmox lists it on its source.
    moves: HashMap<VmId, MoveReservation>,
    /// Counting every guest takes far longer than a choice, so a burst counts once.
    snapshot: Option<(SnapshotKey, Snapshot)>,
}

#[derive(Clone, Debug)]
pub struct MoveReservation {
    pub target: NodeName,
    pub volumes: Vec<(StorageId, ByteSize)>,
}

/// What a snapshot is made from, besides the reservations.
#[derive(Clone)]
pub(crate) struct SnapshotKey(Weak<Inventory>, Weak<Permissions>, Vec<VmId>, SiteNodeStates);

impl SnapshotKey {
    pub fn new(
        inventory: &Arc<Inventory>,
        held: &Arc<Permissions>,
        abandoned: &[VmId],
        states: &SiteNodeStates,
    ) -> Self {
        Self(Arc::downgrade(inventory), Arc::downgrade(held), abandoned.to_vec(), states.clone())
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0) && self.1.ptr_eq(&other.1) && self.2 == other.2 && self.3 == other.3
    }
}

impl SiteReservations {
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn reserve(&mut self, owner: &str, reservation: Reservation) {
        self.ledger.reserve(owner, reservation);
        self.snapshot = None;
    }

    pub fn release(&mut self, owner: &str) -> Option<Reservation> {
        self.set_up.remove(owner);
        self.ledger.release(owner).inspect(|_| self.snapshot = None)
    }

    /// Replaces `owner`'s reservation with what `choose` picks from a snapshot. With no `snapshot_key`, that
    /// is made for this request alone.
    pub fn place(
        &mut self,
        owner: &str,
        request: &Request,
        snapshot_key: Option<&SnapshotKey>,
        take_snapshot: impl FnOnce(&Self) -> Snapshot,
        choose: impl FnOnce(&mut Snapshot) -> Result<Placement, NoFit>,
    ) -> Result<Placement, NoFit> {
        self.release(owner);
        let kept = self
            .snapshot
            .take()
            .filter(|(of, _)| snapshot_key.is_some_and(|snapshot_key| snapshot_key.is(of)));
        let mut snapshot = kept.map_or_else(|| take_snapshot(self), |(_, snapshot)| snapshot);
        let placement = choose(&mut snapshot);
        if let Ok(placement) = &placement {
            let reservation = Reservation::new(request, placement);
            snapshot.admit(&reservation);
            self.ledger.reserve(owner, reservation);
        }
        self.snapshot = snapshot_key.map(|snapshot_key| (snapshot_key.clone(), snapshot));
        placement
    }

    pub fn is_set_up(&self, owner: &str) -> bool {
        self.set_up.contains(owner)
    }

    pub fn move_of(&self, vmid: VmId) -> Option<&MoveReservation> {
        self.moves.get(&vmid)
    }

    pub fn lately_freed_vmids(&self) -> impl Iterator<Item = VmId> {
        self.freed
            .iter()
            .filter(|(_, since)| since.elapsed() < VMID_REUSE_DELAY)
            .map(|(vmid, _)| *vmid)
    }
}

impl ReservationCache {
    /// Counts a claim's VM against its node.
    pub fn insert(&self, claim: &Claim, footprint: Footprint) {
        self.addresses.insert(claim);
        let owner = claim.owner.to_string();
        let mut by_site = self.by_site.lock();
        let storage = claim.storages.as_ref().map(|storages| storages.disk.clone());
        let reservation =
            Reservation { vmid: claim.vmid, node: claim.node.clone(), storage, footprint };
        if by_site.get(&claim.site).and_then(|reserved| reserved.ledger.of(&owner))
            != Some(&reservation)
        {
            for reserved in by_site.values_mut() {
                reserved.release(&owner);
            }
            by_site.entry(claim.site).or_default().reserve(&owner, reservation);
        }
        if claim.stage == Stage::Started {
            by_site.entry(claim.site).or_default().set_up.insert(owner);
        }
    }

    /// Frees the room of an owner that is gone, and keeps its VMID from being reused for a while.
    pub fn remove(&self, owner: &Owner) {
        self.addresses.remove(owner);
        self.sizes.remove(owner);
        let mut removed = self.removed.lock();
        removed.retain(|_, since| since.elapsed() < POLL_INTERVAL);
        removed.insert(owner.clone(), Instant::now());
        drop(removed);
        for reserved in self.by_site.lock().values_mut() {
            if let Some(reservation) = reserved.release(&owner.to_string()) {
                reserved.freed.retain(|_, since| since.elapsed() < VMID_REUSE_DELAY);
                reserved.freed.insert(reservation.vmid, Instant::now());
            }
        }
    }

    /// Reserves room for a VM on the node that it migrates to, or with `None` gives that back.
    pub fn set_move(&self, site: Fingerprint, vmid: VmId, reservation: Option<MoveReservation>) {
        self.with(site, |reserved| {
            match reservation {
                Some(reservation) => reserved.moves.insert(vmid, reservation),
                None => reserved.moves.remove(&vmid),
            };
            reserved.snapshot = None;
        });
    }

    /// Whether an object of `owner`'s name has gone since a poll that may still be in use.
    pub fn was_removed_lately(&self, owner: &Owner) -> bool {
        self.removed.lock().get(owner).is_some_and(|since| since.elapsed() < POLL_INTERVAL)
    }

    /// How long ago any object has gone, if that was lately.
    pub fn time_since_last_removal(&self) -> Duration {
        self.removed.lock().values().map(Instant::elapsed).min().unwrap_or(Duration::MAX)
    }

    /// Takes back a reservation that never became a claim.
    pub fn cancel(&self, site: Fingerprint, owner: &Owner) {
        self.with(site, |reserved| reserved.release(&owner.to_string()));
    }

    /// Replaces what `record_owner` holds. Such a VMID is not handed out, and its VM not adopted.
    pub fn set_abandoned<'a>(&self, record_owner: Owner, claims: impl Iterator<Item = &'a Claim>) {
        let mut abandoned = self.abandoned.lock();
        abandoned.insert(record_owner, claims.map(|claim| (claim.site, claim.vmid)).collect());
        abandoned.retain(|_, vms| !vms.is_empty());
    }

    /// An owner other than `owner` whose claim names `vmid`.
    pub fn other_holder(&self, site: Fingerprint, vmid: VmId, owner: &Owner) -> Option<String> {
        let own = owner.to_string();
        self.with(site, |reserved| {
            reserved.ledger.holders(vmid).find(|it| *it != own).map(String::from)
        })
    }

    /// The reservations of the owners in `namespace`, each with its owner and whether its VM is set up.
    pub fn of_namespace(
        &self,
        site: Fingerprint,
        namespace: &str,
    ) -> Vec<(String, Reservation, bool)> {
        let is_in_it = |owner: &str| owner.parse().is_ok_and(|it: Owner| it.namespace == namespace);
        self.with(site, |reserved| {
            let own = reserved.ledger.by_owner().iter().filter(|(owner, _)| is_in_it(owner));
            own.map(|(owner, it)| (owner.clone(), it.clone(), reserved.is_set_up(owner))).collect()
        })
    }

    pub fn claimed_vmids(&self, site: Fingerprint) -> BTreeSet<VmId> {
        self.with(site, |reserved| reserved.ledger.reservations().map(|it| it.vmid).collect())
    }

    pub fn abandoned_vmids(&self, site: Fingerprint) -> Vec<VmId> {
        self.abandoned
            .lock()
            .values()
            .flatten()
            .filter(|(of, _)| *of == site)
            .map(|(_, vmid)| *vmid)
            .collect()
    }

    /// Runs `work` with no other placement in between, on any site.
    pub(crate) fn with_all<T>(
        &self,
        work: impl FnOnce(&mut HashMap<Fingerprint, SiteReservations>) -> T,
    ) -> T {
        work(&mut self.by_site.lock())
    }

    /// Runs `work` with no other placement in between.
    pub(crate) fn with<T>(
        &self,
        site: Fingerprint,
        work: impl FnOnce(&mut SiteReservations) -> T,
    ) -> T {
        work(self.by_site.lock().entry(site).or_default())
    }
}
