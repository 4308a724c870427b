//! ProxmoxVMs. All but `kubectl` run the real controllers on a paused clock.

mod drift;
mod edits;
mod ha;
mod images;
mod kubectl;
mod matrix;
mod ownership;
mod pools;
mod sites;
mod sources;
pub mod vm_harness;
