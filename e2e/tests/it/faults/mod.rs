//! The safety rules under faults, through the real planner, site, client and simulator.

mod audit;
mod cases;
mod controllers;
mod history;
mod matrix;
mod outages;
mod scene;
mod soak;
