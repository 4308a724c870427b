//! The volumes that a VM refers to, and which of them can migrate.

use std::collections::{BTreeMap, BTreeSet};

use super::{Call, check_takes, target_storage};
use crate::{
    error::{Result, die},
    model::{
        property,
        storage::{Storages, Volume, format_of, storage_of},
        vm::{Drive, Vm, family, is_drive},
    },
    profile::StorageKind,
};

/// All that a VM's config, pending changes and snapshots say of one volume. What is only named for
/// the VM is not looked for, and stays behind (`foreach_volid` in `QemuServer.pm`).
#[derive(Default)]
pub struct Reference {
    /// A volume ID, a path on the host, or `cdrom` for the host's drive.
    pub file: String,
    /// The drive's config key, unless the volume is unused.
    pub key: Option<String>,
    pub size: Option<u64>,
    pub is_attached: bool,
    pub is_unused: bool,
    pub is_pending: bool,
    pub is_cdrom: bool,
    pub is_cloud_init: bool,
    pub may_replicate: bool,
    pub snapshots: BTreeSet<String>,
}

impl Reference {
    pub fn volid(&self) -> Option<&str> {
        (self.file.contains(':') && !self.file.starts_with('/')).then_some(&self.file)
    }

    pub fn is_local(&self, storages: &Storages) -> bool {
        self.volid().is_none_or(|volid| !storages.is_shared(volid))
    }

    pub fn is_tpm_state(&self) -> bool {
        self.key.as_deref() == Some("tpmstate0")
    }

    /// Whether a live migration has QEMU mirror it. Any other volume is copied beforehand.
    pub fn needs_mirror(&self) -> bool {
        self.is_attached && !self.is_cloud_init && !self.is_tpm_state()
    }
}

/// The VM's references, in the order of their volume IDs.
pub fn references(vm: &Vm) -> Vec<Reference> {
    let mut all = BTreeMap::new();
    for (key, text) in &vm.config {
        if let Some(reference) = note(&mut all, key, text) {
            reference.is_attached |= !reference.is_unused;
        }
    }
    for (key, text) in &vm.pending {
        if let Some(reference) = note(&mut all, key, text.as_deref().unwrap_or("none")) {
            reference.is_pending = true;
        }
    }
    for (name, config) in &vm.snapshots {
        for (key, text) in config {
            if let Some(reference) = note(&mut all, key, text) {
                reference.snapshots.insert(name.clone());
            }
        }
    }
    all.into_values().collect()
}

/// Adds a config line to the reference that it is about, if it is a drive with a volume.
fn note<'a>(
    all: &'a mut BTreeMap<String, Reference>,
    key: &str,
    text: &str,
) -> Option<&'a mut Reference> {
    let drive = is_drive(key).then(|| Drive::read(text))?;
    let file = drive.0.get("file").filter(|file| *file != "none")?;
    let reference = all.entry(file.clone()).or_insert_with(|| Reference {
        file: file.clone(),
        size: drive.0.get("size").and_then(|size| property::parse_size(size)),
        is_cdrom: drive.is_cdrom(),
        is_cloud_init: drive.is_cloud_init(),
        may_replicate: drive.0.get("replicate").is_none_or(|flag| flag != "0"),
        ..Reference::default()
    });
    match family(key) {
        "unused" => reference.is_unused = true,
        _ => reference.key = Some(key.to_owned()),
    }
    Some(reference)
}

/// Checks that the storage of every volume, unused ones too, is on both nodes
/// (`prepare` in `QemuMigrate.pm`).
pub fn check_storages(call: &Call, references: &[Reference]) -> Result<()> {
    let storages = &call.state().storages;
    for volid in references.iter().filter_map(Reference::volid) {
        let own = storages.enabled(call.node(), storage_of(volid))?;
        let storage = if own.is_shared() { &own.name } else { target_storage(call, volid) };
        check_takes(storages, call.text("target"), storage, volid)?;
    }
    Ok(())
}

/// Checks that the `local` volumes can be copied, and logs why each one cannot
/// (`scan_local_volumes` in `QemuMigrate.pm`).
pub fn scan(call: &Call, local: &[Reference], is_live: bool) -> Result<()> {
    let complaints = Vec::from_iter(local.iter().filter_map(|it| complaint(call, it, is_live)));
    complaints.iter().for_each(|complaint| call.log(complaint));
    if !complaints.is_empty() {
        die!("can't migrate VM - check log");
    }
    // A linked clone on LVM-thin does not name its base, and so is copied like any disk.
    for Reference { file, .. } in local {
        let mut folders = file.split([':', '/']).skip(1).take(file.matches('/').count());
        if let Some(base) = folders.find(|name| name.starts_with("base-")) {
            let place = "/usr/share/perl5/PVE/QemuMigrate.pm line 586.";
            die!("can't migrate '{file}' as it's a clone of '{base}' at {place}");
        }
    }
    Ok(())
}

/// The log line of a local volume that cannot be copied.
fn complaint(call: &Call, reference: &Reference, is_live: bool) -> Option<String> {
    let lacks_consent = is_live && reference.needs_mirror() && !call.flag("with-local-disks");
    let cause = match reference.volid() {
        None if reference.file == "cdrom" => return Some("can't migrate local cdrom drive".into()),
        None => "local file/device".to_owned(),
        // This takes the place of any other cause.
        Some(_) if lacks_consent => {
            "can't live migrate attached local disks without with-local-disks option".to_owned()
        }
        Some(volid) => check_volume(call, reference, volid, is_live).err()?.message,
    };
    Some(format!("can't migrate local disk '{}': {cause}", reference.file))
}

fn check_volume(call: &Call, reference: &Reference, volid: &str, is_live: bool) -> Result<()> {
    let storages = &call.state().storages;
    if reference.is_cloud_init {
        return Ok(());
    }
    if reference.is_cdrom {
        die!("local cdrom image");
    }
    if let Volume::Disk { owner, .. } = storages.get(call.node(), volid)?
        && owner != call.vmid()
    {
        die!("owned by other VM (owner = VM {owner})");
    }
    let storage = storages.definition(storage_of(volid))?;
    if !reference.snapshots.is_empty() {
        if is_live {
            die!("online storage migration not possible if non-replicated snapshot exists");
        }
        if storage.kind != StorageKind::Zfs && format_of(volid) != "qcow2" {
            die!("non-migratable snapshot exists");
        }
    }
    let clones = format!("{volid}/");
    if storages.list(call.node(), &storage.name).any(|(other, _)| other.starts_with(&clones)) {
        die!("referenced by linked clone(s)");
    }
    Ok(())
}
