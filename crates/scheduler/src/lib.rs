//! Chooses a node, storages and a VMID for a VM: filter, score, reserve.
//!
//! Nothing here does I/O or reads a clock, and the same input always gives the same answer.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod config;
mod constraints;
mod framework;
mod ledger;
mod moves;
mod node;
mod plugins;
mod rejection;
mod request;
mod source;
mod storage;
mod violations;
mod vmid_pattern;

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

pub use config::{Config, ConfigError};
pub use constraints::{Constraints, NodeList, Pattern, VmIdRange};
pub use framework::{DEFAULT_VMIDS, Placement, Scheduler, VOLUME_OWNER};
pub use ledger::{Footprint, Ledger, Reservation};
pub use moves::{MovableVm, Rebalance};
pub use node::{Load, Node, Snapshot, Storage};
pub use rejection::{NoFit, Rejection};
pub use request::{Affinity, Devices, GroupRule, Limits, Request, Resources, Set};
pub use source::{CloneMode, SourceCopy, SourceHardware};
pub use storage::{DiskRequest, Purpose, StorageRequest, Storages};
pub use violations::{Resident, Violation, violations};
pub use vmid_pattern::VmIdPattern;
