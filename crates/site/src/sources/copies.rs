//! Finds the copies of a template or volume that the user has made.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use capve_proxmox::{
    ByteSize, GuestEntry, Permissions, Privilege, Version, VmConfig, VmId, VolumeId, is_root_only,
};
use capve_scheduler::{Request, SourceCopy};
use capve_vm::{NewVm, Source, TemplateSelector, copied_keys};
use parking_lot::Mutex;

use crate::{
    Error, Site, cached::Cached, inventory::Inventory, site::SETTINGS_TTL, watch::POLL_INTERVAL,
};

/// Why a root disk cannot be made from its source. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SourceError {
    #[error("no {kind} has {0}; make one, or correct {field}", kind = .0.kind(), field = .0.field())]
    NoTemplate(TemplateSelector),
    #[error("VM {vmid} is {found}, not a{} {} with {wanted}; correct {}", if .wanted.is_ordinary { "n" } else { "" }, .wanted.kind(), .wanted.field())]
    Disagreement { vmid: VmId, found: String, wanted: TemplateSelector },
    #[error("the {}s {} and {} both have {wanted}; add a vmID to {}", .wanted.kind(), .vmids[0], .vmids[1], .wanted.field())]
    Ambiguous { vmids: [VmId; 2], wanted: TemplateSelector },
    #[error("template {0} has no disk; name another")]
    NoDisk(VmId),
    #[error(
        "{key} of VM {vmid} is a device of the host, which cannot be copied; detach it until the copy has been made"
    )]
    HostDevice { vmid: VmId, key: String },
    #[error(
        "VM {0} is running, and Proxmox copies a TPM only from a stopped VM; stop it, or set hardware.tpm to true for a blank one or to false for none"
    )]
    RunningTpm(VmId),
    #[error("the disk of template {0} allows no linked clones; set cloneMode to Auto")]
    NotLinkable(VmId),
    #[error("no node that answers lists {0}; upload it, or correct the field that names it")]
    NoVolume(VolumeId),
    #[error("the credentials lack VM.Clone on /vms; paste what `capve role` prints")]
    MayNotClone,
    #[error("the VMIDs for a base template are all taken ({}); free one, or set cloneMode to Full", .0.iter().map(VmId::to_string).collect::<Vec<_>>().join(", "))]
    NoRoomForBase(Vec<VmId>),
}

type Found = Result<Vec<SourceCopy>, SourceError>;

/// The machines of one deployment share a search.
#[derive(Default)]
pub struct Copies(Mutex<HashMap<String, Arc<Cached<Found>>>>);

impl Site {
    /// Fits a new VM that names an architecture to the site. On a node of that architecture the
    /// VM needs no `arch`, which only root may set. A site with no such node emulates it.
    pub async fn fit_architecture(&self, new_vm: &mut NewVm) -> Result<(), capve_proxmox::Error> {
        if new_vm.spec.settings.get("arch").is_none() {
            return Ok(());
        }
        let inventory = self.inventory(SETTINGS_TTL).await?;
        if inventory.nodes.iter().any(|node| node.arch == new_vm.request.arch) {
            new_vm.spec.settings = new_vm.spec.settings.clone().without("arch");
        } else {
            new_vm.request.is_emulated = true;
        }
        Ok(())
    }

    /// The new VM's request, with the places of its source and of its HA group filled in.
    pub async fn request_for(&self, new_vm: &NewVm) -> Result<Request, Error> {
        let mut fitted = new_vm.clone();
        self.fit_architecture(&mut fitted).await?;
        let mut request = fitted.request;
        request.storages.copies = self.copies_of(&new_vm.source).await?;
        request.warm_nodes = match (&request.storages.copies, new_vm.source.image_id()) {
            (Some(copies), _) => copies.iter().map(|copy| copy.node.clone()).collect(),
            (None, Some(image)) => self.nodes_with(&image, &new_vm.installation).await?,
            (None, None) => BTreeSet::new(),
        };
        if let Some(name) = new_vm.ha.as_ref().and_then(|ha| ha.group.as_ref()) {
            request.constraints.node_lists.extend(self.ha_group(name).await?);
        }
        Ok(request)
    }

    /// The copies of `source` on the site, or `None` for an image that any node can download.
    pub(super) async fn copies_of(
        &self,
        source: &Source,
    ) -> Result<Option<Vec<SourceCopy>>, Error> {
        let cached = || self.copies.0.lock().entry(source.to_string()).or_default().clone();
        let found = match source {
            Source::Download(_) | Source::Blank(None) => return Ok(None),
            Source::Volume(volume, _) | Source::Blank(Some(volume)) => {
                cached().get(SETTINGS_TTL, self.find_volume(volume)).await
            }
            Source::Template(selector) => {
                cached().get(SETTINGS_TTL, self.find_templates(selector)).await
            }
        };
        Ok(Some(found??))
    }

    async fn find_volume(&self, volume: &VolumeId) -> Result<Found, capve_proxmox::Error> {
        let (inventory, mut copies) = (self.inventory(POLL_INTERVAL).await?, Vec::new());
        for entry in inventory
            .storages
            .iter()
            .filter(|entry| entry.storage == volume.storage && entry.is_active())
        {
            if self.unresponsive_nodes.ask(&entry.node, self.has_image(&entry.node, volume)).await
                == Ok(true)
            {
                let (node, storage) = (entry.node.clone(), entry.storage.clone());
                copies.push(SourceCopy {
                    node,
                    storage,
                    is_shared: entry.shared,
                    template: None,
                    clone_blocker: None,
                    cpu: None,
                    other_disks: ByteSize(0),
                });
                if entry.shared {
                    break;
                }
            }
        }
        Ok(if copies.is_empty() { Err(SourceError::NoVolume(volume.clone())) } else { Ok(copies) })
    }

