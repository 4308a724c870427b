//! A machine's disks.

use capve_api::{
    disk::{Disk, DiskFormat, ROOT},
    machine::ProxmoxMachineSpec,
};
use capve_proxmox::{ByteSize, PropertyString, StorageId};
use capve_scheduler::Disk as Room;
use capve_vm::{DataDisk, DiskSize};

use crate::{
    ConditionDetail,
    fields::{given, parse},
};

const ROOT_SIZE: DiskSize = DiskSize::Absolute(ByteSize::gib(50));
/// `scsi0` is the root disk, and `scsi30` the seed.
const DATA_SLOTS: std::ops::Range<u32> = 1..30;

pub struct Disks {
    pub size: DiskSize,
    pub storage: Option<StorageId>,
    pub format: Option<&'static str>,
    pub options: PropertyString,
    pub data: Vec<DataDisk>,
}

impl Disks {
    /// The image's own size, which a relative size adds to, is not known.
    pub fn room(&self) -> Vec<Room> {
        let (DiskSize::Absolute(size) | DiskSize::Extra(size)) = self.size;
        let room =
            |storage, size, format| Room { storage, size, needs_file: format == Some("qcow2") };
        let data = self.data.iter().map(|disk| room(disk.storage.clone(), disk.size, disk.format));
        [room(None, size, self.format)].into_iter().chain(data).collect()
    }
}

pub fn disks(spec: &ProxmoxMachineSpec) -> Result<Disks, ConditionDetail> {
    let (roots, others): (Vec<_>, Vec<_>) =
        spec.disks.iter().flatten().partition(|disk| disk.name == ROOT);
    let root = roots.first().copied().cloned().unwrap_or_default();
    if others.len() > DATA_SLOTS.len() {
        return Err(ConditionDetail::invalid(
            "disks",
            format_args!("a VM has room for {} besides the root disk", DATA_SLOTS.len()),
        ));
    }
    let shorthand = spec.hardware.as_ref().and_then(|hardware| given(&hardware.disk));
    let size = parse("hardware.disk", shorthand)?.or(parse("disks[root].size", given(&root.size))?);
    let storage = parse("disks[root].storage", given(&root.storage))?;
    Ok(Disks {
        size: size.unwrap_or(ROOT_SIZE),
        storage: storage.or(parse("storage", given(&spec.storage))?),
        format: root.format.map(<&str>::from),
        options: options(&root)?,
        data: others.into_iter().zip(DATA_SLOTS).map(data_disk).collect::<Result<_, _>>()?,
    })
}

fn data_disk((disk, slot): (&Disk, u32)) -> Result<DataDisk, ConditionDetail> {
    let field = |name| format!("disks[{}].{name}", disk.name);
    let size =
        parse(&field("size"), given(&disk.size))?.filter(|size: &ByteSize| size.0 >= 1 << 20);
    // An instance type may give one of the two.
    if disk.keep == Some(true) && disk.format == Some(DiskFormat::Qcow2) {
        return Err(ConditionDetail::invalid(
            &field("format"),
            "a kept disk is always raw; remove it",
        ));
    }
    Ok(DataDisk {
        key: format!("scsi{slot}"),
        name: disk.name.clone(),
        size: size.ok_or_else(|| {
            ConditionDetail::invalid(&field("size"), "give one of 1M or more, such as 100G")
        })?,
        storage: parse(&field("storage"), given(&disk.storage))?,
        options: options(disk)?,
        format: disk.format.map(<&str>::from),
        keep: disk.keep.unwrap_or(false),
    })
}

fn options(disk: &Disk) -> Result<PropertyString, ConditionDetail> {
    let mut disk = disk.clone();
    for option in [&mut disk.discard, &mut disk.iothread, &mut disk.ssd] {
        option.get_or_insert(true);
    }
    stated_options(&disk)
}

pub fn stated_options(disk: &Disk) -> Result<PropertyString, ConditionDetail> {
    let build = || {
        PropertyString::new()
            .with("backup", disk.backup)?
            .with("cache", disk.cache.map(<&str>::from))?
            .with("discard", disk.discard.map(|is_on| if is_on { "on" } else { "ignore" }))?
            .with("iothread", disk.iothread)?
            .with("ssd", disk.ssd)
    };
    build().map_err(|problem| ConditionDetail::invalid("disks", problem))
}
