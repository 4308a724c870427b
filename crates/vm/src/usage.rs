//! What VMs count for against a quota.

use std::{collections::BTreeMap, fmt, iter::Sum};

use capve_proxmox::{ByteSize, PropertyString, VmConfig};
use capve_scheduler::{Footprint, SourceCopy};

use crate::{Claim, CloneMark, DiskSize, NewVm, Source, VmSpec, seed::is_seed_disk};

/// What Proxmox gives a VM whose config states no memory.
const DEFAULT_MEMORY_MIB: u64 = 512;

/// The size of one or more VMs, or a limit on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub vms: u64,
    pub cpus: u64,
    pub memory: ByteSize,
    pub disk: ByteSize,
}

/// A request for the share of a quota that one VM needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaRequest {
    pub wanted: Usage,
    /// What the VM has already, and may keep even if the quota has been lowered.
    pub held: Usage,
}

/// Why a request does not fit a quota.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaExcess {
    resource: &'static str,
    wanted: String,
    used: String,
    limit: String,
}

impl Usage {
    pub const UNLIMITED: Self = Self {
        vms: u64::MAX,
        cpus: u64::MAX,
        memory: ByteSize(u64::MAX),
        disk: ByteSize(u64::MAX),
    };

    /// The size of a VM that exists. An unfinished clone still has its template's hardware.
    pub fn of_config(config: &VmConfig) -> Self {
        if CloneMark::on(config).is_some() {
            return Self { vms: 1, ..Self::default() };
        }
        Self::of_vm(|key| config.get(key), &disk_sizes(config))
    }

    /// The size that a claim's object states.
    pub fn of_footprint(footprint: &Footprint) -> Self {
        let sizes = footprint.disks.iter().map(|disk| disk.size);
        let disk = sizes.fold(ByteSize(0), ByteSize::saturating_add);
        Self { vms: 1, cpus: footprint.size.cpus, memory: footprint.size.memory, disk }
    }

    /// The size of a VM that is yet to be made, as far as its spec tells.
    pub fn of_spec(spec: &VmSpec) -> Self {
        let disks = spec.disks().map(|disk| (disk.key.clone(), disk.size.bytes()));
        Self::of_vm(|key| spec.settings.get(key), &disks.collect())
    }

    /// The size of `new_vm` if it is made from this `copy` of its source.
    pub fn of_clone(new_vm: &NewVm, copy: &SourceCopy) -> Self {
        let stated = Self::of_spec(&new_vm.spec);
        // The spec of a copy describes the original's disks.
        if matches!(&new_vm.source, Source::Template(original) if original.is_ordinary) {
            return Self { disk: stated.disk.max(copy.size), ..stated };
        }
        let source_root = copy.size.0.saturating_sub(copy.other_disks.0);
        let more_for_root = match new_vm.spec.root_disk.size {
            DiskSize::Extra(_) => source_root,
            size => source_root.saturating_sub(size.bytes().0),
        };
        let disk = stated.disk.saturating_add(ByteSize(more_for_root));
        Self { disk: disk.saturating_add(copy.other_disks), ..stated }
    }

    /// The size that the claim's VM has once `spec` is in force. No disk is shrunk or removed for it.
    pub(crate) fn after(spec: &VmSpec, claim: &Claim, config: &VmConfig, is_new: bool) -> Self {
        let mut disks = disk_sizes(config);
        for disk in spec.bound_to(claim, config).disks() {
            let wanted = match disk.size {
                DiskSize::Absolute(size) => size,
                DiskSize::Default(size) if is_new => size,
                DiskSize::Extra(_) if is_new => claim.disk_bytes.unwrap_or_default(),
                DiskSize::Default(_) | DiskSize::Extra(_) => ByteSize(0),
            };
            let size = disks.entry(disk.key.clone()).or_default();
            // A storage rounds a disk up, which must not take a VM over a quota that its spec fits.
            if *size < wanted || size.is_about(wanted) {
                *size = wanted;
            }
        }
        Self::of_vm(|key| spec.settings.get(key).or(config.get(key)), &disks)
    }

    fn of_vm<'a>(
        setting: impl Fn(&str) -> Option<&'a str>,
        disks: &BTreeMap<String, ByteSize>,
    ) -> Self {
        let number = |key, name| -> Option<u64> {
            PropertyString::parse(setting(key)?, name).get(name)?.parse().ok()
        };
        let cores = number("cores", "cores").unwrap_or(1);
        let memory_mib = number("memory", "current").unwrap_or(DEFAULT_MEMORY_MIB);
        Self {
            vms: 1,
            cpus: cores.saturating_mul(number("sockets", "sockets").unwrap_or(1)),
            memory: ByteSize(memory_mib.saturating_mul(1 << 20)),
            disk: disks.values().copied().fold(ByteSize(0), ByteSize::saturating_add),
        }
    }

    /// The larger of the two in each resource.
    pub fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    /// Whether this is at least `other` in each resource.
    pub fn covers(self, other: Self) -> bool {
        self.max(other) == self
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            vms: operation(self.vms, other.vms),
            cpus: operation(self.cpus, other.cpus),
            memory: ByteSize(operation(self.memory.0, other.memory.0)),
            disk: ByteSize(operation(self.disk.0, other.disk.0)),
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, usage| sum.combine(usage, u64::saturating_add))
    }
}

/// The size of each disk by its key. The seed disk is CAPVE's own, and does not count.
fn disk_sizes(config: &VmConfig) -> BTreeMap<String, ByteSize> {
    let disks = config.drives().filter(|drive| drive.is_disk() && !is_seed_disk(drive));
    disks.map(|drive| (drive.key, drive.size.unwrap_or_default())).collect()
}

impl QuotaRequest {
    /// Passes if each resource that grows stays within `limit`, beside what the other VMs have `used`.
    pub fn check(&self, used: Usage, limit: Usage) -> Result<(), QuotaExcess> {
        let all = [self.wanted, self.held, used, limit];
        let count: fn(u64) -> String = |count| count.to_string();
        let size: fn(u64) -> String = |bytes| ByteSize(bytes).to_string();
        for (resource, [wanted, held, used, limit], text) in [
            ("vms", all.map(|usage| usage.vms), count),
            ("cpus", all.map(|usage| usage.cpus), count),
            ("memory", all.map(|usage| usage.memory.0), size),
            ("disk", all.map(|usage| usage.disk.0), size),
        ] {
            if wanted > held && used.saturating_add(wanted) > limit {
                let [wanted, used, limit] = [wanted, used, limit].map(text);
                return Err(QuotaExcess { resource, wanted, used, limit });
            }
        }
        Ok(())
    }
}

impl fmt::Display for QuotaExcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resource, wanted, used, limit } = self;
        write!(
            f,
            "the identity's quota.{resource} is {limit}, the namespace's other VMs have {used}, and this one needs {wanted}"
        )
    }
}