    async fn find_templates(
        &self,
        selector: &TemplateSelector,
    ) -> Result<Found, capve_proxmox::Error> {
        let (inventory, held) = (self.inventory(POLL_INTERVAL).await?, self.permissions().await?);
        let version = self.version().await?;
        let listed = match select(&inventory, selector) {
            Ok(listed) => listed,
            Err(error) => return Ok(Err(error)),
        };
        let (mut copies, mut unread) = (Vec::new(), None);
        for GuestEntry { vmid, node, .. } in listed {
            if !held.allows(&format!("/vms/{vmid}"), "VM.Clone") {
                return Ok(Err(SourceError::MayNotClone));
            }
            let config =
                match self.unresponsive_nodes.ask(node, self.client.vm_config(node, *vmid)).await {
                    Ok(config) => config,
                    Err(problem) => {
                        unread =
                            Some(format!("template {vmid} on {node} cannot be read: {problem}"));
                        continue;
                    }
                };
            let Some(disk) = config.boot_disk().and_then(|disk| disk.volume) else {
                return Ok(Err(SourceError::NoDisk(*vmid)));
            };
            // The spec of a copy of an ordinary VM lists that VM's disks itself.
            let others = config.drives().filter(|drive| {
                !selector.is_ordinary && drive.is_disk() && drive.volume.as_ref() != Some(&disk)
            });
            let other_disks = ByteSize(others.filter_map(|drive| drive.size).map(|it| it.0).sum());
            copies.push(SourceCopy {
                other_disks,
                node: node.clone(),
                storage: disk.storage,
                // Proxmox imports from a VM only on its node.
                is_shared: !selector.is_ordinary
                    && config.volumes().all(|volume| inventory.is_shared(&volume.storage)),
                template: Some(*vmid),
                clone_blocker: clone_blocker(&config, &held, &version).filter(|_| !self.is_root()),
                cpu: config.get("cpu").map(String::from),
            });
        }
        match unread.filter(|_| copies.is_empty()) {
            Some(problem) => Err(capve_proxmox::Error::NodeUnreachable(problem)),
            None => Ok(Ok(copies)),
        }
    }
}

/// The templates that match, of which each node has one at most.
fn select<'a>(
    inventory: &'a Inventory,
    wanted: &TemplateSelector,
) -> Result<Vec<&'a GuestEntry>, SourceError> {
    let matches = |vm: &&GuestEntry| {
        vm.template != wanted.is_ordinary
            && wanted.matches(vm.vmid, vm.name.as_deref(), vm.tags.as_deref())
    };
    let mut found: Vec<_> = inventory.vms.values().filter(matches).collect();
    found.sort_by_key(|vm| &vm.node);
    if let Some(pair) =
        found.windows(2).find(|pair| wanted.is_ordinary || pair[0].node == pair[1].node)
    {
        return Err(SourceError::Ambiguous {
            vmids: [pair[0].vmid, pair[1].vmid],
            wanted: wanted.clone(),
        });
    }
    let numbered = wanted.vmid.and_then(|vmid| inventory.vms.get(&vmid));
    match (found.is_empty(), numbered.and_then(|vm| Some((vm, vm.name.as_ref()?)))) {
        (false, _) => Ok(found),
        (true, None) => Err(SourceError::NoTemplate(wanted.clone())),
        (true, Some((vm, name))) => Err(SourceError::Disagreement {
            vmid: vm.vmid,
            found: format!("the {} {name}", if vm.template { "template" } else { "ordinary VM" }),
            wanted: TemplateSelector {
                vmid: wanted.vmid.filter(|_| vm.template == wanted.is_ordinary),
                ..wanted.clone()
            },
        }),
    }
}

/// Why a token could not clone a template with `config`, or not strip the clone.
fn clone_blocker(config: &VmConfig, held: &Permissions, version: &Version) -> Option<String> {
    let lacks = |path: &str, privilege: &str| {
        (!held.allows(path, privilege)).then(|| format!("{privilege} on {path}"))
    };
    let has_cloud_init = config.volumes().any(|volume| volume.is_cloud_init());
    let refused_key = copied_keys(config).find_map(|(key, value)| {
        let needed = match Privilege::for_setting(key, value, version) {
            _ if is_root_only(key, value) => Some("the root@pam password".to_owned()),
            Some(Privilege { name, path }) => lacks(&path, &name),
            None => None,
        };
        let remedy = match key {
            "cpu" => "add that model to `capve role --cpu-model`",
            _ => "remove it from the template",
        };
        Some(format!("its {key} takes {}; {remedy}", needed?))
    });
    let bridge = config.bridges().find(|bridge| !held.allows_bridge(bridge));
    let mut disks =
        config.volumes().filter(|volume| volume.owner().is_some() && !volume.is_cloud_init());
    let room = disks
        .find_map(|disk| lacks(&format!("/storage/{}", disk.storage), "Datastore.AllocateSpace"));
    refused_key
        .or(room.map(|needed| {
            format!("its disks take {needed}; add that storage to `capve role --disk-storage`")
        }))
        .or(bridge.map(|bridge| {
            format!("its NIC takes SDN.Use on {bridge}; remove the NIC, or grant that")
        }))
        .or_else(|| {
            let needed = lacks("/vms/any", "VM.Config.Cloudinit")
                .filter(|_| has_cloud_init)?
                .replace("/any", "");
            Some(format!("its cloud-init drive takes {needed}; paste what `capve role` prints"))
        })
}
