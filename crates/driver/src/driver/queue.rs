//! Queues a driver for work of which only so much may go on at once.

use capve_proxmox::{Fingerprint, NodeName, StorageId};
use capve_site::{
    Error, Operation, Site, Wake,
    intervals::RESYNC,
    limits::{LimitKey, Permit},
};
use capve_vm::{Claim, Concurrency, Desired, SEED_DRIVE, Vm, Write};

/// A driver's place in a queue. While it has one, it reads nothing.
#[derive(Default)]
pub struct QueueSlot {
    queued_for: Option<((Fingerprint, LimitKey), Operation)>,
    /// The queue that the next write will most likely need. Waiting in it before the VM is read
    /// saves reading the VM again afterwards.
    pub expected: Option<((Fingerprint, LimitKey), Operation)>,
    /// The permit, held from the end of the wait until the write, which may turn out not to be
    /// needed.
    permit: Option<((Fingerprint, LimitKey), Permit)>,
}

/// The caller is woken when it may go on with this.
pub struct Waiting(pub Operation);

impl QueueSlot {
    pub fn resume(&mut self, site: &Site, bounds: Concurrency, wake: &Wake) -> Result<(), Waiting> {
        let Some((limit, operation)) = self.queued_for.take() else { return Ok(()) };
        self.permit = Some((limit.clone(), self.take(site, limit, operation, bounds, wake)?));
        Ok(())
    }

    /// Joins the `expected` queue, if there is one.
    pub fn enter(&mut self, site: &Site, bounds: Concurrency, wake: &Wake) -> Result<(), Waiting> {
        self.queued_for = self.expected.take();
        self.resume(site, bounds, wake)
    }

    pub fn take(
        &mut self,
        site: &Site,
        limit: (Fingerprint, LimitKey),
        operation: Operation,
        bounds: Concurrency,
        wake: &Wake,
    ) -> Result<Permit, Waiting> {
        let held = self.permit.take_if(|(to, _)| *to == limit).map(|(_, permit)| permit);
        held.or_else(|| site.shared.limiters.acquire(&limit, bounds, wake)).ok_or_else(|| {
            self.queued_for = Some((limit, operation));
            Waiting(operation)
        })
    }

    /// Gives back an admission that was not used.
    pub fn end_reconcile(&mut self) {
        self.permit = None;
    }
}

/// The removal that `write` most likely prepares.
pub fn removal_after(write: &Write, want: &Desired, claim: &Claim) -> Option<Write> {
    match write {
        Write::ShutDown(_) if want.is_deleting() => Some(Write::Destroy),
        Write::Configure(change)
            if change.get(SEED_DRIVE).is_some() && want.goal.retires_seed(claim, false) =>
        {
            claim.seed_files().into_iter().next().map(Write::DeleteSeed)
        }
        _ => None,
    }
}

/// What `write` takes that only so many may have at once.
pub async fn limit_key(
    site: &Site,
    claim: &Claim,
    vm: Option<&Vm>,
    write: &Write,
) -> Result<Option<LimitKey>, Error> {
    type Kind = fn(Option<NodeName>, StorageId) -> LimitKey;
    let node = vm.map_or(&claim.node, |vm| &vm.node);
    let claimed = || Some(claim.storages.as_ref()?.disk.clone());
    let (kind, node, storage): (Kind, _, _) = match write {
        Write::Create(_) | Write::Clone { .. } | Write::MoveDisk { .. } | Write::ImportSeed(_) => {
            (LimitKey::DiskCreations, node, claimed())
        }
        Write::ConfigureClone(changes) | Write::Configure(changes) if changes.make_disks() => {
            (LimitKey::DiskCreations, node, claimed())
        }
        Write::Destroy => {
            let root = vm.and_then(|vm| vm.config.boot_disk()?.volume);
            (LimitKey::DiskRemovals, node, root.map(|disk| disk.storage))
        }
        Write::DeleteSeed(file) => {
            (LimitKey::DiskRemovals, &file.node, Some(file.volume.storage.clone()))
        }
        Write::UploadSeed(node) => {
            let Some(seed) = claim.seed.as_ref().filter(|seed| !seed.form.is_snippet()) else {
                return Ok(Some(LimitKey::Logins(node.clone())));
            };
            let route = site.uploads.route(node, &seed.storage).await?;
            return Ok(route.needs_ssh.then_some(LimitKey::RelayedUploads(route.through)));
        }
        _ => return Ok(None),
    };
    let Some(storage) = storage else { return Ok(None) };
    // Any age will do: a call here would come between the identity read and the write.
    let is_shared = site.reader.inventory(2 * RESYNC).await?.is_shared(&storage);
    Ok(Some(kind((!is_shared).then(|| node.clone()), storage)))
}
