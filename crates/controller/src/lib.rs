//! What the controllers share: caches, credentials, pause, the claim, addresses from pools, the
//! reading of specs, status writes and events.
//!
//! This crate is internal to CAPVE and offers no stable interface.

pub mod abandoned;
mod cache;
pub mod claim;
pub mod cleanup;
mod condition_detail;
mod conditions;
pub mod connection;
mod context;
pub mod credentials;
mod domain;
pub mod events;
pub mod fields;
pub mod ipam;
pub mod kubernetes;
mod low_priority;
mod members;
mod metrics;
mod moves;
mod object_states;
mod objects;
pub mod orphans;
pub mod progress;
pub mod records;
mod retry;
pub mod seed;
pub mod site_spec;
pub mod translate;

pub use cache::{Cache, Change};
pub use condition_detail::{ConditionDetail, snippet_reason_and_remedy};
pub use conditions::Conditions;
pub use context::{Context, Scope};
pub use domain::ResolvedFailureDomain;
pub use low_priority::LowPriorityLimiter;
pub use object_states::ObjectStates;
pub use objects::{Object, is_outdated, is_paused, owner_name};
