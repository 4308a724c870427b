//! One reading of `/cluster/resources`.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use capve_proxmox::{
    Content, GuestEntry, NodeEntry, NodeName, Resource, StorageConfig, StorageEntry, StorageId,
    VmId,
};
use capve_vm::{HaLayout, Vm};
use tokio::time::Instant;

use crate::node_states::SiteNodeStates;

/// Good for finding, counting and noticing; never proof of whose a VM is, or that it is gone.
pub struct Inventory {
    pub asked: Instant,
    /// The nodes, in order of name.
    pub nodes: Vec<NodeEntry>,
    pub storages: Vec<StorageEntry>,
    /// The storages' configs, which may be minutes older than the rest.
    storage_configs: Arc<Vec<StorageConfig>>,
    pub vms: BTreeMap<VmId, GuestEntry>,
    pub containers: BTreeMap<VmId, GuestEntry>,
    /// Every VMID in order of its VM's name, once that is needed. The nameless come first.
    by_name: OnceLock<Vec<(Option<String>, VmId)>>,
}

impl Inventory {
    pub fn new(
        asked: Instant,
        resources: Vec<Resource>,
        storage_configs: Arc<Vec<StorageConfig>>,
    ) -> Self {
        let mut nodes = Vec::new();
        let mut storages = Vec::new();
        let mut vms = BTreeMap::new();
        let mut containers = BTreeMap::new();
        for resource in resources {
            match resource {
                Resource::Node(node) => nodes.push(node),
                Resource::Storage(storage) => storages.push(storage),
                Resource::Qemu(vm) => drop(vms.insert(vm.vmid, vm)),
                Resource::Lxc(container) => drop(containers.insert(container.vmid, container)),
                Resource::Other => {}
            }
        }
        nodes.sort_by(|a, b| a.node.cmp(&b.node));
        Self { asked, nodes, storages, storage_configs, vms, containers, by_name: OnceLock::new() }
    }

    pub fn storages_that(
        &self,
        test: fn(&StorageConfig) -> bool,
    ) -> impl Iterator<Item = &StorageId> {
        self.storage_configs.iter().filter(move |config| test(config)).flat_map(|config| &config.id)
    }

    pub fn vms_called(&self, name: &str) -> impl Iterator<Item = &GuestEntry> {
        self.vms_named(Some(name)).take_while(move |vm| vm.name.as_deref() == Some(name))
    }

    /// The VMs whose names start with `prefix`; with none, those that have not been sampled.
    pub fn vms_named(&self, prefix: Option<&str>) -> impl Iterator<Item = &GuestEntry> {
        let by_name = self.by_name.get_or_init(|| {
            let mut all = Vec::from_iter(self.vms.values().map(|vm| (vm.name.clone(), vm.vmid)));
            all.sort();
            all
        });
        let first = by_name.partition_point(|(name, _)| name.as_deref() < prefix);
        let matching = by_name[first..].iter().take_while(move |(name, _)| match (name, prefix) {
            (Some(name), Some(prefix)) => name.starts_with(prefix),
            (name, _) => name.is_none(),
        });
        matching.filter_map(|(_, vmid)| self.vms.get(vmid))
    }

    pub fn node(&self, name: &NodeName) -> Option<&NodeEntry> {
        self.nodes.get(self.nodes.binary_search_by(|entry| entry.node.cmp(name)).ok()?)
    }

    pub fn online_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.iter().filter(|node| node.is_online()).map(|node| &node.node)
    }

    pub fn is_online(&self, node: &NodeName) -> bool {
        self.node(node).is_some_and(NodeEntry::is_online)
    }

    pub fn is_shared(&self, storage: &StorageId) -> bool {
        self.storages.iter().any(|entry| entry.storage == *storage && entry.shared)
    }

    /// Each place that may have seeds, images or kept disks; a shared storage only once.
    pub(crate) fn file_storages(&self) -> Vec<(&StorageEntry, Content)> {
        let mut storages: Vec<_> =
            self.storages.iter().filter(|storage| self.is_online(&storage.node)).collect();
        storages.sort_by_key(|storage| (&storage.storage, !storage.is_active()));
        storages.dedup_by(|next, kept| next.shared && next.storage == kept.storage);
        let kinds = storages.into_iter().flat_map(|storage| {
            [Content::Iso, Content::Snippets, Content::Import, Content::Images]
                .map(|content| (storage, content))
        });
        kinds.filter(|(storage, content)| storage.content().contains(content)).collect()
    }

    pub fn ha_layout(&self, states: &SiteNodeStates) -> HaLayout {
        let enrolled = self.vms.values().filter(|vm| vm.hastate.is_some());
        let open = self.nodes.iter().filter(|entry| {
            entry.is_online()
                && !entry.is_in_maintenance()
                && states.cordon_of(&entry.node).is_none()
        });
        HaLayout {
            locations: enrolled.map(|vm| (vm.vmid.sid(), vm.node.clone())).collect(),
            open_nodes: open.map(|entry| entry.node.clone()).collect(),
        }
    }

    /// The VMs and the containers.
    pub fn guests(&self) -> impl Iterator<Item = &GuestEntry> {
        self.vms.values().chain(self.containers.values())
    }

    /// Whether there is a sign that `vm` is no longer as it was seen.
    pub fn contradicts(&self, vm: &Vm, was_enrolled: bool) -> bool {
        self.vms.get(&vm.vmid).is_none_or(|listed| {
            listed.node != vm.node
                || (was_enrolled && listed.hastate.as_deref().is_none_or(|it| it == "ignored"))
                || !self.is_online(&vm.node)
                || listed.lock.as_deref() != vm.config.get("lock")
        })
    }

    /// Whether the last sample of `vm` shows another power state or name. Samples lag.
    pub fn sample_contradicts(&self, vm: &Vm) -> bool {
        let Some(listed) = self.vms.get(&vm.vmid) else { return false };
        let names = listed.name.as_deref().zip(vm.config.get("name"));
        listed.power().is_some_and(|power| power != vm.power)
            || names.is_some_and(|(listed, seen)| listed != seen)
    }
}
