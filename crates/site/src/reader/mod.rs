//! The reads of a Proxmox cluster that its users share.

mod ha;
mod hidden;
mod inventory;
mod scan;
mod unresponsive;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use capve_proxmox::{
    Client, Content, EndpointNode, Error, Fingerprint, GuestEntry, HaConfig, HostCpu, NodeEntry,
    NodeName, PciMapping, Permissions, Power, StorageConfig, StorageEntry, StorageKind, TaskEntry,
    TaskFilter, Version, VmConfig, VmId, VolumeId,
};
use capve_vm::{SiteStatus, Vm};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{scan::ScanCache, unresponsive::UnresponsiveNodes};
use crate::{
    cached::Cached,
    intervals::{POLL_INTERVAL, SETTINGS_TTL},
    transport::GuardedTransport,
};

pub use self::{inventory::Inventory, scan::TTL as SCAN_TTL};

/// How long storage configs are kept. They change seldom, and only sharpen a placement or its
/// message.
const STORAGE_CONFIG_TTL: Duration = Duration::from_secs(300);

/// How long the permissions and the release are kept for those who ask at every reconcile.
const RECENT_TTL: Duration = Duration::from_secs(300);

/// How long a bridge is taken to stay, while a VM that was placed for it waits its turn.
const RECENT_BRIDGES_TTL: Duration = Duration::from_secs(60);

/// How much of a VM is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// Only the config is read, and the VM is taken to have this power.
    Config(Power),
    WithPower,
    WithPending,
}

/// The reads that all users of a site share, each kept for as long as its caller allows.
pub struct Reader {
    pub client: Client,
    pub unresponsive_nodes: UnresponsiveNodes,
    transport: Arc<GuardedTransport>,
    /// The node at the endpoint, as it last answered.
    endpoint_node: Mutex<Option<EndpointNode>>,
    /// The identity of the site, as it last answered.
    identity: Mutex<Option<Fingerprint>>,
    cpus: Mutex<HashMap<NodeName, Arc<Cached<HostCpu>>>>,
    storage_configs: Cached<Arc<Vec<StorageConfig>>>,
    inventory: Cached<Arc<Inventory>>,
    site_status: Cached<SiteStatus>,
    version: Cached<Version>,
    permissions: Cached<Arc<Permissions>>,
    mappings: Cached<Vec<PciMapping>>,
    bridges: Mutex<HashMap<NodeName, Arc<Cached<BTreeSet<String>>>>>,
    ha: Cached<Arc<HaConfig>>,
    hidden_vms: Cached<Arc<BTreeSet<VmId>>>,
    scan_cache: ScanCache,
}

impl Reader {
    pub(crate) fn new(client: Client, transport: Arc<GuardedTransport>) -> Self {
        Self {
            client,
            unresponsive_nodes: UnresponsiveNodes::default(),
            transport,
            endpoint_node: Mutex::default(),
            identity: Mutex::default(),
            cpus: Mutex::default(),
            storage_configs: Cached::default(),
            inventory: Cached::default(),
            site_status: Cached::default(),
            version: Cached::default(),
            permissions: Cached::default(),
            mappings: Cached::default(),
            bridges: Mutex::default(),
            ha: Cached::default(),
            hidden_vms: Cached::default(),
            scan_cache: ScanCache::default(),
        }
    }

    /// Whether another endpoint could be asked instead.
    pub fn has_fallback(&self) -> bool {
        self.transport.has_fallback.load(Ordering::Relaxed)
    }

    /// The name of the Proxmox cluster, once it has answered a reconcile.
    pub fn name(&self) -> Option<String> {
        self.endpoint_node.lock().as_ref().map(|endpoint_node| endpoint_node.cluster.clone())
    }

    /// The identity and name that the site last answered with. It makes no call.
    pub fn known_site(&self) -> Option<(Fingerprint, String)> {
        let identity = (*self.identity.lock())?;
        Some((identity, self.name()?))
    }

    /// The last inventory, however old. It makes no call.
    pub fn known_inventory(&self) -> Option<Arc<Inventory>> {
        self.inventory.peek()
    }

