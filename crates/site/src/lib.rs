//! One Proxmox cluster: observes VMs, carries out the planner's steps and watches their tasks.
//!
//! Cost follows the work to do. Everything that shares an endpoint and credentials shares a
//! [`Site`], with one inventory poll and one task watcher. Nothing here sleeps on a caller's time:
//! a [`Driver`] returns at once, and wakes its owner when there is more to do.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod address_ledger;
mod address_search;
mod agent;
mod backoff;
mod cached;
mod devices;
mod driver;
mod environment;
mod error;
mod ha;
mod inventory;
mod limits;
mod metered;
mod owned_resources;
mod placement;
mod refused_tags;
mod reservations;
mod scan;
mod search;
mod site;
mod site_selection;
mod sites;
mod snapshot;
mod snippets;
mod sources;
mod storages;
mod summary;
mod task;
mod task_watcher;
mod transport;
mod unclaimed;
mod unresponsive;
mod uploads;
mod volumes;
mod watch;

use std::sync::Arc;

pub use address_ledger::AddressHolder;
pub use agent::{AddressLookup, AddressQuery, Addresses, FileLookup, FileState};
pub use driver::{Driver, DriverEvent, IN_FLIGHT, OwnerError, Progress, Report, VmOwner};
pub use environment::Environment;
pub use error::{Error, Operation};
pub use owned_resources::{OwnedResource, OwnedResources, ResourceKind};
pub use reservations::ReservationCache;
pub use site::Site;
pub use site_selection::SiteCandidate;
pub use sites::{Connection, Sites};
pub use snippets::{SnippetError, Ssh};
pub use sources::SourceError;
pub use summary::SiteSummary;
pub use transport::Fence;
pub use unclaimed::Unclaimed;

/// Asks for another reconcile of one owner. It must not block.
pub type Wake = Arc<dyn Fn() + Send + Sync>;
