//! A task that is being watched: how far it has come, how it ended, and who waits for it.

use std::{sync::Arc, time::Duration};

use capve_metrics::Metrics;
use capve_proxmox::{Client, Error, TaskOutcome, TaskProgress, Upid};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::{Wake, intervals::OVERDUE, limits::Permit};

/// A task that is over sooner costs no read of its log.
const LOG_INTERVAL: Duration = Duration::from_secs(15);
/// How long the report of a failure waits for the log that explains it.
const LOG_TIMEOUT: Duration = Duration::from_secs(3);
/// Each step costs every object that waits a write to its status.
const PERCENT_STEP: u8 = 10;
/// The kinds that may copy a disk or an image.
const TRANSFERS: [&str; 6] = ["download", "qmclone", "qmconfig", "qmcreate", "qmigrate", "qmmove"];
const OTHER_KINDS: [&str; 8] = [
    "hamigrate",
    "imgcopy",
    "imgdel",
    "qmdestroy",
    "qmshutdown",
    "qmstart",
    "qmtemplate",
    "resize",
];

/// How a task ended, or why that cannot be learnt. In the second case it may still be running.
pub type TaskEnd = Result<TaskOutcome, Error>;

pub struct Task {
    pub upid: Upid,
    pub since: Instant,
    state: Mutex<State>,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct State {
    end: Option<TaskEnd>,
    waiting: Vec<Wake>,
    /// The task's permit, which is given back when it ends, even if its owner never looks again.
    permit: Option<Permit>,
    log_read: Option<Instant>,
    /// The last progress, and when it was seen.
    progress: Option<(TaskProgress, Instant)>,
}

impl Task {
    pub fn new(upid: Upid, permit: Option<Permit>, metrics: Arc<Metrics>) -> Self {
        Self {
            upid,
            since: Instant::now(),
            state: Mutex::new(State { permit, ..State::default() }),
            metrics,
        }
    }

    /// The task's end. Until there is one, `wake` is kept, and called when that or progress comes.
    pub fn end(&self, wake: &Wake) -> Option<TaskEnd> {
        let mut state = self.state.lock();
        if state.end.is_none() && !state.waiting.iter().any(|waiting| Arc::ptr_eq(waiting, wake)) {
            state.waiting.push(wake.clone());
        }
        state.end.clone()
    }

    pub fn age(&self) -> Duration {
        self.since.elapsed()
    }

    pub fn percent(&self) -> Option<u8> {
        let (seen, _) = self.state.lock().progress?;
        Some(seen.percent? / PERCENT_STEP * PERCENT_STEP)
    }

    /// How much longer it may go without progress. Fails once someone should look.
    pub fn time_until_overdue(&self) -> Result<Duration, crate::error::Error> {
        let moved = self.state.lock().progress.map_or(self.since, |(_, at)| at);
        let left = OVERDUE.checked_sub(moved.elapsed()).filter(|left| !left.is_zero());
        left.ok_or_else(|| crate::error::Error::Overdue(self.upid.clone().into()))
    }

    pub fn is_running(&self) -> bool {
        self.state.lock().end.is_none()
    }

    /// Reads the log of a long transfer, if that is due. A failure costs only the figure.
    pub async fn follow_log(&self, client: &Client) {
        let line = {
            let mut state = self.state.lock();
            let is_due = state.log_read.unwrap_or(self.since).elapsed() >= LOG_INTERVAL;
            if !(is_due && state.end.is_none() && TRANSFERS.contains(&&*self.upid.kind)) {
                return;
            }
            state.log_read = Some(Instant::now());
            state.progress.map_or(0, |(seen, _)| seen.line)
        };
        let Ok(Some(progress)) = client.task_progress(&self.upid, line).await else { return };
        let shown = self.percent();
        let was_overdue = self.time_until_overdue().is_err();
        self.state.lock().progress = Some((progress, Instant::now()));
        if self.percent() != shown || was_overdue {
            self.state.lock().waiting.iter().for_each(|wake| wake());
        }
    }

    /// Finishes the task, with what the log says of a failure. A lock's time-out explains itself.
    pub async fn finish_with_cause(&self, client: &Client, mut end: TaskEnd) {
        if end.as_ref().is_ok_and(|outcome| !outcome.is_lock_timeout())
            && let Ok(TaskOutcome::Failed(status)) = &mut end
            && let Ok(Ok(explained)) =
                timeout(LOG_TIMEOUT, client.explain_failure(&self.upid, status)).await
        {
            *status = explained;
        }
        self.finish(end);
    }

    pub fn finish(&self, end: TaskEnd) {
        if let (Some(permit), Ok(outcome)) = (&self.state.lock().permit, &end) {
            permit.learn(outcome);
        }
        let kind = TRANSFERS.into_iter().chain(OTHER_KINDS).find(|kind| *kind == self.upid.kind);
        let result = match end {
            Ok(TaskOutcome::Succeeded { .. }) => "ok",
            Ok(TaskOutcome::Failed(_)) => "failed",
            Err(_) => "unknown",
        };
        self.metrics.task_time.observe([kind.unwrap_or("other"), result], self.age());
        let before = std::mem::replace(
            &mut *self.state.lock(),
            State { end: Some(end), ..State::default() },
        );
        before.waiting.iter().for_each(|wake| wake());
    }
}
