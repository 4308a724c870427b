//! What a driver knows of its own requests, which no read of Proxmox can tell.

use std::time::Duration;

use capve_proxmox::{NodeName, Power, VmId, VolumeId};
use capve_site::Operation;
use capve_vm::{
    Assumption, Claim, Desired, History, NewVm, Origin, QuotaExcess, SeedFile, SeedState, Usage,
    Vm, Write,
};
use tokio::time::Instant;
use uuid::Uuid;

use super::unconfirmed::UnconfirmedWrites;

/// A template's VMID may become another's, so it is not cloned on the strength of an older read.
const ORIGIN_TTL: Duration = Duration::from_secs(10);

/// How long a VM's power is taken to stay as it was. Proxmox's own samples are as old.
const POWER_TRUST_TTL: Duration = Duration::from_secs(10);

/// How long a VMID that was free is taken to stay so, while its VM waits its turn at a storage.
const VMID_TRUST_TTL: Duration = Duration::from_secs(120);

/// Searches that begin this close together share their reads.
const SHARED_SEARCH: Duration = Duration::from_secs(60);

/// How long a guest that does not join has to read its seed. It does that in the first minute or two.
const BOOT_TIME: Duration = Duration::from_secs(600);

/// What a driver has asked of Proxmox for one claim, and what came of it.
#[derive(Default)]
pub struct Requests {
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
    /// When it was last known to run, by a read or by the site's poll.
    pub on: Option<Instant>,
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
    /// The ID of the last order to migrate that was sent.
    pub migration_sent: Option<u64>,
    /// Whether this driver made the claim, so that it is not from a backup.
    pub is_own_claim: bool,
    /// Whether the claim is known to have no VM, but for what a create that is under way may make.
    has_no_vm: bool,
    /// Whether a create has been sent, and has neither been refused nor been seen to end.
    pub is_creating: bool,
    /// Why a share of the quota was refused in the reconcile under way.
    pub quota_excess: Option<QuotaExcess>,
    pub unconfirmed: UnconfirmedWrites,
}

fn key(claim: &Claim) -> (Uuid, NodeName, VmId) {
    (claim.uuid, claim.node.clone(), claim.vmid)
}

impl Requests {
    /// Starts from nothing, for a claim that this driver is about to make.
    pub fn begin(&mut self, claim: &Claim) {
        *self = Self {
            claim: Some(key(claim)),
            is_own_claim: true,
            has_no_vm: true,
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
        let now = Instant::now();
        let is_deleting = want.is_deleting();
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

    /// What was seen so lately that it need not be read again, unless the planner says so.
    pub fn assumption(&self) -> Option<Assumption> {
        let is_within = |seen: Option<Instant>, ttl| seen.is_some_and(|at| at.elapsed() < ttl);
        let is_being_set_up = match self.last_write {
            Some(Write::ConfigureClone(_) | Write::Configure(_)) => self.is_clone_configured,
            Some(Write::Resize(..)) => true,
            _ => false,
        };
        if is_within(self.untouched, VMID_TRUST_TTL) {
            Some(Assumption::VmidIsFree)
        } else if is_being_set_up && is_within(self.off, POWER_TRUST_TTL) {
            Some(Assumption::VmIsOff)
        } else if is_within(self.on, POWER_TRUST_TTL) {
            Some(Assumption::VmRuns)
        } else {
            None
        }
    }

    /// What the planner is told of these requests.
    pub fn history(&self, want: &Desired, granted_quota: Usage) -> History {
        let new_vm = want.goal.new_vm();
        let is_outdated = new_vm.is_some() && self.seed_of.as_deref() != new_vm;
        History {
            is_own_claim: self.is_own_claim,
            has_no_vm: self.has_no_vm && !self.is_creating,
            has_asked_to_migrate: want
                .migration
                .as_ref()
                .is_some_and(|order| Some(order.id) == self.migration_sent),
            seed: match self.seed {
                Some(SeedState::Stored) if is_outdated => SeedState::Unknown,
                known => known.unwrap_or(SeedState::Unknown),
            },
            seed_files_gone: self.seed_files_gone.clone(),
            origin: new_vm.and_then(|new_vm| self.origin_for(new_vm)),
            has_booted: self.has_booted(),
            is_clone_configured: self.is_clone_configured,
            has_restarted: self.has_restarted,
            has_failed_to_correct: self.has_failed_to_correct,
            has_unconfirmed_write: self.unconfirmed.holds_claim(),
            has_write_in_flight: self.unconfirmed.is_in_flight(),
            granted_quota,
            quota_excess: self.quota_excess.clone(),
        }
    }

    /// Notes what a read, which rested on `assumption`, has shown on the claimed VMID.
    pub fn note_read(&mut self, vm: Option<&Vm>, assumption: Option<Assumption>) {
        let now = Instant::now();
        let power = vm.map(|vm| vm.power);
        self.node = vm.map(|vm| vm.node.clone());
        // A VM with the claim's UUID can also come from an earlier manager, or from a restore.
        let own_uuid = self.claim.as_ref().map(|(uuid, ..)| *uuid);
        self.has_no_vm &= vm.is_none_or(|vm| vm.config.uuid() != own_uuid);
        if assumption != Some(Assumption::VmidIsFree) && self.untouched.is_some() {
            self.untouched = vm.is_none().then_some(now);
        }
        if assumption != Some(Assumption::VmIsOff) {
            self.off = (power == Some(Power::Stopped)).then_some(now);
        }
        if assumption != Some(Assumption::VmRuns) || vm.is_none() {
            self.on = (power == Some(Power::Running)).then_some(now);
        }
        if power != Some(Power::Running) {
            self.running = None;
            return;
        }
        self.running.get_or_insert(now);
        if vm.is_some_and(|vm| vm.pending.is_empty()) {
            self.has_restarted = false;
        }
    }

    fn origin_for(&self, new_vm: &NewVm) -> Option<Origin> {
        let (origin, of, since) = self.origin.as_ref()?;
        (**of == *new_vm && since.elapsed() < ORIGIN_TTL).then(|| origin.clone())
    }

    /// Called before a VM is asked for on `node`.
    pub fn begin_creating(&mut self, node: &NodeName) {
        self.node = Some(node.clone());
        self.untouched = None;
        // What came of an earlier create is not known.
        self.has_no_vm &= !self.is_creating;
        self.is_creating = true;
    }

    pub fn succeeded(&mut self, operation: Operation) {
        match operation {
            Operation::UploadSeed => self.seed = Some(SeedState::Stored),
            // Under HA, a start changes the state of the VM's resource.
            Operation::Start => self.ha_changed = Some(Instant::now()),
            Operation::ShutDown => self.has_restarted = true,
            Operation::ConfigureClone => self.is_clone_configured = true,
            Operation::Create | Operation::Destroy => {
                self.origin = None;
                self.is_clone_configured = false;
                self.is_destroyed = operation == Operation::Destroy;
                self.has_no_vm = self.is_destroyed;
                self.is_creating = false;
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
        self.is_creating &= operation != Operation::Create;
        if matches!(
            operation,
            Operation::Create
                | Operation::ConfigureClone
                | Operation::ImportSeed
                | Operation::Start
        ) {
            self.origin = None;
            self.seed = None;
        }
    }
}
