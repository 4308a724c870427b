//! What a VM is made from, and the config that it is created with.

use std::str::FromStr;

use capve_proxmox::{ByteSize, InvalidValue, Mac, Params, PropertyString};
use capve_scheduler::{Request, Storages};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{Claim, Image, SEED_DRIVE, SeedForm};

pub const ROOT_DISK: &str = "scsi0";

#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub request: Request,
    pub image: Image,
    pub disk_size: DiskSize,
    /// Every config key but those for identity, drives and NICs.
    pub settings: Params,
    /// From `net0` on.
    pub nics: Vec<Nic>,
    pub description: String,
    pub pool: Option<String>,
    /// Changes with whatever else goes into the seed, so that an outdated one is uploaded again.
    pub seed_digest: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Nic {
    /// Without the MAC address.
    pub settings: PropertyString,
    pub mac: Option<Mac>,
}

/// The size of the root disk. A disk that is larger already stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskSize {
    Absolute(ByteSize),
    /// On top of the image's own size.
    Extra(ByteSize),
}

impl FromStr for DiskSize {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.strip_prefix('+') {
            Some(extra) => extra.parse().map(Self::Extra),
            None => text.parse().map(Self::Absolute),
        }
    }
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

    /// The whole config, so that the VM has its identity from the moment that it has any.
    pub fn config(&self, claim: &Claim, storages: &Storages) -> Result<Params, InvalidValue> {
        let root_disk = PropertyString::new()
            .with("file", format!("{}:0", storages.disk))?
            .with("import-from", self.image.volume(&storages.image))?
            .with("discard", "on")?
            .with("iothread", true)?;
        let mut config = claim.attach_seed(self.settings.clone(), &storages.disk)?;
        for (index, (nic, mac)) in self.nics.iter().zip(self.macs(claim.uuid)).enumerate() {
            config = config.with(nic_key(index), nic.settings.clone().with("macaddr", mac)?);
        }
        Ok(config
            .with("pool", self.pool.as_ref())
            .with("name", &claim.owner.name)
            .with("description", claim.owner.stamp(&self.description))
            .with("smbios1", PropertyString::new().with("uuid", claim.uuid.to_string())?)
            .with(ROOT_DISK, root_disk)
            // Ejecting a drive that is not in this list would add it, as a change pending a restart.
            .with("boot", format!("order={ROOT_DISK};{SEED_DRIVE}")))
    }
}

fn nic_key(index: usize) -> String {
    format!("net{index}")
}
