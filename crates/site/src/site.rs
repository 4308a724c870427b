//! A Proxmox cluster as one set of credentials sees it, and the reads that its users share.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use capve_metrics::Metrics;
use capve_proxmox::{
    Client, EndpointNode, Error, GuestEntry, HaConfig, NodeName, PciMapping, Permissions, Power,
    StorageConfig, Version, VmConfig, VmId,
};
use capve_scheduler::{Devices, Scheduler, Snapshot};
use capve_vm::{SiteStatus, Vm};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Connection, Environment, ReservationCache, Ssh,
    cached::Cached,
    inventory::Inventory,
    limits::Limiters,
    refused_tags::RefusedTags,
    reservations::SnapshotKey,
    scan::ScanCache,
    snippets::LoginProbes,
    sources::{Bases, Copies, Downloads},
    task_watcher::TaskWatcher,
    transport::GuardedTransport,
    unresponsive::UnresponsiveNodes,
    uploads::Uploads,
    watch::Watches,
};

/// How long settings that an administrator makes by hand are taken to stay as they are.
pub(crate) const SETTINGS_TTL: Duration = Duration::from_secs(10);

/// How long storage configs are kept. They change seldom, and only sharpen a placement or its
/// message.
const STORAGE_CONFIG_TTL: Duration = Duration::from_secs(300);

/// How much of a VM is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reading {
    /// Only the config is read, and the VM is taken to be off.
    Config,
    WithPower,
    WithPending,
}

/// What all sites share.
pub(crate) struct Shared {
    pub scheduler: Scheduler,
    pub reservations: ReservationCache,
    pub limiters: Limiters,
    pub metrics: Arc<Metrics>,
    pub environment: Box<dyn Environment>,
}

pub struct Site {
    pub(crate) client: Client,
    pub(crate) transport: Arc<GuardedTransport>,
    pub(crate) ssh: Option<Ssh>,
    pub(crate) login_probes: LoginProbes,
    pub(crate) shared: Arc<Shared>,
    pub(crate) tasks: TaskWatcher,
    pub(crate) watches: Watches,
    pub(crate) downloads: Downloads,
    pub(crate) bases: Bases,
    pub(crate) copies: Copies,
    pub(crate) foreign_devices: Cached<Arc<HashMap<NodeName, Vec<Devices>>>>,
    pub(crate) refused_tags: RefusedTags,
    pub(crate) scan_cache: ScanCache,
    pub(crate) unresponsive_nodes: UnresponsiveNodes,
    pub(crate) ha: Cached<Arc<HaConfig>>,
    /// The last summary. Every cluster on the site asks for one, and counting takes as long as
    /// there are guests.
    pub(crate) last_summary: Mutex<Option<(SnapshotKey, Snapshot)>>,
    pub(crate) uploads: Uploads,
    /// The node at the endpoint, as it last answered.
    pub(crate) endpoint_node: Mutex<Option<EndpointNode>>,
    storage_configs: Cached<Arc<Vec<StorageConfig>>>,
    inventory: Cached<Arc<Inventory>>,
    site_status: Cached<SiteStatus>,
    version: Cached<Version>,
    permissions: Cached<Arc<Permissions>>,
    mappings: Cached<Vec<PciMapping>>,
    bridges: Mutex<HashMap<NodeName, Arc<Cached<BTreeSet<String>>>>>,
}

