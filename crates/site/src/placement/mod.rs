//! Has the scheduler choose, and checks its choice with Proxmox.

mod devices;
mod moves;
mod site_selection;
mod snapshot;
mod summary;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use capve_proxmox::{Fingerprint, NodeName, StorageId, VmId};
use capve_scheduler::{Devices, NoFit, Node, Placement, Purpose, Rejection, Request, Snapshot};
use parking_lot::Mutex;

use crate::{
    cached::Cached,
    error::Error,
    intervals::POLL_INTERVAL,
    node_states::SiteNodeStates,
    reader::Reader,
    reservations::{SiteReservations, SnapshotKey, VMID_REUSE_DELAY},
    shared::Shared,
    tasks::TaskWatcher,
};

pub(crate) use self::site_selection::choose_site;
pub use self::{site_selection::SiteCandidate, summary::SiteSummary};

/// Bounds the calls that one placement makes in a range full of guests that we may not see.
const HIDDEN_VMID_LIMIT: usize = 200;

type ReadResult<T> = Result<T, capve_proxmox::Error>;

/// Places VMs on one site.
pub struct Placer {
    reader: Arc<Reader>,
    tasks: TaskWatcher,
    shared: Arc<Shared>,
    foreign_devices: Cached<Arc<HashMap<NodeName, Vec<Devices>>>>,
    /// The last summary. Every cluster on the site asks for one, and counting takes as long as
    /// there are guests.
    last_summary: Mutex<Option<(SnapshotKey, Snapshot)>>,
}

impl Placer {
    pub(crate) fn new(reader: Arc<Reader>, tasks: TaskWatcher, shared: Arc<Shared>) -> Self {
        Self {
            reader,
            tasks,
            shared,
            foreign_devices: Cached::default(),
            last_summary: Mutex::default(),
        }
    }

    pub fn node_states(&self) -> SiteNodeStates {
        self.shared.node_states.of(self.reader.known_site())
    }

    /// Chooses a place for `owner`'s VM and reserves it.
    pub async fn place(
        &self,
        site: Fingerprint,
        owner: &str,
        request: &Request,
        seed: u64,
    ) -> Result<Placement, Error> {
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let held = self.reader.permissions().await?;
        let mut with_devices = None;
        if !request.devices.is_empty() {
            self.count_devices(with_devices.insert(snapshot::nodes(
                &inventory,
                &held,
                &self.node_states(),
            )))
            .await?;
        }
        let mut unusable = self.lately_destroyed(request).await?;
        let abandoned = self.shared.reservations.abandoned_vmids(site);
        let snapshot_key = with_devices
            .is_none()
            .then(|| SnapshotKey::new(&inventory, &held, &abandoned, &self.node_states()));
        let take_snapshot = |reserved: &SiteReservations| {
            let nodes = with_devices
                .clone()
                .unwrap_or_else(|| snapshot::nodes(&inventory, &held, &self.node_states()));
            snapshot::snapshot(nodes, &inventory, &held, reserved, &abandoned)
        };

        let (mut asked, mut hidden) = (HashMap::<NodeName, Node>::new(), 0);
        loop {
            let choose = |snapshot: &mut Snapshot| {
                snapshot.taken.extend(&unusable);
                for node in &mut snapshot.nodes {
                    let Some(Node { bridges, unavailable, .. }) = asked.get(&node.name) else {
                        continue;
                    };
                    node.bridges = bridges.clone();
                    node.unavailable = unavailable.clone();
                }
                self.shared.scheduler.place(request, snapshot, seed)
            };
            let placement = (self.shared.reservations).with(site, |reserved| {
                reserved.place(owner, request, snapshot_key.as_ref(), take_snapshot, choose)
            })?;

            // Only the winner is asked for its bridges, so that cost does not grow with the cluster.
            if let Some(entry) =
                inventory.node(&placement.node).filter(|it| !asked.contains_key(&it.node))
            {
                let mut node = snapshot::node(entry, &inventory, &held, &self.node_states());
                self.ask_bridges(&mut node).await;
                let has_bridges =
                    node.bridges.as_ref().is_some_and(|all| request.bridges.is_subset(all));
                asked.insert(node.name.clone(), node);
                if !has_bridges {
                    continue;
                }
            }
            if self.reader.client.is_vmid_free(placement.vmid).await? {
                return Ok(placement);
            }
            unusable.insert(placement.vmid);
            hidden += 1;
            if hidden == HIDDEN_VMID_LIMIT {
                return Err(NoFit::VmId(format!("among the first {hidden} tried")).into());
            }
        }
    }

    /// Whether `earlier` is still a place for `request`.
    pub async fn still_fits(&self, request: &Request, earlier: &Placement) -> ReadResult<bool> {
        let Some(mut node) = self.node(&earlier.node).await? else { return Ok(false) };
        if !request.devices.is_empty() {
            self.count_mappings(std::slice::from_mut(&mut node)).await?;
        }
        if node.unavailable.is_none() {
            node.bridges = Some(self.reader.recent_bridges(&node.name, &request.bridges).await?);
        }
        Ok(self.shared.scheduler.still_fits(request, &node, earlier))
    }

    /// The node `name`, as if it had no guests.
    pub async fn node(&self, name: &NodeName) -> ReadResult<Option<Node>> {
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let held = self.reader.permissions().await?;
        Ok(inventory
            .node(name)
            .map(|entry| snapshot::node(entry, &inventory, &held, &self.node_states())))
    }

    /// A storage of `node` that a seed disk can be imported from; if it will do, the `preferred` one.
    pub async fn seed_disk_storage(
        &self,
        node: &NodeName,
        preferred: &StorageId,
    ) -> Result<Option<StorageId>, Error> {
        let Some(node) = self.node(node).await? else { return Ok(None) };
        let choose = |named| Purpose::SeedDisk.choose(&named, &node).ok();
        Ok(choose(Some(preferred.clone())).or_else(|| choose(None)))
    }

    /// Fills in the bridges of `node`, or that it does not answer.
    pub async fn ask_bridges(&self, node: &mut Node) {
        match self.reader.unresponsive_nodes.ask(&node.name, self.reader.bridges(&node.name)).await
        {
            Ok(bridges) => node.bridges = Some(bridges),
            Err(problem) => node.unavailable = Some(Rejection::Silent(problem)),
        }
    }

    /// VMIDs that anyone freed a short while ago, which our own reservations may not know. One that follows
    /// from a name is too unlikely to have gone in the last seconds to be worth a call of its own.
    async fn lately_destroyed(&self, request: &Request) -> ReadResult<HashSet<VmId>> {
        let constraints = &request.constraints;
        let max_age = if constraints.restrict_vmid() || constraints.allowed_vmids.is_some() {
            Duration::ZERO
        } else {
            POLL_INTERVAL
        };
        let horizon = self.shared.environment.now().saturating_sub(VMID_REUSE_DELAY.as_secs());
        let recent = self.tasks.recent(max_age).await?;
        let destroys = recent.outcomes.keys().filter(|task| {
            matches!(task.kind.as_str(), "qmdestroy" | "vzdestroy") && task.started > horizon
        });
        Ok(destroys.filter_map(|task| task.subject.parse().ok()).collect())
    }
}
