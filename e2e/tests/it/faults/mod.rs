//! The safety rules under faults, through the real planner, site, client and simulator.

mod audit;
mod cases;
mod history;
mod matrix;
mod soak;
