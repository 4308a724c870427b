//! Everything that the simulated cluster knows. No I/O and no waiting happens here.

pub mod access;
pub mod cpu;
pub mod disk;
pub mod ha;
mod ha_conflicts;
pub mod ha_placement;
pub mod image;
pub mod property;
pub mod storage;
pub mod task;
pub mod vm;

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use self::{access::Access, cpu::Cpu, disk::Disks, ha::Ha, storage::Storages, task::Task, vm::Vm};
use crate::{
    error::{Result, die},
    profile::{NodeProfile, Profile},
};

/// Samples older than this are dropped (`rrd_entry_is_old`).
const SAMPLE_TTL_SECONDS: u64 = 300;

pub struct Node {
    pub profile: NodeProfile,
    pub cpu: Cpu,
    /// Whether its kernel offers KVM.
    pub has_kvm: bool,
    pub online: bool,
    /// When the node last went offline or came back.
    pub changed: Instant,
    pub maintenance: bool,
    /// Whether its API does not answer, though it is in the cluster.
    pub hanging: bool,
    /// Whether the other nodes cannot log in to it as root.
    pub refuses_ssh: bool,
    /// Whether its pvestatd hangs, as it does on a storage that does not answer.
    pub is_stalled: bool,
    /// When its pvestatd last reported.
    sampled: Instant,
    /// Storages that it cannot activate, such as a share whose server is away.
    pub inactive_storages: BTreeSet<String>,
}

impl Node {
    /// Whether the cluster has recent figures of it. A node with none is listed as `unknown`.
    pub fn is_sampled(&self) -> bool {
        self.online && (!self.is_stalled || self.sampled.elapsed().as_secs() < SAMPLE_TTL_SECONDS)
    }
}

/// A running container, which only shows in listings and takes a VMID.
#[derive(Clone, Debug)]
pub struct Container {
    pub node: String,
    pub cores: u64,
    pub memory_gib: u64,
    pub tags: String,
}

/// What pvestatd last reported about a VMID, whichever VM had it then.
pub struct Sample {
    pub name: String,
    pub status: &'static str,
    pub template: bool,
    pub cpus: u64,
    pub memory_bytes: u64,
    /// The memory that it uses. A guest that is on uses all of its own.
    pub used_bytes: u64,
    taken: Instant,
}

pub struct State {
    pub nodes: Vec<Node>,
    pub access: Access,
    pub storages: Storages,
    pub disks: Disks,
    pub vms: BTreeMap<u32, Vm>,
    pub samples: BTreeMap<u32, Sample>,
    pub tasks: Vec<Task>,
    pub containers: BTreeMap<u32, Container>,
    pub ha: Ha,
    /// The zone of each SDN vnet. Every node has them all.
    pub vnets: BTreeMap<String, String>,
    /// The devices of each PCI mapping, as property strings.
    pub pci_mappings: BTreeMap<String, Vec<String>>,
    /// The datacenter's `registered-tags`.
    pub registered_tags: BTreeSet<String>,
    /// The datacenter's `user-allow-list`, if its `user-tag-access` is `list`.
    pub allowed_tags: Option<BTreeSet<String>>,
    /// The names of the custom CPU models, without `custom-`.
    pub cpu_models: BTreeSet<String>,
    /// Whether quorum is gone for a reason other than offline nodes.
    pub split: bool,
    /// How many of the next live migrations fail halfway.
    pub migration_failures: u32,
}

impl State {
    pub fn new(profile: &Profile) -> Self {
        let node = |profile: &NodeProfile| Node {
            profile: profile.clone(),
            cpu: Cpu::default(),
            has_kvm: true,
            online: true,
            changed: Instant::now(),
            maintenance: false,
            hanging: false,
            refuses_ssh: false,
            is_stalled: false,
            sampled: Instant::now(),
            inactive_storages: BTreeSet::new(),
        };
        Self {
            nodes: profile.nodes.iter().map(node).collect(),
            access: Access::new(profile.release),
            storages: Storages::new(profile.storages.clone()),
            disks: Disks::default(),
            vms: BTreeMap::new(),
            samples: BTreeMap::new(),
            tasks: Vec::new(),
            containers: BTreeMap::new(),
            ha: Ha::default(),
            vnets: BTreeMap::new(),
            pci_mappings: BTreeMap::new(),
            registered_tags: BTreeSet::new(),
            allowed_tags: None,
            cpu_models: BTreeSet::new(),
            split: false,
            migration_failures: 0,
        }
    }

