//! Whose a VM is: its SMBIOS UUID, and the owner's stamp in its description.

use std::{fmt, str::FromStr};

use capve_proxmox::{InvalidValue, VmConfig};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use uuid::Uuid;

const STAMP: &str = "capve-owner:";
const CLONE_MARK: &str = "capve-clone:";
const PROVIDER_ID_SCHEME: &str = "proxmox://";

pub fn provider_id(uuid: Uuid) -> String {
    format!("{PROVIDER_ID_SCHEME}{uuid}")
}

pub fn uuid_of_provider_id(provider_id: &str) -> Result<Uuid, InvalidValue> {
    let uuid = provider_id.strip_prefix(PROVIDER_ID_SCHEME).and_then(|uuid| uuid.parse().ok());
    uuid.ok_or_else(|| InvalidValue::new(provider_id, "of the form proxmox://<UUID>"))
}

/// The Kubernetes object that a VM belongs to. It has no UID, which a move or a restore would change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Owner {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Owner {
    /// `description` with this owner's stamp as its last line.
    pub fn stamp(&self, description: &str) -> String {
        format!("{}\n\n{STAMP} {self}", description.trim_end()).trim_start().to_owned()
    }

    /// `description` with no one's stamp.
    pub(crate) fn unstamp(description: &str) -> String {
        let lines = description.lines().filter(|line| !line.trim().starts_with(STAMP));
        Vec::from_iter(lines).join("\n").trim_end().to_owned()
    }

    pub fn is_stamped_on(&self, config: &VmConfig) -> bool {
        Self::stamped_on(config) == Some(&self.to_string())
    }

    /// The owner that a VM's stamp names. The last stamp counts, so the user's own text cannot forge one.
    pub fn stamped_on(config: &VmConfig) -> Option<&str> {
        config
            .get("description")?
            .lines()
            .rev()
            .find_map(|line| line.trim().strip_prefix(STAMP)?.split_whitespace().next())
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
    /// Of the base template that it is meant to be a clone of.
    pub key: Option<String>,
}

impl CloneMark {
    /// The user's own text never comes after the stamp, and so cannot forge this.
    pub fn description(&self, owner: &Owner) -> String {
        let key = self.key.as_deref().unwrap_or_default();
        format!("{}\n{CLONE_MARK} {} {key}", owner.stamp(""), self.uuid)
    }

    pub fn on(config: &VmConfig) -> Option<Self> {
        let mut words =
            config.get("description")?.lines().last()?.strip_prefix(CLONE_MARK)?.split_whitespace();
        Some(Self { uuid: words.next()?.parse().ok()?, key: words.next().map(String::from) })
    }
}

/// How a VM relates to an owner that looks for the VM with a certain UUID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// It has the UUID, and the owner's stamp or none.
    Ours {
        stamped: bool,
    },
    /// It has the UUID, but another owner's stamp: the one who looks is a copy of that owner.
    OwnedBy(String),
    Stranger,
    /// It is being made or destroyed, and has no UUID just now.
    Unknown {
        lock: String,
    },
}

impl Identity {
    /// The UUID that a VM has, or as a fresh clone is to have.
    pub fn uuid_of(config: &VmConfig) -> Option<Uuid> {
        CloneMark::on(config).map(|mark| mark.uuid).or(config.uuid())
    }

    pub fn of(config: &VmConfig, owner: &Owner, uuid: Uuid) -> Self {
        match (Self::uuid_of(config), config.get("lock"), Owner::stamped_on(config)) {
            (None, Some(lock @ ("create" | "clone" | "destroyed")), _) => {
                Self::Unknown { lock: lock.to_owned() }
            }
            (found, ..) if found != Some(uuid) => Self::Stranger,
            (.., Some(stamp)) if stamp != owner.to_string() => Self::OwnedBy(stamp.to_owned()),
            (.., stamp) => Self::Ours { stamped: stamp.is_some() },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn words_typed_after_the_stamp_do_not_change_the_owner() {
        let config =
            VmConfig::from_iter([("description", "capve-owner: K/ns/name do not touch\nthanks")]);
        assert_eq!(Owner::stamped_on(&config), Some("K/ns/name"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_description_hides_or_forges_the_stamp(text in "(capve-owner: K/evil/x|capve-clone: 0{32}|\n|\r| |é){0,5}") {
            let owner: Owner = "K/ns/name".parse().unwrap();
            let config = VmConfig::from_iter([("description", owner.stamp(&text))]);
            prop_assert_eq!(CloneMark::on(&config), None);
            prop_assert_eq!(Owner::stamped_on(&config), Some("K/ns/name"));
        }
    }
}
