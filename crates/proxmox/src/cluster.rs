//! Calls about the cluster and its nodes.

use std::{collections::BTreeSet, fmt};

use serde::Deserialize;
use serde_with::DeserializeFromStr;

use crate::{
    Client, Content, Error, Fingerprint, InvalidValue, NodeName, Params, Permissions, Route,
    StorageId, VmId, client::Call, lenient,
};

/// The release of pve-manager on the node that answered.
#[derive(Clone, Debug, PartialEq, Eq, DeserializeFromStr)]
pub struct Version {
    /// Major and minor.
    pub release: (u32, u32),
    text: String,
}

impl std::str::FromStr for Version {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => {
                Ok(Self { release: (major, minor), text: text.to_owned() })
            }
            _ => Err(InvalidValue::new(text, "a version")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// An entry of `/cluster/resources`, which silently leaves out what the caller may not see.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Resource {
    Node(NodeEntry),
    Storage(StorageEntry),
    Qemu(GuestEntry),
    Lxc(GuestEntry),
    #[serde(other)]
    Other,
}

/// A node. Its figures are zero without `Sys.Audit`.
#[derive(Clone, Debug, Deserialize)]
pub struct NodeEntry {
    pub node: NodeName,
    #[serde(default)]
    status: String,
    #[serde(rename = "maxcpu", default, deserialize_with = "lenient::number")]
    pub cpus: u64,
    #[serde(rename = "maxmem", default, deserialize_with = "lenient::number")]
    pub memory_bytes: u64,
    /// The memory that the host and all its guests use.
    #[serde(rename = "mem", default, deserialize_with = "lenient::number")]
    pub used_bytes: u64,
    /// The share of its CPUs that is busy, from 0 to 1.
    #[serde(rename = "cpu", default, deserialize_with = "lenient::fraction")]
    pub cpu_load: f64,
    hastate: Option<String>,
    /// Proxmox lists it only where it is not the usual one.
    #[serde(rename = "host-arch", default)]
    pub arch: Arch,
}

/// A CPU architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Arch {
    #[default]
    X86_64,
    Aarch64,
    #[serde(other)]
    Unknown,
}

impl NodeEntry {
    pub fn is_in_maintenance(&self) -> bool {
        self.hastate.as_deref() == Some("maintenance")
    }

    /// Whether it is in the cluster. Its API may answer well while it sends no figures.
    pub fn is_online(&self) -> bool {
        self.status != "offline"
    }

    /// Whether its pvestatd has reported in the last minutes.
    pub fn has_figures(&self) -> bool {
        self.status == "online"
    }
}

/// A storage as one node sees it.
#[derive(Clone, Debug, Deserialize)]
pub struct StorageEntry {
    pub node: NodeName,
    pub storage: StorageId,
    #[serde(rename = "plugintype", default)]
    pub kind: StorageKind,
    #[serde(default, deserialize_with = "lenient::flag")]
    pub shared: bool,
    #[serde(default)]
    status: String,
    #[serde(default)]
    content: String,
    #[serde(default, deserialize_with = "lenient::number")]
    maxdisk: u64,
    #[serde(default, deserialize_with = "lenient::number")]
    disk: u64,
}

/// What a storage does with a linked clone, and how it names a disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum StorageKind {
    /// Disks are files. A linked clone needs its base for life.
    #[serde(alias = "btrfs", alias = "cifs", alias = "dir", alias = "glusterfs", alias = "nfs")]
    Files,
    /// A linked clone needs its base for life.
    #[serde(alias = "rbd", alias = "zfs", alias = "zfspool")]
    Snapshots,
    /// A linked clone is as good as a copy.
    #[serde(alias = "lvmthin")]
    LvmThin,
    /// A storage that is not known to make linked clones.
    #[default]
    #[serde(other)]
    Plain,
}

impl StorageEntry {
    pub fn is_active(&self) -> bool {
        self.status == "available"
    }

    /// The content types that it allows, of those that we use.
    pub fn content(&self) -> BTreeSet<Content> {
        self.content.split(',').filter_map(|name| name.parse().ok()).collect()
    }

    /// The free space, or `None` if the storage tells no size.
    pub fn free_bytes(&self) -> Option<u64> {
        (self.maxdisk > 0).then(|| self.maxdisk.saturating_sub(self.disk))
    }
}

