//! Turns the spec of a ProxmoxMachine or a ProxmoxVM into the planner's and cloud-init's terms.
//!
//! [`CommonSpec`] has the fields of either kind, with shorthand resolved. [`machine`] and [`vm`] add
//! what only one kind has. Defaults are applied here, and nothing here does I/O.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod bounds;
mod builder;
mod capacity;
mod common;
mod disks;
mod domain_network;
mod error;
mod failure_domain;
pub mod fields;
mod first_boot;
mod hardware;
mod instance_type;
pub mod machine;
mod mounts;
mod network;
mod new_vm;
mod nics;
mod placement;
mod preparation;
mod routing;
mod seed;
pub mod site;
mod source;
mod ssh_keys;
mod template_size;
mod user_config;
pub mod vm;

pub use bounds::Bounds;
pub use capacity::template_status;
pub use common::CommonSpec;
pub use domain_network::DomainNetwork;
pub use error::SpecError;
pub use failure_domain::ResolvedFailureDomain;
pub use network::{AddressRequest, AllocatedAddress, AllocatedAddresses};
pub use new_vm::SpecContext;
pub use placement::MoveRules;
pub use preparation::prepared_source;
pub use seed::{SeedInputs, meta_data};
pub use source::source;
pub use template_size::OpenSize;
