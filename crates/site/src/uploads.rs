//! Sends each seed the cheapest way.
//!
//! Proxmox does not pass an upload on like other calls. The node at the endpoint logs in to the other
//! by SSH, holds one of its own three workers for seconds, and drops the call if that takes five.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use capve_proxmox::{Client, Endpoint, Error, NodeName, StorageId, Trust, Upid, VolumeId};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    cached::Cached, intervals::RESYNC, metered::Metered, reader::Reader, shared::Shared,
    transport::GuardedTransport,
};

/// How long a node is taken to be within reach.
const TTL: Duration = Duration::from_secs(600);
/// How long it is taken to be out of reach. It may only have been slow.
const UNREACHABLE_TTL: Duration = Duration::from_secs(60);
/// A firewall may drop the connection without a word.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Uploads files to one site.
pub struct Uploads {
    reader: Arc<Reader>,
    transport: Arc<GuardedTransport>,
    shared: Arc<Shared>,
    endpoint: Endpoint,
    /// A client for each node whose own API can be reached and verified.
    direct: Mutex<HashMap<NodeName, Arc<Cached<Option<Client>>>>>,
    /// Whether the endpoint may lead to another node with each call, as a load balancer does.
    is_balanced: AtomicBool,
}

/// The way of one upload.
pub struct UploadRoute {
    client: Client,
    /// The node that takes the call.
    pub through: NodeName,
    /// The node that is to have the file.
    to: NodeName,
    pub needs_ssh: bool,
}

impl Uploads {
    pub(crate) fn new(
        reader: Arc<Reader>,
        transport: Arc<GuardedTransport>,
        shared: Arc<Shared>,
        endpoint: Endpoint,
    ) -> Self {
        Self {
            reader,
            transport,
            shared,
            endpoint,
            direct: Mutex::default(),
            is_balanced: false.into(),
        }
    }

    /// The way for a file that `node` is to find on `storage`.
    pub async fn route(&self, node: &NodeName, storage: &StorageId) -> Result<UploadRoute, Error> {
        let endpoint_node = self.reader.endpoint_node().await?;
        let inventory = self.reader.inventory(RESYNC).await?;
        let is_shared_with_endpoint = inventory.storages.iter().any(|entry| {
            entry.storage == *storage
                && entry.node == endpoint_node
                && entry.shared
                && entry.is_active()
        });
        let to = if is_shared_with_endpoint { endpoint_node.clone() } else { node.clone() };
        let needs_ssh = to != endpoint_node || self.is_balanced.load(Ordering::Relaxed);
        if needs_ssh && let Some(client) = self.direct_client(&to).await? {
            return Ok(UploadRoute { client, through: to.clone(), to, needs_ssh: false });
        }
        Ok(UploadRoute {
            client: self.reader.client.clone(),
            through: endpoint_node,
            to,
            needs_ssh,
        })
    }

    pub async fn send(
        &self,
        route: &UploadRoute,
        file: &VolumeId,
        bytes: &[u8],
    ) -> Result<Upid, Error> {
        let sent = route.client.upload(&route.through, &route.to, file, bytes).await;
        // Its certificate may have been renewed, or the way to it closed.
        if matches!(sent, Err(Error::Untrusted(_) | Error::Unreachable(_))) {
            self.direct.lock().remove(&route.through);
        }
        let was_taken_by_another = match &sent {
            Ok(task) => task.node != route.through,
            Err(error) => error.is_failed_relay(),
        };
        if was_taken_by_another && route.through == route.to {
            self.is_balanced.store(true, Ordering::Relaxed);
        }
        sent
    }

    /// Fails if a seed for `node` would have to go by SSH between the nodes, and that does not work.
    pub async fn try_upload(&self, node: &NodeName, storage: &StorageId) -> Result<(), Error> {
        let route = self.route(node, storage).await?;
        if !route.needs_ssh {
            return Ok(());
        }
        let file = VolumeId { storage: storage.clone(), name: "iso/capve-check.iso".to_owned() };
        route.client.try_upload(&route.through, node, &file).await
    }

    async fn direct_client(&self, node: &NodeName) -> Result<Option<Client>, Error> {
        let cached = self.direct.lock().entry(node.clone()).or_default().clone();
        match cached.get(TTL, self.connect_directly(node)).await? {
            Some(client) => Ok(Some(client)),
            None => cached.get(UNREACHABLE_TTL, self.connect_directly(node)).await,
        }
    }

    /// The endpoint, which is trusted, tells the node's address and certificate. No other certificate
    /// gets the credentials.
    async fn connect_directly(&self, node: &NodeName) -> Result<Option<Client>, Error> {
        let (address, certificate) = tokio::join!(
            self.reader.client.node_address(node),
            self.reader.client.served_certificate(node)
        );
        let address = match address {
            Err(Error::NodeUnreachable(_)) => None,
            listed => listed?.parse().ok(),
        };
        let Some((address, certificate)) = address.zip(certificate?) else { return Ok(None) };
        let trust = Trust { fingerprints: vec![certificate], ..Trust::default() };
        let Ok(transport) = self.shared.environment.dial(&self.endpoint.of_node(address), &trust)
        else {
            return Ok(None);
        };
        let transport = Arc::new(Metered(transport, self.shared.metrics.clone()));
        let client = self.reader.client.through(Arc::new(self.transport.beside(transport)));
        let answers = timeout(PROBE_TIMEOUT, client.answers_as(node)).await.unwrap_or(false);
        Ok(answers.then_some(client))
    }
}
