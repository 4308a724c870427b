//! A VM as the audit reads it, with none of the product's code.

use std::ops::Deref;

use capve_simulator::VmSummary;
use uuid::Uuid;

#[derive(Clone, Debug)]
pub struct Vm {
    summary: VmSummary,
    pub uuid: Option<Uuid>,
    pub line: Option<OwnerLine>,
}

/// A line of a VM's notes that says whose it is or was, and that was written for this very VM.
#[derive(Clone, Debug)]
pub struct OwnerLine {
    /// As `Kind/namespace/name`.
    pub owner: String,
    pub installation: String,
    pub is_released: bool,
}

/// A drive that has a volume.
#[derive(Clone, Debug)]
pub struct Drive {
    pub key: String,
    pub volid: String,
    /// The whole config value.
    pub value: String,
}

pub fn uuid_in(smbios: &str) -> Option<Uuid> {
    smbios.split(',').find_map(|field| field.strip_prefix("uuid=")?.parse().ok())
}

impl OwnerLine {
    pub fn find(notes: &str, uuid: Uuid) -> Option<Self> {
        notes.lines().rev().find_map(|line| {
            let words = Vec::from_iter(line.split_whitespace());
            let field = |name| words.iter().find_map(|word| word.strip_prefix(name));
            let is_released = match *words.first()? {
                "capve-owner:" => false,
                "capve-released:" => true,
                _ => return None,
            };
            if field("uuid=")?.parse() != Ok(uuid) {
                return None;
            }
            let installation = field("installation=")?.to_owned();
            Some(Self { owner: words[1].to_owned(), installation, is_released })
        })
    }
}

impl Drive {
    pub fn is_unused(&self) -> bool {
        self.key.starts_with("unused")
    }
}

impl Vm {
    pub fn new(summary: VmSummary) -> Self {
        let uuid = summary.config.get("smbios1").and_then(|smbios| uuid_in(smbios));
        let notes = summary.config.get("description");
        let line = notes.zip(uuid).and_then(|(notes, uuid)| OwnerLine::find(notes, uuid));
        Self { summary, uuid, line }
    }

    /// Tells a VM from its copies, whatever their UUID: Proxmox renews it in each clone and restore.
    pub fn generation_id(&self) -> String {
        self.config.get("vmgenid").cloned().unwrap_or_else(|| self.vmid.to_string())
    }

    pub fn is_base(&self) -> bool {
        self.config.get("name").is_some_and(|name| name.starts_with("capve-base-"))
    }

    pub fn path(&self) -> String {
        format!("/nodes/{}/qemu/{}", self.node, self.vmid)
    }

    /// Its CD-ROMs and unused disks too.
    pub fn drives(&self) -> impl Iterator<Item = Drive> {
        self.config.iter().filter_map(|(key, value)| {
            let bus = key.trim_end_matches(|c: char| c.is_ascii_digit());
            let volid = value.split(',').next()?;
            (["scsi", "virtio", "sata", "ide", "unused"].contains(&bus) && volid.contains(':'))
                .then(|| Drive { key: key.clone(), volid: volid.to_owned(), value: value.clone() })
        })
    }

    pub fn disks(&self) -> impl Iterator<Item = Drive> {
        self.drives().filter(|drive| !drive.value.contains("media=cdrom"))
    }
}

impl Deref for Vm {
    type Target = VmSummary;

    fn deref(&self) -> &VmSummary {
        &self.summary
    }
}
