//! A VM's seed: the files that it consists of, and how they are attached.

use capve_proxmox::{
    Drive, InvalidValue, NodeName, Params, PropertyString, StorageId, VmConfig, VolumeId,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Claim, Vm};

/// SCSI, because cloud kernels lack the driver for an IDE drive on `q35`. The last slot leaves the
/// others to data disks.
pub const SEED_DRIVE: &str = "scsi30";
/// The keys of `cicustom`, in the order of writing: the one with secrets goes last.
const DOCUMENTS: [&str; 3] = ["meta", "network", "user"];
const PREFIX: &str = "capve-seed-";
/// How the serial number of a seed disk starts. No data disk's name has a dot.
pub(crate) const SEED_SERIAL: &str = "capve.cidata";

/// Where the seed is, or will be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SeedRecord {
    pub storage: StorageId,
    /// Whether the guest can do without it after its first boot. Any other gets a seed disk in its place.
    pub removable: bool,
    #[serde(default, skip_serializing_if = "SeedForm::is_iso")]
    pub form: SeedForm,
    /// The nodes, besides the claimed one, that may have its snippets: the VM has been there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<NodeName>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SeedForm {
    #[default]
    Iso,
    /// Proxmox fills its cloud-init drive from them at every start, and fails if one is missing.
    Snippets,
    /// The one snippet that CAPPX wrote, which is named for the machine.
    Cappx,
    /// A raw file, which is imported as a small disk of the VM's own and then deleted. Unlike a
    /// file, that disk is migrated, cloned, backed up and destroyed with its VM.
    Disk,
}

impl SeedRecord {
    pub fn new(storage: StorageId, form: SeedForm, removable: bool) -> Self {
        Self { storage, removable, form, copies: Vec::new() }
    }
}

pub(crate) fn is_seed_disk(drive: &Drive) -> bool {
    drive.serial.as_deref().is_some_and(|serial| serial.starts_with(SEED_SERIAL))
}

/// The serial number of the seed disk of the VM `uuid`. Proxmox takes 20 characters.
pub(crate) fn seed_serial(uuid: Uuid) -> String {
    format!("{SEED_SERIAL}{:08x}", uuid.as_fields().0)
}

pub(crate) fn has_seed_disk(config: &VmConfig) -> bool {
    config.drives().any(|drive| is_seed_disk(&drive))
}

impl SeedForm {
    /// Whether Proxmox reads it from files on the VM's node at every start.
    pub fn is_snippet(self) -> bool {
        matches!(self, Self::Snippets | Self::Cappx)
    }

    pub(crate) fn is_iso(&self) -> bool {
        *self == Self::Iso
    }
}

/// A file of a seed, on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeedFile {
    pub node: NodeName,
    pub volume: VolumeId,
}

impl Claim {
    pub fn seed_form(&self) -> Option<SeedForm> {
        self.seed.as_ref().map(|seed| seed.form)
    }

    /// What the VM needs. Ours are named by the UUID, so that deleting one can never hit another VM's.
    pub fn seed_volumes(&self) -> Vec<VolumeId> {
        let Some(SeedRecord { storage, form, .. }) = &self.seed else { return Vec::new() };
        let uuid = self.uuid;
        let names = match form {
            SeedForm::Iso => vec![format!("iso/{PREFIX}{uuid}.iso")],
            SeedForm::Disk => vec![format!("import/{PREFIX}{uuid}.raw")],
            SeedForm::Snippets => {
                DOCUMENTS.map(|of| format!("snippets/{PREFIX}{uuid}.{of}")).into()
            }
            SeedForm::Cappx => vec![format!("snippets/{}-user.yml", self.owner.name)],
        };
        names.into_iter().map(|name| VolumeId { storage: storage.clone(), name }).collect()
    }

    /// The name that each snippet has until it is whole.
    pub fn seed_draft(&self) -> Option<VolumeId> {
        let seed = self.seed.as_ref().filter(|seed| seed.form == SeedForm::Snippets)?;
        let name = format!("snippets/{PREFIX}{}.draft", self.uuid);
        Some(VolumeId { storage: seed.storage.clone(), name })
    }

    /// Every file that there may be of the seed.
    pub fn seed_files(&self) -> Vec<SeedFile> {
        let volumes: Vec<_> = self.seed_volumes().into_iter().chain(self.seed_draft()).collect();
        let on = |node: &NodeName| {
            Vec::from_iter(
                volumes.iter().cloned().map(|volume| SeedFile { node: node.clone(), volume }),
            )
        };
        self.seed_nodes().flat_map(on).collect()
    }

    pub fn seed_nodes(&self) -> impl Iterator<Item = &NodeName> {
        [&self.node].into_iter().chain(self.seed.iter().flat_map(|seed| &seed.copies))
    }

    /// The UUID in a file's name, if `volume` is part of a seed.
    pub fn uuid_of_seed(volume: &VolumeId) -> Option<Uuid> {
        let (uuid, ending) = volume.file_name().strip_prefix(PREFIX)?.split_once('.')?;
        let is_known = ["iso", "raw", "draft"].contains(&ending) || DOCUMENTS.contains(&ending);
        uuid.parse().ok().filter(|_| is_known)
    }

