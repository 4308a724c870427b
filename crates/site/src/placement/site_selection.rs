//! Chooses one of several Proxmox clusters for a VM that has no claim yet.

use std::{cmp::Reverse, sync::Arc};

use capve_proxmox::{Fingerprint, NodeName, Permissions};
use capve_scheduler::{
    Constraints, NoFit, Node, Placement, Rejection, Request, Reservation, Resources, Snapshot,
};
use capve_vm::Owner;
use futures::future::join_all;

use super::{Placer, snapshot};
use crate::{
    error::Error,
    intervals::{POLL_INTERVAL, SETTINGS_TTL},
    reader::Inventory,
    reservations::SiteReservations,
    shared::Shared,
};

/// All that a site must be asked before it can be judged.
pub struct SiteCandidate {
    site: Fingerprint,
    inventory: Arc<Inventory>,
    held: Arc<Permissions>,
    nodes: Vec<Node>,
    request: Request,
}

/// The lowest wins: by the VM's groups on its node and on the site, and then by load.
type Rank = (Reverse<usize>, usize, usize, u64);

impl Placer {
    pub(crate) async fn candidate(&self, request: Request) -> Result<SiteCandidate, Error> {
        let site_status = self.reader.status(SETTINGS_TTL).await?;
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let held = self.reader.permissions().await?;
        let mut nodes = snapshot::nodes(&inventory, &held, &self.node_states());
        if !request.devices.is_empty() {
            self.count_devices(&mut nodes).await?;
        }
        let available = nodes.iter_mut().filter(|node| node.unavailable.is_none());
        join_all(available.map(|node| self.ask_bridges(node))).await;
        for node in nodes.iter_mut().filter(|_| !site_status.quorate) {
            node.unavailable = Some(Rejection::Silent("there is no quorum".to_owned()));
        }
        Ok(SiteCandidate { site: site_status.site, inventory, held, nodes, request })
    }
}

impl Placer {
    /// The node that a new VM with `request` would go to, if it were one that the request does not
    /// avoid. Nothing is reserved.
    pub async fn sound_node_for(&self, mut request: Request) -> Result<NodeName, Error> {
        // The VM that it stands for may still have the only VMID that it allows.
        let rules = request.constraints;
        request.constraints =
            Constraints { vmid: None, vmid_range: None, vmid_regex: None, ..rules };
        let SiteCandidate { site, inventory, held, mut nodes, request } =
            self.candidate(request).await?;
        for node in &mut nodes {
            if request.avoids(node) {
                node.unavailable.get_or_insert(Rejection::Failing);
            }
        }
        let take = |reserved: &mut SiteReservations| {
            snapshot::snapshot(nodes, &inventory, &held, reserved, &[])
        };
        let snapshot = self.shared.reservations.with(site, take);
        Ok(self.shared.scheduler.place(&request, &snapshot, 0)?.node)
    }
}

/// Ranks the sites by where the scheduler would put the VM on each, and reserves the best.
pub fn choose_site(
    shared: &Shared,
    owner: &Owner,
    candidates: &[&SiteCandidate],
) -> Result<usize, Vec<NoFit>> {
    let owner = owner.to_string();
    shared.reservations.with_all(|by_site| {
        by_site.values_mut().for_each(|reserved| drop(reserved.release(&owner)));
        let snapshots = Vec::from_iter(candidates.iter().map(|candidate| {
            let reserved = by_site.entry(candidate.site).or_default();
            snapshot::snapshot(
                candidate.nodes.clone(),
                &candidate.inventory,
                &candidate.held,
                reserved,
                &[],
            )
        }));
        let places = candidates.iter().zip(&snapshots).map(|(candidate, snapshot)| {
            check_affinity(&candidate.request, snapshot, &snapshots)?;
            shared.scheduler.place(&candidate.request, snapshot, 0)
        });
        let places = Vec::from_iter(places);
        let fitting =
            places.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref().ok()?)));
        match fitting
            .min_by_key(|(at, place)| rank(&candidates[*at].request, &snapshots[*at], place))
        {
            Some((at, place)) => {
                let reservation = Reservation::new(&candidates[at].request, place);
                by_site.entry(candidates[at].site).or_default().reserve(&owner, reservation);
                Ok(at)
            }
            None => Err(places.into_iter().filter_map(Result::err).collect()),
        }
    })
}

/// A group's first member may go to any site, and the others must follow it.
fn check_affinity(request: &Request, snapshot: &Snapshot, all: &[Snapshot]) -> Result<(), NoFit> {
    let has = |site: &Snapshot, group| site.nodes.iter().any(|node| node.load.members(group) > 0);
    let mut required = request.affinity.rules.iter().filter(|rule| rule.required && rule.together);
    let elsewhere = required
        .find(|it| !has(snapshot, &it.group) && all.iter().any(|site| has(site, &it.group)));
    elsewhere.map_or(Ok(()), |rule| {
        let reject = |node: &Node| (node.name.clone(), Rejection::NoMember(rule.group.clone()));
        Err(NoFit::Node(snapshot.nodes.iter().map(reject).collect()))
    })
}

fn rank(request: &Request, snapshot: &Snapshot, place: &Placement) -> Rank {
    let members = |together: bool, is_counted: &dyn Fn(&Node) -> bool| -> usize {
        let rules = request.affinity.rules.iter().filter(|rule| rule.together == together);
        let nodes = || snapshot.nodes.iter().filter(|node| is_counted(node));
        rules.flat_map(|rule| nodes().map(|node| node.load.members(&rule.group))).sum()
    };
    let is_chosen = |node: &Node| node.name == place.node;
    let usable = snapshot.nodes.iter().filter(|node| node.unavailable.is_none());
    let (used, all) = usable.fold((request.size, Resources::default()), |(used, all), node| {
        (used + node.load.committed, all + node.capacity)
    });
    let share = |used: u64, all: u64| (1e6 * used as f64 / all.max(1) as f64) as u64;
    let load = share(used.cpus, all.cpus) + share(used.memory.0, all.memory.0);
    (
        Reverse(members(true, &is_chosen)),
        members(false, &is_chosen),
        members(false, &|_| true),
        load,
    )
}
