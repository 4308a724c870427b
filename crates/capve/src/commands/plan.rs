//! `capve plan`.

use std::{collections::BTreeSet, fmt, path::PathBuf};

use anyhow::Result;
use capve_preflight::{Check, Examination, MachineSet, PlannedPlacement, Status, Topic, dry_run};
use capve_proxmox::{NodeName, StorageId, VmId, VolumeId};
use capve_scheduler::{Placement, Snapshot, Storages};
use capve_site::Site;
use capve_vm::{ImageId, Source};
use clap::Args;
use serde::Serialize;

use super::{
    Exit, NoAnswer,
    examination::{Examiner, choose_sites},
    manifest::Manifest,
    output,
    target::Target,
};
use crate::scheduler_config;

/// The other checks show in a machine's own lack of a place.
const OBSTACLES: [Topic; 7] = [
    Topic::Version,
    Topic::Privileges,
    Topic::Quorum,
    Topic::Pool,
    Topic::Ha,
    Topic::Snippets,
    Topic::Image,
];

#[derive(Args)]
pub struct Options {
    /// The file with the cluster or the ProxmoxVMs; - is standard input
    #[arg(short, long)]
    file: PathBuf,
    #[command(flatten)]
    scheduler: scheduler_config::Options,
    #[command(flatten)]
    output: output::Options,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    machines: Vec<Machine>,
    images: Vec<Image>,
    preparations: Vec<Preparation>,
    /// The failed checks that would stop even a machine that has a place.
    obstacles: Vec<Check>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Machine {
    set: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure_domain: Option<String>,
    number: u32,
    replicas: u32,
    cpus: u64,
    #[serde(rename = "memoryMiB")]
    memory_mib: u64,
    /// `None` if it fits nowhere.
    node: Option<NodeName>,
    /// `None` also if it will be a random one.
    vmid: Option<VmId>,
    storages: Option<Storages>,
    why: String,
}

#[derive(Serialize)]
struct Image {
    /// The name of its Proxmox cluster.
    site: Option<String>,
    volume: VolumeId,
    /// The node that needs the file; on a shared storage, the first.
    node: NodeName,
    shared: bool,
    /// Without its query, which may hold a signature.
    url: String,
    download: bool,
}

/// An image that is prepared in a builder VM.
#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Preparation {
    /// The name of its Proxmox cluster.
    site: Option<String>,
    image: String,
    kubernetes_version: Option<String>,
    /// What its bases have at the end of their names.
    id: ImageId,
    /// The nodes that have a base of it. With none, it is to be built.
    nodes: BTreeSet<NodeName>,
}

pub async fn run(options: Options) -> Result<Exit> {
    let mut examiner = Examiner::new(options.scheduler.load()?);
    let mut manifest = Manifest::read(&options.file)?;
    let targets = Target::of_manifest(&manifest)?;
    choose_sites(&mut manifest, &targets, options.scheduler.load()?).await;
    let mut machines = Vec::new();
    let mut images = Vec::new();
    let mut preparations = Vec::new();
    let mut domains = Vec::new();
    for (target, part) in targets.iter().zip(&manifest.parts) {
        let (site, Examination { mut checks, mut snapshot, sets }) =
            examiner.examine(target, &part.needs).await?;
        checks.retain(|check| check.status == Status::Failed && OBSTACLES.contains(&check.topic));
        domains.push((part.domain.name.as_deref(), checks));
        let placements = dry_run(&site.shared.scheduler, &mut snapshot, &sets);
        add_preparations(&mut preparations, &site, &sets).await?;
        add_images(&mut images, &preparations, &site, &snapshot, &placements).await?;
        machines.extend(placements.iter().map(|planned| machine(planned, &part.domain.name)));
    }
    let obstacles = Check::combine(domains.iter().map(|(name, checks)| (*name, &checks[..])));
    let ok = obstacles.is_empty() && machines.iter().all(|machine| machine.node.is_some());
    let report = Report { ok, machines, images, preparations, obstacles };
    options.output.print(&report)?;
    Ok(if report.ok { Exit::Well } else { Exit::Found })
}

fn machine(
    PlannedPlacement { set, number, place }: &PlannedPlacement,
    domain: &Option<String>,
) -> Machine {
    let request = &set.new_vm.request;
    let placement = place.as_ref().ok().map(|(placement, _)| placement.clone());
    Machine {
        set: set.name.clone(),
        failure_domain: domain.clone(),
        number: *number,
        replicas: set.replicas,
        cpus: request.size.cpus,
        memory_mib: request.size.memory.0 >> 20,
        vmid: placement
            .as_ref()
            .map(|place| place.vmid)
            .filter(|_| request.constraints.restrict_vmid()),
        node: placement.as_ref().map(|place| place.node.clone()),
        storages: placement.map(|place| place.storages),
        why: place.as_ref().map_or_else(ToString::to_string, |(_, why)| why.clone()),
    }
}

