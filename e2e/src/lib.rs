//! The lab: real Kubernetes, Cluster API and `capve manager` as host processes, around a simulated Proxmox.
//!
//! This crate is internal to CAPVE and offers no stable interface. It is test equipment, so its
//! errors are for people to read and not for code to match.

pub mod external_etcd;
pub mod guest;
mod kubernetes;
mod lab;
mod pki;
mod processes;
mod providers;
pub mod proxmox;
mod shell;
pub mod tools;
mod wait;

pub use lab::{Lab, Settings};
pub use processes::Process;
pub use shell::Shell;
pub use wait::eventually;
