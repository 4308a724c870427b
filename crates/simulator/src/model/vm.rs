//! A VM: its config file, and its process if it runs.

use std::{collections::BTreeMap, sync::Arc};

use sha2::{Digest, Sha256};

use super::{
    cpu::Cpu,
    property::{self, Properties},
};
use crate::{
    backend::Guest,
    error::{Result, die},
};

pub type Config = BTreeMap<String, String>;

pub struct Vm {
    pub node: String,
    pub config: Config,
    /// Changes that wait for the next start; `None` deletes the key.
    pub pending: BTreeMap<String, Option<String>>,
    pub guest: Option<Arc<dyn Guest>>,
    /// QEMU's run state while the guest is held, such as `paused`.
    pub held: Option<&'static str>,
    /// The processor of the node that the guest started on, once a migration has noted it.
    pub started_on: Option<Cpu>,
    /// The config in each snapshot. Only migration takes notice of them.
    pub snapshots: BTreeMap<String, Config>,
}

/// A key without its number: `scsi` for `scsi0`.
pub fn family(key: &str) -> &str {
    key.trim_end_matches(|c: char| c.is_ascii_digit())
}

pub fn is_drive(key: &str) -> bool {
    ["ide", "sata", "scsi", "virtio", "efidisk", "tpmstate", "unused"].contains(&family(key))
}

/// The value of `boot`. An empty order reads back as one space (`print_bootorder`, `parse_vm_config`).
pub fn print_boot_order(devices: &[String]) -> String {
    if devices.is_empty() { " ".to_owned() } else { format!("order={}", devices.join(";")) }
}

/// A drive's settings, parsed.
#[derive(Clone)]
pub struct Drive(pub Properties);

impl Drive {
    pub fn read(text: &str) -> Self {
        Self(property::read(text, "file"))
    }

    /// The drive's volume ID; `None` for an empty CD-ROM drive or a host path.
    pub fn volid(&self) -> Option<&str> {
        let file = self.0.get("file")?;
        (file.contains(':') && !file.starts_with('/')).then_some(file)
    }

    /// The host's device or file that it passes through, if it does.
    pub fn host_path(&self) -> Option<&str> {
        self.0.get("file").map(String::as_str).filter(|file| file.starts_with('/'))
    }

    pub fn is_backed_up(&self) -> bool {
        self.0.get("backup").is_none_or(|flag| !["0", "no", "off", "false"].contains(&&**flag))
    }

    pub fn is_cdrom(&self) -> bool {
        self.0.get("media").is_some_and(|media| media == "cdrom") || self.is_cloud_init()
    }

    /// Whether it is Proxmox's own cloud-init drive, or asks for one (`drive_is_cloudinit`).
    pub fn is_cloud_init(&self) -> bool {
        self.volid().is_some_and(|volid| volid.trim_end_matches(".qcow2").ends_with("cloudinit"))
    }

    /// The config value, pointed at `volid`.
    pub fn print(mut self, volid: &str, size: u64) -> String {
        self.0.retain(|key, _| key != "import-from" && key != "format");
        self.0.insert("file".into(), volid.into());
        self.0.insert("size".into(), property::print_size(size));
        property::print(self.0, "file")
    }
}

impl Vm {
    /// The placeholder that takes a VMID while its VM is being made.
    pub fn locked(node: &str, lock: &str) -> Self {
        let config = [("lock".to_owned(), lock.to_owned())].into();
        Self {
            node: node.to_owned(),
            config,
            pending: BTreeMap::new(),
            guest: None,
            held: None,
            started_on: None,
            snapshots: BTreeMap::new(),
        }
    }

    pub fn running_guest(&self) -> Option<Arc<dyn Guest>> {
        self.guest.clone().filter(|guest| guest.is_running())
    }

    pub fn is_running(&self) -> bool {
        self.running_guest().is_some()
    }

    pub fn is_hibernated(&self) -> bool {
        self.config.get("lock").is_some_and(|lock| lock == "suspended")
    }

    pub fn run_state(&self) -> &'static str {
        if self.is_running() { self.held.unwrap_or("running") } else { "stopped" }
    }

    pub fn name(&self, vmid: u32) -> String {
        self.config.get("name").cloned().unwrap_or_else(|| format!("VM {vmid}"))
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.config.get(flag).is_some_and(|value| value == "1")
    }

    pub fn cpus(&self) -> u64 {
        let count = |key: &str| self.config.get(key).and_then(|count| count.parse::<u64>().ok());
        count("vcpus")
            .unwrap_or(count("cores").unwrap_or(1).saturating_mul(count("sockets").unwrap_or(1)))
    }

    pub fn memory_bytes(&self) -> u64 {
        let memory = self.config.get("memory").map(|text| property::read(text, "current"));
        memory.and_then(|memory| memory.get("current")?.parse::<u64>().ok()).unwrap_or(512) << 20
    }

    pub fn drives(&self) -> Vec<(String, Drive)> {
        let drives = self.config.iter().filter(|(key, _)| is_drive(key));
        drives.map(|(key, text)| (key.clone(), Drive::read(text))).collect()
    }

    /// The drives in force, and then those that wait for the next start.
    pub fn drives_with_pending(&self) -> Vec<(String, Drive)> {
        let pending = self.pending.iter().filter(|(key, _)| is_drive(key));
        let pending =
            pending.filter_map(|(key, text)| Some((key.clone(), Drive::read(text.as_ref()?))));
        self.drives().into_iter().chain(pending).collect()
    }

    /// The devices in the boot order that is in force. A legacy order names none.
    pub fn boot_order(&self) -> Vec<String> {
        let order = self.config.get("boot").and_then(|boot| boot.strip_prefix("order="));
        property::split_list(order.unwrap_or_default()).map(String::from).collect()
    }

    /// Lists the volume as unused, unless the config names it already.
    pub fn add_unused(&mut self, volid: &str) {
        if self.drives().iter().any(|(_, drive)| drive.volid() == Some(volid)) {
            return;
        }
        let mut slots = (0..).map(|index| format!("unused{index}"));
        let slot = slots.find(|slot| !self.config.contains_key(slot));
        self.config.extend(slot.map(|slot| (slot, volid.to_owned())));
    }

    /// The config with its pending changes made.
    pub fn next_config(&self) -> Config {
        let kept = self.config.iter().filter(|(key, _)| !self.pending.contains_key(*key));
        let changed = self.pending.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        kept.chain(changed).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// A hash of the config file, as long as Proxmox's SHA-1.
    pub fn digest(&self) -> String {
        hex::encode(&Sha256::digest(format!("{:?}{:?}", self.config, self.pending))[..20])
    }

    pub fn check_digest(&self, digest: Option<&str>) -> Result<()> {
        if digest.is_some_and(|digest| digest != self.digest()) {
            die!("checksum mismatch (file change by other user?)");
        }
        Ok(())
    }

    pub fn check_lock(&self) -> Result<()> {
        match self.config.get("lock") {
            Some(lock) => die!("VM is locked ({lock})"),
            None => Ok(()),
        }
    }

    pub fn check_protection(&self, refusal: &str) -> Result<()> {
        if self.is_set("protection") {
            die!("{refusal} - protection mode enabled");
        }
        Ok(())
    }
}
