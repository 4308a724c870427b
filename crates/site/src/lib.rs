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
mod books;
mod cached;
mod census;
mod choice;
mod devices;
mod driver;
mod error;
mod ha;
mod inventory;
mod limits;
mod link;
mod metered;
mod placement;
mod refused_tags;
mod scan;
mod search;
mod silence;
mod site;
mod sites;
mod snippets;
mod sources;
mod storages;
mod survey;
mod tally;
mod task;
mod task_watcher;
mod unclaimed;
mod uploads;
mod volumes;
mod watch;
mod world;

use std::sync::Arc;

pub use address_ledger::AddressHolder;
pub use agent::{AddressLookup, AddressQuery, Addresses, FileLookup, FileState};
pub use books::Books;
pub use census::{Census, Item, ItemKind};
pub use choice::Offer;
pub use driver::{Driver, IN_FLIGHT, Keeper, KeeperError, Note, Progress, Report};
pub use error::{Error, Operation};
pub use link::Fence;
pub use site::Site;
pub use sites::{Connection, Sites};
pub use snippets::{SnippetError, Ssh};
pub use sources::SourceError;
pub use survey::Survey;
pub use unclaimed::Unclaimed;
pub use world::World;

/// Asks for another pass over one owner. It must not block.
pub type Wake = Arc<dyn Fn() + Send + Sync>;
