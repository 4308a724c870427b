//! What the controllers share: caches, credentials, pause, the claim, addresses from pools,
//! status writes and events.
//!
//! This crate is internal to CAPVE and offers no stable interface.

pub mod abandoned;
pub mod bootstrap;
mod cache;
pub mod claim;
pub mod cleanup;
mod condition_detail;
mod conditions;
pub mod connection;
mod context;
pub mod credentials;
pub mod events;
pub mod images;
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
pub mod reconciler;
pub mod records;
mod retry;

pub use cache::{Cache, Change};
pub use condition_detail::{ConditionDetail, snippet_reason_and_remedy};
pub use conditions::Conditions;
pub use context::{Context, Scope};
pub use object_states::ObjectStates;
pub use objects::{Object, is_outdated, is_paused};