/// A VM or container. Only `vmid`, `node`, `lock`, `tags` and `hastate` are current: the rest is a sample that
/// may be missing, minutes old, or of the VMID's previous owner.
#[derive(Clone, Debug, Deserialize)]
pub struct GuestEntry {
    pub vmid: VmId,
    pub node: NodeName,
    pub lock: Option<String>,
    /// Separated by semicolons.
    pub tags: Option<String>,
    /// The guest's state in the HA manager, while it is an HA resource.
    pub hastate: Option<String>,
    pub name: Option<String>,
    #[serde(default, deserialize_with = "lenient::flag")]
    pub template: bool,
    #[serde(default)]
    pub(crate) status: String,
    #[serde(rename = "maxcpu", default, deserialize_with = "lenient::number")]
    pub cpus: u64,
    #[serde(rename = "maxmem", default, deserialize_with = "lenient::number")]
    pub memory_bytes: u64,
    /// The share of its vCPUs that is busy, from 0 to 1.
    #[serde(rename = "cpu", default, deserialize_with = "lenient::fraction")]
    pub cpu_load: f64,
    /// The memory in use, as the guest tells it if it can.
    #[serde(default, deserialize_with = "lenient::number")]
    mem: u64,
    /// The memory in use, as the host sees it. Proxmox VE 8 does not tell.
    #[serde(default, deserialize_with = "lenient::number")]
    memhost: u64,
}

impl GuestEntry {
    /// The guest's part of its node's `used_bytes`.
    pub fn used_bytes(&self) -> u64 {
        self.mem.max(self.memhost)
    }
}

/// The node that answers our calls.
#[derive(Clone, Debug)]
pub struct EndpointNode {
    pub node: NodeName,
    /// A standalone host always is.
    pub quorate: bool,
    /// The name of its cluster, or of a standalone host its own.
    pub cluster: String,
}

/// An entry of `/cluster/status`: the cluster, or one of its nodes.
#[derive(Deserialize)]
struct Member {
    #[serde(rename = "type")]
    kind: String,
    name: String,
    ip: Option<String>,
    #[serde(default, deserialize_with = "lenient::flag")]
    quorate: bool,
    #[serde(default, deserialize_with = "lenient::flag")]
    local: bool,
}

impl Client {
    pub async fn version(&self) -> Result<Version, Error> {
        #[derive(Deserialize)]
        struct Answer {
            version: Version,
        }
        self.send(Call::new(Route::Version)).await.map(|answer: Answer| answer.version)
    }

    /// Whether the endpoint, which is `node`'s own API, answers.
    pub async fn answers_as(&self, node: &NodeName) -> bool {
        let call = Call::new(Route::Version).served_by(node);
        self.send::<serde::de::IgnoredAny>(call).await.is_ok()
    }

    /// The VMs and containers that run on `node` now, as the node itself tells.
    pub async fn running_guests(&self, node: &NodeName) -> Result<BTreeSet<VmId>, Error> {
        #[derive(Deserialize)]
        struct Guest {
            vmid: VmId,
            status: String,
        }
        let mut guests: Vec<Guest> = self.send(Call::on(Route::Vms, node)).await?;
        guests.extend(self.send::<Vec<Guest>>(Call::on(Route::Containers, node)).await?);
        Ok(guests.iter().filter(|guest| guest.status != "stopped").map(|it| it.vmid).collect())
    }

    pub async fn permissions(&self) -> Result<Permissions, Error> {
        self.send(Call::new(Route::Permissions)).await
    }

    pub async fn resources(&self) -> Result<Vec<Resource>, Error> {
        self.send(Call::new(Route::Resources)).await
    }

    pub async fn endpoint_node(&self) -> Result<EndpointNode, Error> {
        let entries: Vec<Member> = self.send(Call::new(Route::ClusterStatus)).await?;
        let cluster = entries.iter().find(|entry| entry.kind == "cluster");
        let local =
            entries.iter().find(|entry| entry.local).and_then(|entry| entry.name.parse().ok());
        let node: NodeName =
            local.ok_or_else(|| Error::BadReply("/cluster/status names no local node".into()))?;
        Ok(EndpointNode {
            quorate: cluster.is_none_or(|cluster| cluster.quorate),
            cluster: cluster.map_or(node.to_string(), |cluster| cluster.name.clone()),
            node,
        })
    }

