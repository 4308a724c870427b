//! Waits for a turn at what only so many may do at once.

use capve_proxmox::{Fingerprint, NodeName, StorageId};
use capve_vm::{Claim, Concurrency, Vm, Write};

use crate::{
    Error, Operation, Site, Wake,
    limits::{Permit, Scarce},
    watch::RESYNC,
};

/// A driver's place in a line. While it has one, it reads nothing.
#[derive(Default)]
pub struct Turn {
    line: Option<((Fingerprint, Scarce), Operation)>,
    /// Held from the end of the wait until the write, which may turn out not to be needed.
    admission: Option<((Fingerprint, Scarce), Permit)>,
}

/// The caller is woken when it may go on with this.
pub struct Waiting(pub Operation);

impl Turn {
    pub fn resume(&mut self, site: &Site, bounds: Concurrency, wake: &Wake) -> Result<(), Waiting> {
        let Some((gate, operation)) = self.line.take() else { return Ok(()) };
        self.admission = Some((gate.clone(), self.take(site, gate, operation, bounds, wake)?));
        Ok(())
    }

    pub fn take(
        &mut self,
        site: &Site,
        gate: (Fingerprint, Scarce),
        operation: Operation,
        bounds: Concurrency,
        wake: &Wake,
    ) -> Result<Permit, Waiting> {
        let held = self.admission.take_if(|(to, _)| *to == gate).map(|(_, permit)| permit);
        held.or_else(|| site.commons.gates.enter(&gate, bounds, wake)).ok_or_else(|| {
            self.line = Some((gate, operation));
            Waiting(operation)
        })
    }

    /// Gives back an admission that was not used.
    pub fn end_pass(&mut self) {
        self.admission = None;
    }
}

/// What `write` takes that only so many may have at once.
pub async fn scarce(
    site: &Site,
    claim: &Claim,
    vm: Option<&Vm>,
    write: &Write,
) -> Result<Option<Scarce>, Error> {
    type Kind = fn(Option<NodeName>, StorageId) -> Scarce;
    let node = vm.map_or(&claim.node, |vm| &vm.node);
    let claimed = || Some(claim.storages.as_ref()?.disk.clone());
    let (kind, node, storage): (Kind, _, _) = match write {
        Write::Create(_) | Write::Clone { .. } | Write::MoveDisk { .. } | Write::ImportSeed(_) => {
            (Scarce::Making, node, claimed())
        }
        Write::ConfigureClone(changes) | Write::Configure(changes) if changes.make_disks() => {
            (Scarce::Making, node, claimed())
        }
        Write::Destroy => {
            let root = vm.and_then(|vm| vm.config.boot_disk()?.volume);
            (Scarce::Freeing, node, root.map(|disk| disk.storage))
        }
        Write::DeleteSeed(file) => (Scarce::Freeing, &file.node, Some(file.volume.storage.clone())),
        Write::UploadSeed(node) => {
            let Some(seed) = claim.seed.as_ref().filter(|seed| !seed.form.is_snippet()) else {
                return Ok(Some(Scarce::Logins(node.clone())));
            };
            let route = site.upload_route(node, &seed.storage).await?;
            return Ok(route.needs_ssh.then_some(Scarce::RelayedUploads(route.through)));
        }
        _ => return Ok(None),
    };
    let Some(storage) = storage else { return Ok(None) };
    // Any age will do: a call here would come between the identity read and the write.
    let is_shared = site.inventory(2 * RESYNC).await?.is_shared(&storage);
    Ok(Some(kind((!is_shared).then(|| node.clone()), storage)))
}