    /// Whether a VM with `config` cannot start without this claim's seed.
    pub fn is_seed_attached(&self, config: &VmConfig) -> bool {
        let volumes = self.seed_volumes();
        attached(config).any(|volume| volumes.contains(&volume))
    }

    /// The record of the seed that a VM with `config` has, if that is this claim's.
    pub(crate) fn seed_found_in(&self, config: &VmConfig, removable: bool) -> Option<SeedRecord> {
        let forms = [SeedForm::Iso, SeedForm::Snippets, SeedForm::Cappx];
        let mut guesses = attached(config).flat_map(|volume| {
            forms.map(|form| SeedRecord {
                storage: volume.storage.clone(),
                // CAPPX's guests take a boot without their drive for a new instance.
                removable: removable && form != SeedForm::Cappx,
                form,
                copies: Vec::new(),
            })
        });
        guesses
            .find(|seed| Self { seed: Some(seed.clone()), ..self.clone() }.is_seed_attached(config))
    }

    /// The drive that imports a seed disk to `storage`, in the last virtio slot that `is_free`. That
    /// bus takes a disk while the VM runs, and leaves the names of the guest's SCSI disks as they are.
    pub(crate) fn seed_disk(
        &self,
        storage: &StorageId,
        is_free: impl Fn(&str) -> bool,
    ) -> Result<Params, InvalidValue> {
        let key = (0..16).rev().map(|slot| format!("virtio{slot}")).find(|key| is_free(key));
        let key = key.ok_or(InvalidValue::new(
            "virtio15",
            "free for the cloud-init seed; free a virtio slot",
        ))?;
        let drive = PropertyString::new()
            .with("file", format!("{storage}:0"))?
            .with("import-from", self.seed_volumes().first())?
            .with("serial", seed_serial(self.uuid))?;
        Ok(Params::new().with(key, drive))
    }

    /// `config` with the seed attached. A drive of the VM's own goes to `disk_storage`, and to no
    /// key that `is_reserved`.
    pub(crate) fn attach_seed(
        &self,
        config: Params,
        disk_storage: &StorageId,
        is_reserved: impl Fn(&str) -> bool,
    ) -> Result<Params, InvalidValue> {
        let cdrom = |file| PropertyString::new().with("file", file)?.with("media", "cdrom");
        let volumes = self.seed_volumes();
        if volumes.is_empty() {
            return Ok(config);
        }
        if self.seed_form() == Some(SeedForm::Disk) {
            let is_free = |key: &str| config.get(key).is_none() && !is_reserved(key);
            let drive = self.seed_disk(disk_storage, is_free)?;
            return Ok(config.and(&drive));
        }
        if self.seed_form() != Some(SeedForm::Snippets) {
            return Ok(config.with(SEED_DRIVE, cdrom(volumes.first().map(VolumeId::to_string))?));
        }
        let snippets = (DOCUMENTS.into_iter().zip(volumes))
            .try_fold(PropertyString::new(), |all, (document, volume)| {
                all.with(document, volume)
            })?;
        Ok(config
            .with(SEED_DRIVE, cdrom(Some(format!("{disk_storage}:cloudinit")))?)
            .with("cicustom", snippets)
            // For some values of `ostype`, the default is another format.
            .with("citype", "nocloud"))
    }

    /// The change after which a VM with `config` holds nothing of the seed, and starts without it.
    pub(crate) fn detach_seed(&self, config: &VmConfig) -> Option<Params> {
        let volumes = self.seed_volumes();
        let has_snippets = self.seed_form() == Some(SeedForm::Snippets);
        // Ejecting Proxmox's drive also frees it, with its copy of the snippets.
        let ejects = inserted(config).is_some_and(|volume| match has_snippets {
            true => volume.is_cloud_init(),
            false => volumes.contains(&volume),
        });
        let unnames = has_snippets && self.is_seed_attached(config);
        let change = Params::new()
            .with(SEED_DRIVE, ejects.then_some("none,media=cdrom"))
            .with("delete", unnames.then_some("cicustom"));
        (ejects || unnames).then_some(change)
    }
}

/// The seed that CAPMOX gave `vm`, if that still has it. Its name has only the VMID, so the file is
/// known to be the VM's only while it is attached.
pub fn capmox_seed(vm: &Vm) -> Option<SeedFile> {
    let volume = vm.config.drive("ide0")?.volume?;
    let is_seed = volume.name == format!("iso/user-data-{}.iso", vm.vmid);
    is_seed.then(|| SeedFile { node: vm.node.clone(), volume })
}

fn inserted(config: &VmConfig) -> Option<VolumeId> {
    config.drive(SEED_DRIVE)?.volume
}

fn attached(config: &VmConfig) -> impl Iterator<Item = VolumeId> {
    inserted(config).into_iter().chain(DOCUMENTS.into_iter().filter_map(|of| config.snippet(of)))
}
