//! The shape and speed of a simulated cluster.

use crate::Timing;

/// A line of Proxmox VE releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Release {
    #[value(name = "8.4")]
    V8,
    #[value(name = "9")]
    V9,
}

/// What a simulator starts with. The first node takes the connections by default.
#[derive(Clone, Debug)]
pub struct Profile {
    pub name: String,
    pub release: Release,
    pub nodes: Vec<NodeProfile>,
    pub storages: Vec<StorageProfile>,
    pub timing: Timing,
}

#[derive(Clone, Debug)]
pub struct NodeProfile {
    pub name: String,
    pub cores: u64,
    pub memory_gib: u64,
    pub bridges: Vec<String>,
    /// The MTU of every bridge.
    pub mtu: u32,
    /// Whether it is an `aarch64` host, and not an `x86_64` one.
    pub is_arm: bool,
}

#[derive(Clone, Debug)]
pub struct StorageProfile {
    pub name: String,
    pub kind: StorageKind,
    /// Content types, separated by commas.
    pub content: String,
    pub size_gib: u64,
    /// Where the nodes have its files, if it holds any.
    pub path: String,
    /// Whether a directory is marked as shared. Other kinds are shared or not by nature.
    pub shared: bool,
    /// Whether ZFS reserves no space for a disk. Only the installer's `local-zfs` is so by default.
    pub sparse: bool,
    pub disabled: bool,
    /// The only nodes that have it; all if empty.
    pub nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageKind {
    Dir,
    Nfs,
    Lvm,
    LvmThin,
    Zfs,
    Rbd,
    /// LINBIT's plugin, whose generated names do not start with `vm-`.
    Linstor,
}

impl Profile {
    /// Nodes `pve1`, `pve2` and so on, each with the storages and bridge of a fresh installation of 9.
    pub fn cluster(release: Release, nodes: usize) -> Self {
        let node = |number| NodeProfile {
            name: format!("pve{number}"),
            cores: 64,
            memory_gib: 256,
            bridges: vec!["vmbr0".to_owned()],
            mtu: 1500,
            is_arm: false,
        };
        Self {
            name: "simulated".to_owned(),
            release,
            nodes: (1..=nodes).map(node).collect(),
            storages: vec![
                StorageProfile::new("local", StorageKind::Dir, "backup,import,iso,vztmpl", 100),
                StorageProfile::new("local-lvm", StorageKind::LvmThin, "images,rootdir", 2048),
            ],
            timing: Timing::default(),
        }
    }

    /// One small host that is in no cluster, installed on ZFS.
    pub fn standalone() -> Self {
        let mut profile = Self::cluster(Release::V9, 1);
        (profile.nodes[0].cores, profile.nodes[0].memory_gib) = (8, 32);
        profile.storages[1] =
            StorageProfile::new("local-zfs", StorageKind::Zfs, "images,rootdir", 450);
        profile
    }

    /// Three nodes as the installer of 8.4 leaves them, with no storage that allows `import`.
    pub fn stock_8_4() -> Self {
        let mut profile = Self::cluster(Release::V8, 3);
        profile.storages[0].content = "backup,iso,vztmpl".to_owned();
        profile
    }

    /// Three nodes that share a Ceph pool for disks and an NFS export for files.
    pub fn shared_storage() -> Self {
        Self::cluster(Release::V9, 3).with_shared_storages()
    }

    pub fn with_shared_storages(mut self) -> Self {
        self.storages.extend([
            StorageProfile::new("ceph", StorageKind::Rbd, "images,rootdir", 8192),
            StorageProfile::new("nfs", StorageKind::Nfs, "import,iso", 1024),
        ]);
        self
    }
}

impl StorageProfile {
    pub fn new(name: &str, kind: StorageKind, content: &str, size_gib: u64) -> Self {
        let path =
            if name == "local" { "/var/lib/vz".to_owned() } else { format!("/mnt/pve/{name}") };
        Self {
            name: name.to_owned(),
            kind,
            content: content.to_owned(),
            size_gib,
            path,
            shared: false,
            sparse: name == "local-zfs",
            disabled: false,
            nodes: Vec::new(),
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared
            || matches!(self.kind, StorageKind::Nfs | StorageKind::Rbd | StorageKind::Linstor)
    }

    /// Whether it is enabled, and not restricted to other nodes.
    pub(crate) fn is_enabled_on(&self, node: &str) -> bool {
        !self.disabled && (self.nodes.is_empty() || self.nodes.iter().any(|name| name == node))
    }

    /// Whether a disk takes its whole size as soon as it is made.
    pub(crate) fn is_thick(&self) -> bool {
        self.kind == StorageKind::Lvm || (self.kind == StorageKind::Zfs && !self.sparse)
    }

    /// Where the nodes have the file of `volid`.
    pub(crate) fn path_of(&self, volid: &str) -> String {
        let name = volid.split_once(':').map_or(volid, |(_, name)| name);
        let folder = match name.split('/').next() {
            Some("iso") => "template/",
            Some("import" | "snippets") => "",
            _ => "images/",
        };
        format!("{}/{folder}{name}", self.path)
    }

    pub(crate) fn snippet_folder(&self) -> Option<String> {
        self.allows("snippets").then(|| format!("{}/snippets", self.path))
    }

    pub(crate) fn allows(&self, content: &str) -> bool {
        self.content.split(',').any(|allowed| allowed == content)
    }
}

impl StorageKind {
    pub(crate) fn plugin(self) -> &'static str {
        match self {
            Self::Dir => "dir",
            Self::Nfs => "nfs",
            Self::Lvm => "lvm",
            Self::LvmThin => "lvmthin",
            Self::Zfs => "zfspool",
            Self::Rbd => "rbd",
            Self::Linstor => "drbd",
        }
    }

    /// Whether a template's disks become bases for linked clones.
    pub(crate) fn has_bases(self) -> bool {
        !matches!(self, Self::Lvm | Self::Linstor)
    }

    pub(crate) fn holds_files(self) -> bool {
        matches!(self, Self::Dir | Self::Nfs)
    }

    /// The number of bytes to a multiple of which disks are rounded up.
    pub(crate) fn granularity(self) -> u64 {
        match self {
            Self::Lvm | Self::LvmThin => 4 << 20,
            Self::Zfs => 1 << 20,
            Self::Dir | Self::Nfs | Self::Rbd | Self::Linstor => 1 << 10,
        }
    }
}
