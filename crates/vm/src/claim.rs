//! The claim: what an owner records about its VM before Proxmox is asked for it.

use std::{fmt, str::FromStr};

use capve_proxmox::{ByteSize, Fingerprint, NodeName, StorageId, VmId, VolumeId};
use capve_scheduler::{Placement, Storages};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Owner;

const FORMAT_VERSION: u32 = 1;

/// Stored as JSON in an annotation. Every later release must be able to read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    /// Keeps a copy of the object from taking the claim for its own.
    pub owner: Owner,
    pub uuid: Uuid,
    /// The Proxmox cluster, known by its CA.
    pub site: Fingerprint,
    /// Where the VM is made. It may migrate later.
    pub node: NodeName,
    pub vmid: VmId,
    pub stage: Stage,
    /// Absent for a VM that was found, not placed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storages: Option<Storages>,
    /// Absent once the seed has been deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<SeedRecord>,
    /// What a relative disk size came to, so that it is added only once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_bytes: Option<ByteSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// No guest has run, so the VM may still be made again, or elsewhere.
    Claimed,
    /// A guest may have run. The VM is never made again, and is started until it is seen running.
    Born,
    /// It has been seen running.
    Started,
}

/// Where the seed is, or will be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SeedRecord {
    pub storage: StorageId,
    /// Whether the guest can do without it once it has joined.
    pub removable: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ClaimError {
    #[error(
        "it is damaged ({0}); restore it, or remove it to have the VM searched for by its UUID"
    )]
    Damaged(serde_json::Error),
    #[error("it has format {0}, from a newer CAPVE; upgrade again")]
    Newer(u32),
}

impl Claim {
    pub fn placement(&self) -> Option<Placement> {
        Some(Placement {
            node: self.node.clone(),
            vmid: self.vmid,
            storages: self.storages.clone()?,
        })
    }

    /// Named by the UUID, so that deleting it can never hit another VM's seed.
    pub fn seed_file(&self) -> String {
        format!("capve-seed-{}.iso", self.uuid)
    }

    /// The UUID in a seed's name, if `volume` is a seed.
    pub fn uuid_of_seed(volume: &VolumeId) -> Option<Uuid> {
        volume.name.strip_prefix("iso/capve-seed-")?.strip_suffix(".iso")?.parse().ok()
    }

    pub fn seed_volume(&self) -> Option<VolumeId> {
        Some(VolumeId {
            storage: self.seed.as_ref()?.storage.clone(),
            name: format!("iso/{}", self.seed_file()),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    claim: T,
}

impl FromStr for Claim {
    type Err = ClaimError;

    fn from_str(json: &str) -> Result<Self, ClaimError> {
        let stored: Versioned<serde_json::Value> =
            serde_json::from_str(json).map_err(ClaimError::Damaged)?;
        if stored.version > FORMAT_VERSION {
            return Err(ClaimError::Newer(stored.version));
        }
        serde_json::from_value(stored.claim).map_err(ClaimError::Damaged)
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = Versioned { version: FORMAT_VERSION, claim: self };
        f.write_str(&serde_json::to_string(&stored).map_err(|_| fmt::Error)?)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Users have stored this format. Never change it here: add the next one beside it.
    pub const FORMAT_1: &str = concat!(
        r#"{"version":1,"owner":"ProxmoxMachine/ns/m","uuid":"0b5f6e0a-1111-4222-8333-444455556666","#,
        r#""site":"01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01:01","#,
        r#""node":"pve1","vmid":120,"stage":"Claimed","#,
        r#""storages":{"disk":"lvm","image":"local","seed":"local"},"#,
        r#""seed":{"storage":"local","removable":true},"diskBytes":1024}"#
    );

    #[test]
    fn format_1_opens_whole() {
        assert_eq!(FORMAT_1.parse::<Claim>().unwrap().to_string(), FORMAT_1);
    }

    #[test]
    fn a_newer_format_is_not_guessed_at() {
        assert!(matches!(r#"{"version":2}"#.parse::<Claim>(), Err(ClaimError::Newer(2))));
        assert!(matches!("{".parse::<Claim>(), Err(ClaimError::Damaged(_))));
    }
}
