//! What the controllers share: the reconcile of a VM's owner, its claim, credentials, addresses
//! from pools, conditions and events.
//!
//! This crate is internal to CAPVE and offers no stable interface.

pub mod abandoned;
pub mod bootstrap;
pub mod builds;
pub mod claim;
pub mod cleanup;
mod conditions;
pub mod connection;
mod context;
pub mod credentials;
pub mod events;
pub mod identity;
pub mod images;
pub mod ipam;
pub mod metrics;
pub mod migrations;
mod moves;
mod orphan_list;
pub mod orphans;
pub mod progress;
pub mod reconciler;
pub mod records;
pub mod secret_finalizer;
mod violations;
mod wake_ups;

pub use conditions::Conditions;
pub use context::{Context, Scope};
