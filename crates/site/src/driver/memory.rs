//! What a driver knows of its own requests, which no read of Proxmox can tell.

use std::time::Duration;

use capve_proxmox::{Error, NodeName, TaskFilter, Upid, VmId, VolumeId};
use capve_vm::{Blueprint, Claim, Desired, Goal, SeedState, Write};
use tokio::time::Instant;
use uuid::Uuid;

use crate::{Operation, Site, watch::POLL_INTERVAL};

/// How long after it was sent a request can still take effect: two hops of 30 s, and a margin.
const DOUBT: Duration = Duration::from_secs(75);
/// The tasks that we start on a VM. Others, such as an open console, are not waited for.
const OUR_TASKS: [&str; 5] = ["qmcreate", "resize", "qmstart", "qmshutdown", "qmdestroy"];

const UPLOADS: TaskFilter = TaskFilter::RunningOfKind("imgcopy");

#[derive(Default)]
pub struct Memory {
    /// The claim that the rest is about.
    claim: Option<(Uuid, NodeName, VmId)>,
    /// Where the VM was last seen.
    pub node: Option<NodeName>,
    pub seed: Option<SeedState>,
    /// What the last upload was made from.
    pub seed_of: Option<Box<Blueprint>>,
    /// The image that is known to be on the claimed node.
    pub image: Option<VolumeId>,
    /// The root disk of a VM that we asked to have destroyed.
    pub doomed_disk: Option<(NodeName, VolumeId)>,
    /// The last write, if it was seen to succeed.
    pub last_write: Option<Write>,
    /// Until then, a request that we have lost track of may still land or start a task.
    unsure_until: Option<Instant>,
    /// Whether that request may be one that makes a VM or a seed.
    may_create: bool,
}

fn key(claim: &Claim) -> (Uuid, NodeName, VmId) {
    (claim.uuid, claim.node.clone(), claim.vmid)
}

impl Memory {
    /// Starts from nothing, for a claim that this driver is about to make.
    pub fn begin(&mut self, claim: &Claim) {
        *self = Self { claim: Some(key(claim)), seed: Some(SeedState::Absent), ..Self::default() };
    }

    /// A claim that this driver did not make may have anything under way.
    pub fn follow(&mut self, claim: Option<&Claim>) {
        if let Some(claim) = claim.filter(|claim| self.claim != Some(key(claim))) {
            *self = Self { claim: Some(key(claim)), ..Self::default() };
            self.unsure_until = Some(Instant::now() + DOUBT);
            self.may_create = true;
        }
    }

    pub fn in_doubt(&self) -> bool {
        self.may_create && self.unsure_until.is_some()
    }

    /// Called when the answer to `operation`'s request did not come.
    pub fn unanswered(&mut self, operation: Operation) {
        self.unsure_until = Some(Instant::now() + DOUBT);
        self.may_create |= matches!(operation, Operation::Create | Operation::UploadSeed);
    }

    /// Called when the end of a task cannot be learnt. No request is in flight, but the task may run.
    pub fn lose_track(&mut self) {
        self.unsure_until.get_or_insert_with(Instant::now);
        self.may_create = true;
    }

    pub fn succeeded(&mut self, operation: Operation) {
        match operation {
            Operation::UploadSeed => self.seed = Some(SeedState::Stored),
            Operation::DeleteSeed => self.seed = Some(SeedState::Absent),
            _ => {}
        }
    }

    /// The cause may be that someone deleted a file that the operation needs.
    pub fn failed(&mut self, operation: Operation) {
        self.last_write = None;
        if matches!(operation, Operation::Create | Operation::Start) {
            (self.image, self.seed) = (None, None);
        }
    }

    /// A task that may be ours, though we do not hold its ID. Doubt ends only here, when its time
    /// has passed and no such task runs.
    pub async fn stray_task(&mut self, site: &Site, want: &Desired) -> Result<Option<Upid>, Error> {
        let (Some(until), Some(claim)) = (self.unsure_until, want.record.claim()) else {
            return Ok(None);
        };
        // A VM that only needs looking after costs no call, however many there are after a restart.
        let retires_seed = claim.seed.as_ref().is_some_and(|seed| seed.removable);
        if matches!(want.goal, Goal::Keep { joined } if !(joined && retires_seed)) {
            return Ok(None);
        }
        let expired = Instant::now() >= until;
        let inventory = site.inventory(POLL_INTERVAL).await?;
        let node = inventory.vms.get(&claim.vmid).map_or(&claim.node, |vm| &vm.node);
        let mut tasks = Vec::new();
        // A node that is out of the cluster can write no config, so its tasks cannot matter.
        if inventory.is_online(node) {
            tasks = site.client.tasks(node, TaskFilter::RunningOn(claim.vmid)).await?;
            tasks.retain(|task| OUR_TASKS.contains(&task.upid.kind.as_str()));
        }
        if expired && self.may_create {
            // An upload runs on the node that took the connection, and does not say what it copies.
            let (front, _) = site.client.answering_node().await?;
            let mut uploads = site.client.tasks(&front, UPLOADS).await?;
            for other in
                inventory.online_nodes().filter(|node| site.has_fallback() && **node != front)
            {
                uploads.extend(site.client.tasks(other, UPLOADS).await.unwrap_or_default());
            }
            tasks.extend(
                uploads.into_iter().filter(|task| task.upid.user == site.client.credentials().id()),
            );
        }
        let stray = tasks.into_iter().find(|task| task.outcome().is_none());
        if expired && stray.is_none() {
            (self.unsure_until, self.may_create) = (None, false);
        }
        Ok(stray.map(|task| task.upid))
    }
}
