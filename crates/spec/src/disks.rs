//! The one mapping from a spec's disks to Proxmox's drives.

use capve_api::{
    disk::{self, DiskFormat, ROOT},
    vm_parts::{Bus, VmDisk},
};
use capve_proxmox::{ByteSize, Value};
use capve_scheduler::DiskRequest;
use capve_vm::{Disk, DiskOption, DiskSize, ISO_DRIVE};

use crate::{
    CommonSpec, SpecError,
    fields::{given, parse},
};

const ROOT_SIZE: ByteSize = ByteSize::gib(50);
/// How many data disks fit between the root disk at `scsi0` and the seed at `scsi30`.
const DATA_DISK_LIMIT: usize = 29;

/// The options of a drive, each with its value in the spec, our default, and Proxmox's default.
/// Creation and drift both work from these, for both kinds.
fn options(disk: &disk::Disk) -> Vec<DiskOption> {
    let discard = disk.discard.map(|is_on| if is_on { "on" } else { "ignore" });
    let table = [
        ("backup", disk.backup.text(), None, "1"),
        ("cache", disk.cache.map(<&str>::from).text(), None, "none"),
        ("discard", discard.text(), Some("on"), "ignore"),
        ("iothread", disk.iothread.text(), Some("1"), "0"),
        ("ssd", disk.ssd.text(), Some("1"), "0"),
    ];
    let option = |(name, stated, default, proxmox_default)| DiskOption {
        name,
        stated,
        default,
        proxmox_default,
    };
    table.map(option).into()
}

/// A machine's disks with their slots: the root disk at `scsi0`, and the others from `scsi1` on.
pub fn in_order(disks: &[disk::Disk]) -> Vec<VmDisk> {
    let mut slots = 1..=u8::MAX;
    let mut placed = Vec::new();
    for disk in disks {
        let mut entry = VmDisk::default();
        entry.disk = disk.clone();
        if disk.name != ROOT {
            entry.slot = slots.next();
        }
        placed.push(entry);
    }
    placed
}

/// The config key of a disk, such as `scsi0`.
pub fn key(entry: &VmDisk) -> String {
    let bus = <&str>::from(entry.bus.unwrap_or(Bus::Scsi));
    format!("{bus}{}", entry.slot.unwrap_or(0))
}

impl CommonSpec {
    /// The root disk's entry in the list of disks, which it need not have.
    pub(crate) fn root_entry(&self) -> Option<&VmDisk> {
        self.disks.iter().find(|entry| entry.disk.name == ROOT)
    }

    pub(crate) fn root_disk(&self) -> Result<Disk, SpecError> {
        let mut entry = self.root_entry().cloned().unwrap_or_default();
        entry.disk.name = ROOT.to_owned();
        let shorthand = parse("hardware.disk", given(&self.hardware.disk))?;
        let listed = parse("disks[root].size", given(&entry.disk.size))?;
        translate(&entry, shorthand.or(listed).unwrap_or(DiskSize::Default(ROOT_SIZE)))
    }

    pub(crate) fn data_disks(&self) -> Result<Vec<Disk>, SpecError> {
        let entries = Vec::from_iter(self.disks.iter().filter(|entry| entry.disk.name != ROOT));
        if entries.len() > DATA_DISK_LIMIT {
            let problem = format!("a VM has room for {DATA_DISK_LIMIT} besides the root disk");
            return Err(SpecError::invalid("disks", problem));
        }
        entries.into_iter().map(data_disk).collect()
    }

    /// The room that the disks take. The root disk's storage is the scheduler's to choose.
    pub(crate) fn disk_requests(&self) -> Result<Vec<DiskRequest>, SpecError> {
        let root = Disk { storage: None, ..self.root_disk()? };
        let request = |disk: Disk| DiskRequest {
            storage: disk.storage,
            size: disk.size.bytes(),
            needs_file: disk.format == Some("qcow2"),
        };
        Ok([root].into_iter().chain(self.data_disks()?).map(request).collect())
    }
}

fn field(entry: &VmDisk, name: &str) -> String {
    format!("disks[{}].{name}", entry.disk.name)
}

fn data_disk(entry: &VmDisk) -> Result<Disk, SpecError> {
    // An instance type may give one of the two.
    if entry.disk.keep == Some(true) && entry.disk.format == Some(DiskFormat::Qcow2) {
        let problem = "a kept disk is always raw; remove it";
        return Err(SpecError::invalid(&field(entry, "format"), problem));
    }
    match parse::<ByteSize>(&field(entry, "size"), given(&entry.disk.size))? {
        Some(size) if size.0 >= 1 << 20 => translate(entry, DiskSize::Absolute(size)),
        _ => Err(SpecError::invalid(&field(entry, "size"), "give one of 1M or more, such as 100G")),
    }
}

fn translate(entry: &VmDisk, size: DiskSize) -> Result<Disk, SpecError> {
    let mut disk = Disk {
        name: entry.disk.name.clone(),
        key: key(entry),
        size,
        storage: parse(&field(entry, "storage"), given(&entry.disk.storage))?,
        options: options(&entry.disk),
        format: entry.disk.format.map(<&str>::from),
        keep: entry.disk.keep.unwrap_or(false),
    };
    let slots = match entry.bus {
        Some(Bus::Virtio) => 16,
        Some(Bus::Sata) => 6,
        Some(Bus::Ide) => 4,
        _ => 30,
    };
    if entry.slot.is_some_and(|slot| slot >= slots) {
        let problem = format!("its bus has the slots 0 to {}", slots - 1);
        return Err(SpecError::invalid(&field(entry, "slot"), problem));
    }
    if disk.key == ISO_DRIVE {
        let problem = format!("{ISO_DRIVE} is for `iso`; choose another");
        return Err(SpecError::invalid(&field(entry, "slot"), problem));
    }
    let all_options = disk.options.clone();
    disk.drop_unsupported_options(None);
    for option in all_options {
        if option.stated.as_deref() == Some("1") && !disk.options.contains(&option) {
            let problem = "its bus has no such option; remove it";
            return Err(SpecError::invalid(&field(entry, option.name), problem));
        }
    }
    Ok(disk)
}
