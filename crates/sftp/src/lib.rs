//! Writes files over SFTP, whole or not at all. It runs no command, so the account needs no shell.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod access;
mod error;
mod login;
mod session;

pub use access::{Access, Address, Proof};
pub use error::Error;
pub use login::log_in;
pub use session::Session;
