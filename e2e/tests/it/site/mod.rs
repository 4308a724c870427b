//! Machines on a paused clock, through the real planner, site and client.

mod addresses;
mod creation;
mod deletion;
mod hardware;
mod placement;

pub use hardware::{every_option, root_options};
