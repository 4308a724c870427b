//! Finds the copies of a template or volume that the user has made.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_proxmox::{
    ByteSize, GuestEntry, NodeName, Permissions, Privilege, PropertyString, Version, VmConfig,
    VmId, VolumeId, is_root_only,
};
use capve_scheduler::{SourceCopy, SourceHardware};
use capve_vm::{Source, TemplateSelector, copied_keys};
use parking_lot::Mutex;

use super::Images;
use crate::{
    cached::Cached,
    error::{Error, SourceError},
    intervals::{POLL_INTERVAL, SETTINGS_TTL},
    reader::Inventory,
};

const CONFIG_TTL: Duration = Duration::from_secs(2);

type Found = Result<Vec<SourceCopy>, SourceError>;

/// Results that their readers share, each under its key.
type Shared<K, V> = Mutex<HashMap<K, Arc<Cached<V>>>>;

/// The machines of one deployment share a search.
#[derive(Default)]
pub struct Copies {
    searches: Shared<String, Found>,
    configs: Shared<(NodeName, VmId), VmConfig>,
}

impl Images {
    /// The config of a template. The machines that are made from it at one moment share a read.
    pub(super) async fn template_config(
        &self,
        node: &NodeName,
        vmid: VmId,
    ) -> Result<VmConfig, capve_proxmox::Error> {
        let cached = self.copies.configs.lock().entry((node.clone(), vmid)).or_default().clone();
        cached.get(CONFIG_TTL, self.reader.client.vm_config(node, vmid)).await
    }

    /// The copies of `source` on the site, or `None` for an image that any node can download.
    pub(crate) async fn copies_of(
        &self,
        source: &Source,
    ) -> Result<Option<Vec<SourceCopy>>, Error> {
        let cached = || self.copies.searches.lock().entry(source.to_string()).or_default().clone();
        let found = match source {
            Source::Download(_) | Source::Prepared(_) | Source::Blank(None) => return Ok(None),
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
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let mut copies = Vec::new();
        for entry in inventory
            .storages
            .iter()
            .filter(|entry| entry.storage == volume.storage && entry.is_active())
        {
            if self
                .reader
                .unresponsive_nodes
                .ask(&entry.node, self.has_image(&entry.node, volume))
                .await
                == Ok(true)
            {
                let node = entry.node.clone();
                let storage = entry.storage.clone();
                copies.push(SourceCopy {
                    node,
                    storage,
                    is_shared: entry.shared,
                    template: None,
                    clone_blocker: None,
                    cpu: None,
                    other_disks: ByteSize(0),
                    size: ByteSize(0),
                    hardware: None,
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
        let inventory = self.reader.inventory(POLL_INTERVAL).await?;
        let held = self.reader.permissions().await?;
        let version = self.reader.recent_version().await?;
        let listed = match select(&inventory, selector) {
            Ok(listed) => listed,
            Err(error) => return Ok(Err(error)),
        };
        let mut copies = Vec::new();
        let mut unread = None;
        for GuestEntry { vmid, node, .. } in listed {
            if !held.allows(&format!("/vms/{vmid}"), "VM.Clone") {
                return Ok(Err(SourceError::MayNotClone));
            }
            let config = match self
                .reader
                .unresponsive_nodes
                .ask(node, self.template_config(node, *vmid))
                .await
            {
                Ok(config) => config,
                Err(problem) => {
                    unread = Some(format!("template {vmid} on {node} cannot be read: {problem}"));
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
            let sizes = config.drives().filter(|drive| drive.is_disk()).filter_map(|it| it.size);
            copies.push(SourceCopy {
                hardware: Some(hardware_of(&config)),
                other_disks,
                size: sizes.fold(ByteSize(0), ByteSize::saturating_add),
                node: node.clone(),
                storage: disk.storage,
                // Proxmox imports from a VM only on its node.
                is_shared: !selector.is_ordinary
                    && config.volumes().all(|volume| inventory.is_shared(&volume.storage)),
                template: Some(*vmid),
                clone_blocker: clone_blocker(&config, &held, &version)
                    .filter(|_| !self.reader.is_root()),
                cpu: config.get("cpu").map(String::from),
            });
        }
        match unread.filter(|_| copies.is_empty()) {
            Some(problem) => Err(capve_proxmox::Error::NodeUnreachable(problem)),
            None => Ok(Ok(copies)),
        }
    }
}

/// The size in `config`, with Proxmox's defaults.
fn hardware_of(config: &VmConfig) -> SourceHardware {
    let number = |text: Option<&str>| text?.parse().ok();
    let memory = PropertyString::parse(config.get("memory").unwrap_or_default(), "current");
    SourceHardware {
        cores: number(config.get("cores")).unwrap_or(1),
        sockets: number(config.get("sockets")).unwrap_or(1),
        memory_mib: number(memory.get("current")).unwrap_or(512),
    }
}

/// The templates that match, of which each node has one at most.
fn select<'a>(
    inventory: &'a Inventory,
    wanted: &TemplateSelector,
) -> Result<Vec<&'a GuestEntry>, SourceError> {
    let mut found = wanted.select(inventory.vms.values());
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
    if refused_key.is_some() {
        return refused_key;
    }
    for disk in config.volumes().filter(|it| it.owner().is_some() && !it.is_cloud_init()) {
        if let Some(needed) =
            lacks(&format!("/storage/{}", disk.storage), "Datastore.AllocateSpace")
        {
            return Some(format!(
                "its disks take {needed}; add that storage to `capve role --disk-storage`"
            ));
        }
    }
    if let Some(bridge) = config.bridges().find(|bridge| !held.allows_bridge(bridge)) {
        return Some(format!("its NIC takes SDN.Use on {bridge}; remove the NIC, or grant that"));
    }
    if has_cloud_init && !held.allows_on_own_vms("VM.Config.Cloudinit") {
        let needed = format!("VM.Config.Cloudinit on {}", held.own_vms_path());
        return Some(format!(
            "its cloud-init drive takes {needed}; paste what `capve role` prints"
        ));
    }
    None
}
