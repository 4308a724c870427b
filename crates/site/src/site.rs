//! A Proxmox cluster as one set of credentials sees it.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use capve_proxmox::{Client, Credentials, Endpoint, Trust};
use capve_scheduler::Request;
use capve_vm::NewVm;
use tokio::time::timeout;

use crate::{
    error::Error,
    images::Images,
    intervals::SETTINGS_TTL,
    placement::{Placer, SiteCandidate},
    reader::Reader,
    refused_tags::RefusedTags,
    shared::Shared,
    snippets::{Snippets, Ssh},
    tasks::TaskWatcher,
    transport::GuardedTransport,
    uploads::Uploads,
    watch::Watches,
};

/// How long a site that hangs may hold up a VM that could go elsewhere.
const SITE_TIMEOUT: Duration = Duration::from_secs(10);

/// How to reach a Proxmox cluster, and as whom.
#[derive(Clone, Debug, PartialEq)]
pub struct Connection {
    pub endpoint: Endpoint,
    pub trust: Trust,
    pub credentials: Credentials,
    /// The SSH login, which only snippets need.
    pub ssh: Option<Ssh>,
}

/// The parts of one site. Each has one job, and keeps its own state.
pub struct Site {
    pub client: Client,
    pub reader: Arc<Reader>,
    pub tasks: TaskWatcher,
    pub watches: Watches,
    pub placer: Placer,
    pub images: Images,
    pub uploads: Uploads,
    pub snippets: Snippets,
    pub refused_tags: RefusedTags,
    pub shared: Arc<Shared>,
    transport: Arc<GuardedTransport>,
}

impl Site {
    pub(crate) fn new(
        transport: Arc<GuardedTransport>,
        connection: &Connection,
        shared: Arc<Shared>,
    ) -> Self {
        let Connection { endpoint, credentials, ssh, .. } = connection.clone();
        let client = Client::new(transport.clone(), credentials);
        let reader = Arc::new(Reader::new(client.clone(), transport.clone()));
        let tasks = TaskWatcher::new(client.clone(), shared.metrics.clone());
        Self {
            watches: Watches::new(reader.clone(), shared.clone()),
            placer: Placer::new(reader.clone(), tasks.clone(), shared.clone()),
            images: Images::new(reader.clone(), tasks.clone(), shared.clone()),
            uploads: Uploads::new(reader.clone(), transport.clone(), shared.clone(), endpoint),
            snippets: Snippets::new(client.clone(), transport.clone(), shared.clone(), ssh),
            refused_tags: RefusedTags::default(),
            client,
            reader,
            tasks,
            shared,
            transport,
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

    /// Whether the endpoint is expected to fail again.
    pub fn has_failed_lately(&self) -> bool {
        self.transport.has_failed_lately()
    }

    /// Fits a new VM that names an architecture to the site. On a node of that architecture the
    /// VM needs no `arch`, which only root may set. A site with no such node emulates it.
    pub async fn fit_architecture(&self, new_vm: &mut NewVm) -> Result<(), capve_proxmox::Error> {
        if new_vm.spec.settings.get("arch").is_none() {
            return Ok(());
        }
        let inventory = self.reader.inventory(SETTINGS_TTL).await?;
        if inventory.nodes.iter().any(|node| node.arch == new_vm.request.arch) {
            new_vm.spec.settings = new_vm.spec.settings.clone().without("arch");
        } else {
            new_vm.request.is_emulated = true;
        }
        Ok(())
    }

    /// Puts a new VM that names no pool into the one that the credentials are for, if there is just one.
    pub async fn fit_pool(&self, new_vm: &mut NewVm) -> Result<(), capve_proxmox::Error> {
        if new_vm.pool.is_none()
            && let [pool] = self.reader.recent_permissions().await?.own_pools()[..]
        {
            new_vm.pool = Some(pool.to_owned());
        }
        Ok(())
    }

    /// The new VM's request, with the places of its source and of its HA group filled in.
    pub async fn request_for(&self, new_vm: &NewVm) -> Result<Request, Error> {
        let mut fitted = new_vm.clone();
        self.fit_architecture(&mut fitted).await?;
        let mut request = fitted.request;
        request.storages.copies = self.images.copies_of(&new_vm.source).await?;
        request.warm_nodes = match (&request.storages.copies, new_vm.source.image_id()) {
            (Some(copies), _) => copies.iter().map(|copy| copy.node.clone()).collect(),
            (None, Some(image)) => self.images.nodes_with(&image, &new_vm.installation).await?,
            (None, None) => BTreeSet::new(),
        };
        if let Some(name) = new_vm.ha.as_ref().and_then(|ha| ha.group.as_ref()) {
            request.constraints.node_lists.extend(self.reader.ha_group(name).await?);
        }
        Ok(request)
    }

    /// This site as one of several that `new_vm` could go to.
    pub async fn candidate(&self, new_vm: &NewVm) -> Result<SiteCandidate, Error> {
        with_site_timeout(async { self.placer.candidate(self.request_for(new_vm).await?).await })
            .await
    }
}

/// The result of `read`, unless it takes so long that another site had better be tried.
pub async fn with_site_timeout<T>(
    read: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let silence = capve_proxmox::Error::Unanswered("timed out".to_owned());
    timeout(SITE_TIMEOUT, read).await.unwrap_or(Err(silence.into()))
}
