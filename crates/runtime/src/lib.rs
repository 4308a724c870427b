//! What every controller needs of Kubernetes: clients, caches, guarded writes, retries, and the
//! state that is kept between reconciles. It knows nothing of Proxmox.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod cache;
pub mod kubernetes;
mod low_priority;
mod members;
mod object_states;
mod objects;
mod retry;

pub use cache::{Cache, Change, Fill};
pub use low_priority::LowPriorityLimiter;
pub use object_states::ObjectStates;
pub use objects::{KindScope, Object, is_outdated, is_paused};
pub use retry::Retries;

/// A future that ends when the controllers are to stop.
pub type Shutdown = futures::future::Shared<Running>;

/// A controller at work. It is boxed, as an unboxed future is compiled again in each crate that
/// awaits it.
pub type Running = futures::future::BoxFuture<'static, ()>;
