//! Finds all that CAPVE has made at a site, by the marks that it leaves.

use std::{collections::BTreeSet, time::Duration};

use capve_proxmox::{Content, Error, GuestEntry, NodeName, Power, StorageEntry, VmId, VolumeId};
use capve_vm::{Base, Claim, Disk, Identity, ImageId, OwnerLine, Provenance};
use futures::{StreamExt, stream};
use serde::Serialize;
use uuid::Uuid;

use crate::reader::Reader;

/// Enough to keep every node's call slots busy, and few enough for none to queue for long.
const READS_AT_ONCE: usize = 12;

#[derive(Debug, Default, Serialize)]
pub struct OwnedResources {
    pub items: Vec<OwnedResource>,
    /// Where there may be more, and why that is not known.
    pub unread: BTreeSet<String>,
    /// Whether VMs outside the pools of the credentials were looked at.
    #[serde(rename = "seesAllVMs")]
    pub sees_all_vms: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct OwnedResource {
    pub kind: ResourceKind,
    /// The node that has it, or `None` on a shared storage.
    pub node: Option<NodeName>,
    /// A VM's own; for a seed or a disk, that of its VM.
    pub vmid: Option<VmId>,
    /// A VM's name, or a file's volume ID.
    pub name: String,
    pub state: Option<&'static str>,
    pub uuid: Option<Uuid>,
    /// The owner that the VM's owner line names.
    pub owner: Option<String>,
    /// The version that a prepared base is for.
    #[serde(rename = "kubernetesVersion", skip_serializing_if = "Option::is_none")]
    pub kubernetes_version: Option<String>,
    /// The kept disks that a VM has.
    #[serde(skip)]
    kept_disks: Vec<VolumeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ResourceKind {
    Vm,
    Template,
    Seed,
    Image,
    /// A template that linked clones of an image are made of.
    Base,
    /// A base of a prepared image.
    Prepared,
    /// A disk that outlives its VM.
    Disk,
}

/// All that CAPVE has made. It reads every VM's config, as nothing else shows a VM's marks.
pub async fn owned_resources(reader: &Reader) -> Result<OwnedResources, Error> {
    let inventory = reader.inventory(Duration::ZERO).await?;
    let mut resources = OwnedResources::default();
    let held = reader.permissions().await?;
    resources.sees_all_vms = held.sees_all_vms();
    if !resources.sees_all_vms && !held.allows_on_own_vms("VM.Audit") {
        resources.unread.insert("the credentials lack VM.Audit on /vms".to_owned());
    }
    let offline = inventory.nodes.iter().filter(|node| !node.is_online());
    resources.unread.extend(offline.map(|node| format!("{} is offline", node.node)));

    let vms = inventory.vms.values().filter(|vm| inventory.is_online(&vm.node));
    let reads = stream::iter(vms).map(async |vm| (&vm.node, stamped_vm(reader, vm).await));
    resources.add(reads.buffered(READS_AT_ONCE).collect().await);
    let vms = resources.items.clone();
    let reads = stream::iter(inventory.file_storages()).map(async |(storage, content)| {
        (&storage.node, files(reader, storage, content, &vms).await)
    });
    resources.add(reads.buffered(READS_AT_ONCE).collect().await);
    Ok(resources)
}

async fn stamped_vm(reader: &Reader, vm: &GuestEntry) -> Result<Vec<OwnedResource>, String> {
    let read = reader.unresponsive_nodes.ask(&vm.node, reader.config_unless_gone(vm));
    let Some(config) = read.await? else { return Ok(Vec::new()) };
    let line = OwnerLine::in_notes(&config).filter(|line| !line.is_released);
    let (kind, owner) = match (&line, config.is_set("template")) {
        (None, _) if Base::provenance(&config) != Provenance::File => {
            (ResourceKind::Prepared, Base::stamped_on(&config))
        }
        (None, _) => (ResourceKind::Base, Base::stamped_on(&config)),
        (Some(line), true) => (ResourceKind::Template, Some(&*line.owner)),
        (Some(line), false) => (ResourceKind::Vm, Some(&*line.owner)),
    };
    let item = owner.map(|owner| OwnedResource {
        kind,
        node: Some(vm.node.clone()),
        vmid: Some(vm.vmid),
        name: config.get("name").unwrap_or_default().to_owned(),
        state: vm.power().map(|power| match power {
            Power::Running => "running",
            Power::Stopped => "stopped",
            Power::Paused => "paused",
        }),
        uuid: Identity::uuid_of(&config),
        owner: Some(owner.to_owned()),
        kubernetes_version: Base::kubernetes_version(&config).map(String::from),
        kept_disks: config.volumes().filter(Disk::is_kept).collect(),
    });
    Ok(item.into_iter().collect())
}

async fn files(
    reader: &Reader,
    storage: &StorageEntry,
    content: Content,
    vms: &[OwnedResource],
) -> Result<Vec<OwnedResource>, String> {
    if !storage.is_active() {
        return Err(format!("storage {} is not active", storage.storage));
    }
    let item = |volume: VolumeId| {
        let (kind, uuid) = match content {
            Content::Import if let Some(uuid) = Claim::uuid_of_seed(&volume) => {
                (ResourceKind::Seed, Some(uuid))
            }
            Content::Import => (ImageId::of_download(&volume).map(|_| ResourceKind::Image)?, None),
            Content::Images if Disk::is_kept(&volume) => {
                (ResourceKind::Disk, uuid_of_kept(&volume, vms))
            }
            Content::Images => return None,
            _ => (ResourceKind::Seed, Some(Claim::uuid_of_seed(&volume)?)),
        };
        let vm = vms.iter().find(|vm| uuid.is_some() && vm.uuid == uuid);
        Some(OwnedResource {
            kind,
            node: (!storage.shared).then(|| storage.node.clone()),
            vmid: vm.and_then(|vm| vm.vmid),
            name: volume.to_string(),
            state: None,
            uuid,
            owner: vm.and_then(|vm| vm.owner.clone()),
            kubernetes_version: None,
            kept_disks: Vec::new(),
        })
    };
    Ok(reader.all_volumes(storage, content).await?.into_iter().filter_map(item).collect())
}

impl OwnedResources {
    fn add(&mut self, reads: Vec<(&NodeName, Result<Vec<OwnedResource>, String>)>) {
        for (node, read) in reads {
            match read {
                Ok(items) => self.items.extend(items),
                Err(problem) => drop(self.unread.insert(format!("{node}: {problem}"))),
            }
        }
    }
}

/// The UUID of the VM that a kept disk was made for. A plain name shows it only by its VMID,
/// and in a pool not even by that.
fn uuid_of_kept(volume: &VolumeId, vms: &[OwnedResource]) -> Option<Uuid> {
    /// How many VMIDs in a row may have been taken when the disk was named.
    const TRIED: usize = 16;
    let is_its_vm =
        |uuid: &Uuid| Disk::kept_owners(*uuid).take(TRIED).any(|id| Some(id) == volume.owner());
    Disk::uuid_of_kept(volume)
        .or_else(|| vms.iter().filter_map(|vm| vm.uuid).find(is_its_vm))
        .or_else(|| vms.iter().find(|vm| vm.kept_disks.contains(volume))?.uuid)
}
