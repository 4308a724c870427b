//! What may still come of requests whose answers or tasks were lost.

use capve_proxmox::{Error, NodeEntry, TaskFilter, Upid};
use capve_site::{
    Operation, Site,
    intervals::{OVERDUE, POLL_INTERVAL},
    reader::Inventory,
};
use capve_vm::{Claim, Desired, FileTasks, Goal, IN_FLIGHT, can_still_land};
use tokio::time::Instant;

/// The tasks that we start on a VM. Others, such as an open console, are not waited for.
const VM_TASKS: [&str; 8] =
    ["qmigrate", "qmcreate", "qmconfig", "qmmove", "resize", "qmstart", "qmshutdown", "qmdestroy"];
const UPLOADS: TaskFilter = TaskFilter::RunningOfKind("imgcopy");
const DELETIONS: TaskFilter = TaskFilter::RunningOfKind("imgdel");

#[derive(Default)]
pub struct UnconfirmedWrites {
    /// The time until which a request may still land or start a task.
    until: Option<Instant>,
    /// Whether that request may make a VM or an HA entry, or make or delete a seed.
    holds_claim: bool,
    /// A task that runs beyond that time, and may be working on the seed.
    file_task: Option<Upid>,
}

impl UnconfirmedWrites {
    /// The state for a claim that another manager made, and may have anything under way for.
    pub fn inherited() -> Self {
        Self { until: Some(Instant::now() + IN_FLIGHT), holds_claim: true, file_task: None }
    }

    /// Whether the claim must neither move nor go yet.
    pub fn holds_claim(&self) -> bool {
        self.holds_claim
    }

    /// Whether such a request may not even have arrived yet.
    pub fn is_in_flight(&self) -> bool {
        self.holds_claim && self.until.is_some_and(|end| Instant::now() < end)
    }

    /// The task that has kept a write unconfirmed for too long, if there is one.
    pub fn overdue_task(&self) -> Option<&Upid> {
        self.file_task.as_ref().filter(|_| self.until.is_some_and(|end| end.elapsed() >= OVERDUE))
    }

    /// Called when the answer to `operation`'s request did not come.
    pub fn unanswered(&mut self, operation: Operation) {
        self.until = Some(Instant::now() + IN_FLIGHT);
        self.holds_claim |= matches!(
            operation,
            Operation::Create | Operation::UploadSeed | Operation::DeleteSeed | Operation::ChangeHa
        );
    }

    /// Called when the end of a task cannot be learnt. No request is in flight, but the task may run.
    pub fn lose_track(&mut self) {
        self.until.get_or_insert_with(Instant::now);
        self.holds_claim = true;
    }

    /// A task on the VM that may be ours, though we do not hold its ID. Writes are confirmed only here, when
    /// their time has passed and no task runs that could have come of it.
    pub async fn untracked_task(
        &mut self,
        site: &Site,
        want: &Desired,
        has_booted: bool,
    ) -> Result<Option<Upid>, Error> {
        let (Some(until), Some(claim)) = (self.until, want.binding.claim()) else {
            return Ok(None);
        };
        // A VM that only needs looking after costs no call, however many there are after a restart.
        if matches!(want.goal, Goal::Maintain { .. })
            && !want.goal.retires_seed(claim, has_booted)
            && !want.is_kept_in_sync()
        {
            return Ok(None);
        }
        let mut is_over = Instant::now() >= until;
        let inventory = site.reader.inventory(POLL_INTERVAL).await?;
        let node = inventory.vms.get(&claim.vmid).map_or(&claim.node, |vm| &vm.node);
        // A node that is out of the cluster can write no config, so its tasks cannot matter.
        if inventory.is_online(node) {
            let tasks = site.client.tasks(node, TaskFilter::RunningOn(claim.vmid)).await?;
            let stray = tasks.into_iter().find(|task| {
                VM_TASKS.contains(&task.upid.kind.as_str()) && task.outcome().is_none()
            });
            if let Some(task) = stray {
                return Ok(Some(task.upid));
            }
        }
        if is_over && self.holds_claim {
            let all_answered;
            (self.file_task, all_answered) = file_task(site, &inventory, claim).await?;
            let tasks = match (&self.file_task, all_answered) {
                (Some(_), _) => FileTasks::Running,
                (None, true) => FileTasks::None,
                (None, false) => FileTasks::Unknown,
            };
            is_over = !can_still_land(until.elapsed(), tasks);
        }
        if is_over {
            *self = Self::default();
        }
        Ok(None)
    }
}

/// A running upload or deletion by our user, and whether every node that could have one answered.
/// Neither names its file, and an upload runs on the node that took the connection.
async fn file_task(
    site: &Site,
    inventory: &Inventory,
    claim: &Claim,
) -> Result<(Option<Upid>, bool), Error> {
    let endpoint_node = site.client.endpoint_node().await?.node;
    let mut tasks = site.client.tasks(&endpoint_node, UPLOADS).await?;
    // A node that has dropped out of the cluster may have been the endpoint, and may still copy.
    let mut all_answered =
        !site.reader.has_fallback() || inventory.nodes.iter().all(NodeEntry::is_online);
    let uploaders = inventory.online_nodes().filter(|node| **node != endpoint_node);
    let deleter = inventory.is_online(&claim.node).then_some((&claim.node, DELETIONS));
    for (node, filter) in uploaders.map(|node| (node, UPLOADS)).chain(deleter) {
        match site.reader.unresponsive_nodes.ask(node, site.client.tasks(node, filter)).await {
            Ok(more) => tasks.extend(more),
            Err(_) => all_answered = false,
        }
    }
    let ours = tasks
        .into_iter()
        .find(|task| task.upid.user == site.client.credentials().id() && task.outcome().is_none());
    Ok((ours.map(|task| task.upid), all_answered))
}
