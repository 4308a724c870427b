//! Calls that move a VM to another node, and that tell what would hinder that.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::{
    Client, Error, NodeName, Params, Route, Upid, VmId, client::Call, lenient, qemu::on_vm,
};

/// What Proxmox knows to hinder a migration. It checks neither bridges, CPUs nor free space.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct MigrationCheck {
    /// What each other node lacks. One that lacks nothing is listed too.
    pub not_allowed_nodes: BTreeMap<String, TargetObstacles>,
    pub local_disks: Vec<LocalDisk>,
    /// The keys of the host's devices that the VM uses.
    pub local_resources: Vec<String>,
    /// The HA resources that a positive affinity rule would take along.
    #[serde(rename = "dependent-ha-resources")]
    pub dependent_ha_resources: Vec<String>,
}

/// What keeps a VM from one node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct TargetObstacles {
    pub unavailable_storages: Vec<String>,
    #[serde(rename = "unavailable-resources")]
    pub unavailable_devices: Vec<String>,
    #[serde(rename = "blocking-ha-resources")]
    pub blocking_ha_resources: Vec<BlockingHaResource>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BlockingHaResource {
    pub sid: String,
    cause: String,
}

impl BlockingHaResource {
    /// Whether the obstacle is the VM's own node rule, and not another resource on that node.
    pub fn is_node_rule(&self) -> bool {
        self.cause == "node-affinity"
    }
}

/// A volume or a host's device that no other node can reach.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LocalDisk {
    /// A volume's ID, a path, or `cdrom`.
    pub volid: String,
    #[serde(rename = "cdrom", deserialize_with = "lenient::flag")]
    pub is_cdrom: bool,
    #[serde(deserialize_with = "lenient::number")]
    pub size: u64,
    /// The snapshots that need it, by name.
    pub referenced_in_snapshot: BTreeMap<String, serde_json::Value>,
}

/// A node's CPU, as its kernel describes it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HostCpu {
    pub model: String,
    /// The flags, separated by spaces.
    pub flags: String,
}

impl HostCpu {
    pub fn flags(&self) -> BTreeSet<&str> {
        self.flags.split_whitespace().collect()
    }

    /// The maker that the model names. Only the latest releases list the vendor itself.
    pub fn vendor(&self) -> Option<&'static str> {
        let model = self.model.to_lowercase();
        ["AMD", "Intel"].into_iter().find(|vendor| model.contains(&vendor.to_lowercase()))
    }
}

impl Client {
    /// Asks what would hinder a migration of the VM. It fails while the VM is locked.
    pub async fn migration_check(
        &self,
        node: &NodeName,
        vmid: VmId,
    ) -> Result<MigrationCheck, Error> {
        self.send(on_vm(Route::MigrationCheck, node, vmid)).await
    }

    /// Moves a VM with its local disks. One that runs is refused unless the move `is_live`. For an
    /// HA resource the task only files a request, which the HA manager may drop.
    pub async fn migrate_vm(
        &self,
        node: &NodeName,
        vmid: VmId,
        target: &NodeName,
        is_live: bool,
    ) -> Result<Upid, Error> {
        let params = Params::new()
            .with("target", target.as_str())
            .with("online", is_live)
            .with("with-local-disks", is_live);
        self.send(on_vm(Route::Migrate, node, vmid).params(&params)).await
    }

    pub async fn host_cpu(&self, node: &NodeName) -> Result<HostCpu, Error> {
        #[derive(Deserialize)]
        struct Status {
            cpuinfo: HostCpu,
        }
        self.send(Call::on(Route::NodeStatus, node)).await.map(|status: Status| status.cpuinfo)
    }
}