    /// The address by which the other nodes know `node`.
    pub async fn node_address(&self, node: &NodeName) -> Result<String, Error> {
        let entries: Vec<Member> = self.send(Call::new(Route::ClusterStatus)).await?;
        let found = entries.into_iter().find(|is| is.kind == "node" && is.name == node.as_str());
        let unlisted = || Error::NodeUnreachable(format!("{node} is listed with no address"));
        found.and_then(|entry| entry.ip).filter(|ip| !ip.is_empty()).ok_or_else(unlisted)
    }

    /// The fingerprint of the first of `files` that `node` has.
    async fn certificate(
        &self,
        node: &NodeName,
        files: &[&str],
    ) -> Result<Option<Fingerprint>, Error> {
        #[derive(Deserialize)]
        struct Certificate {
            filename: Option<String>,
            fingerprint: Option<Fingerprint>,
        }

        let listed: Vec<Certificate> = self.send(Call::on(Route::Certificates, node)).await?;
        let named = |file: &&str| listed.iter().find(|it| it.filename.as_deref() == Some(file));
        Ok(files.iter().find_map(named).and_then(|certificate| certificate.fingerprint))
    }

    /// The fingerprint of the cluster's own CA, which custom and ACME certificates leave in place.
    pub async fn cluster_ca(&self, node: &NodeName) -> Result<Fingerprint, Error> {
        self.certificate(node, &["pve-root-ca.pem"])
            .await?
            .ok_or_else(|| Error::NoClusterCa(node.clone()))
    }

    /// The fingerprint of the certificate that the node's own API serves.
    pub async fn served_certificate(&self, node: &NodeName) -> Result<Option<Fingerprint>, Error> {
        self.certificate(node, &["pveproxy-ssl.pem", "pve-ssl.pem"]).await
    }

    /// Whether no guest has `vmid`, on any node, whatever the caller may see.
    pub async fn is_vmid_free(&self, vmid: VmId) -> Result<bool, Error> {
        let call = Call::new(Route::NextId).params(&Params::new().with("vmid", vmid));
        match self.send::<VmId>(call).await {
            Ok(free) if free == vmid => Ok(true),
            Ok(other) => Err(Error::BadReply(format!("asked about VMID {vmid}, told of {other}"))),
            Err(Error::InvalidParameters(errors))
                if errors.get("vmid").is_some_and(|text| text.contains("already exists")) =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    pub async fn has_pool(&self, name: &str) -> Result<bool, Error> {
        let call = Call::new(Route::Pools).params(&Params::new().with("poolid", name));
        match self.send::<serde::de::IgnoredAny>(call).await {
            Err(Error::Failed { message, .. }) if message.contains("does not exist") => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// The bridges and SDN vnets of `node` that the caller may see.
    pub async fn bridges(&self, node: &NodeName) -> Result<BTreeSet<String>, Error> {
        #[derive(Deserialize)]
        struct Interface {
            iface: String,
        }

        let call =
            Call::on(Route::Networks, node).params(&Params::new().with("type", "any_bridge"));
        let interfaces: Vec<Interface> = self.send(call).await?;
        Ok(interfaces.into_iter().map(|interface| interface.iface).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_privilege_is_granted_by_its_key_and_inherited_by_its_value() {
        let listed = json!({"/": {"Sys.Audit": 0}, "/storage": {"A": 1}, "/storage/b": {"B": 1}});
        let permissions: Permissions = serde_json::from_value(listed).unwrap();
        assert!(permissions.allows("/", "Sys.Audit"));
        assert!(!permissions.allows("/nodes", "Sys.Audit"));
        assert!(permissions.allows("/storage/a", "A"));
        assert!(!permissions.allows("/storage/b", "A"));
    }

    #[test]
    fn unsampled_and_unknown_resources_are_read() {
        let listed = json!([{"type": "qemu", "vmid": "100", "node": "a"}, {"type": "network"}]);
        let resources: Vec<Resource> = serde_json::from_value(listed).unwrap();
        assert!(
            matches!(&resources[..], [Resource::Qemu(vm), Resource::Other] if vm.power().is_none())
        );
    }
}
