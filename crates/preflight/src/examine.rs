//! Runs the checks on a site that answers.

use std::collections::BTreeSet;

use capve_api::conditions::Reason;
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{Content, Error, Permissions, StorageId, Version};
use capve_scheduler::{NoFit, Node, NodeList, Purpose, Rejection, Scheduler, Snapshot};
use capve_site::Site;
use futures::future::join_all;

use crate::{
    Check, MachineSet, Needs, Status, Topic, dry_run, ha, privileges, role, snippets, sources,
};

const OLDEST_RELEASE: (u32, u32) = (8, 4);

/// How many nodes are asked for their bridges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Nodes are asked until each bridge has been found, so that the cost does not grow with the
    /// cluster.
    Quick,
    EveryNode,
}

pub struct Examination {
    pub checks: Vec<Check>,
    /// The cluster as the scheduler would see it.
    pub snapshot: Snapshot,
    /// The sets, with the places of their templates and volumes filled in.
    pub sets: Vec<MachineSet>,
}

pub fn check_version(version: &Version) -> Check {
    match version.release >= OLDEST_RELEASE {
        true => Check::ok(Topic::Version, format!("Proxmox VE {version}")),
        false => Check::failed(
            Topic::Version,
            Reason::UnsupportedVersion,
            format!("Proxmox VE {version} cannot import cloud images through its API"),
            "upgrade to 8.4 or later",
        ),
    }
}

pub async fn examine(
    site: &Site,
    version: &Version,
    needs: &Needs,
    depth: Depth,
) -> Result<Examination, Error> {
    let summary = site.placer.summary().await?;
    let mut located = needs.clone();
    let sources = sources::locate(site, &mut located.sets).await?;
    let needs = &located;
    let mut checks = privileges::check(
        &summary.permissions,
        version,
        site.reader.caller(),
        summary.is_root,
        &summary.snapshot.nodes,
        needs,
    );
    checks.extend(summary.quorate.map(quorum));

    let mut snapshot = summary.snapshot;
    needs.promised.iter().for_each(|reservation| snapshot.admit(reservation));
    checks.extend(needs.nodes.as_ref().and_then(|list| narrow(&mut snapshot.nodes, list)));
    checks.extend(ha::check(site, &summary.permissions, &needs.sets).await?);
    if needs.sets.iter().any(|set| !set.new_vm.request.devices.is_empty()) {
        site.placer.count_devices(&mut snapshot.nodes).await?;
    }
    let bridges: BTreeSet<_> = needs
        .sets
        .iter()
        .flat_map(|set| set.new_vm.request.bridges.clone())
        .chain(needs.bridge.clone())
        .collect();
    ask_bridges(site, &mut snapshot.nodes, &bridges, depth).await;
    checks.extend(nodes(&snapshot.nodes));
    let pools = needs.sets.iter().flat_map(|set| &set.new_vm.pool).chain(&needs.pool);
    for name in BTreeSet::from_iter(pools) {
        checks.push(pool(site, name).await?);
    }
    if let Some(id) = needs.storages.seed.as_ref().filter(|_| needs.storages.snippets) {
        checks.extend(snippets::check(site, id, &mut snapshot.nodes).await?);
    }
    let usable: Vec<_> = snapshot.nodes.iter().filter(|node| node.unavailable.is_none()).collect();
    if !usable.is_empty() {
        let mut node_checks = storages(&usable, needs);
        if depth == Depth::EveryNode && !needs.storages.snippets {
            node_checks.extend(uploads(site, &usable, needs).await);
        }
        node_checks.extend(sources);
        node_checks.extend(bridges.iter().map(|name| bridge(&usable, &summary.permissions, name)));
        if bridges.is_empty() {
            node_checks.push(any_bridge(&usable));
        }
        // A machine that lacks a storage, its source or a bridge fits nowhere, and that has been said.
        if node_checks.iter().all(|check| check.status != Status::Failed) {
            node_checks.extend(capacity(&site.shared.scheduler, snapshot.clone(), needs));
        }
        checks.extend(node_checks);
    }
    Ok(Examination { checks, snapshot, sets: located.sets })
}

async fn ask_bridges(site: &Site, nodes: &mut [Node], wanted: &BTreeSet<String>, depth: Depth) {
    let available = nodes.iter_mut().filter(|node| node.unavailable.is_none());
    if depth == Depth::EveryNode {
        join_all(available.map(|node| site.placer.ask_bridges(node))).await;
        return;
    }
    let mut found = BTreeSet::new();
    for node in available {
        site.placer.ask_bridges(node).await;
        found.extend(node.bridges.iter().flatten().cloned());
        if !found.is_empty() && wanted.is_subset(&found) {
            return;
        }
    }
}

/// A failure for each node that a seed can reach only by SSH between the nodes, which does not work.
async fn uploads(site: &Site, nodes: &[&Node], needs: &Needs) -> Vec<Check> {
    let mut checks = Vec::new();
    for node in nodes {
        let Ok(storage) = Purpose::Seed.choose(&needs.storages.seed, node) else { continue };
        if let Err(error) = site.uploads.try_upload(&node.name, &storage).await {
            checks.push(Check::failed(
                Topic::Storage,
                Reason::StorageUnavailable,
                format!("no seed can be sent to {}: {error}", node.name),
                "let the manager reach that node's own API, or mend root's SSH between the nodes with `pvecm updatecerts`",
            ));
        }
    }
    checks
}

