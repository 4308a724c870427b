//! Machines on a paused clock, through the real planner, site and client.

mod addresses;
pub mod affinity;
mod bases;
mod creation;
mod deletion;
pub mod ha;
mod ha_rules;
mod hardware;
mod hosts;
mod inheritance;
mod placement;
mod sources;
mod uploads;

pub use hardware::{every_disk, every_option, map_gpus, root_options};
