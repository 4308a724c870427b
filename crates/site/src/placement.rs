//! Has the scheduler choose, and checks its choice with Proxmox.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use capve_proxmox::{Fingerprint, NodeName, VmId};
use capve_scheduler::{NoFit, Node, Placement, Rejection, Request, Snapshot};

use crate::{
    Error, Site,
    reservations::{SiteReservations, SnapshotKey, VMID_REUSE_DELAY},
    snapshot,
    watch::POLL_INTERVAL,
};

/// Bounds the calls that one placement makes in a range full of guests that we may not see.
const HIDDEN_VMID_LIMIT: usize = 200;

type ReadResult<T> = Result<T, capve_proxmox::Error>;

impl Site {
    /// Chooses a place for `owner`'s VM and reserves it.
    pub(crate) async fn place(
        &self,
        site: Fingerprint,
        owner: &str,
        request: &Request,
        seed: u64,
    ) -> Result<Placement, Error> {
        let (inventory, held) = (self.inventory(POLL_INTERVAL).await?, self.permissions().await?);
        let mut with_devices = None;
        if !request.devices.is_empty() {
            self.count_devices(with_devices.insert(snapshot::nodes(&inventory, &held))).await?;
        }
        let mut unusable = self.lately_destroyed(request).await?;
        let abandoned = self.shared.reservations.abandoned_vmids(site);
        let snapshot_key =
            with_devices.is_none().then(|| SnapshotKey::new(&inventory, &held, &abandoned));
        let take_snapshot = |reserved: &SiteReservations| {
            let nodes = with_devices.clone().unwrap_or_else(|| snapshot::nodes(&inventory, &held));
            snapshot::snapshot(nodes, &inventory, reserved, &abandoned)
        };

        let (mut asked, mut hidden) = (HashMap::<NodeName, Node>::new(), 0);
        loop {
            let choose = |snapshot: &mut Snapshot| {
                snapshot.taken.extend(&unusable);
                for node in &mut snapshot.nodes {
                    let Some(Node { bridges, unavailable, .. }) = asked.get(&node.name) else {
                        continue;
                    };
                    (node.bridges, node.unavailable) = (bridges.clone(), unavailable.clone());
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
                let mut node = snapshot::node(entry, &inventory, &held);
                self.ask_bridges(&mut node).await;
                let has_bridges =
                    node.bridges.as_ref().is_some_and(|all| request.bridges.is_subset(all));
                asked.insert(node.name.clone(), node);
                if !has_bridges {
                    continue;
                }
            }
            if self.client.is_vmid_free(placement.vmid).await? {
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
    pub(crate) async fn still_fits(
        &self,
        request: &Request,
        earlier: &Placement,
    ) -> ReadResult<bool> {
        let Some(mut node) = self.node(&earlier.node).await? else { return Ok(false) };
        if !request.devices.is_empty() {
            self.count_mappings(std::slice::from_mut(&mut node)).await?;
        }
        if node.unavailable.is_none() {
            node.bridges = Some(self.bridges(&node.name).await?);
        }
        Ok(self.shared.scheduler.still_fits(request, &node, earlier))
    }

    /// The node `name`, as if it had no guests.
    pub(crate) async fn node(&self, name: &NodeName) -> ReadResult<Option<Node>> {
        let (inventory, held) = (self.inventory(POLL_INTERVAL).await?, self.permissions().await?);
        Ok(inventory.node(name).map(|entry| snapshot::node(entry, &inventory, &held)))
    }

    /// Fills in the bridges of `node`, or that it does not answer.
    pub async fn ask_bridges(&self, node: &mut Node) {
        match self.unresponsive_nodes.ask(&node.name, self.bridges(&node.name)).await {
            Ok(bridges) => node.bridges = Some(bridges),
            Err(problem) => node.unavailable = Some(Rejection::Silent(problem)),
        }
    }

    /// VMIDs that anyone freed a short while ago, which our own reservations may not know. One that follows
    /// from a name is too unlikely to have gone in the last seconds to be worth a call of its own.
    async fn lately_destroyed(&self, request: &Request) -> ReadResult<HashSet<VmId>> {
        let max_age =
            if request.constraints.restrict_vmid() { Duration::ZERO } else { POLL_INTERVAL };
        let horizon = self.shared.environment.now().saturating_sub(VMID_REUSE_DELAY.as_secs());
        let recent = self.tasks.recent(&self.client, max_age).await?;
        let destroys = recent.outcomes.keys().filter(|task| {
            matches!(task.kind.as_str(), "qmdestroy" | "vzdestroy") && task.started > horizon
        });
        Ok(destroys.filter_map(|task| task.subject.parse().ok()).collect())
    }
}
