//! Gives the scheduler its view of the site, and checks its choice with Proxmox.

use std::collections::{HashMap, HashSet};

use capve_proxmox::{ByteSize, Fingerprint, GuestEntry, Power, VmId};
use capve_scheduler::{
    Devices, Node, Placement, Purpose, Rejection, Request, Reservation, Resources, Snapshot,
    Storage,
};

use crate::{
    Error, Site,
    books::{Book, VMID_REST},
    inventory::Inventory,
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
        let inventory = self.inventory(POLL_INTERVAL).await?;
        let mut nodes = self.nodes(&inventory).await?;
        if !request.devices.is_empty() {
            self.count_devices(&mut nodes).await?;
        }
        let mut unusable = self.lately_destroyed(request).await?;
        unusable.extend(self.commons.books.abandoned_vmids(site));
        let mut hidden = 0;
        loop {
            let placement = self.commons.books.with(site, |book| {
                book.ledger.release(owner);
                let placement = book.unless_unmet(&request.wishes, |book| {
                    let mut snapshot = snapshot(nodes.clone(), &inventory, book, owner, request);
                    snapshot.taken.extend(&unusable);
                    self.commons.scheduler.place(request, &snapshot, seed)
                })?;
                let Placement { vmid, node, .. } = placement.clone();
                book.ledger.reserve(owner, Reservation { vmid, node, footprint: request.into() });
                Ok::<_, Error>(placement)
            })?;

            // Only the winner is asked for its bridges, so that cost does not grow with the cluster.
            if let Some(node) =
                nodes.iter_mut().find(|node| node.name == placement.node && node.bridges.is_none())
            {
                self.ask_bridges(node).await;
                if !self.commons.scheduler.upholds(request, node, &placement) {
                    continue;
                }
            }
            if self.client.is_vmid_free(placement.vmid).await? {
                return Ok(placement);
            }
            unusable.insert(placement.vmid);
            hidden += 1;
            if hidden == HIDDEN_VMID_LIMIT {
                return Err(capve_scheduler::NoFit::VmId(format!(
                    "among the first {hidden} tried"
                ))
                .into());
            }
        }
    }

    /// Whether `earlier` is still a place for `request`.
    pub(crate) async fn upholds(&self, request: &Request, earlier: &Placement) -> ReadResult<bool> {
        let mut nodes = self.nodes(&*self.inventory(POLL_INTERVAL).await?).await?;
        if !request.devices.is_empty() {
            self.count_devices(&mut nodes).await?;
        }
        let Some(mut node) = nodes.into_iter().find(|node| node.name == earlier.node) else {
            return Ok(false);
        };
        if node.unavailable.is_none() {
            node.bridges = Some(self.bridges(&node.name).await?);
        }
        Ok(self.commons.scheduler.upholds(request, &node, earlier))
    }

    /// Every node, as if it had no guests.
    pub(crate) async fn nodes(&self, inventory: &Inventory) -> ReadResult<Vec<Node>> {
        let permissions = self.permissions().await?;
        let nodes = inventory.nodes.iter().map(|entry| {
            let storages =
                inventory.storages.iter().filter(|storage| storage.node == entry.node).map(
                    |storage| {
                        let path = format!("/storage/{}", storage.storage);
                        let needed =
                            Purpose::ALL.iter().flat_map(|purpose| purpose.privileges()).copied();
                        Storage {
                            id: storage.storage.clone(),
                            active: storage.is_active(),
                            shared: storage.shared,
                            kind: storage.kind,
                            content: storage.content(),
                            free_bytes: storage.free_bytes(),
                            privileges: needed
                                .filter(|privilege| permissions.allows(&path, privilege))
                                .collect(),
                        }
                    },
                );
            Node {
                name: entry.node.clone(),
                unavailable: match (entry.is_online(), entry.cpus) {
                    (false, _) => Some(Rejection::Offline),
                    (true, 0) => Some(Rejection::CapacityHidden),
                    (true, _) => None,
                },
                capacity: Resources { cpus: entry.cpus, memory: ByteSize(entry.memory_bytes) },
                committed: Resources::default(),
                peers: 0,
                storages: storages.collect(),
                devices: Devices::new(),
                devices_taken: Default::default(),
                bridges: None,
            }
        });
        Ok(nodes.collect())
    }

    /// Fills in the bridges of `node`, or that it does not answer.
    pub async fn ask_bridges(&self, node: &mut Node) {
        match self.silent_nodes.ask(&node.name, self.bridges(&node.name)).await {
            Ok(bridges) => node.bridges = Some(bridges),
            Err(problem) => node.unavailable = Some(Rejection::Silent(problem)),
        }
    }

    /// VMIDs that anyone freed a short while ago, which our own books may not know. A random VMID
    /// is too unlikely to be one of them to be worth the call.
    async fn lately_destroyed(&self, request: &Request) -> ReadResult<HashSet<VmId>> {
        if !request.wishes.narrow_the_vmid() {
            return Ok(HashSet::new());
        }
        let horizon = self.commons.world.now().saturating_sub(VMID_REST.as_secs());
        let tasks = self.client.recent_tasks().await?.into_iter().map(|task| task.upid);
        let destroys = tasks.filter(|task| {
            matches!(task.kind.as_str(), "qmdestroy" | "vzdestroy") && task.started > horizon
        });
        Ok(destroys.filter_map(|task| task.subject.parse().ok()).collect())
    }
}

/// Our own VMs count from their claim on, running or not. Other guests count while they run.
pub(crate) fn snapshot(
    mut nodes: Vec<Node>,
    inventory: &Inventory,
    book: &Book,
    owner: &str,
    request: &Request,
) -> Snapshot {
    let mut load = HashMap::<_, (Resources, usize)>::new();
    let mut taken: HashSet<_> =
        book.ledger.others(owner).map(|reservation| reservation.vmid).collect();
    for Reservation { vmid, node, footprint } in book.ledger.others(owner) {
        let listed = inventory.vms.get(vmid);
        let node = listed.map_or(node, |vm| &vm.node);
        let (committed, peers) = load.entry(node).or_default();
        // It may have been grown by hand, or its instance type be gone.
        let (cpus, memory) = listed.map_or((0, 0), |vm| (vm.cpus, vm.memory_bytes));
        let size = footprint.size;
        *committed = *committed
            + Resources { cpus: size.cpus.max(cpus), memory: size.memory.max(ByteSize(memory)) };
        *peers += usize::from(request.group.is_some() && footprint.group == request.group);
        if !footprint.devices.is_empty() {
            let host = nodes.iter_mut().filter(|host| host.name == *node);
            host.for_each(|host| host.take_devices(&footprint.devices));
        }
    }
    for guest in inventory.vms.values().chain(inventory.containers.values()) {
        let GuestEntry { vmid, node, cpus, memory_bytes, .. } = guest;
        if taken.insert(*vmid) && guest.power().is_some_and(|power| power != Power::Stopped) {
            let (committed, _) = load.entry(node).or_default();
            *committed = *committed + Resources { cpus: *cpus, memory: ByteSize(*memory_bytes) };
        }
    }
    taken.extend(book.resting_vmids());
    for node in &mut nodes {
        (node.committed, node.peers) = load.get(&node.name).copied().unwrap_or_default();
    }
    Snapshot { nodes, taken }
}
