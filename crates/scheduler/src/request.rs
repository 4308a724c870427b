//! The scheduler's input: a VM's size, devices, affinity and limits.

use std::collections::{BTreeMap, BTreeSet};

use capve_proxmox::{Arch, ByteSize, NodeName};

use crate::{Constraints, Node, StorageRequest};

/// The VM to place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub arch: Arch,
    /// Whether a node of another architecture may emulate `arch`.
    pub is_emulated: bool,
    pub size: Resources,
    pub bridges: BTreeSet<String>,
    /// The number of whole devices that the VM takes of each PCI mapping; 0 means a share of one.
    pub devices: Devices,
    pub storages: StorageRequest,
    pub constraints: Constraints,
    pub affinity: Affinity,
    pub limits: Limits,
    /// The nodes that are known to have the VM's image.
    pub warm_nodes: BTreeSet<NodeName>,
    /// The nodes where this VM has failed. They are taken only if no other fits.
    pub avoided_nodes: BTreeSet<NodeName>,
}

impl Request {
    /// Whether `node` is to be taken only if no other fits.
    pub fn avoids(&self, node: &Node) -> bool {
        node.is_failing || self.avoided_nodes.contains(&node.name)
    }
}

/// A number of devices for each PCI mapping, by the mapping's name.
pub type Devices = BTreeMap<String, usize>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub cpus: u64,
    pub memory: ByteSize,
}

impl Resources {
    pub fn saturating_sub(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_sub(other.cpus),
            memory: ByteSize(self.memory.0.saturating_sub(other.memory.0)),
        }
    }
}

impl std::ops::Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.saturating_add(other.cpus),
            memory: self.memory.saturating_add(other.memory),
        }
    }
}

/// How a VM relates to other guests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affinity {
    /// The set that the VM is spread in. A VM that is on its way out has none, as it is no reason
    /// to avoid its node.
    pub set: Option<Set>,
    /// The VM's tags, in lower case. Each makes it a member of the group of that name.
    pub tags: BTreeSet<String>,
    pub rules: Vec<GroupRule>,
}

/// VMs that spread over the nodes: one control plane, or one MachineDeployment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Set {
    pub name: String,
    /// The VM's generation in the set. A rollout replaces one generation with the next.
    pub generation: String,
    pub is_control_plane: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupRule {
    pub group: String,
    /// Whether the VM is to be with the group's members, or else away from them.
    pub together: bool,
    pub required: bool,
}

impl Affinity {
    pub fn is_control_plane(&self) -> bool {
        self.set.as_ref().is_some_and(|set| set.is_control_plane)
    }

    /// Whether it matters enough where the VM is for a wrong place to be reported.
    pub fn is_watched(&self) -> bool {
        self.is_control_plane() || self.rules.iter().any(|rule| rule.required)
    }

    /// The groups whose members must all be on the VM's node.
    pub fn required_affinity(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().filter(|rule| rule.required && rule.together).map(|rule| &rule.group)
    }

    /// The groups whose members must not be on the VM's node.
    pub fn required_anti_affinity(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().filter(|rule| rule.required && !rule.together).map(|rule| &rule.group)
    }
}

/// How full a node may get.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub cpu_overcommit: f64,
    pub memory_overcommit: f64,
    pub reserved_memory: ByteSize,
    /// The ratio by which a thin storage's free space may be overcommitted.
    pub storage_overcommit: f64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cpu_overcommit: 4.0,
            memory_overcommit: 1.0,
            reserved_memory: ByteSize(0),
            storage_overcommit: 4.0,
        }
    }
}

impl Limits {
    /// The total CPUs and memory that a node with `capacity` may commit to guests.
    pub fn of(&self, capacity: Resources) -> Resources {
        let memory = capacity.memory.0.saturating_sub(self.reserved_memory.0);
        Resources {
            cpus: scaled(capacity.cpus, self.cpu_overcommit),
            memory: ByteSize(scaled(memory, self.memory_overcommit)),
        }
    }
}

/// `amount` times `ratio`, computed in thousandths: with floats, 1.15 times 20 is less than 23.
pub(crate) fn scaled(amount: u64, ratio: f64) -> u64 {
    let product = u128::from(amount) * u128::from((ratio * 1000.0).round() as u64) / 1000;
    product.try_into().unwrap_or(u64::MAX)
}
