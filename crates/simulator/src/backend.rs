//! What runs inside the simulated VMs.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::Value;

/// The identity of a disk's contents, which lasts through renames and migrations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DiskId(pub u64);

/// What a new disk is made from.
pub enum DiskSource {
    Blank,
    /// A file's bytes, and its format by `qemu-img`'s name.
    Image(Bytes, String),
    Copy(DiskId),
    /// A linked clone of this disk, which never changes again. On LVM-thin it may be freed first.
    Base(DiskId),
}

/// What starts guests and keeps their disks. Its errors are the text that the task ends with.
#[async_trait]
pub trait Backend: Send + Sync {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String>;

    /// Fetches a URL that nothing was published at.
    async fn download(&self, _url: &str) -> Option<Bytes> {
        None
    }

    async fn make_disk(
        &self,
        _disk: DiskId,
        _source: DiskSource,
        _size: u64,
    ) -> Result<(), String> {
        Ok(())
    }

    async fn resize_disk(&self, _disk: DiskId, _size: u64) -> Result<(), String> {
        Ok(())
    }

    async fn free_disk(&self, _disk: DiskId) {}
}

/// A powered-on VM.
#[async_trait]
pub trait Guest: Send + Sync {
    fn is_running(&self) -> bool;

    /// Asks for a shutdown, which the guest is free to ignore.
    async fn press_power_button(&self);

    /// Cuts the power.
    async fn kill(&self);

    /// Whether it lets go of a PCI device that is to be unplugged.
    fn releases_devices(&self) -> bool {
        true
    }

    /// Ejects or swaps what is in a CD-ROM drive.
    async fn change_medium(&self, _drive: &str, _medium: Option<Bytes>) -> Result<(), String> {
        Ok(())
    }

    /// Runs a guest agent command, such as `guest-ping`. `None` is silence.
    async fn agent(&self, _command: &str, _arguments: Value) -> Option<Result<Value, String>> {
        None
    }
}

/// All that a guest can know about its VM.
#[derive(Clone, Debug)]
pub struct Launch {
    pub config: BTreeMap<String, String>,
    pub uuid: Option<String>,
    pub drives: Vec<LaunchDrive>,
    pub nics: Vec<LaunchNic>,
}

#[derive(Clone, Debug)]
pub struct LaunchDrive {
    /// The drive's config key, such as `scsi0`.
    pub key: String,
    pub medium: Medium,
}

#[derive(Clone, Debug)]
pub enum Medium {
    /// A disk, with the bytes of the small raw file that it stems from, if any.
    Disk(DiskId, Option<Bytes>),
    /// A CD-ROM drive's medium, if one is inserted.
    Cdrom(Option<Bytes>),
}

#[derive(Clone, Debug)]
pub struct LaunchNic {
    pub model: String,
    /// The MAC address, in lower case.
    pub mac: String,
    pub bridge: Option<String>,
}
