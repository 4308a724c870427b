//! How to reach a Proxmox cluster, and where things go on it.

use std::collections::BTreeMap;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub(crate) const STORAGE_ID: &str = r"^[a-zA-Z][a-zA-Z0-9._-]*[a-zA-Z0-9]$";

pub(crate) const NODE_NAME: &str = r"^[a-zA-Z0-9][a-zA-Z0-9-]*$";
pub(crate) const POOL_NAME: &str = r"^[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}$";
pub(crate) const VMID_RANGE: &str = r"^[1-9][0-9]{2,8}-[1-9][0-9]{2,8}$";
pub(crate) const LABEL_VALUE: &str = r"^[a-zA-Z0-9]([a-zA-Z0-9._-]*[a-zA-Z0-9])?$";

/// A Proxmox cluster and the storages to use on it.
pub type SiteSpec = SiteFields<ServerRef>;

/// Changes to a [`SiteSpec`]. A field that is unset stays as it is.
pub type SiteOverrides = SiteFields<Option<ServerRef>>;

/// The settings of a site (one Proxmox cluster), shared by [`SiteSpec`] and [`SiteOverrides`].
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SiteFields<Server: Default + PartialEq> {
    /// The Proxmox API and the credentials for it. It is left out if `identityRef` is set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub server_ref: Server,
    /// The ProxmoxClusterIdentity that has the Proxmox API and the credentials, in place of `serverRef`.
    pub identity_ref: Option<IdentityRef>,
    /// The storage for the disks of machines that name none; it must allow `images`.
    /// Default: the usable storage with the most free space on the chosen node.
    #[schemars(length(max = 128), regex(pattern = STORAGE_ID))]
    pub disk_storage: Option<String>,
    /// The storage that cloud images are downloaded to; it must allow `import`.
    /// Default: a usable shared storage, or else the usable one with the most free space.
    #[schemars(length(max = 128), regex(pattern = STORAGE_ID))]
    pub image_storage: Option<String>,
    /// The storage for ISO seeds, which hold the cluster's keys; it must allow `iso`.
    /// Default: a usable shared storage, or else the usable one with the most free space.
    #[schemars(length(max = 128), regex(pattern = STORAGE_ID))]
    pub seed_storage: Option<String>,
    /// How bootstrap data reaches new VMs: on an ISO that is uploaded, or in snippets that are
    /// written over SFTP. Default: `ISO`.
    pub bootstrap_delivery: Option<BootstrapDelivery>,
    /// The storage for snippets. It counts only with `bootstrapDelivery: Snippets`.
    pub storage: Option<SnippetStorage>,
    /// The resource pool that new VMs join; it must exist. Default: none, or the token's pool if it is for one.
    #[schemars(length(max = 128), regex(pattern = POOL_NAME))]
    pub pool: Option<String>,
    /// How full nodes and storages may get, and which VMIDs to use.
    pub scheduling: Option<Scheduling>,
    /// The limits on how many disks are created at once on one storage, and how many are deleted.
    pub storage_concurrency: Option<Concurrency>,
    /// The value of the Nodes' region label. Default: the name of the Proxmox cluster.
    #[schemars(length(max = 63), regex(pattern = LABEL_VALUE))]
    pub region: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The rule that a whole site has one way to its Proxmox.
pub(crate) fn one_server() -> kube::core::Rule {
    kube::core::Rule::new("has(self.serverRef) != has(self.identityRef)")
        .message("needs either serverRef or identityRef")
}

/// The name of a ProxmoxClusterIdentity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[non_exhaustive]
pub struct IdentityRef {
    /// The identity's name.
    #[schemars(length(min = 1, max = 253), regex(pattern = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub name: String,
}

/// The limits that new VMs are placed within.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Scheduling {
    /// How many vCPUs a node may have for each of its CPUs. Default: 4.
    #[schemars(range(min = 0.1, max = 100))]
    pub cpu_overcommit: Option<f64>,
    /// The memory that a node may commit, as a multiple of its own less the reserve. Default: 1.
    #[schemars(range(min = 0.1, max = 10))]
    pub memory_overcommit: Option<f64>,
    /// The memory, in MiB or with a unit, that each node keeps for itself. Default: 0.
    #[serde(default, deserialize_with = "crate::memory::deserialize")]
    #[schemars(schema_with = "crate::memory::schema::<0>")]
    pub reserved_memory: Option<u32>,
    /// The total size of new disks on a thin storage, as a multiple of its free space. Default: 4.
    #[schemars(range(min = 1, max = 1000))]
    pub storage_overcommit: Option<f64>,
    /// The VMIDs of machines that have no range of their own, such as `2000-2999`.
    #[serde(rename = "vmIDRange")]
    #[schemars(regex(pattern = VMID_RANGE))]
    pub vm_id_range: Option<String>,
}

