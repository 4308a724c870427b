//! What can go wrong at a site.

use std::fmt;

use capve_proxmox::{NodeName, StorageId, TaskFailure, Upid, VmId, VolumeId};
use capve_scheduler::NoFit;
use capve_sftp::Address;
use capve_vm::TemplateSelector;

/// Something that Proxmox is asked to do for a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Download,
    BuildBase,
    UploadSeed,
    Create,
    ConfigureClone,
    ImportSeed,
    MoveDisk,
    AttachKept,
    Resize,
    Start,
    Configure,
    ChangeHa,
    Migrate,
    ShutDown,
    Destroy,
    DeleteSeed,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Download => "downloading the image",
            Self::UploadSeed => "uploading the seed",
            Self::Create => "creating the VM",
            Self::BuildBase => "building the base template",
            Self::ConfigureClone => "setting the clone up",
            Self::ImportSeed => "putting the seed on a disk of the VM's own",
            Self::MoveDisk => "moving the disk to its storage",
            Self::AttachKept => "adding a disk that is to be kept",
            Self::Resize => "growing the disk",
            Self::Start => "starting the VM",
            Self::Configure => "changing the VM's config",
            Self::ChangeHa => "changing the VM's HA entries",
            Self::Migrate => "migrating the VM",
            Self::ShutDown => "shutting the VM down",
            Self::Destroy => "destroying the VM",
            Self::DeleteSeed => "deleting the seed",
        })
    }
}

/// None of these is final: whatever failed is tried again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A read failed.
    #[error(transparent)]
    Read(#[from] capve_proxmox::Error),
    #[error("{operation} failed: {cause}")]
    Request { operation: Operation, cause: capve_proxmox::Error },
    #[error("{operation} failed on {node}: {cause}")]
    Task { operation: Operation, node: NodeName, cause: TaskFailure },
    #[error("snippets cannot be written on {node}: {cause}")]
    Snippets { node: NodeName, cause: SnippetError },
    #[error("{0} was reported done, but has not taken effect")]
    NoEffect(Operation),
    #[error("a task on {node} has shown no progress for 5 minutes ({0})", node = .0.node)]
    Overdue(Box<Upid>),
    #[error(transparent)]
    NoFit(#[from] NoFit),
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error("{}", capve_vm::BlockReason::NoQuorum)]
    NoQuorum,
    #[error(
        "the disk {volume} is attached to VM {vmid} too, so it is left as it is; detach it from one of the two, or give the entry another name for a new disk"
    )]
    VolumeInUse { volume: VolumeId, vmid: VmId },
    #[error(
        "the disk {volume} has been used before, and a VM that the credentials may not see could have it; if none has, run `qm set {vmid} --{key} {volume}`, or give the entry another name for a new disk"
    )]
    VolumeUnproven { volume: VolumeId, vmid: VmId, key: String },
    /// The spec or its bootstrap data asks for something that cannot be made.
    #[error("{0}")]
    Invalid(String),
    /// The owner could not record the claim or render the seed.
    #[error("{0}")]
    Owner(String),
}

impl Error {
    /// What was being done, if anything but looking.
    pub fn operation(&self) -> Option<Operation> {
        match self {
            Self::Request { operation, .. }
            | Self::Task { operation, .. }
            | Self::NoEffect(operation) => Some(*operation),
            Self::VolumeInUse { .. } | Self::VolumeUnproven { .. } => Some(Operation::AttachKept),
            Self::Snippets { .. } => Some(Operation::UploadSeed),
            Self::Read(_)
            | Self::Overdue(_)
            | Self::NoFit(_)
            | Self::Source(_)
            | Self::Invalid(_)
            | Self::NoQuorum
            | Self::Owner(_) => None,
        }
    }

    pub fn refused_tag(&self) -> Option<String> {
        match self {
            Self::Request { cause, .. } => cause.refused_tag(),
            Self::Task { cause, .. } => cause.refused_tag(),
            _ => None,
        }
    }

    /// Whether a read got no answer at all.
    pub fn is_outage(&self) -> bool {
        use capve_proxmox::Error::{Unanswered, Unreachable};
        matches!(self, Self::Read(Unreachable(_) | Unanswered(_)))
    }
}

/// Why a root disk cannot be made from its source. Each message says what would help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SourceError {
    #[error("no {kind} has {0}; make one, or correct {field}", kind = .0.kind(), field = .0.field())]
    NoTemplate(TemplateSelector),
    #[error("VM {vmid} is {found}, not a{} {} with {wanted}; correct {}", if .wanted.is_ordinary { "n" } else { "" }, .wanted.kind(), .wanted.field())]
    Disagreement { vmid: VmId, found: String, wanted: TemplateSelector },
    #[error("the {}s {} and {} both have {wanted}; add a vmID to {}", .wanted.kind(), .vmids[0], .vmids[1], .wanted.field())]
    Ambiguous { vmids: [VmId; 2], wanted: TemplateSelector },
    #[error("template {0} has no disk; name another")]
    NoDisk(VmId),
    #[error(
        "{key} of VM {vmid} is a device of the host, which cannot be copied; detach it until the copy has been made"
    )]
    HostDevice { vmid: VmId, key: String },
    #[error(
        "VM {0} is running, and Proxmox copies a TPM only from a stopped VM; stop it, or set hardware.tpm to true for a blank one or to false for none"
    )]
    RunningTpm(VmId),
    #[error("the disk of template {0} allows no linked clones; set cloneMode to Auto")]
    NotLinkable(VmId),
    #[error("no node that answers lists {0}; upload it, or correct the field that names it")]
    NoVolume(VolumeId),
    #[error(
        "the credentials lack VM.Clone; paste what `capve role` prints, with --template-pool for a template in another pool"
    )]
    MayNotClone,
    #[error(
        "the credentials lack VM.Migrate, which takes a prepared image to another node; paste what `capve role` prints"
    )]
    MayNotMigrate,
    #[error("no copy of the prepared image is within reach; it is built again")]
    Unprepared,
    #[error("the VMIDs for a base template are all taken ({} and on); free one, or set cloneMode to Full", .0.iter().map(VmId::to_string).collect::<Vec<_>>().join(", "))]
    NoRoomForBase(Vec<VmId>),
}

/// Why snippets cannot be put on a node.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnippetError {
    #[error("there is no SSH login")]
    NoLogin,
    #[error("there is no storage {0} that allows snippets")]
    NoFolder(StorageId),
    #[error("SSH to {address}: {cause}")]
    Ssh { address: Address, cause: capve_sftp::Error },
    #[error("Proxmox does not see the files that were written through {0}")]
    Unseen(Address),
}
