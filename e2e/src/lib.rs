//! The lab: real Kubernetes, Cluster API and `capve manager` as host processes, around a simulated Proxmox.
//!
//! This crate is internal to CAPVE and offers no stable interface. It is test equipment, so its
//! errors are for people to read and not for code to match.

mod cache;
mod kubernetes;
mod lab;
pub mod modelled;
mod pki;
mod processes;
mod providers;
pub mod proxmox;
pub mod real;
mod shell;
pub mod tools;
pub mod validators;
mod wait;

pub use lab::{Guests, Lab, Settings};
pub use processes::Process;
pub use shell::Shell;
pub use wait::eventually;
