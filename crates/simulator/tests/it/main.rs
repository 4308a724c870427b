//! The simulator's own tests, through its API and on a paused clock.

// A failed unwrap is a failed test, in helpers too.
#![allow(clippy::unwrap_used)]

mod cluster;
mod ha;
mod migration;
mod refusals;
