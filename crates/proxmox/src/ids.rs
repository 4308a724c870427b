//! Names and numbers, checked once so that they are safe in a URL or a property string.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{InvalidValue, lenient};

/// The number of a VM or container. Proxmox hands it out again once the guest is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct VmId(u32);

impl VmId {
    pub const MIN: u32 = 100;
    pub const MAX: u32 = 999_999_999;
    const EXPECTED: &str = "a VMID from 100 to 999999999";

    pub fn get(self) -> u32 {
        self.0
    }
}

impl TryFrom<u32> for VmId {
    type Error = InvalidValue;

    fn try_from(id: u32) -> Result<Self, InvalidValue> {
        match id {
            Self::MIN..=Self::MAX => Ok(Self(id)),
            _ => Err(InvalidValue::new(&id.to_string(), Self::EXPECTED)),
        }
    }
}

impl FromStr for VmId {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.parse::<u32>().map_err(|_| InvalidValue::new(text, Self::EXPECTED))?.try_into()
    }
}

impl<'de> Deserialize<'de> for VmId {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        lenient::Text::deserialize(input)?.0.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for VmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $punctuation:literal, $expected:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(SerializeDisplay, DeserializeFromStr)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidValue;

            fn from_str(text: &str) -> Result<Self, InvalidValue> {
                let valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
                    && text.chars().all(|c| c.is_ascii_alphanumeric() || $punctuation.contains(c));
                if valid { Ok(Self(text.to_owned())) } else { Err(InvalidValue::new(text, $expected)) }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name!(
    /// A host of a Proxmox cluster.
    NodeName, "-", "a node name of letters, digits and hyphens"
);
name!(
    /// A storage, as the datacenter's configuration names it.
    StorageId, "-_.", "a storage ID of letters, digits, '-', '_' and '.'"
);

/// A disk or file on a storage, such as `local-lvm:vm-100-disk-0` or `local:iso/a.iso`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct VolumeId {
    pub storage: StorageId,
    pub name: String,
}

impl VolumeId {
    /// The name without its folder.
    pub fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// Whether it is a template's disk that linked clones can be made of.
    pub fn is_base(&self) -> bool {
        self.file_name().starts_with("base-")
    }

    /// Whether it is behind Proxmox's own cloud-init drive.
    pub fn is_cloud_init(&self) -> bool {
        self.file_name().contains("-cloudinit")
    }

    /// The VM that the volume is named for. Destroying that VM frees it; destroying another does not.
    /// `None` proves nothing: a storage plugin may name its volumes in any way.
    pub fn owner(&self) -> Option<VmId> {
        // Directory storages name the owner in the folder, whatever the file is called.
        let mut segments = self.name.rsplit('/');
        let file = segments.next()?;
        if let Some(owner) = segments.next().and_then(|folder| folder.parse().ok()) {
            return Some(owner);
        }
        if let Some(linstor) = file.strip_prefix("pm-") {
            return linstor.split_once('_')?.1.parse().ok();
        }
        let rest = file.strip_prefix("vm-").or_else(|| file.strip_prefix("base-"))?;
        rest.split('-').next()?.parse().ok()
    }
}

impl FromStr for VolumeId {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.split_once(':') {
            Some((storage, name)) if !name.is_empty() => {
                Ok(Self { storage: storage.parse()?, name: name.to_owned() })
            }
            _ => Err(InvalidValue::new(text, "a volume ID of the form storage:name")),
        }
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.storage, self.name)
    }
}

/// An Ethernet address, shown in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl FromStr for Mac {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        parse_octets(text)
            .map(Self)
            .ok_or_else(|| InvalidValue::new(text, "a MAC address such as 02:00:00:12:34:56"))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_octets(&self.0))
    }
}

/// Reads hex digits in either case, with or without colons or dashes.
pub(crate) fn parse_octets<const N: usize>(text: &str) -> Option<[u8; N]> {
    hex::decode(text.trim().replace([':', '-'], "")).ok()?.try_into().ok()
}

pub(crate) fn format_octets(octets: &[u8]) -> String {
    octets.iter().map(|octet| format!("{octet:02x}")).collect::<Vec<_>>().join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_path_segment() {
        for text in ["", "..", "a/b", "a?b", "a,b=c", "a b", "%2e"] {
            assert!(text.parse::<NodeName>().is_err(), "{text}");
            assert!(text.parse::<StorageId>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_vmid_is_read_from_a_number_or_a_string() {
        for json in ["120", r#""120""#] {
            assert_eq!(serde_json::from_str::<VmId>(json).unwrap().get(), 120);
        }
        assert!(serde_json::from_str::<VmId>("99").is_err());
    }

    #[test]
    fn a_volume_names_its_owner() {
        for (volume, owner) in [
            ("local-lvm:vm-120-disk-0", Some(120)),
            ("ceph:vm-9999-pvc-1", Some(9999)),
            ("local:120/data.qcow2", Some(120)),
            ("local:100/base-100-disk-0.qcow2/120/vm-120-disk-0.qcow2", Some(120)),
            ("zfs:base-100-disk-0/vm-120-disk-0", Some(120)),
            ("drbd:pm-5eed0005_120", Some(120)),
            ("local:iso/debian.iso", None),
        ] {
            assert_eq!(
                volume.parse::<VolumeId>().unwrap().owner().map(VmId::get),
                owner,
                "{volume}"
            );
        }
    }
}