    pub async fn host_cpu(&self, node: &NodeName) -> Result<HostCpu, Error> {
        let cached = self.cpus.lock().entry(node.clone()).or_default().clone();
        cached.get(SETTINGS_TTL, self.client.host_cpu(node)).await
    }

    /// The user or token of the credentials.
    pub fn caller(&self) -> &str {
        self.client.credentials().id()
    }

    /// Whether the credentials are real root's.
    pub fn is_root(&self) -> bool {
        self.client.credentials().is_root()
    }

    /// The release of Proxmox. Any valid credentials may ask this, so it tells whether the site answers.
    pub async fn version(&self) -> Result<Version, Error> {
        self.version.get(SETTINGS_TTL, self.client.version()).await
    }

    /// The release of Proxmox, which may be minutes old.
    pub async fn recent_version(&self) -> Result<Version, Error> {
        self.version.get(RECENT_TTL, self.client.version()).await
    }

    pub async fn inventory(&self, max_age: Duration) -> Result<Arc<Inventory>, Error> {
        let fetch = async {
            let configs = async { self.client.storage_configs().await.map(Arc::new) };
            let configs = self.storage_configs.get(STORAGE_CONFIG_TTL, configs).await?;
            Ok(Inventory::new(Instant::now(), self.client.resources().await?, configs).into())
        };
        self.inventory.get(max_age, fetch).await
    }

    pub async fn status(&self, max_age: Duration) -> Result<SiteStatus, Error> {
        let fetch = async {
            let endpoint_node = self.client.endpoint_node().await?;
            let EndpointNode { node, quorate, .. } =
                self.endpoint_node.lock().insert(endpoint_node).clone();
            if !quorate {
                self.transport.note_failure();
            }
            let site = self.client.cluster_ca(&node).await?;
            *self.identity.lock() = Some(site);
            Ok(SiteStatus { site, quorate })
        };
        self.site_status.get(max_age, fetch).await
    }

    pub async fn permissions(&self) -> Result<Arc<Permissions>, Error> {
        self.permissions.get(SETTINGS_TTL, self.read_permissions()).await
    }

    pub async fn mappings(&self) -> Result<Vec<PciMapping>, Error> {
        self.mappings.get(SETTINGS_TTL, self.client.pci_mappings()).await
    }

    pub async fn read_vm(&self, node: &NodeName, vmid: VmId) -> Result<Vm, Error> {
        self.read(node, vmid, Reading::WithPower).await
    }

    /// Reads a VM, never from a cache. The config is read last, to be as fresh as can be for a
    /// write.
    pub async fn read(&self, node: &NodeName, vmid: VmId, reading: Reading) -> Result<Vm, Error> {
        let power = match reading {
            Reading::Config(power) => power,
            _ => self.client.vm_power(node, vmid).await?,
        };
        let pending = match reading {
            Reading::WithPending if power != Power::Stopped => {
                self.client.pending_keys(node, vmid).await?
            }
            _ => Vec::new(),
        };
        let config = self.client.vm_config(node, vmid).await?;
        Ok(Vm { vmid, node: node.clone(), power, config, pending })
    }

    /// The VM's config, or `None` if the VM has been destroyed since it was listed.
    pub async fn config_unless_gone(&self, vm: &GuestEntry) -> Result<Option<VmConfig>, Error> {
        match self.client.vm_config(&vm.node, vm.vmid).await {
            Err(Error::Failed { .. } | Error::Forbidden(_))
                if self.client.is_vmid_free(vm.vmid).await? =>
            {
                Ok(None)
            }
            config => config.map(Some),
        }
    }

    /// The VM's config as `config_unless_gone` gives it, with no long wait for a node that is
    /// offline or hangs.
    pub async fn config_if_reachable(
        &self,
        inventory: &Inventory,
        vm: &GuestEntry,
    ) -> Result<Option<VmConfig>, Error> {
        let silence =
            || Error::NodeUnreachable(format!("{} does not answer for VM {}", vm.node, vm.vmid));
        if inventory.node(&vm.node).is_some_and(|node| !node.is_online()) {
            return Err(silence());
        }
        let read =
            self.unresponsive_nodes.unless_unresponsive(&vm.node, self.config_unless_gone(vm));
        read.await?.ok_or_else(silence)
    }

