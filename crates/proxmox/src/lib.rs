//! A typed client for the Proxmox VE REST API, versions 8.4 and 9.
//!
//! The client never repeats a write: only its caller can know whether the VM behind a VMID is
//! still the one it meant. [`Error::may_have_landed`] tells whether a failed write could have run.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod auth;
mod client;
mod cluster;
mod config;
mod endpoint;
mod error;
mod error_text;
mod ha;
mod ids;
mod lenient;
mod mapping;
mod migration;
mod params;
mod permissions;
mod privilege;
mod qemu;
mod route;
mod size;
mod storage;
mod storage_config;
mod task;
mod task_log;
mod tls;
mod transport;

pub use auth::Credentials;
pub use client::Client;
pub use cluster::{
    Arch, EndpointNode, GuestEntry, NodeEntry, Resource, StorageEntry, StorageKind, Version,
};
pub use config::{Drive, VmConfig};
pub use endpoint::Endpoint;
pub use error::{Error, InvalidValue};
pub use error_text::TaskFailure;
pub use ha::{HaChange, HaConfig, HaResource, HaRule, HaTable};
pub use ids::{Mac, NodeName, StorageId, VmId, VolumeId};
pub use mapping::PciMapping;
pub use migration::{HostCpu, LocalDisk, MigrationCheck};
pub use params::{Params, PropertyString, Value, is_drive, is_root_only, split_tags};
pub use permissions::Permissions;
pub use privilege::{Denial, Privilege, TOKEN_NAME, role_name};
pub use qemu::{GuestInterface, Power};
pub use route::Route;
pub use size::ByteSize;
pub use storage::{Checksum, ChecksumAlgorithm, Content};
pub use storage_config::StorageConfig;
pub use task::{TaskEntry, TaskFilter, TaskOutcome, Upid};
pub use task_log::TaskProgress;
pub use tls::{Fingerprint, Trust, Untrusted};
pub use transport::{Https, Reply, Request, Transport};
