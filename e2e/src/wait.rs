//! Polls for changes that cannot be watched.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// Calls `check` until it succeeds. After `seconds`, fails with its last error.
///
/// Most checks run kubectl, which must not take the CPU from what they wait for.
pub async fn eventually<T, F: Future<Output = Result<T>>>(
    what: &str,
    seconds: u64,
    check: impl Fn() -> F,
) -> Result<T> {
    poll(what, seconds, check, |waited| (waited / 4).max(Duration::from_millis(500))).await
}

/// Like `eventually`, for a check that costs little and so can be made more often.
pub(crate) async fn soon<T, F: Future<Output = Result<T>>>(
    what: &str,
    seconds: u64,
    check: impl Fn() -> F,
) -> Result<T> {
    poll(what, seconds, check, |waited| (waited / 10).max(Duration::from_millis(250))).await
}

async fn poll<T, F: Future<Output = Result<T>>>(
    what: &str,
    seconds: u64,
    check: impl Fn() -> F,
    pause_after: fn(Duration) -> Duration,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed().as_secs() >= seconds => {
                return Err(error).with_context(|| format!("waited {seconds} s for {what}"));
            }
            Err(_) => sleep(pause_after(started.elapsed()).min(SLOWEST_POLL)).await,
        }
    }
}
