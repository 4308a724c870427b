//! A VM's configuration, as Proxmox returns it.

use std::{collections::BTreeMap, net::IpAddr};

use serde::Deserialize;
use uuid::Uuid;

use crate::{ByteSize, Mac, PropertyString, VolumeId, lenient::Text};

/// Every key that is set, with pending changes shown as if applied.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VmConfig(BTreeMap<String, String>);

/// A disk or CD-ROM drive, attached or `unused`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drive {
    /// The config key, such as `scsi0`.
    pub key: String,
    /// The drive's volume, or `None` for an empty drive or a host device.
    pub volume: Option<VolumeId>,
    pub size: Option<ByteSize>,
    pub is_cdrom: bool,
    pub serial: Option<String>,
    pub wwn: Option<String>,
}

impl Drive {
    /// Whether it has been detached. Proxmox still lists it, with nothing but its volume.
    pub fn is_unused(&self) -> bool {
        self.key.starts_with("unused")
    }

    /// Whether it is an attached disk on a storage.
    pub fn is_disk(&self) -> bool {
        !self.is_cdrom && !self.is_unused() && self.volume.is_some()
    }
}

impl VmConfig {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.get(flag) == Some("1")
    }

    /// The SMBIOS UUID.
    pub fn uuid(&self) -> Option<Uuid> {
        self.smbios("uuid")?.parse().ok()
    }

    pub fn smbios(&self, field: &str) -> Option<String> {
        PropertyString::parse(self.get("smbios1")?, "").get(field).map(String::from)
    }

    /// The first disk in the boot order; with none there, the likeliest.
    pub fn boot_disk(&self) -> Option<Drive> {
        let boot = PropertyString::parse(self.get("boot").unwrap_or_default(), "legacy");
        let order = boot.get("order").unwrap_or_default().split(';').chain(self.get("bootdisk"));
        let listed = order.chain(["scsi0", "virtio0", "sata0"]).filter_map(|key| self.drive(key));
        listed.chain(self.drives()).find(Drive::is_disk)
    }

    /// Every volume that a clone would copy or refer to, firmware state and ISOs included.
    pub fn volumes(&self) -> impl Iterator<Item = VolumeId> {
        let drives = self.numbered(&["efidisk", "ide", "sata", "scsi", "tpmstate", "virtio"]);
        drives.filter_map(|(_, text)| PropertyString::parse(text, "file").get("file")?.parse().ok())
    }

    pub fn bridges(&self) -> impl Iterator<Item = String> {
        let nics = self.numbered(&["net"]).map(|(_, text)| PropertyString::parse(text, "model"));
        nics.filter_map(|nic| nic.get("bridge").map(String::from))
    }

    /// Each has a `mapping`, or a `host` address.
    pub fn pci_devices(&self) -> impl Iterator<Item = PropertyString> {
        self.numbered(&["hostpci"]).map(|(_, text)| PropertyString::parse(text, "host"))
    }

    /// The drives that can hold data; the EFI and TPM state disks are not among them.
    pub fn drives(&self) -> impl Iterator<Item = Drive> {
        self.numbered(&["ide", "sata", "scsi", "virtio", "unused"]).map(|(key, text)| {
            let drive = PropertyString::parse(text, "file");
            Drive {
                key: key.to_owned(),
                volume: drive.get("file").and_then(|file| file.parse().ok()),
                size: drive.get("size").and_then(|size| size.parse().ok()),
                is_cdrom: drive.get("media") == Some("cdrom"),
                serial: drive.get("serial").map(String::from),
                wwn: drive.get("wwn").map(String::from),
            }
        })
    }

    pub fn drive(&self, key: &str) -> Option<Drive> {
        self.drives().find(|drive| drive.key == key)
    }

    /// The snippet that `cicustom` names for `document`, such as `user`.
    pub fn snippet(&self, document: &str) -> Option<VolumeId> {
        PropertyString::parse(self.get("cicustom")?, "").get(document)?.parse().ok()
    }

    /// The address of a NIC, which Proxmox files under the name of the NIC's model.
    pub fn mac(&self, nic: usize) -> Option<Mac> {
        let nic = PropertyString::parse(self.get(&format!("net{nic}"))?, "model");
        nic.iter()
            .map(|(_, value)| value)
            .filter(|value| value.contains(':'))
            .find_map(|value| value.parse().ok())
    }

    /// Each NIC's number and address, in order.
    pub fn macs(&self) -> impl Iterator<Item = (usize, Mac)> {
        (0..32).filter_map(|nic| Some((nic, self.mac(nic)?)))
    }

    /// The static addresses that Proxmox's own cloud-init drive gives a NIC.
    pub fn cloud_init_addresses(&self, nic: usize) -> Vec<IpAddr> {
        let Some(text) = self.get(&format!("ipconfig{nic}")) else { return Vec::new() };
        if !self.volumes().any(|volume| volume.is_cloud_init()) {
            return Vec::new();
        }
        let settings = PropertyString::parse(text, "");
        let address = |family| settings.get(family)?.split('/').next()?.parse().ok();
        ["ip", "ip6"].into_iter().filter_map(address).collect()
    }

    pub fn has_agent(&self) -> bool {
        let agent = PropertyString::parse(self.get("agent").unwrap_or_default(), "enabled");
        matches!(agent.get("enabled"), Some("1" | "on" | "yes" | "true"))
    }

    fn numbered(&self, prefixes: &'static [&str]) -> impl Iterator<Item = (&str, &str)> {
        self.iter().filter(|(key, _)| {
            let prefix = key.trim_end_matches(|c: char| c.is_ascii_digit());
            prefix != *key && prefixes.contains(&prefix)
        })
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for VmConfig {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl<'de> Deserialize<'de> for VmConfig {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let pairs = BTreeMap::<String, Text>::deserialize(input)?;
        Ok(pairs.into_iter().map(|(key, Text(value))| (key, value)).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_boot_disk_is_found_however_the_boot_order_is_written() {
        let drives = [
            ("ide2", "s:iso/a.iso,media=cdrom"),
            ("sata1", "s:a"),
            ("scsi3", "s:b"),
            ("unused0", "s:c"),
        ];
        for (boot, expected) in [
            (("boot", "order=net0;ide2;scsi3;sata1"), "scsi3"),
            (("bootdisk", "scsi3"), "scsi3"),
            (("boot", "order=ide2"), "sata1"),
            (("virtio0", "s:d"), "virtio0"),
        ] {
            let config = VmConfig::from_iter(drives.into_iter().chain([boot]));
            assert_eq!(config.boot_disk().unwrap().key, expected);
        }
        assert_eq!(VmConfig::from_iter([drives[0], drives[3]]).boot_disk(), None);
    }

    #[test]
    fn values_are_read_as_proxmox_rewrites_them() {
        let config: VmConfig = serde_json::from_value(json!({
            "protection": 1,
            "smbios1": "base64=1,sku=YQ==,uuid=0B5F6E0A-1111-4222-8333-444455556666",
            "net0": "virtio=BC:24:11:00:00:01,bridge=abcdefabcdef",
            "scsihw": "virtio-scsi-single",
            "scsi0": "local-lvm:vm-100-disk-0,discard=on,size=2252M",
            "scsi30": "none,media=cdrom",
        }))
        .unwrap();
        assert!(config.is_set("protection"));
        assert_eq!(config.uuid().unwrap().to_string(), "0b5f6e0a-1111-4222-8333-444455556666");
        assert_eq!(config.mac(0).unwrap().to_string(), "bc:24:11:00:00:01");
        let drives: Vec<_> =
            config.drives().map(|d| (d.size, d.is_cdrom, d.volume.is_some())).collect();
        assert_eq!(drives, [(Some(ByteSize::mib(2252)), false, true), (None, true, false)]);
    }
}
