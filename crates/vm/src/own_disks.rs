//! Which of a VM's disks are proven to be its own.
//!
//! Proxmox reuses a volume's name, and renames a disk that is moved or restored, so a name alone
//! proves nothing. A disk's marks go with it, but are dropped when it is detached. So the claim
//! records both, and follows each disk from one look at the VM to the next.

use capve_proxmox::{ByteSize, Drive, VmConfig, VolumeId};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    Claim, ROOT_DISK, Stage,
    disk::{ROOT_NAME, is_copy, marked_name, serial_name},
    identity::is_derived,
};

/// A disk that is the VM's own, as it was last seen. Claims store this type.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnDisk {
    /// The disk's name in the spec. A copy, or a disk of an adopted VM, has its first key for a
    /// name.
    pub name: String,
    pub key: String,
    /// The disk's volume, or `None` once the VM no longer lists it, as the name may then be given
    /// to another.
    pub volume: Option<VolumeId>,
    pub size: ByteSize,
    pub serial: Option<String>,
    pub wwn: Option<String>,
    /// The volumes that moves to other storages have left behind, each with its size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<(VolumeId, ByteSize)>,
}

impl OwnDisk {
    /// The record of the disk in `drive`.
    pub fn new(name: &str, drive: &Drive) -> Self {
        Self {
            name: name.to_owned(),
            key: drive.key.clone(),
            volume: drive.volume.clone(),
            size: drive.size.unwrap_or_default(),
            serial: drive.serial.clone(),
            wwn: drive.wwn.clone(),
            sources: Vec::new(),
        }
    }

    /// Whether `drive` has this disk, once the record has been brought up to date.
    pub fn is_in(&self, drive: &Drive) -> bool {
        self.key == drive.key && self.volume == drive.volume
    }

    /// Whether `drive` is this disk in its old slot, as it was or moved or restored.
    fn is_in_place(&self, drive: &Drive, config: &VmConfig) -> bool {
        if (&self.key, &self.serial, &self.wwn) != (&drive.key, &drive.serial, &drive.wwn) {
            return false;
        }
        let (Some(before), Some(now), Some(size)) = (&self.volume, &drive.volume, drive.size)
        else {
            // A disk that was lost is made again with its serial number.
            return self.serial.is_some();
        };
        let was_swapped = before.storage == now.storage && is_unused(config, before);
        if before == now { size >= self.size } else { size.is_about(self.size) && !was_swapped }
    }

    /// Whether `drive` is this disk, detached and attached again without its marks.
    fn is_reattached(&self, drive: &Drive) -> bool {
        self.volume == drive.volume
            && drive.size.is_some_and(|size| size.is_about(self.size))
            && drive.wwn.is_none()
            && (drive.serial.is_none()
                || drive.serial == self.serial
                || serial_name(drive) == Some(&self.name))
    }

    /// The record as it is to be, if the disk is now in `drive`.
    fn updated(&self, drive: Option<&Drive>, config: &VmConfig) -> Self {
        let mut sources = self.sources.clone();
        let mut disk = self.clone();
        match drive {
            Some(drive) => {
                sources.extend(self.volume.clone().map(|volume| (volume, self.size)));
                disk = Self::new(&self.name, drive);
            }
            None => drop(disk.volume.take_if(|volume| !is_unused(config, volume))),
        }
        sources.retain(|(volume, _)| is_unused(config, volume));
        Self { sources, ..disk }
    }
}

fn is_unused(config: &VmConfig, volume: &VolumeId) -> bool {
    config.drives().any(|drive| drive.is_unused() && drive.volume.as_ref() == Some(volume))
}

impl Claim {
    /// The records of its own disks, brought up to date with `config`.
    pub fn own_disks(&self, config: &VmConfig) -> Vec<OwnDisk> {
        let mut drives = Vec::from_iter(config.drives().filter(Drive::is_disk));
        let mut disks = Vec::new();
        for disk in self.disks.iter().flatten() {
            let is_marked = |drive: &Drive| marked_name(drive, self.uuid) == Some(&disk.name);
            // A copy of the VM has the same marks, and its disk may have been given to this one.
            let is_unchanged = |drive: &Drive| disk.is_in(drive) && disk.is_in_place(drive, config);
            let mut found = drives.iter().position(is_unchanged);
            if found.is_none() {
                found = drives.iter().position(is_marked);
            }
            if found.is_none() {
                found = drives.iter().position(|drive| disk.is_in_place(drive, config));
            }
            if found.is_none() {
                found = drives.iter().position(|drive| disk.is_reattached(drive));
            }
            disks.push(disk.updated(found.map(|index| drives.remove(index)).as_ref(), config));
        }
        // Marked disks come first, so that no other gets the name of one.
        drives.sort_by_key(|drive| marked_name(drive, self.uuid).is_none());
        for drive in &drives {
            if let Some(name) = self.name_of_new_disk(drive)
                && disks.iter().all(|disk| disk.name != name)
            {
                disks.push(OwnDisk::new(name, drive));
            }
        }
        disks
    }

