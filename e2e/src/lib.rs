//! The lab: real Kubernetes, Cluster API and `capve manager` as host processes, around a simulated Proxmox.
//!
//! This crate is internal to CAPVE and offers no stable interface. It is test equipment, so its
//! errors are for people to read and not for code to match.

pub mod bench;
mod cache;
pub mod ipam;
mod kubernetes;
mod lab;
mod management;
pub mod modelled;
mod persistent_state;
mod pki;
mod processes;
mod providers;
pub mod proxmox;
pub mod pveum;
pub mod real;
mod shell;
pub mod smoke_test;
pub mod sshd;
pub mod tools;
pub mod unpacked;
mod wait;

pub use lab::{Guests, Lab};
pub use management::{Installed, Management, Settings};
pub use processes::Process;
pub use shell::{Shell, condition, documents};
pub use wait::eventually;
