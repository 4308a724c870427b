//! Polling, for what no one announces.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(250);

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
            Err(_) => sleep(POLL).await,
        }
    }
}
