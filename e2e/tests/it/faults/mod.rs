//! The safety rules under faults, through the real planner, site, client and simulator.

mod addresses;
mod audit;
mod cases;
mod controllers;
mod cost;
mod domains;
mod history;
pub mod images;
pub mod machine_harness;
pub mod matrix;
mod outages;
mod progress;
mod snippets;
mod soak;
