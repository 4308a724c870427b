//! Remembers the tags that the datacenter keeps for its administrators, so that ours are left out.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long until a refused tag is tried again. The administrator may have allowed it meanwhile.
const TTL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct RefusedTags(Mutex<HashMap<String, Instant>>);

impl RefusedTags {
    pub fn add(&self, tag: String) {
        self.0.lock().insert(tag, Instant::now());
    }

    pub fn contains(&self, tag: &str) -> bool {
        self.0.lock().get(tag).is_some_and(|since| since.elapsed() < TTL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refused_tag_is_tried_again_later() {
        let refused = RefusedTags::default();
        refused.add("worker".into());
        assert!(refused.contains("worker") && !refused.contains("other"));
        tokio::time::sleep(TTL).await;
        assert!(!refused.contains("worker"));
    }
}