fn quorum(quorate: bool) -> Check {
    match quorate {
        true => Check::ok(Topic::Quorum, "Proxmox accepts changes"),
        false => Check::failed(
            Topic::Quorum,
            Reason::NoQuorum,
            "Proxmox has no quorum, and so refuses every change",
            "bring its nodes back; `pvecm status` shows the votes",
        ),
    }
}

async fn pool(site: &Site, name: &str) -> Result<Check, Error> {
    let fix = role::paste_with(&format!("--pool {name}"));
    Ok(match site.client.has_pool(name).await {
        Ok(true) => Check::ok(Topic::Pool, name),
        Ok(false) => Check::failed(
            Topic::Pool,
            Reason::PoolUnavailable,
            format!("there is no pool {name}"),
            fix,
        ),
        Err(denied @ Error::Forbidden(_)) => {
            Check::warning(Topic::Pool, denied, "see by hand that it exists")
        }
        Err(error) => return Err(error),
    })
}

fn names<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> String {
    nodes.into_iter().map(|node| node.name.as_str()).collect::<Vec<_>>().join(", ")
}

/// `rejected` as a failure if those are all the nodes, and otherwise as a warning.
fn check_rejections(
    topic: Topic,
    rejected: Vec<(&Node, Rejection)>,
    of: usize,
    fix: String,
) -> Option<Check> {
    let is_total = rejected.len() == of;
    let rejections: Vec<_> =
        rejected.into_iter().map(|(node, why)| (node.name.clone(), why)).collect();
    let detail = NoFit::by_reason(&rejections).to_string();
    match (rejections.is_empty(), is_total) {
        (true, _) => None,
        (false, false) => Some(Check::warning(topic, detail, fix)),
        (false, true) => Some(Check::failed(
            topic,
            ConditionDetail::from(&NoFit::Node(rejections)).reason,
            detail,
            fix,
        )),
    }
}

/// Drops the nodes that are not in `list`, and names those of it that do not exist.
fn narrow(nodes: &mut Vec<Node>, list: &NodeList) -> Option<Check> {
    nodes.retain(|node| list.nodes.contains(&node.name));
    let unknown = list.nodes.iter().filter(|name| nodes.iter().all(|node| node.name != **name));
    let unknown = Vec::from_iter(unknown.map(|name| name.as_str())).join(", ");
    let reason = Reason::FailureDomainUnavailable;
    let detail = format!("there is no node {unknown}");
    let check = Check::failed(Topic::Nodes, reason, detail, format!("correct {}", list.title));
    (!unknown.is_empty()).then(|| if nodes.is_empty() { check } else { check.softened() })
}

fn nodes(nodes: &[Node]) -> Vec<Check> {
    let available: Vec<_> = nodes.iter().filter(|node| node.unavailable.is_none()).collect();
    let rejected = nodes.iter().filter_map(|node| Some((node, node.unavailable.clone()?)));
    let fix = "no machine goes to such a node until that is put right".to_owned();
    let good = (!available.is_empty()).then(|| Check::ok(Topic::Nodes, names(available)));
    good.into_iter()
        .chain(check_rejections(Topic::Nodes, rejected.collect(), nodes.len(), fix))
        .collect()
}

fn storages(nodes: &[&Node], needs: &Needs) -> Vec<Check> {
    let own = || needs.sets.iter().map(|set| &set.new_vm.request.storages);
    let mut disks: BTreeSet<_> = own().map(|storages| storages.disk.clone()).collect();
    if disks.is_empty() {
        disks.insert(needs.storages.disk.clone());
    }
    disks.extend(
        own()
            .flat_map(|storages| &storages.disks)
            .filter_map(|disk| disk.storage.clone())
            .map(Some),
    );
    let disk_purposes = disks.iter().map(|named| (Purpose::Disk, named));
    let downloads = needs.sets.is_empty()
        || own().any(|storages| storages.copies.is_none() && !storages.is_blank);
    let has_seeds = needs.sets.is_empty() || own().any(|storages| !storages.is_seedless);
    let mut files = Vec::new();
    if downloads {
        files.push((Purpose::Image, &needs.storages.image));
    }
    if has_seeds {
        files.push((needs.storages.seed_purpose(), &needs.storages.seed));
    }
    disk_purposes.chain(files).flat_map(|(purpose, named)| storage(nodes, purpose, named)).collect()
}