    pub fn node(&self, name: &str) -> Result<&Node> {
        let found = self.nodes.iter().find(|node| node.profile.name == name);
        found.ok_or_else(|| format!("no such cluster node '{name}'").into())
    }

    pub fn has_guest(&self, vmid: u32) -> bool {
        self.vms.contains_key(&vmid) || self.containers.contains_key(&vmid)
    }

    /// The path of a bridge or vnet in access control lists.
    pub fn bridge_path(&self, name: &str) -> String {
        format!("/sdn/zones/{}/{name}", self.vnets.get(name).map_or("localnetwork", String::as_str))
    }

    pub fn is_quorate(&self) -> bool {
        !self.split && 2 * self.nodes.iter().filter(|node| node.online).count() > self.nodes.len()
    }

    pub fn check_quorum(&self) -> Result<()> {
        if !self.is_quorate() {
            die!("cluster not ready - no quorum?");
        }
        Ok(())
    }

    /// Whether the live migration that now begins is to fail.
    pub fn take_migration_failure(&mut self) -> bool {
        let fails = self.migration_failures > 0;
        self.migration_failures -= u32::from(fails);
        fails
    }

    /// The VM on `node`. One elsewhere fails like a missing one (`AbstractConfig::load_config`).
    pub fn vm(&mut self, node: &str, vmid: u32) -> Result<&mut Vm> {
        self.vms.get_mut(&vmid).filter(|vm| vm.node == node).ok_or_else(|| {
            format!("Configuration file 'nodes/{node}/qemu-server/{vmid}.conf' does not exist")
                .into()
        })
    }

    /// Puts a stopped VM's pending changes in force. A disk that could not be unplugged is
    /// detached now (`vmconfig_apply_pending`).
    pub fn apply_pending(&mut self, node: &str, vmid: u32) -> Result<()> {
        if self.vm(node, vmid)?.pending.is_empty() {
            return Ok(());
        }
        let own = self.storages.disks_of(node, vmid);
        let vm = self.vm(node, vmid)?;
        let before = vm.drives();
        vm.config = vm.next_config();
        vm.pending.clear();
        for (_, drive) in before.iter().filter(|(_, drive)| !drive.is_cdrom()) {
            if let Some(volid) = own.iter().find(|volid| drive.volid() == Some(volid)) {
                vm.add_unused(volid);
            }
        }
        Ok(())
    }

    /// The memory that the guests of `node` used when they were last sampled.
    pub fn used_memory(&self, node: &str) -> u64 {
        let vms = self.vms.iter().filter(|(_, vm)| vm.node == node);
        let of_vms = vms.filter_map(|(vmid, _)| self.samples.get(vmid)).map(|it| it.used_bytes);
        let containers = self.containers.values().filter(|it| it.node == node);
        of_vms.chain(containers.map(|it| it.memory_gib << 30)).sum()
    }

    /// Runs one round of pvestatd on every node that is up.
    pub fn take_samples(&mut self) {
        self.samples.retain(|_, sample| sample.taken.elapsed().as_secs() < SAMPLE_TTL_SECONDS);
        let mut reporting = BTreeSet::new();
        for node in self.nodes.iter_mut().filter(|node| node.online && !node.is_stalled) {
            node.sampled = Instant::now();
            reporting.insert(&node.profile.name);
        }
        for (vmid, vm) in &self.vms {
            if reporting.contains(&vm.node) {
                let sample = Sample {
                    name: vm.name(*vmid),
                    status: vm.run_state(),
                    template: vm.is_set("template"),
                    cpus: vm.cpus(),
                    memory_bytes: vm.memory_bytes(),
                    used_bytes: if vm.is_running() { vm.memory_bytes() } else { 0 },
                    taken: Instant::now(),
                };
                self.samples.insert(*vmid, sample);
            }
        }
    }
}
