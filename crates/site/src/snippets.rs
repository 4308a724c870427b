//! Writes snippets over SFTP, because no release of Proxmox takes them through its API.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use capve_cloudinit::Documents;
use capve_proxmox::{Client, Content, NodeName, StorageId, VolumeId};
use capve_sftp::{Access, Address, Session};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::{
    error::{Error, Operation, SnippetError},
    shared::Shared,
    transport::GuardedTransport,
};

/// Ends a write well within the time that a new leader waits for its predecessor's.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the result of a trial login stands. Each is a line in the node's log.
const SUCCESS_TTL: Duration = Duration::from_secs(3600);
const FAILURE_TTL: Duration = Duration::from_secs(60);

/// How to log in to the nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Ssh {
    pub access: Access,
    pub port: u16,
    /// The host to dial for each node, in place of the address that Proxmox lists.
    pub hosts: BTreeMap<String, String>,
}

type LoginProbe = (Instant, Result<(), Error>);

/// Writes snippets on the nodes of one site.
pub struct Snippets {
    client: Client,
    transport: Arc<GuardedTransport>,
    shared: Arc<Shared>,
    ssh: Option<Ssh>,
    /// The last trial login for each node and storage.
    login_probes: Mutex<HashMap<(NodeName, StorageId), LoginProbe>>,
}

/// A storage's snippet folder on one node, with a login there.
pub struct Folder<'a> {
    snippets: &'a Snippets,
    node: &'a NodeName,
    address: Address,
    path: String,
    session: Box<dyn Session>,
}

impl Snippets {
    pub(crate) fn new(
        client: Client,
        transport: Arc<GuardedTransport>,
        shared: Arc<Shared>,
        ssh: Option<Ssh>,
    ) -> Self {
        Self { client, transport, shared, ssh, login_probes: Mutex::default() }
    }

    /// Whether the SSH login works on `node`, and may write in the storage's folder.
    pub async fn try_folder(&self, node: &NodeName, storage: &StorageId) -> Result<(), Error> {
        let key = (node.clone(), storage.clone());
        if let Some((since, result)) = self.login_probes.lock().get(&key)
            && since.elapsed() < if result.is_ok() { SUCCESS_TTL } else { FAILURE_TTL }
        {
            return result.clone();
        }
        let probe = async {
            let folder = self.open_folder(node, storage).await?;
            let found = folder.session.probe(&folder.path).await;
            folder.session.log_out().await;
            found.map_err(|cause| folder.failure(cause))
        };
        let result = probe.await;
        self.login_probes.lock().insert(key, (Instant::now(), result.clone()));
        result
    }

    pub async fn open_folder<'a>(
        &'a self,
        node: &'a NodeName,
        storage: &StorageId,
    ) -> Result<Folder<'a>, Error> {
        let failed = |cause| Error::Snippets { node: node.clone(), cause };
        let ssh = self.ssh.as_ref().ok_or_else(|| failed(SnippetError::NoLogin))?;
        let config = self.client.storage_config(storage).await.map_err(refused)?;
        let path = (config.and_then(|config| config.snippet_folder()))
            .ok_or_else(|| failed(SnippetError::NoFolder(storage.clone())))?;
        let host = match ssh.hosts.get(node.as_str()) {
            Some(host) => host.clone(),
            None => self.client.node_address(node).await.map_err(refused)?,
        };
        let address = Address { host, port: ssh.port };
        match self.shared.environment.log_in(&address, &ssh.access).await {
            Ok(session) => Ok(Folder { snippets: self, node, address, path, session }),
            Err(cause) => Err(failed(SnippetError::Ssh { address, cause })),
        }
    }

    /// Whether `node` lists all of `volumes`. A listed snippet is whole.
    pub async fn are_listed(
        &self,
        node: &NodeName,
        volumes: &[VolumeId],
    ) -> Result<bool, capve_proxmox::Error> {
        let Some(first) = volumes.first() else { return Ok(true) };
        let listed = self.client.volumes(node, &first.storage, Content::Snippets).await?;
        Ok(volumes.iter().all(|volume| listed.contains(volume)))
    }
}

impl Folder<'_> {
    /// Writes `documents` to `volumes`, which are the meta-data's, the network-config's and the user-data's.
    pub async fn write(
        self,
        draft: &VolumeId,
        volumes: &[VolumeId],
        documents: &Documents,
    ) -> Result<(), Error> {
        let Documents { meta_data, network_config, user_data } = documents;
        let contents = [meta_data.as_bytes(), network_config.as_bytes(), user_data];
        let write_all = async {
            self.change(self.session.keep(&self.path)).await?;
            for (volume, bytes) in volumes.iter().zip(contents) {
                self.change(self.session.write(&self.path, draft.file_name(), bytes)).await?;
                // Before the secrets go to what may be the wrong host, where nothing would delete
                // them. The snippets themselves prove nothing: they may be from an earlier upload.
                if Some(volume) == volumes.first() {
                    self.confirm(std::slice::from_ref(draft)).await?;
                }
                self.change(self.session.rename(&self.path, draft.file_name(), volume.file_name()))
                    .await?;
            }
            self.confirm(volumes).await
        };
        let result = write_all.await;
        self.session.log_out().await;
        result
    }

    async fn change(
        &self,
        change: impl Future<Output = Result<(), capve_sftp::Error>>,
    ) -> Result<(), Error> {
        self.snippets.transport.check_fence().map_err(refused)?;
        let timed_out = || Err(capve_sftp::Error::Broken("it timed out".to_owned()));
        let result = timeout(WRITE_TIMEOUT, change).await.unwrap_or_else(|_| timed_out());
        result.map_err(|cause| self.failure(cause))
    }

    async fn confirm(&self, volumes: &[VolumeId]) -> Result<(), Error> {
        let is_seen = self.snippets.are_listed(self.node, volumes).await.map_err(refused)?;
        if is_seen {
            return Ok(());
        }
        Err(Error::Snippets {
            node: self.node.clone(),
            cause: SnippetError::Unseen(self.address.clone()),
        })
    }

    fn failure(&self, cause: capve_sftp::Error) -> Error {
        let cause = SnippetError::Ssh { address: self.address.clone(), cause };
        Error::Snippets { node: self.node.clone(), cause }
    }
}

fn refused(cause: capve_proxmox::Error) -> Error {
    Error::Request { operation: Operation::UploadSeed, cause }
}
