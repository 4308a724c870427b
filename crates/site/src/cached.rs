//! A value that many callers need and one fetches.

use std::time::Duration;

use capve_proxmox::Error;
use tokio::{sync::Mutex, time::Instant};

pub struct Cached<T>(Mutex<Option<Fetched<T>>>);

struct Fetched<T> {
    began: Instant,
    ended: Instant,
    result: Result<T, Error>,
}

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Cached<T> {
    /// The last value, unless its fetch has failed or another is under way.
    pub fn peek(&self) -> Option<T> {
        self.0.try_lock().ok()?.as_ref()?.result.clone().ok()
    }

    /// A value whose fetch began less than `max_age` before this call; with zero, after it.
    /// A failure is shared with those who were waiting for it, and with no one later.
    pub async fn get(
        &self,
        max_age: Duration,
        fetch: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let asked = Instant::now();
        let mut slot = self.0.lock().await;
        let usable = slot.as_ref().filter(|last| match last.result {
            Ok(_) => last.began + max_age > asked,
            Err(_) => last.ended > asked,
        });
        if let Some(last) = usable {
            return last.result.clone();
        }
        let began = Instant::now();
        let result = fetch.await;
        *slot = Some(Fetched { began, ended: Instant::now(), result: result.clone() });
        result
    }
}