impl Site {
    pub(crate) fn new(
        transport: Arc<GuardedTransport>,
        connection: &Connection,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            client: Client::new(transport.clone(), connection.credentials.clone()),
            transport,
            ssh: connection.ssh.clone(),
            login_probes: LoginProbes::default(),
            refused_tags: RefusedTags::default(),
            scan_cache: ScanCache::default(),
            unresponsive_nodes: UnresponsiveNodes::default(),
            tasks: TaskWatcher::new(shared.metrics.clone()),
            shared,
            watches: Watches::default(),
            downloads: Downloads::default(),
            bases: Bases::default(),
            copies: Copies::default(),
            foreign_devices: Cached::default(),
            ha: Cached::default(),
            last_summary: Mutex::default(),
            uploads: Uploads::new(connection.endpoint.clone()),
            endpoint_node: Mutex::default(),
            storage_configs: Cached::default(),
            mappings: Cached::default(),
            inventory: Cached::default(),
            site_status: Cached::default(),
            version: Cached::default(),
            permissions: Cached::default(),
            bridges: Mutex::default(),
        }
    }

    /// The endpoint to use: the first that has never failed, or else the one that failed longest
    /// ago. A reconcile keeps to one, so that what it writes goes where it has just read.
    pub fn or_fallback(self: Arc<Self>, fallbacks: Vec<Arc<Self>>) -> Arc<Self> {
        fallbacks.into_iter().fold(self, |best, other| {
            for site in [&best, &other] {
                site.transport.has_fallback.store(true, Ordering::Relaxed);
            }
            let [best_failed, other_failed] =
                [&best, &other].map(|site| *site.transport.failed.lock());
            if other_failed < best_failed { other } else { best }
        })
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.transport.has_fallback.load(Ordering::Relaxed)
    }

    /// The Proxmox cluster's, once it has answered a reconcile.
    pub fn name(&self) -> Option<String> {
        self.endpoint_node.lock().as_ref().map(|endpoint_node| endpoint_node.cluster.clone())
    }

    /// The user or token of the credentials.
    pub fn caller(&self) -> &str {
        self.client.credentials().id()
    }

    /// Whether the credentials are real root's.
    pub fn is_root(&self) -> bool {
        self.client.credentials().is_root()
    }

    /// Any valid credentials may ask this, so it tells whether the site answers.
    pub async fn version(&self) -> Result<Version, Error> {
        self.version.get(SETTINGS_TTL, self.client.version()).await
    }

    pub(crate) async fn inventory(&self, max_age: Duration) -> Result<Arc<Inventory>, Error> {
        let fetch = async {
            let configs = async { self.client.storage_configs().await.map(Arc::new) };
            let configs = self.storage_configs.get(STORAGE_CONFIG_TTL, configs).await?;
            Ok(Inventory::new(Instant::now(), self.client.resources().await?, configs).into())
        };
        self.inventory.get(max_age, fetch).await
    }

    pub(crate) async fn status(&self, max_age: Duration) -> Result<SiteStatus, Error> {
        let fetch = async {
            let endpoint_node = self.client.endpoint_node().await?;
            let EndpointNode { node, quorate, .. } =
                self.endpoint_node.lock().insert(endpoint_node).clone();
            if !quorate {
                self.transport.note_failure();
            }
            Ok(SiteStatus { site: self.client.cluster_ca(&node).await?, quorate })
        };
        self.site_status.get(max_age, fetch).await
    }

    pub(crate) async fn permissions(&self) -> Result<Arc<Permissions>, Error> {
        self.permissions
            .get(SETTINGS_TTL, async { self.client.permissions().await.map(Arc::new) })
            .await
    }

    pub(crate) async fn mappings(&self) -> Result<Vec<PciMapping>, Error> {
        self.mappings.get(SETTINGS_TTL, self.client.pci_mappings()).await
    }

    pub(crate) async fn read_vm(&self, node: &NodeName, vmid: VmId) -> Result<Vm, Error> {
        self.read(node, vmid, Reading::WithPower).await
    }

    /// Reads a VM, never from a cache. The config is read last, to be as fresh as can be for a
    /// write.
    pub(crate) async fn read(
        &self,
        node: &NodeName,
        vmid: VmId,
        reading: Reading,
    ) -> Result<Vm, Error> {
        let power = match reading {
            Reading::Config => Power::Stopped,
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
    pub(crate) async fn config_unless_gone(
        &self,
        vm: &GuestEntry,
    ) -> Result<Option<VmConfig>, Error> {
        match self.client.vm_config(&vm.node, vm.vmid).await {
            Err(Error::Failed { .. }) if self.client.is_vmid_free(vm.vmid).await? => Ok(None),
            config => config.map(Some),
        }
    }

    /// The VM's config as `config_unless_gone` gives it, with no long wait for a node that is
    /// offline or hangs.
    pub(crate) async fn config_if_reachable(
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

    pub(crate) async fn bridges(&self, node: &NodeName) -> Result<BTreeSet<String>, Error> {
        let cached = self.bridges.lock().entry(node.clone()).or_default().clone();
        cached.get(SETTINGS_TTL, self.client.bridges(node)).await
    }
}
