//! A machine's disks.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// The name of the disk that is made from the image.
pub const ROOT: &str = "root";

/// A disk. The one named `root` is made from the image; any other starts blank.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[x_kube(validation = Rule::new("self.name != 'root' || !has(self.keep) || !self.keep").message("the root disk cannot be kept").field_path(".keep"))]
#[x_kube(validation = Rule::new("self.name == 'root' || !has(self.size) || !self.size.startsWith('+')").message("only the root disk has a size to add to").field_path(".size"))]
#[x_kube(validation = Rule::new("!has(self.keep) || !self.keep || !has(self.format) || self.format == 'raw'").message("a kept disk is always raw").field_path(".format"))]
#[x_kube(validation = Rule::new("self.name != 'root' || !(has(self.mountPoint) || has(self.filesystem))").message("the root disk has its image's file system, and is mounted at /").field_path(".mountPoint"))]
pub struct Disk {
    /// The disk's name. The guest sees the serial number `capve-<name>` on all but the root disk.
    #[schemars(length(max = 14), regex(pattern = r"^[a-z][a-z0-9-]*$"))]
    pub name: String,
    /// The disk's size in binary units, such as `100G`. Required, except for the root disk: see
    /// `hardware.disk`.
    #[schemars(length(max = 24))]
    #[x_kube(validation = Rule::new("self.matches('^[+]?([0-9]+([.][0-9]+)? ?[KMGTkmgt][iI]?[bB]?|[0-9]{7,}([.][0-9]+)?)$') || self == '+0'").message("must be a size with a unit, such as 100G"))]
    pub size: Option<String>,
    /// The disk's storage. Default: the root disk's, which defaults to the machine's `storage`.
    #[schemars(length(max = 128), regex(pattern = r"^[a-zA-Z][a-zA-Z0-9._-]*[a-zA-Z0-9]$"))]
    pub storage: Option<String>,
    /// The disk's format. `qcow2`, which allows snapshots, needs a file-based storage, such as a
    /// directory or NFS. Default: the format of its image or template, or else `raw`.
    pub format: Option<DiskFormat>,
    /// Whether the disk outlives the machine. On local storage, such a disk keeps the VM from
    /// migrating. Default: false.
    pub keep: Option<bool>,
    /// Whether the guest sees the disk as an SSD. Default: true.
    pub ssd: Option<bool>,
    /// Whether space that the guest frees goes back to the storage. Default: true.
    pub discard: Option<bool>,
    /// Whether the disk has an I/O thread of its own. Default: true.
    pub iothread: Option<bool>,
    /// The disk's cache mode on the host. Default: `none`, which is safe for etcd.
    pub cache: Option<Cache>,
    /// Whether Proxmox's backups include the disk. Default: true.
    pub backup: Option<bool>,
    /// Where the guest mounts the disk, such as `/var/lib/etcd`. At the first boot a blank disk gets
    /// a file system, and a copy of what the image has there. It needs cloud-init. Default: the disk
    /// stays blank.
    #[schemars(length(max = 255), regex(pattern = r"^(/[.]?[a-zA-Z0-9_-][a-zA-Z0-9_.-]*)+/?$"))]
    pub mount_point: Option<String>,
    /// The file system for `mountPoint`. The image must have its `mkfs`. Default: `ext4`.
    pub filesystem: Option<Filesystem>,
}

/// The file system of a data disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Filesystem {
    Ext4,
    Xfs,
}

/// How a disk is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum DiskFormat {
    Raw,
    Qcow2,
}

/// One of QEMU's cache modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[derive(strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Cache {
    None,
    Directsync,
    Writethrough,
    Writeback,
    Unsafe,
}
