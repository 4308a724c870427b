//! What the controllers share: caches, credentials, pause, the claim, status writes and events.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod cache;
pub mod claim;
mod conditions;
mod context;
pub mod credentials;
mod finding;
mod objects;
pub mod site_spec;

pub use cache::{Cache, Change};
pub use conditions::Conditions;
pub use context::{Context, Scope};
pub use finding::Finding;
pub use objects::{Object, is_paused, owner_name, retry};
