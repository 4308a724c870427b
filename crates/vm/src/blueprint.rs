//! What a VM is made from, and the config that it is created with.

use std::str::FromStr;

use capve_proxmox::{ByteSize, InvalidValue, Mac, Params, PropertyString};
use capve_scheduler::{Request, Storages};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{Claim, Image};

pub const ROOT_DISK: &str = "scsi0";
/// SCSI, because cloud kernels lack the driver for an IDE drive on `q35`. The last slot leaves the
/// others to data disks.
pub const SEED_DRIVE: &str = "scsi30";
pub const NIC: &str = "net0";

#[derive(Clone, Debug, PartialEq)]
pub struct Blueprint {
    pub request: Request,
    pub image: Image,
    pub disk_size: DiskSize,
    /// Every config key but those for identity, drives and the NIC.
    pub settings: Params,
    /// Without its MAC address.
    pub nic: PropertyString,
    pub mac: Option<Mac>,
    pub description: String,
    pub pool: Option<String>,
    /// Changes with whatever else goes into the seed, so that an outdated one is uploaded again.
    pub seed_digest: u64,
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
    /// The user's MAC address, or one that follows from the UUID: the seed names it before the VM exists.
    pub fn mac(&self, uuid: Uuid) -> Mac {
        const LOCAL_UNICAST: u8 = 0x02;
        let hash = Sha256::new().chain_update(uuid).chain_update(NIC).finalize();
        self.mac.unwrap_or(Mac([LOCAL_UNICAST, hash[0], hash[1], hash[2], hash[3], hash[4]]))
    }

    /// The whole config, so that the VM has its identity from the moment that it has any.
    pub fn config(&self, claim: &Claim, storages: &Storages) -> Result<Params, InvalidValue> {
        let root_disk = PropertyString::new()
            .with("file", format!("{}:0", storages.disk))?
            .with("import-from", self.image.volume(&storages.image))?
            .with("discard", "on")?
            .with("iothread", true)?;
        let seed_drive =
            PropertyString::new().with("file", claim.seed_volume())?.with("media", "cdrom")?;
        Ok((self.settings.clone())
            .with("pool", self.pool.as_ref())
            .with("name", &claim.owner.name)
            .with("description", claim.owner.stamp(&self.description))
            .with("smbios1", PropertyString::new().with("uuid", claim.uuid.to_string())?)
            .with(ROOT_DISK, root_disk)
            .with(SEED_DRIVE, seed_drive)
            .with(NIC, self.nic.clone().with("macaddr", self.mac(claim.uuid))?)
            // Ejecting a drive that is not in this list would add it, as a change pending a restart.
            .with("boot", format!("order={ROOT_DISK};{SEED_DRIVE}")))
    }
}
