//! What a driver knows of its own requests, which no read of Proxmox can tell.

use std::time::Duration;

use capve_proxmox::{NodeName, VmId, VolumeId};
use capve_site::Operation;
use capve_vm::{Claim, Desired, NewVm, Origin, SeedFile, SeedState, Write};
use tokio::time::Instant;
use uuid::Uuid;

use super::unconfirmed::UnconfirmedWrites;

/// A template's VMID may become another's, so it is not cloned on the strength of an older read.
const ORIGIN_TTL: Duration = Duration::from_secs(10);

/// How long a read is taken to hold where being wrong costs only a retry.
const READ_TRUST_TTL: Duration = Duration::from_secs(3);

/// Searches that begin this close together share their reads.
const SHARED_SEARCH: Duration = Duration::from_secs(60);

/// How long a guest that does not join has to read its seed. It does that in the first minute or two.
const BOOT_TIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct History {
    /// The claim that the rest is about.
    claim: Option<(Uuid, NodeName, VmId)>,
    /// When this driver made that claim, until its VM is provisioned.
    pub placed: Option<Instant>,
    /// Where the VM was last seen.
    pub node: Option<NodeName>,
    /// When the VMID was seen to be free, if no VM has been asked for since the claim was made.
    pub untouched: Option<Instant>,
    /// When the VM was last seen to be off.
    pub off: Option<Instant>,
    /// Since when it has been running whenever it was seen.
    pub running: Option<Instant>,
    pub seed: Option<SeedState>,
    /// The files of the seed that were seen to be deleted.
    pub seed_files_gone: Vec<SeedFile>,
    /// The one that is being deleted, and whether it is the last.
    pub file_being_deleted: Option<(SeedFile, bool)>,
    /// What the last upload was made from.
    pub seed_of: Option<Box<NewVm>>,
    /// How the VM can be made, for which new VM, and as of when.
    pub origin: Option<(Origin, Box<NewVm>, Instant)>,
    pub is_clone_configured: bool,
    /// Whether the VM was shut down, and has had pending changes whenever it was seen running since.
    pub has_restarted: bool,
    pub has_failed_to_correct: bool,
    /// When the HA manager was last written to. An older read of it will not do.
    pub ha_changed: Option<Instant>,
    /// The node and the disks of a VM that we asked to have destroyed.
    pub disks_being_destroyed: Option<(NodeName, Vec<VolumeId>)>,
    /// Whether it was seen to be destroyed, so that a read of it would most likely fail.
    pub is_destroyed: bool,
    /// The disks of that VM that outlive it.
    pub kept_disks: Vec<VolumeId>,
    /// A disk that was found on another VM, that VM, and when.
    pub volume_in_use: Option<(VolumeId, VmId, Instant)>,
    /// The last write, if it was seen to succeed.
    pub last_write: Option<Write>,
    /// When the search that is under way began, and whether that was for a deletion.
    pub search: Option<(Instant, bool)>,
    pub unconfirmed: UnconfirmedWrites,
}

fn key(claim: &Claim) -> (Uuid, NodeName, VmId) {
    (claim.uuid, claim.node.clone(), claim.vmid)
}

impl History {
    /// Starts from nothing, for a claim that this driver is about to make.
    pub fn begin(&mut self, claim: &Claim) {
        *self = Self {
            claim: Some(key(claim)),
            placed: Some(Instant::now()),
            seed: Some(SeedState::Absent),
            untouched: Some(Instant::now()),
            ..Self::default()
        };
    }

    /// A claim that this driver did not make may have anything under way.
    pub fn follow(&mut self, claim: Option<&Claim>) {
        if let Some(claim) = claim.filter(|claim| self.claim != Some(key(claim))) {
            *self = Self {
                claim: Some(key(claim)),
                unconfirmed: UnconfirmedWrites::inherited(),
                ..Self::default()
            };
        }
    }

    /// The time from which on a search may use what others have read. A deletion concludes from
    /// absence, so it takes nothing from before it began.
    pub fn search_start(&mut self, want: &Desired) -> Instant {
        let (now, is_deleting) = (Instant::now(), want.is_deleting());
        let start = if is_deleting { now } else { now.checked_sub(SHARED_SEARCH).unwrap_or(now) };
        self.search.take_if(|(_, was_deleting)| *was_deleting != is_deleting);
        self.search.get_or_insert((start, is_deleting)).0
    }

    /// When the guest will have had the time to read its seed, if its VM runs.
    pub fn booted_at(&self) -> Option<Instant> {
        self.running.map(|since| since + BOOT_TIME)
    }

    pub fn has_booted(&self) -> bool {
        self.booted_at().is_some_and(|at| at <= Instant::now())
    }

    /// Whether a create may go ahead unasked. On a VMID that has been taken since, it only fails.
    pub fn trusts_vmid_to_be_free(&self) -> bool {
        self.untouched.is_some_and(|since| since.elapsed() < READ_TRUST_TTL)
    }

    /// Whether a VM that is being set up may be taken to be still off. Once it has its identity
    /// and its seed, no step harms it if someone has started it.
    pub fn trusts_vm_to_be_off(&self) -> bool {
        let is_between_steps = match self.last_write {
            Some(Write::ConfigureClone(_) | Write::Configure(_)) => self.is_clone_configured,
            Some(Write::Resize(..)) => true,
            _ => false,
        };
        is_between_steps && self.off.is_some_and(|since| since.elapsed() < READ_TRUST_TTL)
    }

    pub fn origin_for(&self, new_vm: &NewVm) -> Option<Origin> {
        let (origin, of, since) = self.origin.as_ref()?;
        (**of == *new_vm && since.elapsed() < ORIGIN_TTL).then(|| origin.clone())
    }

    pub fn succeeded(&mut self, operation: Operation) {
        match operation {
            Operation::UploadSeed => self.seed = Some(SeedState::Stored),
            // Under HA, a start changes the state of the VM's resource.
            Operation::Start => self.ha_changed = Some(Instant::now()),
            Operation::ShutDown => self.has_restarted = true,
            Operation::ConfigureClone => self.is_clone_configured = true,
            Operation::Create | Operation::Destroy => {
                (self.origin, self.is_clone_configured) = (None, false);
                self.is_destroyed = operation == Operation::Destroy;
            }
            Operation::DeleteSeed => {
                let Some((file, is_last)) = self.file_being_deleted.take() else { return };
                self.seed_files_gone.push(file);
                self.seed = is_last.then_some(SeedState::Absent);
            }
            _ => {}
        }
    }

    /// The cause may be that someone deleted a file that the operation needs.
    pub fn failed(&mut self, operation: Operation) {
        self.last_write = None;
        if matches!(
            operation,
            Operation::Create
                | Operation::ConfigureClone
                | Operation::ImportSeed
                | Operation::Start
        ) {
            (self.origin, self.seed) = (None, None);
        }
    }
}
