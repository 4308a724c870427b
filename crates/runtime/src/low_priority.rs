//! Keeps reconciles of settled objects from crowding out those that someone waits for.

use std::time::Duration;

use tokio::{sync::Semaphore, time::timeout};

const AT_ONCE: usize = 8;
/// A reconcile that takes longer is waiting for something, and must not hold the others up.
const PERMIT_TIMEOUT: Duration = Duration::from_millis(100);

/// A restart, or a change to a cluster, calls for a reconcile of each of thousands of objects.
pub struct LowPriorityLimiter(Semaphore);

impl Default for LowPriorityLimiter {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

impl LowPriorityLimiter {
    /// Runs `reconcile`, at once unless it `can_wait`. Until then it takes no memory.
    pub async fn run<F: Future>(&self, can_wait: bool, reconcile: impl FnOnce() -> F) -> F::Output {
        let permit = if can_wait { self.0.acquire().await.ok() } else { None };
        let mut reconcile = Box::pin(reconcile());
        if let Ok(output) = timeout(PERMIT_TIMEOUT, &mut reconcile).await {
            return output;
        }
        drop(permit);
        reconcile.await
    }
}
