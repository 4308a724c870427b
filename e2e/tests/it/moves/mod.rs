//! Cordons, drains, rebalances and failing nodes. The real controllers run on a paused clock.

mod bad_nodes;
mod cordon;
mod drain;
mod ha;
mod harness;
mod hindrances;
mod matrix;
mod replacement;
mod spread;
