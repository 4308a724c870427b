//! A simulator of the Proxmox VE API, versions 8.4 and 9.
//!
//! It follows what Proxmox's source does, awkward parts first, and refuses any route or parameter
//! that it does not model. Comments name the Proxmox function behind a quirk. It shares no code
//! with CAPVE's client, so that their mistakes cannot cancel out.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod api;
mod backend;
mod certificates;
mod controls;
mod error;
mod fault;
mod files;
mod idle;
mod locks;
mod model;
mod pages;
mod profile;
mod qemu;
mod schema;
mod server;
mod simulator;
mod timing;
mod wire;
mod worker;

pub use backend::{Backend, DiskId, DiskSource, Guest, Launch, LaunchDrive, LaunchNic, Medium};
pub use controls::{DiskSummary, VmSummary};
pub use error::SetupError;
pub use fault::{Effect, Fault};
pub use idle::{IdleGuests, SilentGuests};
pub use model::{
    Container,
    access::Grant,
    cpu::Cpu,
    disk::{DiskEvent, LoggedDisk},
    image::blank_qcow2,
    task::LoggedTask,
};
pub use profile::{NodeProfile, Profile, Release, StorageKind, StorageProfile};
pub use qemu::Qemu;
pub use server::Server;
pub use simulator::{LoggedRequest, Simulator};
pub use timing::Timing;
