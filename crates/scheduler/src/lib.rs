//! Chooses a node, storages and a VMID for a VM: filter, score, reserve.
//!
//! Nothing here does I/O or reads a clock, and the same input always gives the same answer.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod config;
mod framework;
mod ledger;
mod model;
mod plugins;
mod source;
mod storage;
mod wishes;

#[cfg(test)]
mod tests;

pub use config::{Config, ConfigError};
pub use framework::{DEFAULT_VMIDS, NoFit, Placement, Scheduler, Snapshot, VOLUME_OWNER};
pub use ledger::{Footprint, Ledger, Reservation};
pub use model::{Devices, Node, Rejection, Request, Resources, Storage, TakenDevices};
pub use source::{CloneMode, SourceCopy};
pub use storage::{Purpose, StorageWishes, Storages};
pub use wishes::{Pattern, VmIdRange, Wishes};