    /// The name of a disk that has no record yet, if it is the VM's own.
    fn name_of_new_disk<'a>(&self, drive: &'a Drive) -> Option<&'a str> {
        if let Some(name) = marked_name(drive, self.uuid) {
            return Some(name);
        }
        // With no records at all, the VM is from the first release or was found. Unless it was made
        // with marks, its root disk is then the one in the root disk's slot.
        let is_first_look = self.disks.is_none();
        let has_unmarked_root = is_first_look && !is_derived(self.uuid);
        // A virtio disk can have no mark but its serial number.
        let can_be_ours = drive.wwn.is_none();
        let is_new_vm = is_first_look || self.stage == Stage::Claimed;
        let copy = (is_new_vm && can_be_ours && is_copy(drive)).then_some(&*drive.key);
        let Some(managed) = &self.managed else {
            return if has_unmarked_root && drive.key == ROOT_DISK {
                Some(ROOT_NAME)
            } else {
                copy
            };
        };
        match managed.disks.get(&drive.key) {
            Some(_) if self.adopted => Some(&drive.key),
            Some(None) if copy.is_none() => has_unmarked_root.then_some(ROOT_NAME),
            Some(serial) if *serial == drive.serial && can_be_ours => serial_name(drive),
            _ => copy,
        }
    }

    /// The key that the root disk has now.
    pub fn root_disk_in(&self, config: &VmConfig) -> Option<String> {
        let root = self.own_disks(config).into_iter().find(|disk| disk.name == ROOT_NAME)?;
        config.drive(&root.key).filter(|drive| root.is_in(drive)).map(|drive| drive.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{claim::tests::FORMAT_1, disk::marked_root, uuid_for};

    const ROOT: &str = "lvm:vm-120-disk-0,size=50G";

    /// The keys of the own disks, after a look at each of `configs` in turn.
    fn own_keys(configs: &[&[(&str, &str)]]) -> Vec<String> {
        let (mut claim, mut keys) = (FORMAT_1.parse::<Claim>().unwrap(), Vec::new());
        for config in configs {
            let config = VmConfig::from_iter(config.iter().copied());
            let disks = claim.own_disks(&config);
            let own = config.drives().filter(|drive| disks.iter().any(|disk| disk.is_in(drive)));
            keys = own.map(|drive| drive.key).collect();
            claim.disks = Some(disks);
        }
        keys
    }

    #[test]
    fn an_unmarked_root_disk_is_followed_and_no_other_is_taken_for_it() {
        let (old, detached) = (&[("scsi0", ROOT)][..], ("unused0", "lvm:vm-120-disk-0"));
        for (config, own) in [
            (&[("scsi0", "ceph:vm-120-disk-0,size=50G"), detached][..], &["scsi0"][..]),
            (&[("scsi0", "lvm:vm-120-disk-0,size=60G")], &["scsi0"]),
            (&[("virtio0", ROOT)], &["virtio0"]),
            (&[("scsi0", "lvm:vm-120-disk-1,size=50G"), detached], &[]),
            (&[("scsi0", "ceph:vm-120-disk-0,size=50G,wwn=0x3000000000000001")], &[]),
            (&[("scsi0", "ceph:vm-120-disk-0,size=7G")], &[]),
            (&[("scsi0", "ceph:vm-120-disk-0,size=50G"), ("scsi5", ROOT)], &["scsi0"]),
        ] {
            assert_eq!(own_keys(&[old, config]), own, "{config:?}");
        }
        assert_eq!(own_keys(&[old, &[], old]), [""; 0], "the name was free in between");
    }

    #[test]
    fn an_unmarked_disk_is_not_the_root_disk_of_a_found_vm_that_was_made_with_marks() {
        let claim = Claim { uuid: uuid_for("a1", "uid"), ..FORMAT_1.parse().unwrap() };
        assert_eq!(claim.own_disks(&VmConfig::from_iter([("scsi0", ROOT)])), []);
    }

    #[test]
    fn a_copys_disk_does_not_take_the_place_of_one_that_is_still_there() {
        let uuid = FORMAT_1.parse::<Claim>().unwrap().uuid;
        let marks = marked_root(Default::default(), "scsi0", uuid).unwrap();
        let [own, copy] = [0, 1].map(|disk| format!("lvm:vm-120-disk-{disk},size=9G,{marks}"));
        let both = [("sata0", &*copy), ("scsi0", &own)];
        assert_eq!(own_keys(&[&both[1..], &both]), ["scsi0"]);
    }

    #[test]
    fn a_marked_root_disk_is_known_wherever_it_is() {
        let uuid = FORMAT_1.parse::<Claim>().unwrap().uuid;
        for key in ["sata3", "virtio2"] {
            let marks = marked_root(Default::default(), key, uuid).unwrap();
            let drive = format!("zfs:vm-120-disk-4,size=9G,{marks}");
            assert_eq!(own_keys(&[&[("scsi0", ROOT), (key, &drive)]]), [key]);
        }
    }
}
