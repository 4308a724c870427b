//! What the controllers share: caches, credentials, pause, the claim, addresses from pools, the
//! reading of specs, status writes and events.
//!
//! This crate is internal to CAPVE and offers no stable interface.

pub mod abandoned;
mod backlog;
mod cache;
pub mod claim;
pub mod cleanup;
mod conditions;
pub mod connection;
mod context;
pub mod credentials;
mod domain;
pub mod events;
pub mod fields;
mod finding;
pub mod ipam;
pub mod kubernetes;
pub mod makings;
mod members;
mod metrics;
mod moves;
mod objects;
pub mod orphans;
pub mod progress;
pub mod records;
mod retry;
pub mod site_spec;
mod trackers;
pub mod translate;

pub use backlog::Backlog;
pub use cache::{Cache, Change};
pub use conditions::Conditions;
pub use context::{Context, Scope};
pub use domain::Domain;
pub use finding::{Finding, judge_snippets};
pub use objects::{Object, is_outdated, is_paused, owner_name};
pub use trackers::Trackers;
