//! What a VM is made from, and the config that it is created with.

use capve_proxmox::{InvalidValue, Mac, Params, PropertyString, VmConfig, VolumeId};
use capve_scheduler::{Request, Storages};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{Claim, DataDisk, DiskSize, ROOT_DISK, SEED_DRIVE, SeedForm, Source, firmware};

#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub request: Request,
    pub source: Source,
    /// Whose base templates it may use.
    pub installation: String,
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

#[derive(Clone, Debug, PartialEq)]
pub struct Nic {
    /// Without the MAC address.
    pub settings: PropertyString,
    pub mac: Option<Mac>,
}

impl Blueprint {
    /// For each NIC the user's address, or one that follows from the UUID: the seed names it before
    /// the VM exists.
    pub fn macs(&self, uuid: Uuid) -> Vec<Mac> {
        const LOCAL_UNICAST: u8 = 0x02;
        let mac = |(index, nic): (usize, &Nic)| {
            let hash = Sha256::new().chain_update(uuid).chain_update(nic_key(index)).finalize();
            nic.mac.unwrap_or(Mac([LOCAL_UNICAST, hash[0], hash[1], hash[2], hash[3], hash[4]]))
        };
        self.nics.iter().enumerate().map(mac).collect()
    }

    pub fn seed_form(&self) -> SeedForm {
        if self.request.storages.snippets { SeedForm::Snippets } else { SeedForm::Iso }
    }

    /// A new VM's whole config, so that it has its identity from the moment that it has any.
    pub fn config(
        &self,
        claim: &Claim,
        storages: &Storages,
        source: &VolumeId,
        firmware: &Params,
    ) -> Result<Params, InvalidValue> {
        let root_disk = PropertyString::new().with("file", format!("{}:0", storages.disk))?;
        let root_disk = root_disk.with("import-from", source)?;
        Ok((self.hardware(claim, storages, root_disk, firmware)?)
            .with("pool", self.pool.as_ref())
            .with("description", claim.owner.stamp(&self.description)))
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
        let all = self.hardware(claim, storages, root_disk, &firmware(present))?;
        // An earlier try may have made some disks.
        let is_made = |key: &str| key != ROOT_DISK && is_drive(key) && present.get(key).is_some();
        let due = all.iter().filter(|(key, _)| !is_made(key));
        Ok(due.fold(Params::new(), |due, (key, value)| due.with(key.to_owned(), value)))
    }

    /// Whether `fittings` has Proxmox make a disk.
    pub fn makes_disks(fittings: &Params) -> bool {
        fittings
            .iter()
            .any(|(key, value)| key != ROOT_DISK && is_drive(key) && !value.contains(":iso/"))
    }

    fn hardware(
        &self,
        claim: &Claim,
        storages: &Storages,
        root_disk: PropertyString,
        firmware: &Params,
    ) -> Result<Params, InvalidValue> {
        let mut config = claim.attach_seed(self.settings.clone(), &storages.disk)?;
        for (key, value) in firmware.iter().filter(|(key, _)| self.settings.get(key).is_none()) {
            config = config.with(key.to_owned(), value);
        }
        for (index, (nic, mac)) in self.nics.iter().zip(self.macs(claim.uuid)).enumerate() {
            config = config.with(nic_key(index), nic.settings.clone().with("macaddr", mac)?);
        }
        for disk in self.data_disks.iter().filter(|disk| !disk.keep) {
            config = config.with(disk.key.clone(), disk.new_drive(&storages.disk, claim.uuid)?);
        }
        let tags = Vec::from_iter(
            self.own_tags.iter().map(String::as_str).chain(self.settings.get("tags")),
        );
        // Proxmox ignores the size of these two.
        let state_disk = |options| format!("{}:1,{options}", storages.disk);
        let has_uefi = config.get("bios") == Some("ovmf");
        Ok(config
            .with("efidisk0", has_uefi.then(|| state_disk("efitype=4m,pre-enrolled-keys=0")))
            .with("tags", (!tags.is_empty()).then(|| tags.join(";")))
            .with("tpmstate0", self.tpm.then(|| state_disk("version=v2.0")))
            .with("name", &claim.owner.name)
            .with("smbios1", PropertyString::new().with("uuid", claim.uuid.to_string())?)
            .with(ROOT_DISK, root_disk.and(&self.disk_options))
            // Ejecting a drive that is not in this list would add it, as a change pending a restart.
            .with("boot", format!("order={ROOT_DISK};{SEED_DRIVE}")))
    }
}

fn is_drive(key: &str) -> bool {
    ["efidisk", "scsi", "tpmstate"].contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()))
}

fn nic_key(index: usize) -> String {
    format!("net{index}")
}
