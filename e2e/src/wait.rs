//! Polls for changes that cannot be watched.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

const FASTEST_POLL: Duration = Duration::from_millis(250);
const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// Calls `check` until it succeeds. After `seconds`, fails with its last error.
pub async fn eventually<T, F: Future<Output = Result<T>>>(
    what: &str,
    seconds: u64,
    check: impl Fn() -> F,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed().as_secs() >= seconds => {
                return Err(error).with_context(|| format!("waited {seconds} s for {what}"));
            }
            // A long wait must not take the CPU from what it waits for.
            Err(_) => sleep((started.elapsed() / 10).clamp(FASTEST_POLL, SLOWEST_POLL)).await,
        }
    }
}