/// The bounds of a storage's limit on concurrent tasks. The limit starts at 4, grows while tasks
/// are quick, and falls when they time out waiting for a lock.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!has(self.min) || self.min <= (has(self.max) ? self.max : 8)").message("min is more than max, whose default is 8; raise max"))]
pub struct Concurrency {
    /// The lowest that the limit on concurrent tasks may fall. Default: 1.
    #[schemars(range(min = 1, max = 64))]
    pub min: Option<u8>,
    /// The highest that the limit on concurrent tasks may rise. Default: 8.
    #[schemars(range(min = 1, max = 64))]
    pub max: Option<u8>,
}

/// A way to hand a VM its bootstrap data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(description = "")]
pub enum BootstrapDelivery {
    /// A NoCloud ISO, uploaded through the API.
    #[serde(rename = "ISO")]
    Iso,
    /// Snippets that are written over SFTP, for Proxmox's own cloud-init drive.
    Snippets,
}

/// A storage that allows `snippets`. If there is none of this name, the controller makes a
/// directory storage, and removes that with the cluster if it is empty.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SnippetStorage {
    /// The storage's name. Default: `local-dir-<cluster>`.
    #[schemars(length(max = 128), regex(pattern = r"^([a-zA-Z][a-zA-Z0-9._-]*[a-zA-Z0-9])?$"))]
    pub name: Option<String>,
    /// The directory of a storage that has to be made. Default: `/var/lib/vz/<name>`.
    #[schemars(length(max = 1024), regex(pattern = r"^(/[a-zA-Z0-9_./@-]+)?$"))]
    pub path: Option<String>,
}

/// The address of a Proxmox API, and how to log in to it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ServerRef {
    /// The URL of any node, such as `https://pve1.example:8006`, with or without `/api2/json`.
    /// A bare host name or address means port 8006.
    #[schemars(length(max = 512))]
    #[x_kube(validation = Rule::new("self.matches('^ *(https://[^/@ ]+(/.*)?|[^/@ ]+(/([^/].*)?)?) *$')").message("must be an HTTPS URL without credentials, such as https://pve1.example:8006"))]
    pub endpoint: String,
    /// Other nodes of the same Proxmox cluster, used in turn when one fails or has no quorum.
    #[schemars(
        length(max = 16),
        inner(
            length(max = 512),
            regex(pattern = r"^(https://[^/@ ]+(/.*)?|[^/@ ]+(/([^/].*)?)?)$")
        )
    )]
    pub fallback_endpoints: Option<Vec<String>>,
    /// A Secret with `PROXMOX_TOKENID` and `PROXMOX_SECRET`, or with `PROXMOX_USER` and
    /// `PROXMOX_PASSWORD`. Its `ca.crt`, if any, is the CA that the API's certificate is checked against.
    pub secret_ref: SecretRef,
    /// Other ways to trust the API's certificate. With none, and no `ca.crt`, public CAs decide.
    pub tls: Option<Tls>,
    /// How to reach the nodes over SFTP, for snippets. The Secret has the login: `PROXMOX_SSH_USER`,
    /// and `PROXMOX_SSH_PRIVATE_KEY` or `PROXMOX_SSH_PASSWORD`.
    pub ssh: Option<Ssh>,
}

/// The nodes' SSH servers.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Ssh {
    /// The host keys to trust, as `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` prints them
    /// on each node: `SHA256:` and 43 characters.
    #[schemars(length(max = 256), inner(regex(pattern = r"^SHA256:[a-zA-Z0-9+/]{43}$")))]
    pub fingerprints: Option<Vec<String>>,
    /// The TCP port. Default: 22.
    #[schemars(range(min = 1))]
    pub port: Option<u16>,
    /// A host name or IP address for each node, by name, to use in place of the one Proxmox lists.
    #[schemars(extend("maxProperties" = 256))]
    pub hosts: Option<BTreeMap<String, String>>,
}

/// The name of a Secret.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253), regex(pattern = r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"))]
    pub name: String,
    /// The Secret's namespace. Default: this object's. A Secret in another namespace must list this
    /// one in its annotation `infrastructure.cluster.x-k8s.io/allowed-namespaces`.
    #[schemars(length(max = 63), regex(pattern = r"^[a-z0-9-]*$"))]
    pub namespace: Option<String>,
}

/// Which certificates to trust.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("!(has(self.insecureSkipVerify) && self.insecureSkipVerify && has(self.fingerprints) && size(self.fingerprints) > 0)").message("insecureSkipVerify would make the fingerprints pointless; set one of the two"))]
pub struct Tls {
    /// SHA-256 fingerprints of certificates to trust, whatever their signer and names.
    #[schemars(
        length(max = 64),
        inner(regex(pattern = r"^([0-9a-fA-F]{2}:?){31}[0-9a-fA-F]{2}$"))
    )]
    pub fingerprints: Option<Vec<String>>,
    /// Whether any certificate is trusted, which lets anyone on the network read the credentials.
    /// Default: false.
    pub insecure_skip_verify: Option<bool>,
}