    pub async fn bridges(&self, node: &NodeName) -> Result<BTreeSet<String>, Error> {
        let cached = self.bridges.lock().entry(node.clone()).or_default().clone();
        cached.get(SETTINGS_TTL, self.client.bridges(node)).await
    }

    /// The bridges of `node`. An older answer will do if it has all that are `wanted`.
    pub async fn recent_bridges(
        &self,
        node: &NodeName,
        wanted: &BTreeSet<String>,
    ) -> Result<BTreeSet<String>, Error> {
        let cached = self.bridges.lock().entry(node.clone()).or_default().clone();
        let recent = cached.get(RECENT_BRIDGES_TTL, self.client.bridges(node)).await?;
        if wanted.is_subset(&recent) { Ok(recent) } else { self.bridges(node).await }
    }

    /// The Proxmox cluster that answers just now.
    pub async fn identity(&self) -> Result<Fingerprint, Error> {
        Ok(self.status(Duration::ZERO).await?.site)
    }

    pub async fn may_make_storages(&self) -> Result<bool, Error> {
        Ok(self.permissions().await?.allows("/storage", "Datastore.Allocate"))
    }

    /// Whether the credentials may clone. Those that may not get copies instead.
    pub async fn may_clone(&self) -> Result<bool, Error> {
        Ok(self.permissions().await?.allows_on_own_vms("VM.Clone"))
    }

    /// The permissions, which may be minutes old. They show the pools that the credentials are for.
    pub async fn recent_permissions(&self) -> Result<Arc<Permissions>, Error> {
        self.permissions.get(RECENT_TTL, self.read_permissions()).await
    }

    async fn read_permissions(&self) -> Result<Arc<Permissions>, Error> {
        self.client.permissions().await.map(Arc::new)
    }

    /// The matching tasks of every node, and whether all nodes answered.
    pub async fn tasks_of_all_nodes(
        &self,
        filter: TaskFilter,
    ) -> Result<(Vec<TaskEntry>, bool), Error> {
        let inventory = self.inventory(POLL_INTERVAL).await?;
        let mut is_complete = inventory.nodes.iter().all(NodeEntry::is_online);
        let mut tasks = Vec::new();
        for node in inventory.online_nodes() {
            match self.unresponsive_nodes.ask(node, self.client.tasks(node, filter)).await {
                Ok(more) => tasks.extend(more),
                Err(_) => is_complete = false,
            }
        }
        Ok((tasks, is_complete))
    }

    /// A VM that is listed with this name, whoever made it.
    pub async fn vmid_named(&self, name: &str) -> Result<Option<VmId>, Error> {
        let inventory = self.inventory(POLL_INTERVAL).await?;
        Ok(inventory.vms_called(name).next().map(|vm| vm.vmid))
    }

    pub async fn lists_any(&self, vmids: &[VmId]) -> Result<bool, Error> {
        let inventory = self.inventory(POLL_INTERVAL).await?;
        Ok(vmids.iter().any(|vmid| inventory.vms.contains_key(vmid)))
    }

    /// Listing every disk of a storage of files takes seconds on a healthy node, so for that a
    /// quick call shows first that the node answers.
    pub(crate) async fn all_volumes(
        &self,
        storage: &StorageEntry,
        content: Content,
    ) -> Result<Vec<VolumeId>, String> {
        let list = self.client.volumes(&storage.node, &storage.storage, content);
        if content != Content::Images || storage.kind != StorageKind::Files {
            return self.unresponsive_nodes.ask(&storage.node, list).await;
        }
        self.unresponsive_nodes.ask(&storage.node, self.bridges(&storage.node)).await?;
        list.await.map_err(|error| error.to_string())
    }

    /// The node at the endpoint, as it last answered.
    pub(crate) async fn endpoint_node(&self) -> Result<NodeName, Error> {
        let known = self.endpoint_node.lock().as_ref().map(|known| known.node.clone());
        match known {
            Some(node) => Ok(node),
            None => Ok(self.client.endpoint_node().await?.node),
        }
    }
}
