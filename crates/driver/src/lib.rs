//! Drives one VM: observes it, carries out the planner's steps, and asks its guest agent.
//!
//! Nothing here sleeps on a caller's time: a [`Driver`] returns at once, and wakes its owner when
//! there is more to do.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod address_search;
mod agent;
mod driver;
mod quota;
mod report;
mod search;
mod volumes;

pub use agent::{
    AddressLookup, AddressQuery, AddressWatch, Addresses, BuildWatch, FileLookup, FileState,
};
pub use driver::{Driver, OwnerError, VmOwner, past_tasks};
pub use quota::{check_allowed, namespace_usage};
pub use report::{DriverEvent, Progress, Report};
pub use search::may_have_vm_of;
