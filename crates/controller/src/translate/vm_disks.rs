//! A ProxmoxVM's disks: a machine's, each on the bus and in the slot that it names.

use capve_api::{
    disk::ROOT,
    machine::ProxmoxMachineSpec,
    vm::ProxmoxVMSpec,
    vm_parts::{Bus, VmDisk},
};
use capve_proxmox::PropertyString;
use capve_vm::{DataDisk, DiskEntry, DiskSize, ISO_DRIVE, TargetDisk};

use super::disks::{disks, stated_options};
use crate::{
    ConditionDetail,
    fields::{given, parse},
};

/// The config key of the disk `name`. Only the root disk needs no entry.
pub fn key_of(spec: &ProxmoxVMSpec, name: &str) -> Option<String> {
    let disk = entry(spec, name).or((name == ROOT).then(VmDisk::default))?;
    Some(format!("{}{}", <&str>::from(disk.bus.unwrap_or(Bus::Scsi)), disk.slot.unwrap_or(0)))
}

fn entry(spec: &ProxmoxVMSpec, name: &str) -> Option<VmDisk> {
    spec.disks.iter().flatten().find(|it| it.disk.name == name).cloned()
}

/// The root disk comes first, unless the VM is adopted and its spec says nothing of that.
pub fn target_disks(
    spec: &ProxmoxVMSpec,
    machine: &ProxmoxMachineSpec,
) -> Result<Vec<TargetDisk>, ConditionDetail> {
    let (all, is_adopted) = (disks(machine)?, spec.adopt.is_some());
    let is_sized = is_root_sized(spec);
    let mut found = Vec::new();
    if !is_adopted || is_sized || entry(spec, ROOT).is_some() {
        let root = entry(spec, ROOT).unwrap_or_default().disk;
        let options = if is_adopted { stated_options(&root)? } else { all.options };
        let (key, options) = attachment(spec, ROOT, options)?;
        let size = match all.size {
            DiskSize::Absolute(size) if is_sized => Some(size),
            _ => None,
        };
        let storage = parse("disks[root].storage", given(&root.storage))?;
        found.push(TargetDisk { key, size, storage, format: all.format, options, blank: None });
    }
    for disk in all.data {
        let (key, options) = attachment(spec, &disk.name, disk.options.clone())?;
        if found.iter().any(|other| other.key == key) {
            let field = format!("disks[{}].slot", disk.name);
            return Err(ConditionDetail::invalid(
                &field,
                format_args!("another disk is at {key}; choose a free one"),
            ));
        }
        let stated = stated_options(&entry(spec, &disk.name).unwrap_or_default().disk)?;
        found.push(TargetDisk {
            options: if is_adopted {
                attachment(spec, &disk.name, stated)?.1
            } else {
                options.clone()
            },
            size: Some(disk.size),
            storage: disk.storage.clone(),
            format: disk.format,
            blank: Some(DataDisk { key: key.clone(), options, ..disk }),
            key,
        });
    }
    // These have been Proxmox's defaults from the start, unless the spec once said otherwise.
    for disk in found.iter_mut().filter(|_| !is_adopted) {
        let defaults = PropertyString::parse("backup=1,cache=none", "");
        disk.options =
            disk.options.iter().fold(defaults, |all, (key, _)| all.without(key)).and(&disk.options);
    }
    Ok(found)
}

/// The disks that the spec lists, or sizes by the shorthand.
pub fn entries(spec: &ProxmoxVMSpec) -> Vec<DiskEntry> {
    let listed = spec.disks.iter().flatten().map(|it| (&*it.disk.name, it.disk.keep == Some(true)));
    let shorthand = (is_root_sized(spec) && entry(spec, ROOT).is_none()).then_some((ROOT, false));
    let entry = |(name, keep)| DiskEntry { key: key_of(spec, name), name: name.to_owned(), keep };
    listed.chain(shorthand).map(entry).collect()
}

/// Whether the spec says where the root disk is attached.
pub fn is_root_placed(spec: &ProxmoxVMSpec) -> bool {
    entry(spec, ROOT).is_some_and(|root| root.bus.is_some() || root.slot.is_some())
}

pub fn is_root_sized(spec: &ProxmoxVMSpec) -> bool {
    spec.hardware.as_ref().is_some_and(|hardware| hardware.disk.is_some())
        || entry(spec, ROOT).is_some_and(|root| root.disk.size.is_some())
}

/// The key of the disk `name`, and those of its `options` that its bus has.
fn attachment(
    spec: &ProxmoxVMSpec,
    name: &str,
    options: PropertyString,
) -> Result<(String, PropertyString), ConditionDetail> {
    let (own, key) =
        (entry(spec, name).unwrap_or_default(), key_of(spec, name).unwrap_or_default());
    let refuse = |field, problem: String| {
        Err(ConditionDetail::invalid(&format!("disks[{name}].{field}"), problem))
    };
    let (slots, lacked) = match own.bus {
        Some(Bus::Virtio) => (16, Some(("ssd", own.disk.ssd))),
        Some(Bus::Sata) => (6, Some(("iothread", own.disk.iothread))),
        Some(Bus::Ide) => (4, Some(("iothread", own.disk.iothread))),
        _ => (30, None),
    };
    match lacked {
        _ if own.slot.is_some_and(|slot| slot >= slots) => {
            refuse("slot", format!("its bus has the slots 0 to {}", slots - 1))
        }
        _ if key == ISO_DRIVE => refuse("slot", format!("{key} is for `iso`; choose another")),
        Some((option, Some(true))) => {
            refuse(option, "its bus has no such option; remove it".into())
        }
        Some((option, _)) => Ok((key, options.without(option))),
        None => Ok((key, options)),
    }
}
