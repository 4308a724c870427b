//! What CAPVE needs of a Proxmox cluster, and whether one has it. Everything here only reads.
//!
//! `capve check` prints these checks, and the cluster controller reports them as conditions.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod check;
mod dry_run;
mod examine;
mod ha;
mod needs;
mod privileges;
pub mod role;
mod snippets;
mod sources;

pub use check::{Check, Status, Topic};
pub use dry_run::{PlannedPlacement, dry_run};
pub use examine::{Depth, Examination, check_version, examine};
pub use needs::{MachineSet, Needs};
