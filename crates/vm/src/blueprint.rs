//! What a VM is made from, and the config that it is created with.

use capve_proxmox::{
    ByteSize, InvalidValue, Params, PropertyString, StorageId, VmConfig, VolumeId, is_drive,
};
use capve_scheduler::{Request, Storages};

use crate::{
    Claim, DataDisk, DiskSize, Inherited, Nic, SEED_DRIVE, SeedForm, Source, disk,
    inherited::InheritedDisk, seed::is_seed_disk,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub request: Request,
    pub source: Source,
    /// Whose base templates it may use.
    pub installation: String,
    /// Such as `scsi0`.
    pub root_key: String,
    /// Whether the root disk stays where its template has it, as the spec names no bus or slot.
    pub inherits_root_key: bool,
    /// `None` is that of the source, or else the storage's default.
    pub disk_format: Option<&'static str>,
    pub disk_size: DiskSize,
    pub disk_options: PropertyString,
    pub data_disks: Vec<DataDisk>,
    /// Each of these is the template's if it is `None`.
    pub tpm: Option<bool>,
    pub secure_boot: Option<bool>,
    /// Every config key but those for identity, drives and NICs.
    pub settings: Params,
    /// The keys that the spec leaves to the template. What `settings` has for one is only a default.
    pub inherited_keys: Vec<&'static str>,
    /// From `net0` on.
    pub nics: Vec<Nic>,
    /// They join those in `settings`, where Proxmox allows that.
    pub own_tags: Vec<String>,
    pub description: String,
    pub pool: Option<String>,
    /// The administrator's HA group or rule that it will join, and so must start on a node of.
    pub ha_group: Option<String>,
    /// The administrator's further HA rules that it will join.
    pub ha_rules: Vec<String>,
    /// Changes with whatever else goes into the seed, so that an outdated one is uploaded again.
    pub seed_digest: u64,
}

impl Blueprint {
    pub fn seed_form(&self) -> Option<SeedForm> {
        let storages = &self.request.storages;
        (!storages.is_seedless).then_some(if storages.snippets {
            SeedForm::Snippets
        } else {
            SeedForm::Iso
        })
    }

