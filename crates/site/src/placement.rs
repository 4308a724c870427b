//! Gives the scheduler its view of the site, and checks its choice with Proxmox.

use std::collections::{BTreeSet, HashMap, HashSet};

use capve_proxmox::{ByteSize, Fingerprint, GuestEntry, Power, VmId, split_tags};
use capve_scheduler::{
    Devices, Load, Node, Placement, Purpose, Rejection, Request, Reservation, Resources, Snapshot,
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
        let abandoned = self.commons.books.abandoned_vmids(site);
        let mut hidden = 0;
        loop {
            let placement = self.commons.books.with(site, |book| {
                book.ledger.release(owner);
                let placement = book.unless_unmet(&request.wishes, |book| {
                    let mut snapshot = snapshot(nodes.clone(), &inventory, book, &abandoned);
                    snapshot.taken.extend(&unusable);
                    self.commons.scheduler.place(request, &snapshot, seed)
                })?;
                book.ledger.reserve(owner, Reservation::new(request, &placement));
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
                            promised_bytes: 0,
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
                    _ if entry.is_in_maintenance() => Some(Rejection::Maintenance),
                    (true, 0) => Some(Rejection::CapacityHidden),
                    (true, _) => None,
                },
                capacity: Resources { cpus: entry.cpus, memory: ByteSize(entry.memory_bytes) },
                load: Load::default(),
                storages: storages.collect(),
                devices: Devices::new(),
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

fn tags(guest: &GuestEntry) -> impl Iterator<Item = String> {
    guest.tags.iter().flat_map(|tags| split_tags(tags)).map(str::to_lowercase)
}

/// Our own VMs count from their claim on, running or not. Other guests take room while they run.
pub(crate) fn snapshot(
    nodes: Vec<Node>,
    inventory: &Inventory,
    book: &Book,
    abandoned: &[VmId],
) -> Snapshot {
    let places: HashMap<_, _> = nodes.iter().map(|node| node.name.clone()).zip(0..).collect();
    let mut snapshot = Snapshot { nodes, taken: HashSet::new() };
    for reservation in book.ledger.reservations() {
        let Some(vm) = inventory.vms.get(&reservation.vmid) else {
            snapshot.admit(reservation);
            continue;
        };
        snapshot.taken.insert(vm.vmid);
        // A storage's figures are sampled with its node's VMs.
        if vm.power() != Some(Power::Running) && inventory.is_online(&vm.node) {
            snapshot.promise_disks(reservation);
        }
        // It may have been grown or tagged by hand, or its instance type be gone.
        let mut footprint = reservation.footprint.clone();
        footprint.size.cpus = footprint.size.cpus.max(vm.cpus);
        footprint.size.memory = footprint.size.memory.max(ByteSize(vm.memory_bytes));
        footprint.company.tags.extend(tags(vm));
        places.get(&vm.node).inspect(|at| snapshot.nodes[**at].load.add(&footprint));
    }
    for guest in inventory.vms.values().chain(inventory.containers.values()) {
        let is_new = snapshot.taken.insert(guest.vmid);
        let Some(at) = places.get(&guest.node).filter(|_| is_new) else { continue };
        let load = &mut snapshot.nodes[*at].load;
        if guest.power().is_some_and(|power| power != Power::Stopped) {
            let size = Resources { cpus: guest.cpus, memory: ByteSize(guest.memory_bytes) };
            load.committed = load.committed + size;
        }
        if !guest.template && !abandoned.contains(&guest.vmid) {
            BTreeSet::from_iter(tags(guest)).iter().for_each(|tag| load.add_member(tag));
        }
    }
    snapshot.taken.extend(book.resting_vmids().chain(abandoned.iter().copied()));
    snapshot
}