async fn add_preparations(
    preparations: &mut Vec<Preparation>,
    site: &Site,
    sets: &[MachineSet],
) -> Result<(), NoAnswer> {
    for image in sets.iter().filter_map(|set| set.new_vm.source.prepared()) {
        let preparation = Preparation {
            site: site.reader.name(),
            image: image.original.to_string(),
            kubernetes_version: image.preparation.kubernetes_version.clone(),
            id: image.id.clone(),
            nodes: site.images.nodes_with_base(&image.id).await?,
        };
        if !preparations.contains(&preparation) {
            preparations.push(preparation);
        }
    }
    Ok(())
}

async fn add_images(
    images: &mut Vec<Image>,
    preparations: &[Preparation],
    site: &Site,
    snapshot: &Snapshot,
    placements: &[PlannedPlacement<'_>],
) -> Result<(), NoAnswer> {
    let is_shared = |id: &StorageId| {
        let mut storages = snapshot.nodes.iter().flat_map(|node| &node.storages);
        storages.any(|storage| storage.id == *id && storage.shared)
    };
    for PlannedPlacement { set, place, .. } in placements {
        let Ok((Placement { node, storages, .. }, _)) = place else { continue };
        let Source::Download(image) = set.new_vm.source.original() else { continue };
        let prepared = set.new_vm.source.prepared();
        let is_built = |it: &Preparation| {
            it.site == site.reader.name()
                && prepared.is_some_and(|own| own.id == it.id)
                && !it.nodes.is_empty()
        };
        if preparations.iter().any(is_built) {
            continue;
        }
        let shared = is_shared(&storages.image);
        let volume = image.volume(&storages.image);
        let is_it = |known: &Image| {
            known.site == site.reader.name()
                && known.volume == volume
                // Only its builder needs the file of a prepared image.
                && (shared || prepared.is_some() || known.node == *node)
        };
        if !images.iter().any(is_it) {
            let download = !site.images.has_image(node, &volume).await?;
            images.push(Image {
                site: site.reader.name(),
                volume,
                node: node.clone(),
                shared,
                url: image.public_url(),
                download,
            });
        }
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let machines = self.machines.iter().map(|machine| {
            let Machine {
                set, number, replicas, cpus, memory_mib, node, vmid, storages, why, ..
            } = machine;
            let domain = machine.failure_domain.as_ref().map(|name| format!(" in {name}"));
            let vmid = vmid.map_or("random".to_owned(), |vmid| vmid.to_string());
            let (name, [node, vmid, disk]) = match node.as_ref().zip(storages.as_ref()) {
                Some((node, storages)) => {
                    (number.to_string(), [node.to_string(), vmid, storages.disk.to_string()])
                }
                None if number < replicas => {
                    (format!("{number}-{replicas}"), ["-"; 3].map(String::from))
                }
                None => (number.to_string(), ["-"; 3].map(String::from)),
            };
            [
                format!("{set} #{name}{}", domain.unwrap_or_default()),
                cpus.to_string(),
                format!("{memory_mib} MiB"),
                node,
                vmid,
                disk,
                why.clone(),
            ]
        });
        f.write_str(&output::table(
            ["MACHINE", "CPUS", "MEMORY", "NODE", "VMID", "DISK ON", "WHY"],
            machines,
        ))?;

        if !self.images.is_empty() {
            let images = self.images.iter().map(|image| {
                let node =
                    if image.shared { "(shared)".to_owned() } else { image.node.to_string() };
                let action = if image.download { "download" } else { "is there" };
                [image.url.clone(), node, image.volume.storage.to_string(), action.to_owned()]
            });
            write!(f, "\n{}", output::table(["IMAGE", "NODE", "STORAGE", "ACTION"], images))?;
        }
        if !self.preparations.is_empty() {
            let rows = self.preparations.iter().map(|it| {
                let action = match Vec::from_iter(it.nodes.iter().map(NodeName::as_str)).join(", ")
                {
                    nodes if nodes.is_empty() => "build once".to_owned(),
                    nodes => format!("is on {nodes}"),
                };
                [it.image.clone(), it.kubernetes_version.clone().unwrap_or("-".to_owned()), action]
            });
            write!(f, "\n{}", output::table(["PREPARED IMAGE", "VERSION", "ACTION"], rows))?;
        }
        for Check { detail, fix, .. } in &self.obstacles {
            writeln!(f, "\nBut {detail}; {}.", fix.as_deref().unwrap_or_default())?;
        }
        Ok(())
    }
}
