//! One Proxmox cluster: its shared reads, its tasks, its images, and the room on it.
//!
//! Cost follows the work to do. Everything that shares an endpoint and credentials shares a
//! [`Site`], with one inventory poll and one task watcher. Nothing here sleeps on a caller's time:
//! whoever waits leaves a [`Wake`].
//!
//! This crate is internal to CAPVE and offers no stable interface.

pub mod backoff;
mod cached;
mod environment;
mod error;
mod images;
pub mod intervals;
pub mod limits;
mod metered;
mod node_states;
mod owned_resources;
mod placement;
pub mod reader;
mod refused_tags;
mod reservations;
mod shared;
mod site;
mod sites;
mod snippets;
pub mod storages;
pub mod tasks;
mod transport;
mod unclaimed;
mod uploads;
mod watch;

use std::sync::Arc;

pub use environment::Environment;
pub use error::{Error, Operation, SnippetError, SourceError};
pub use images::{Builder, Readiness};
pub use node_states::{Cordon, FAILING_TTL, NodeStates, SiteNodeStates};
pub use owned_resources::{OwnedResource, OwnedResources, ResourceKind, owned_resources};
pub use placement::{SiteCandidate, SiteSummary};
pub use reservations::{
    AddressHolder, AddressReservation, MoveReservation, ReservationCache, VmSize,
};
pub use site::{Connection, Site, with_site_timeout};
pub use sites::Sites;
pub use snippets::Ssh;
pub use transport::Fence;
pub use unclaimed::{Unclaimed, unclaimed};
pub use watch::Watch;

/// A callback that asks for another reconcile of one owner. It must not block.
pub type Wake = Arc<dyn Fn() + Send + Sync>;
