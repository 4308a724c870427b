//! Whether a VM can migrate, and to which nodes.

use std::collections::{BTreeMap, BTreeSet};

use capve_proxmox::{
    ByteSize, HostCpu, LocalDisk, MigrationCheck, NodeName, Power, PropertyString, StorageId,
    VolumeId,
};
use capve_scheduler::Rejection;

use crate::{Claim, HaSpec, Vm};

/// Flags that the host's kernel makes up. They come and go with its version, and no guest depends on them.
const KERNEL_FLAGS: [&str; 12] = [
    "amd_lbr_v2",
    "aperfmperf",
    "constant_tsc",
    "cpuid",
    "cpuid_fault",
    "ibpb_exit_to_user",
    "ibrs_enhanced",
    "invpcid_single",
    "nonstop_tsc",
    "pti",
    "rep_good",
    "xtopology",
];
/// Proxmox's generic CPU types, each with the flags that tell whether a host has that level.
const CPU_LEVELS: [(&str, &[&str]); 4] = [
    ("x86-64-v2", &["popcnt", "sse4_2"]),
    ("x86-64-v2-AES", &["aes", "popcnt", "sse4_2"]),
    ("x86-64-v3", &["aes", "avx2", "bmi2", "fma"]),
    ("x86-64-v4", &["aes", "avx2", "avx512f", "avx512vl"]),
];

/// Why a VM cannot move to any node. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Hindrance {
    #[error("it uses the host's device {0}; shut it down for the reboot")]
    Device(String),
    #[error("{0} is a linked clone on local storage; move that disk to another storage")]
    LinkedClone(String),
    #[error("its CD-ROM drive holds {0}, which is local; eject that")]
    LocalCdrom(String),
    #[error("{0} is local, and not named for the VM; move that disk to a shared storage")]
    ForeignDisk(String),
    #[error("its snapshot {0} has a local disk; delete the snapshot")]
    Snapshot(String),
    #[error("an HA rule would take {0} along; migrate them in Proxmox")]
    HaPartners(String),
    #[error("its seed is on local storage until its first boot is over")]
    LocalSeed,
}

/// What was read of a VM, and of the nodes that it could go to.
#[derive(Clone, Debug)]
pub struct Mobility {
    pub vm: Vm,
    pub check: MigrationCheck,
    /// The CPU of the VM's own node.
    pub cpu: HostCpu,
    /// Each other node that is online, or why it did not answer.
    pub targets: BTreeMap<NodeName, Result<Target, String>>,
}

/// A node that a VM could go to.
#[derive(Clone, Debug)]
pub struct Target {
    pub cpu: HostCpu,
    pub bridges: BTreeSet<String>,
}

impl Mobility {
    pub fn is_live(&self) -> bool {
        self.vm.power != Power::Stopped
    }

    /// What keeps the claim's VM on its node, whatever the target.
    pub fn hindrance(&self, claim: &Claim) -> Option<Hindrance> {
        if let Some(key) = self.check.local_resources.first() {
            return Some(Hindrance::Device(key.clone()));
        }
        if !self.check.dependent_ha_resources.is_empty() {
            return Some(Hindrance::HaPartners(self.check.dependent_ha_resources.join(", ")));
        }
        self.check.local_disks.iter().find_map(|disk| self.disk_hindrance(claim, disk))
    }

    fn disk_hindrance(&self, claim: &Claim, disk: &LocalDisk) -> Option<Hindrance> {
        let name = disk.volid.clone();
        let Ok(volume) = name.parse::<VolumeId>() else { return Some(Hindrance::Device(name)) };
        if claim.seed_volumes().contains(&volume) {
            Some(Hindrance::LocalSeed)
        } else if volume.is_cloud_init() {
            None
        } else if disk.is_cdrom {
            Some(Hindrance::LocalCdrom(name))
        } else if volume.owner().is_some_and(|owner| owner != self.vm.vmid) {
            Some(Hindrance::ForeignDisk(name))
        } else if volume.name.contains("base-") {
            Some(Hindrance::LinkedClone(name))
        } else if self.is_live() {
            disk.referenced_in_snapshot.keys().next().cloned().map(Hindrance::Snapshot)
        } else {
            None
        }
    }

