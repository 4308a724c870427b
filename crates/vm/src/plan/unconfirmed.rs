//! When a request that got no answer can no longer take effect.

use std::time::Duration;

/// How long after it was sent a request can still arrive: two hops of 30 s, and a margin.
pub const IN_FLIGHT: Duration = Duration::from_secs(75);
/// How much longer a node that does not list its tasks is waited for. With no bound, one that
/// hangs would stall every deletion.
const SILENT_NODE_TIMEOUT: Duration = Duration::from_secs(300);

/// What the nodes say of uploads and deletions of files by our user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileTasks {
    None,
    Running,
    /// None is known, but some node that could have one did not answer.
    Unknown,
}

/// Whether a request can still take effect, when [`IN_FLIGHT`] has been over for `overdue`.
pub fn can_still_land(overdue: Duration, tasks: FileTasks) -> bool {
    match tasks {
        FileTasks::None => false,
        FileTasks::Running => true,
        FileTasks::Unknown => overdue < SILENT_NODE_TIMEOUT,
    }
}
