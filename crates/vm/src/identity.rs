//! Whose a VM is: its SMBIOS UUID, and the owner line in its notes.

use std::{fmt, str::FromStr};

use capve_proxmox::{InvalidValue, VmConfig};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{Claim, OwnerLine};

pub(crate) const CLONE_MARK: &str = "capve-clone:";
const PROVIDER_ID_SCHEME: &str = "proxmox://";

pub fn provider_id(uuid: Uuid) -> String {
    format!("{PROVIDER_ID_SCHEME}{uuid}")
}

pub fn uuid_of_provider_id(provider_id: &str) -> Result<Uuid, InvalidValue> {
    let uuid = provider_id.strip_prefix(PROVIDER_ID_SCHEME).and_then(|uuid| uuid.parse().ok());
    uuid.ok_or_else(|| InvalidValue::new(provider_id, "of the form proxmox://<UUID>"))
}

/// The UUID of the VM that `installation` makes for the object with this UID. So an object knows
/// its VM even with no claim, and a later object of its name never takes that for its own.
pub fn uuid_for(installation: &str, uid: &str) -> Uuid {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&Sha256::digest(format!("{installation}\n{uid}"))[..16]);
    let uuid = uuid::Builder::from_random_bytes(bytes).into_uuid();
    with_check_digits(with_derived_mark(uuid), installation)
}

/// Whether `uuid` is from `uuid_for` in any installation, so that its VM's disks were made with marks.
pub(crate) fn is_derived(uuid: Uuid) -> bool {
    with_derived_mark(uuid) == uuid
}

fn with_derived_mark(uuid: Uuid) -> Uuid {
    let mut bytes = uuid.into_bytes();
    let digest = Sha256::digest(&bytes[..9]);
    bytes[9..12].copy_from_slice(&digest[..3]);
    Uuid::from_bytes(bytes)
}

/// Whether `uuid` is from `uuid_for` in `installation`. A seed or a kept disk has only that to show.
pub fn is_made_by(installation: &str, uuid: Uuid) -> bool {
    with_check_digits(uuid, installation) == uuid
}

fn with_check_digits(uuid: Uuid, installation: &str) -> Uuid {
    let mut bytes = uuid.into_bytes();
    let digest = Sha256::new().chain_update(installation).chain_update(&bytes[..12]).finalize();
    bytes[12..].copy_from_slice(&digest[..4]);
    Uuid::from_bytes(bytes)
}

/// The Kubernetes object that a VM belongs to. It has no UID, which a move or a restore would change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Owner {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Owner {
    /// The number that its VMID follows from. It is the same in every installation, so an earlier
    /// object's VM shows even on a dead node, of whose VMs Proxmox lists nothing but the VMIDs.
    pub fn seed(&self) -> u64 {
        let [.., a, b, c, d] = <[u8; 32]>::from(Sha256::digest(self.to_string()));
        u32::from_be_bytes([a, b, c, d]).into()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.kind, self.namespace, self.name)
    }
}

impl FromStr for Owner {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [kind, namespace, name] => {
                Ok(Self { kind: kind.into(), namespace: namespace.into(), name: name.into() })
            }
            _ => Err(InvalidValue::new(text, "an owner of the form kind/namespace/name")),
        }
    }
}

/// The last line of a clone's description, until the clone is as its spec says. Proxmox gives a
/// clone a random UUID, and the description is all that can carry ours from the first moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloneMark {
    pub uuid: Uuid,
    /// The key of the base template that the VM is meant to be a clone of.
    pub key: Option<String>,
}

impl CloneMark {
    /// The user's own text never comes after the owner line, and so cannot forge this.
    pub fn description(&self, claim: &Claim) -> String {
        let key = self.key.as_deref().unwrap_or_default();
        format!("{}\n{CLONE_MARK} {} {key}", claim.owner_line(), self.uuid)
    }

    pub fn on(config: &VmConfig) -> Option<Self> {
        let mut words =
            config.get("description")?.lines().last()?.strip_prefix(CLONE_MARK)?.split_whitespace();
        Some(Self { uuid: words.next()?.parse().ok()?, key: words.next().map(String::from) })
    }
}

/// How a VM relates to a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// The VM has the claim's UUID, and its owner line names no one else.
    Ours,
    /// The VM has the claim's UUID, but this line gives it to another object or installation, or
    /// releases it.
    Disowned(OwnerLine),
    /// The VM has the claim's UUID and no line, and the claim is from a backup. It may have been
    /// released since.
    Unmarked,
    Stranger,
    /// The VM is being made or destroyed, and has no UUID just now.
    Unknown {
        lock: String,
    },
}

impl Identity {
    /// The UUID that a VM has, or as a fresh clone is to have.
    pub fn uuid_of(config: &VmConfig) -> Option<Uuid> {
        CloneMark::on(config).map(|mark| mark.uuid).or(config.uuid())
    }

    /// `installation` is the manager's own, and `uid` that of the object which has `claim` now.
    pub fn of(config: &VmConfig, claim: &Claim, installation: &str, uid: &str) -> Self {
        match (Self::uuid_of(config), config.get("lock")) {
            (None, Some(lock @ ("create" | "clone" | "destroyed"))) => {
                return Self::Unknown { lock: lock.to_owned() };
            }
            // A restore replaces the config with this one key until it is done.
            (None, None) if config.get("memory").is_some() && config.iter().count() <= 2 => {
                return Self::Unknown { lock: "restore".to_owned() };
            }
            (found, _) if found != Some(claim.uuid) => return Self::Stranger,
            _ => {}
        }
        let Some(line) = OwnerLine::of(config) else {
            let is_from_backup = claim.holder.as_ref().is_some_and(|holder| holder != uid);
            return if is_from_backup { Self::Unmarked } else { Self::Ours };
        };
        let is_of_another_installation = line
            .installation
            .as_ref()
            .is_some_and(|named| *named != claim.installation && named != installation);
        if line.is_released || line.owner != claim.owner.to_string() || is_of_another_installation {
            return Self::Disowned(line);
        }
        Self::Ours
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users' VMs have these UUIDs and VMIDs, by which later releases must find them.
    #[test]
    fn a_uuid_shows_its_installation_and_neither_it_nor_a_vmid_ever_changes() {
        let uuid = uuid_for("a1", "uid");
        assert!(is_made_by("a1", uuid) && !is_made_by("b2", uuid));
        assert!(is_derived(uuid) && !is_derived(Uuid::max()));
        assert_ne!(uuid, uuid_for("a1", "other"));
        let seed = "ProxmoxVM/ns/a".parse::<Owner>().unwrap().seed();
        assert_eq!(
            (uuid.to_string().as_str(), seed),
            ("1b858529-3d10-47a9-87fe-e8d6d062b553", 228207098)
        );
    }
}