    /// The storage of each volume, and how much of it a migration copies.
    pub fn volumes(&self) -> Vec<(StorageId, ByteSize)> {
        let mut volumes =
            Vec::from_iter(self.vm.config.volumes().map(|it| (it.storage, ByteSize(0))));
        for disk in &self.check.local_disks {
            if let Ok(volume) = disk.volid.parse::<VolumeId>() {
                volumes.push((volume.storage, ByteSize(disk.size)));
            }
        }
        volumes
    }

    /// The nodes that the VM cannot go to. `ha` is what its owner asks of the HA manager.
    pub fn barred_nodes(&self, ha: Option<&HaSpec>) -> BTreeMap<NodeName, Rejection> {
        let mut barred = BTreeMap::new();
        for (node, target) in &self.targets {
            let rejection = match target {
                Ok(target) => self.check_target(node, target, ha).err(),
                Err(problem) => Some(Rejection::Silent(problem.clone())),
            };
            barred.extend(rejection.map(|rejection| (node.clone(), rejection)));
        }
        barred
    }

    fn check_target(
        &self,
        node: &NodeName,
        target: &Target,
        ha: Option<&HaSpec>,
    ) -> Result<(), Rejection> {
        let barred = |why: String| Err(Rejection::Barred(why));
        let obstacles =
            self.check.not_allowed_nodes.get(node.as_str()).cloned().unwrap_or_default();
        if let Some(storage) = obstacles.unavailable_storages.first() {
            return barred(format!("has no storage {storage}"));
        }
        if let Some(key) = obstacles.unavailable_devices.first() {
            return barred(format!("has no device for {key}"));
        }
        // Our own rules give way to a move. The administrator's do not.
        for blocker in obstacles.blocking_ha_resources {
            if blocker.is_node_rule() && ha.is_none_or(|ha| ha.group.is_some()) {
                return barred("is ruled out by the VM's HA node rule".to_owned());
            }
            if !blocker.is_node_rule() && ha.is_none_or(|ha| !ha.rules.is_empty()) {
                return barred(format!(
                    "has {}, which an HA rule keeps apart from it",
                    blocker.sid
                ));
            }
        }
        if let Some(bridge) = self.vm.config.bridges().find(|it| !target.bridges.contains(it)) {
            return Err(Rejection::NoBridge(bridge));
        }
        self.check_cpu(&target.cpu).or_else(barred)
    }

    /// Proxmox compares no CPUs, and a guest that loses an instruction in a move can crash.
    fn check_cpu(&self, target: &HostCpu) -> Result<(), String> {
        if let (true, Some(own), Some(other)) = (self.is_live(), self.cpu.vendor(), target.vendor())
            && own != other
        {
            return Err(format!("has a CPU from {other}, and the guest runs on one from {own}"));
        }
        let setting =
            PropertyString::parse(self.vm.config.get("cpu").unwrap_or_default(), "cputype");
        let cpu_type = setting.get("cputype").unwrap_or_default();
        let mut needed = BTreeSet::new();
        if self.is_live() && ["host", "max"].contains(&cpu_type) {
            needed = self.cpu.flags();
            needed.retain(|flag| !KERNEL_FLAGS.contains(flag));
        } else if let Some((_, flags)) = CPU_LEVELS.iter().find(|(name, _)| *name == cpu_type) {
            needed.extend(*flags);
        }
        let lacking = Vec::from_iter(needed.difference(&target.flags()).copied().take(5));
        if lacking.is_empty() {
            return Ok(());
        }
        Err(format!("its CPU lacks {}, which the CPU type {cpu_type} uses", lacking.join(", ")))
    }
}