fn storage(nodes: &[&Node], purpose: Purpose, named: &Option<StorageId>) -> Vec<Check> {
    let mut chosen = BTreeSet::new();
    let mut rejected = Vec::new();
    for node in nodes {
        match purpose.choose(named, node) {
            Ok(id) => drop(chosen.insert(id)),
            Err(why) => rejected.push((*node, why)),
        }
    }
    let fix = match (purpose, named) {
        (Purpose::Disk, Some(id)) => role::paste_with(&format!("--disk-storage {id}")),
        (Purpose::Disk, None) => role::paste_with("--disk-storage <name>"),
        (Purpose::Snippets, Some(id)) => role::paste_with(&format!("--snippet-storage {id}")),
        (_, Some(_)) => {
            "name no storage, and paste what `capve role` prints, which makes one for these"
                .to_owned()
        }
        (_, None) => "paste what `capve role` prints, which makes a storage for these".to_owned(),
    };
    let mut checks = Vec::new();
    for id in chosen {
        let copies =
            nodes.iter().flat_map(|node| &node.storages).filter(|storage| storage.id == id);
        let has_backups = copies.clone().any(|storage| storage.content.contains(&Content::Backup));
        let free = copies.filter_map(|storage| storage.free_bytes).min();
        let room = free.filter(|_| purpose != Purpose::Snippets);
        let room = room.map(|free| format!(", with {} GiB free", free >> 30)).unwrap_or_default();
        checks.push(Check::ok(Topic::Storage, format!("{purpose} go to {id}{room}")));
        checks.extend((matches!(purpose, Purpose::Seed | Purpose::Snippets) && has_backups).then(
            || {
                let risk = format!("the credentials can read and delete every backup on {id}");
                Check::warning(
                    Topic::Storage,
                    risk,
                    "give seeds a storage of their own, as `capve role` does",
                )
            },
        ));
    }
    checks.extend(check_rejections(Topic::Storage, rejected, nodes.len(), fix));
    checks
}

/// A bridge is listed for the right to see it too, which does not let a VM use it.
fn bridge(nodes: &[&Node], held: &Permissions, name: &str) -> Check {
    let asked: Vec<_> =
        nodes.iter().filter_map(|node| Some((*node, node.bridges.as_ref()?))).collect();
    let lacking =
        asked.iter().filter(|(_, bridges)| !(bridges.contains(name) && held.allows_bridge(name)));
    let rejected = lacking.map(|(node, _)| (*node, Rejection::NoBridge(name.to_owned())));
    let fix = role::paste_with(&format!("--bridge {name}"));
    let fix = format!("create it or name another, and {fix}; an SDN vnet is <zone>/{name}");
    check_rejections(Topic::Bridge, rejected.collect(), asked.len(), fix)
        .unwrap_or_else(|| Check::ok(Topic::Bridge, name))
}

/// The check of bridges for a cluster whose machines are not known.
fn any_bridge(nodes: &[&Node]) -> Check {
    let visible: BTreeSet<_> =
        nodes.iter().flat_map(|node| node.bridges.iter().flatten()).collect();
    match visible.is_empty() {
        false => Check::ok(Topic::Bridge, Vec::from_iter(visible.into_iter().cloned()).join(", ")),
        true => Check::failed(
            Topic::Bridge,
            Reason::BridgeUnavailable,
            "the credentials have SDN.Use on no bridge",
            role::paste_with("--bridge <name>"),
        ),
    }
}

/// Whether the machines fit, and then the one more of each set that a rollout starts with.
fn capacity(scheduler: &Scheduler, mut snapshot: Snapshot, needs: &Needs) -> Vec<Check> {
    const FIX: &str = "make room, or ask for fewer or smaller machines";
    let mut checks = Vec::new();
    let placements = dry_run(scheduler, &mut snapshot, &needs.sets);
    for planned in &placements {
        if let Err(no_fit) = &planned.place {
            let number = planned.number;
            let of = planned.set.replicas;
            let set = &planned.set.name;
            let detail = format!("machine {number} of {of} of {set}: {no_fit}");
            let reason = ConditionDetail::from(no_fit).reason;
            let fix = match reason {
                Reason::DeviceUnavailable => {
                    role::paste_with("--pci-mapping <name>") + ", or free a device"
                }
                Reason::ImageUnavailable => {
                    "put a copy on each node, or all of it on a shared storage".to_owned()
                }
                _ => FIX.to_owned(),
            };
            checks.push(Check::failed(Topic::Capacity, reason, detail, fix));
        }
    }
    if !checks.is_empty() {
        return checks;
    }
    let nodes = snapshot.nodes.iter().filter(|node| node.unavailable.is_none());
    let free =
        nodes.map(|node| node.capacity.memory.0.saturating_sub(node.load.committed.memory.0));
    let free = free.fold(0, u64::saturating_add) >> 30;
    checks.push(Check::ok(
        Topic::Capacity,
        match placements.len() {
            0 => format!("{free} GiB of memory are free"),
            _ => format!("every machine fits, and leaves {free} GiB of memory free"),
        },
    ));
    for set in needs.sets.iter().filter(|set| set.new_vm.request.affinity.set.is_some()) {
        if let Err(no_fit) = scheduler.place(&set.new_vm.request, &snapshot, 0) {
            let detail = format!("a rollout of {} needs room for one more, and {no_fit}", set.name);
            checks.push(
                Check::failed(Topic::Capacity, Reason::Unschedulable, detail, FIX).softened(),
            );
        }
    }
    checks
}
