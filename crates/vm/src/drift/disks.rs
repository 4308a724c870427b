//! Disks are added, grown and tuned. Whatever could lose data is left to a person.

use std::collections::BTreeSet;

use capve_proxmox::{Drive, InvalidValue, PropertyString, StorageId};

use super::{Comparison, Fix, values::normal};
use crate::{Disk, disk::has_secure_boot};

impl Comparison<'_> {
    pub(super) fn disks(&mut self) {
        let spec = self.spec;
        let config = &self.vm.config;
        for disk in spec.disks() {
            let fix = match config.drive(&disk.key) {
                Some(drive) => self.present_disk(disk, &drive),
                None => Some(self.missing_disk(disk)),
            };
            fix.into_iter().for_each(|fix| self.differs(&disk.key, fix));
        }
        let mut dropped =
            &BTreeSet::from_iter(self.managed.disks.keys().cloned()) | &self.managed.kept;
        dropped.extend(self.managed.keys.get("tpmstate0").cloned());
        for key in dropped.into_iter().filter(|key| config.get(key).is_some()) {
            if !(spec.disks().any(|disk| disk.key == key)
                || (key == "tpmstate0" && spec.tpm == Some(true)))
            {
                let why = "it is no longer in the spec, and stays until you detach it in Proxmox";
                self.differs(&key, Fix::ByHand(why.to_owned()));
            }
        }
        let Some(storage) = self.default_storage() else { return };
        let efi_disk = config.get("efidisk0").map(|disk| PropertyString::parse(disk, "file"));
        if let Some((wanted, disk)) = spec.secure_boot.zip(efi_disk)
            && wanted != has_secure_boot(&disk)
        {
            let why =
                "it was made for another `secureBoot`; remove it in Proxmox to have it made anew";
            self.differs("efidisk0", Fix::ByHand(why.to_owned()));
        }
        for (key, value) in spec.state_disks(&storage).iter() {
            if config.get(key).is_none() {
                self.set(key, value);
            }
        }
    }

    fn default_storage(&self) -> Option<StorageId> {
        let claimed = || Some(self.claim.storages.as_ref()?.disk.clone());
        let root = self.spec.disks().find(|disk| disk.is_root());
        let drive =
            root.and_then(|root| self.vm.config.drive(&root.key)).or(self.vm.config.boot_disk());
        drive.and_then(|drive| Some(drive.volume?.storage)).or_else(claimed)
    }

    fn missing_disk(&self, disk: &Disk) -> Fix {
        if disk.is_root() {
            return Fix::ByHand(match self.claim.root_disk_in(&self.vm.config) {
                Some(key) => {
                    format!("the root disk is at {key}; give that bus and slot, or move it")
                }
                None => "it is missing; attach it, or give its bus and slot".to_owned(),
            });
        }
        let may_be_it = |drive: &Drive| drive.is_unused() || drive.serial == Some(disk.serial());
        match (
            self.vm.config.drives().find(may_be_it),
            disk.storage.clone().or_else(|| self.default_storage()),
        ) {
            (Some(Drive { key, .. }), _) => {
                Fix::ByHand(format!("it is missing, and may be {key}; put that back, or remove it and its entry"))
            }
            _ if self.managed.kept.contains(&disk.key) => {
                Fix::ByHand("it was detached; attach it again, or remove its entry, which you can then add again for a new disk".to_owned())
            }
            _ if disk.keep => Fix::AttachKept(disk.clone().into()),
            (_, None) => Fix::ByHand("it needs a storage; name one".to_owned()),
            (_, Some(storage)) => (disk.new_drive(&storage, self.claim.uuid)).map_or_else(
                |invalid| Fix::ByHand(invalid.to_string()),
                |drive| Fix::Set(drive.to_string()),
            ),
        }
    }

    fn present_disk(&self, disk: &Disk, drive: &Drive) -> Option<Fix> {
        let by_hand = |why: String| Some(Fix::ByHand(why));
        let (Some(volume), false) = (&drive.volume, drive.is_cdrom) else {
            return by_hand("it is no disk on a storage; choose another slot".to_owned());
        };
        if !self.spec.is_meant(disk, drive, self.claim) {
            return by_hand("another disk is there; choose a free slot".to_owned());
        }
        if disk.keep && volume.owner() == Some(self.vm.vmid) {
            return by_hand("it is named for the VM, whose deletion waits while it is to be kept; reassign it to another VM in Proxmox, or remove `keep`".to_owned());
        }
        let sizes = disk.size.stated().zip(drive.size);
        if let Some((wanted, _)) = sizes.filter(|(wanted, size)| size < wanted) {
            // The pending value would keep the old size.
            return match self.vm.pending.contains(&disk.key) {
                true => {
                    by_hand("it grows once a restart has applied its pending change".to_owned())
                }
                false => Some(Fix::Grow(wanted)),
            };
        }
        let present = PropertyString::parse(self.vm.config.get(&disk.key)?, "file");
        let mut due = match self.options_to_set(disk, &present) {
            Ok(due) => due,
            Err(invalid) => return by_hand(invalid.to_string()),
        };
        // The guest finds it by its serial number.
        if disk.has_lost_its_marks(drive, self.claim) {
            due = due.and(&disk.marks(self.claim.uuid).unwrap_or_default());
        }
        if due != PropertyString::new() {
            let others = due.iter().fold(present, |all, (option, _)| all.without(option));
            return Some(Fix::Set(others.and(&due).to_string()));
        }
        let has_format = |format: &str| match volume.name.rsplit_once('.') {
            Some((_, present @ ("qcow2" | "vmdk"))) => present == format,
            _ => format == "raw",
        };
        if let Some(wanted) = disk.format.filter(|wanted| !has_format(wanted)) {
            return by_hand(format!(
                "it is not {wanted}; move it in Proxmox to convert it, or remove `format`"
            ));
        }
        match (sizes, &disk.storage) {
            (Some((wanted, size)), _) if size > wanted && !size.is_about(wanted) => {
                by_hand(format!("it has {size}, and a disk is never shrunk; give that size"))
            }
            (_, Some(wanted)) if *wanted != volume.storage => {
                by_hand(format!("it is on {}; move it in Proxmox, or name that", volume.storage))
            }
            _ => None,
        }
    }

    /// The options in which the `present` drive differs from `disk`, each with the value that is wanted.
    fn options_to_set(
        &self,
        disk: &Disk,
        present: &PropertyString,
    ) -> Result<PropertyString, InvalidValue> {
        let mut due = PropertyString::new();
        for option in &disk.options {
            let wanted = match &option.stated {
                Some(stated) => stated,
                None if self.spec.is_adopted => continue,
                None => option.default.unwrap_or(option.proxmox_default),
            };
            // To Proxmox, writing a default out is a change, and one that may need a restart.
            if normal(present.get(option.name).unwrap_or(option.proxmox_default)) != normal(wanted)
            {
                due = due.with(option.name, wanted)?;
            }
        }
        Ok(due)
    }
}
