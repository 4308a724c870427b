//! What a VM is made from, and the config that it is created with.

use capve_proxmox::{
    ByteSize, InvalidValue, Params, PropertyString, StorageId, VmConfig, VolumeId, is_drive,
};
use capve_scheduler::{Request, Storages};

use crate::{Claim, DataDisk, DiskSize, Inherited, Nic, SEED_DRIVE, SeedForm, Source, disk};

#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub request: Request,
    pub source: Source,
    /// Whose base templates it may use.
    pub installation: String,
    /// Such as `scsi0`.
    pub root_key: String,
    pub disk_size: DiskSize,
    pub disk_options: PropertyString,
    pub data_disks: Vec<DataDisk>,
    pub tpm: bool,
    /// Every config key but those for identity, drives and NICs.
    pub settings: Params,
    /// From `net0` on.
    pub nics: Vec<Nic>,
    /// They join those in `settings`, where Proxmox allows that.
    pub own_tags: Vec<String>,
    pub description: String,
    pub pool: Option<String>,
    /// The administrator's HA group or rule that it will join, and so must start on a node of.
    pub ha_group: Option<String>,
    /// Changes with whatever else goes into the seed, so that an outdated one is uploaded again.
    pub seed_digest: u64,
}

impl Blueprint {
    pub fn seed_form(&self) -> Option<SeedForm> {
        let wishes = &self.request.storages;
        (!wishes.is_seedless).then_some(if wishes.snippets {
            SeedForm::Snippets
        } else {
            SeedForm::Iso
        })
    }

    /// A new VM's whole config, so that it has its identity from the moment that it has any.
    pub(crate) fn config(
        &self,
        claim: &Claim,
        storages: &Storages,
        source: Option<&VolumeId>,
        inherited: &Inherited,
    ) -> Result<Params, InvalidValue> {
        let (DiskSize::Absolute(size) | DiskSize::Extra(size)) = self.disk_size;
        let file = disk::blank(&storages.disk, if source.is_some() { ByteSize(0) } else { size });
        let root_disk = PropertyString::new().with("file", file)?.with("import-from", source)?;
        let mut config = self.hardware(claim, storages, root_disk, &inherited.firmware)?;
        for (key, volume) in &inherited.disks {
            let named = self.data_disks.iter().find(|disk| disk.key == *key);
            if *key == self.root_key || *key == SEED_DRIVE || named.is_some_and(|disk| disk.keep) {
                return Err(InvalidValue::new(
                    key,
                    "free for the source's disk; give ours another slot",
                ));
            }
            let storage = named.and_then(|disk| disk.storage.as_ref()).unwrap_or(&storages.disk);
            config = config.with(key.clone(), disk::copy_of(volume, key, storage, claim.uuid)?);
        }
        Ok((self.with_seed(config, claim, storages)?.with("pool", self.pool.as_ref()))
            .with("description", claim.owner_line().after(&self.description)))
    }

    /// What a clone with the `present` config and the disk `root` is yet to get, but for its description.
    pub(crate) fn fittings(
        &self,
        claim: &Claim,
        storages: &Storages,
        present: &VmConfig,
        root: &VolumeId,
    ) -> Result<Params, InvalidValue> {
        let root_disk = PropertyString::new().with("file", root)?;
        let all =
            self.hardware(claim, storages, root_disk, &Inherited::firmware_of(present).firmware)?;
        let all = self.with_seed(all, claim, storages)?;
        // An earlier try may have made some disks.
        let made = present.iter().filter(|(key, _)| *key != self.root_key && is_drive(key));
        Ok(made.fold(all, |due, (key, _)| due.without(key)))
    }

    fn with_seed(
        &self,
        config: Params,
        claim: &Claim,
        storages: &Storages,
    ) -> Result<Params, InvalidValue> {
        let is_reserved = |key: &str| self.data_disks.iter().any(|disk| disk.key == key);
        claim.attach_seed(config, &storages.disk, is_reserved)
    }

    fn hardware(
        &self,
        claim: &Claim,
        storages: &Storages,
        root_disk: PropertyString,
        firmware: &Params,
    ) -> Result<Params, InvalidValue> {
        let mut config = firmware.clone().and(&self.settings);
        for nic in &self.nics {
            config = config
                .with(nic.key(), nic.settings.clone().with("macaddr", nic.mac_in(claim.uuid))?);
        }
        for disk in self.data_disks.iter().filter(|disk| !disk.keep) {
            config = config.with(disk.key.clone(), disk.new_drive(&storages.disk, claim.uuid)?);
        }
        let tags = Vec::from_iter(
            self.own_tags.iter().map(String::as_str).chain(self.settings.get("tags")),
        );
        let has_uefi = config.get("bios") == Some("ovmf");
        // Ejecting a drive that is not in the order would add it, as a change pending a restart.
        let has_cdrom = claim.seed_form().is_some_and(|form| form != SeedForm::Disk);
        let seed = if has_cdrom { format!(";{SEED_DRIVE}") } else { String::new() };
        Ok(config
            .and(&state_disks(&storages.disk, has_uefi, self.tpm))
            .with("tags", (!tags.is_empty()).then(|| tags.join(";")))
            .with("name", &claim.owner.name)
            .with("smbios1", PropertyString::new().with("uuid", claim.uuid.to_string())?)
            .with(
                self.root_key.clone(),
                disk::marked_root(root_disk.and(&self.disk_options), &self.root_key, claim.uuid)?,
            )
            .with("boot", format!("order={}{seed}", self.root_key)))
    }
}

/// Those for UEFI's variables and the TPM. Proxmox ignores their size.
pub(crate) fn state_disks(storage: &StorageId, uefi: bool, tpm: bool) -> Params {
    let disk = |options| format!("{storage}:1,{options}");
    Params::new()
        .with("efidisk0", uefi.then(|| disk("efitype=4m,pre-enrolled-keys=0")))
        .with("tpmstate0", tpm.then(|| disk("version=v2.0")))
}