    /// The format to ask for when `source` is copied to a file.
    pub fn format_for(&self, source: &VolumeId) -> Option<&'static str> {
        self.disk_format.or(growable_format(source))
    }

    /// Its tags, as a config has them.
    pub(crate) fn tags(&self) -> Option<String> {
        let own = self.own_tags.iter().map(String::as_str);
        let tags = Vec::from_iter(own.chain(self.settings.get("tags")));
        (!tags.is_empty()).then(|| tags.join(";"))
    }

    /// This blueprint, with what the spec leaves unset taken from a template.
    pub(crate) fn inheriting(&self, inherited: &Inherited) -> Self {
        let mut all = self.clone();
        for key in &self.inherited_keys {
            all.settings = all.settings.with(*key, inherited.settings.get(key));
        }
        if let Some(key) = inherited.root_key.as_ref().filter(|_| self.inherits_root_key)
            && !self.uses_slot(key)
        {
            all.root_key = key.clone();
        }
        if let Some(first) = all.nics.first_mut() {
            first.settings = first.settings_with(inherited.nic_model.clone());
        }
        let controller = all.settings.get("scsihw");
        all.disk_options = disk::options_at(&all.root_key, controller, &self.disk_options);
        for data in &mut all.data_disks {
            data.options = disk::options_at(&data.key, controller, &data.options);
        }
        all
    }

    /// Whether the drive `key` is for something else than the root disk.
    fn uses_slot(&self, key: &str) -> bool {
        [SEED_DRIVE, crate::ISO_DRIVE].contains(&key)
            || self.data_disks.iter().any(|disk| disk.key == key)
    }

    /// The disks that the VM takes from its source besides the root disk, each with the key that it
    /// gets. A template's disk makes way for one of the spec's.
    pub(crate) fn further_disks<'a>(
        &self,
        inherited: &'a Inherited,
    ) -> Result<Vec<(String, &'a InheritedDisk)>, InvalidValue> {
        let is_copy = matches!(&self.source, Source::Template(source) if source.is_ordinary);
        let is_taken = |key: &str| match self.data_disks.iter().find(|disk| disk.key == key) {
            // The spec of a copy describes the original's disks.
            Some(named) if is_copy => named.keep,
            _ => key == self.root_key || key == SEED_DRIVE || (!is_copy && self.uses_slot(key)),
        };
        let wanted = inherited.disks.iter().filter(|disk| self.takes(disk));
        let (displaced, staying): (Vec<_>, Vec<_>) = wanted.partition(|disk| is_taken(&disk.key));
        let mut placed = Vec::from_iter(staying.into_iter().map(|disk| (disk.key.clone(), disk)));
        for disk in displaced {
            // A clone has it in both slots for a moment.
            if placed.iter().any(|(_, other)| other.volume == disk.volume) {
                continue;
            }
            let is_free = |key: &String| {
                !is_taken(key)
                    && inherited.root_key.as_ref() != Some(key)
                    && placed.iter().all(|(other, _)| other != key)
            };
            let free = disk::slots_beside(&disk.key).find(is_free).filter(|_| !is_copy);
            let expected = "free for the source's disk; give ours another slot";
            placed.push((free.ok_or_else(|| InvalidValue::new(&disk.key, expected))?, disk));
        }
        Ok(placed)
    }

    fn takes(&self, disk: &InheritedDisk) -> bool {
        match disk.key.as_str() {
            "efidisk0" => {
                let has_keys = disk::has_secure_boot(&disk.options);
                self.has_uefi() && self.secure_boot.is_none_or(|wanted| wanted == has_keys)
            }
            "tpmstate0" => {
                self.tpm.is_none_or(|wanted| wanted && disk.options.get("version") == Some("v2.0"))
            }
            _ => true,
        }
    }

    fn has_uefi(&self) -> bool {
        self.settings.get("bios") == Some("ovmf")
    }

    /// A new VM's whole config, so that it has its identity from the moment that it has any. Its tags
    /// come later: where they are restricted, Proxmox 9.2 fails a create with any, after the copy.
    pub(crate) fn config(
        &self,
        claim: &Claim,
        storages: &Storages,
        source: Option<&VolumeId>,
        format: Option<&str>,
        inherited: &Inherited,
    ) -> Result<Params, InvalidValue> {
        let (DiskSize::Absolute(size) | DiskSize::Extra(size)) = self.disk_size;
        let file = disk::blank(&storages.disk, if source.is_some() { ByteSize(0) } else { size });
        let root_disk = PropertyString::new().with("file", file)?.with("import-from", source)?;
        let mut config = self.hardware(claim, storages, root_disk.with("format", format)?)?;
        for (key, disk) in self.further_disks(inherited)? {
            let named = self.data_disks.iter().find(|named| named.key == key);
            let storage = named.and_then(|named| named.storage.as_ref()).unwrap_or(&storages.disk);
            let copy = (PropertyString::new().with("file", disk::blank(storage, ByteSize(0)))?)
                .with("import-from", &disk.volume)?
                .with(
                    "format",
                    named.and_then(|named| named.format).or(growable_format(&disk.volume)),
                )?;
            config = config.with(key.clone(), disk.drive(copy, &key, claim.uuid)?);
        }
        let is_reserved = |key: &str| self.data_disks.iter().any(|disk| disk.key == key);
        Ok((claim.attach_seed(config, &storages.disk, is_reserved)?.without("tags"))
            .with("pool", self.pool.as_ref())
            .with("description", claim.owner_line().after(&self.description)))
    }

    /// What a clone with the `present` config and the disk `root` is yet to get, but for its description.
    pub(crate) fn clone_config(
        &self,
        claim: &Claim,
        storages: &Storages,
        present: &VmConfig,
        root: &VolumeId,
    ) -> Result<Params, InvalidValue> {
        let all = self.hardware(claim, storages, PropertyString::new().with("file", root)?)?;
        // The template, or an earlier try, may have given it some disks.
        let made = present.iter().filter(|(key, _)| *key != self.root_key && is_drive(key));
        let made = Vec::from_iter(made.map(|(key, _)| key));
        let is_reserved = |key: &str| {
            let is_seed = present.drive(key).is_some_and(|drive| is_seed_disk(&drive));
            (made.contains(&key) && !is_seed) || self.data_disks.iter().any(|disk| disk.key == key)
        };
        let all = claim.attach_seed(all, &storages.disk, is_reserved)?;
        Ok(made.into_iter().fold(all, |due, key| due.without(key)))
    }

    fn hardware(
        &self,
        claim: &Claim,
        storages: &Storages,
        root_disk: PropertyString,
    ) -> Result<Params, InvalidValue> {
        let mut config = self.settings.clone();
        for nic in &self.nics {
            config = config
                .with(nic.key(), nic.settings.clone().with("macaddr", nic.mac_in(claim.uuid))?);
        }
        for disk in self.data_disks.iter().filter(|disk| !disk.keep) {
            config = config.with(disk.key.clone(), disk.new_drive(&storages.disk, claim.uuid)?);
        }
        let uefi = self.has_uefi().then_some(self.secure_boot == Some(true));
        // Ejecting a drive that is not in the order would add it, as a change pending a restart.
        let has_cdrom = claim.seed_form().is_some_and(|form| form != SeedForm::Disk);
        let seed = if has_cdrom { format!(";{SEED_DRIVE}") } else { String::new() };
        Ok(config
            .and(&state_disks(&storages.disk, uefi, self.tpm == Some(true)))
            .with("tags", self.tags())
            .with("name", &claim.owner.name)
            .with("smbios1", PropertyString::new().with("uuid", claim.uuid.to_string())?)
            .with(
                self.root_key.clone(),
                disk::marked_root(root_disk.and(&self.disk_options), &self.root_key, claim.uuid)?,
            )
            .with("boot", format!("order={}{seed}", self.root_key)))
    }
}

/// The format for a copy of `source`, if its own will not do. Proxmox cannot grow a vmdk.
fn growable_format(source: &VolumeId) -> Option<&'static str> {
    source.name.ends_with(".vmdk").then_some("qcow2")
}

/// Those for UEFI's variables, with Secure Boot or without, and for the TPM. Proxmox ignores their size.
pub(crate) fn state_disks(storage: &StorageId, uefi: Option<bool>, tpm: bool) -> Params {
    let efi = |keys| format!("{storage}:1,efitype=4m,pre-enrolled-keys={}", u8::from(keys));
    Params::new()
        .with("efidisk0", uefi.map(efi))
        .with("tpmstate0", tpm.then(|| format!("{storage}:1,version=v2.0")))
}
