//! A VM that is yet to be made, and the config that it is created with.

use capve_proxmox::{ByteSize, InvalidValue, Params, PropertyString, VmConfig, VolumeId, is_drive};
use capve_scheduler::{Request, Storages};

use crate::{
    Claim, HaSpec, Inherited, SEED_DRIVE, SeedForm, Source, VmSpec, disk, inherited::InheritedDisk,
    seed::is_seed_disk,
};

/// A VM's spec, with where it may go and what it is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct NewVm {
    pub spec: VmSpec,
    pub request: Request,
    pub source: Source,
    /// The installation whose base templates it may use.
    pub installation: String,
    /// The tags that CAPVE adds to the spec's, where Proxmox allows that.
    pub own_tags: Vec<String>,
    pub pool: Option<String>,
    /// The HA entries that it will get. It must start on a node that they allow.
    pub ha: Option<HaSpec>,
    /// A digest of all else that goes into the seed, so that an outdated one is uploaded again.
    pub seed_digest: u64,
}

impl NewVm {
    pub fn seed_form(&self) -> Option<SeedForm> {
        let storages = &self.request.storages;
        if storages.is_seedless {
            None
        } else if storages.snippets {
            Some(SeedForm::Snippets)
        } else {
            Some(SeedForm::Iso)
        }
    }

    /// The format to ask for when `source` is copied to a file.
    pub fn format_for(&self, source: &VolumeId) -> Option<&'static str> {
        self.spec.root_disk.format.or(growable_format(source))
    }

    /// The value of its config's `tags`.
    pub(crate) fn tags(&self) -> Option<String> {
        let tags = [&self.own_tags[..], &self.spec.tags].concat();
        (!tags.is_empty()).then(|| tags.join(";"))
    }

    /// The value of its config's `description`.
    pub(crate) fn description(&self, claim: &Claim) -> String {
        claim.owner_line().after(self.spec.description.as_deref().unwrap_or_default())
    }

    /// This VM, with what the spec leaves unset taken from a template.
    pub(crate) fn inheriting(&self, inherited: &Inherited) -> Self {
        let mut spec = self.spec.clone();
        for key in &self.spec.inherited_keys {
            spec.settings = spec.settings.with(*key, inherited.settings.get(key));
        }
        if let Some(key) = &inherited.root_key
            && spec.inherits_root_key
            && !self.uses_slot(key)
        {
            spec.root_disk.key = key.clone();
        }
        if let Some(first) = spec.nics.first_mut() {
            first.settings = first.settings_with(inherited.nic_model.clone());
        }
        let controller = spec.settings.get("scsihw").map(String::from);
        spec.drop_unsupported_disk_options(controller.as_deref());
        Self { spec, ..self.clone() }
    }

    /// Whether the drive `key` is for something else than the root disk.
    fn uses_slot(&self, key: &str) -> bool {
        [SEED_DRIVE, crate::ISO_DRIVE].contains(&key)
            || self.spec.data_disks.iter().any(|disk| disk.key == key)
    }

    /// The disks that the VM takes from its source besides the root disk, each with the key that it
    /// gets. A template's disk makes way for one of the spec's.
    pub(crate) fn further_disks<'a>(
        &self,
        inherited: &'a Inherited,
    ) -> Result<Vec<(String, &'a InheritedDisk)>, InvalidValue> {
        let is_copy = matches!(&self.source, Source::Template(source) if source.is_ordinary);
        let is_taken = |key: &str| match self.spec.data_disks.iter().find(|disk| disk.key == key) {
            // The spec of a copy describes the original's disks.
            Some(named) if is_copy => named.keep,
            _ => {
                key == self.spec.root_disk.key
                    || key == SEED_DRIVE
                    || (!is_copy && self.uses_slot(key))
            }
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
                self.spec.has_uefi()
                    && self.spec.secure_boot.is_none_or(|wanted| wanted == has_keys)
            }
            "tpmstate0" => self
                .spec
                .tpm
                .is_none_or(|wanted| wanted && disk.options.get("version") == Some("v2.0")),
            _ => true,
        }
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
        let size = self.spec.root_disk.size.bytes();
        let file = disk::blank(&storages.disk, if source.is_some() { ByteSize(0) } else { size });
        let root_disk = PropertyString::new().with("file", file)?.with("import-from", source)?;
        let mut config = self.hardware(claim, storages, root_disk.with("format", format)?)?;
        for (key, disk) in self.further_disks(inherited)? {
            let named = self.spec.data_disks.iter().find(|named| named.key == key);
            let storage = named.and_then(|named| named.storage.as_ref()).unwrap_or(&storages.disk);
            let copy = (PropertyString::new().with("file", disk::blank(storage, ByteSize(0)))?)
                .with("import-from", &disk.volume)?
                .with(
                    "format",
                    named.and_then(|named| named.format).or(growable_format(&disk.volume)),
                )?;
            config = config.with(key.clone(), disk.drive(copy, &key, claim.uuid)?);
        }
        let is_reserved = |key: &str| self.spec.data_disks.iter().any(|disk| disk.key == key);
        Ok((claim.attach_seed(config, &storages.disk, is_reserved)?.without("tags"))
            .with("pool", self.pool.as_ref())
            .with("description", self.description(claim)))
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
        let made =
            present.iter().filter(|(key, _)| *key != self.spec.root_disk.key && is_drive(key));
        let made = Vec::from_iter(made.map(|(key, _)| key));
        let is_reserved = |key: &str| {
            let is_seed = present.drive(key).is_some_and(|drive| is_seed_disk(&drive));
            (made.contains(&key) && !is_seed)
                || self.spec.data_disks.iter().any(|disk| disk.key == key)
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
        let spec = &self.spec;
        let mut config = spec.settings.clone();
        for nic in &spec.nics {
            config = config.with(nic.key(), nic.value(&nic.mac_in(claim.uuid).to_string()));
        }
        for disk in spec.data_disks.iter().filter(|disk| !disk.keep) {
            config = config.with(disk.key.clone(), disk.new_drive(&storages.disk, claim.uuid)?);
        }
        let root_key = &spec.root_disk.key;
        let root =
            disk::marked_root(spec.root_disk.with_options(root_disk)?, root_key, claim.uuid)?;
        // Ejecting a drive that is not in the order would add it, as a change pending a restart.
        let has_cdrom = claim.seed_form().is_some_and(|form| form != SeedForm::Disk);
        let seed = if has_cdrom { format!(";{SEED_DRIVE}") } else { String::new() };
        Ok(config
            .and(&spec.state_disks(&storages.disk))
            .with("tags", self.tags())
            .with("name", &claim.owner.name)
            .with("smbios1", PropertyString::new().with("uuid", claim.uuid.to_string())?)
            .with(root_key.clone(), root)
            .with("boot", format!("order={root_key}{seed}")))
    }
}

/// The format for a copy of `source`, if its own will not do. Proxmox cannot grow a vmdk.
fn growable_format(source: &VolumeId) -> Option<&'static str> {
    source.name.ends_with(".vmdk").then_some("qcow2")
}
