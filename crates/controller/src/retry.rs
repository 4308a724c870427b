//! Decides when a reconcile that has failed on a call to Kubernetes is tried again.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use kube::{ResourceExt, runtime::controller::Action};
use parking_lot::Mutex;

use crate::{Context, Object, is_outdated};

const FIRST_DELAY: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// How many reconciles in a row have failed, by the object's UID.
#[derive(Default)]
pub struct Failures(Mutex<HashMap<String, u32>>);

impl Failures {
    /// Counts a failure. The delay doubles with each, and up to half of it differs between objects.
    fn next_delay(&self, uid: String) -> Duration {
        let mut hasher = DefaultHasher::new();
        uid.hash(&mut hasher);
        let mut failures = self.0.lock();
        let count = failures.entry(uid).or_default();
        count.hash(&mut hasher);
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(*count)).min(LONGEST_DELAY);
        *count += 1;
        delay.mul_f64(1.0 - (hasher.finish() % 1000) as f64 / 2000.0)
    }

    pub(crate) fn reset(&self, object: &impl Object) {
        self.0.lock().remove(&object.uid().unwrap_or_default());
    }
}

impl Context {
    /// The error policy of every controller.
    pub fn retry<K: Object>(&self, object: &K, error: &kube::Error) -> Action {
        if is_outdated(error) {
            return Action::requeue(FIRST_DELAY);
        }
        let (kind, namespace) = (K::kind(&()), object.namespace_name());
        tracing::warn!(%kind, namespace, object = object.name_any(), %error, "reconcile failed; retrying");
        Action::requeue(self.failures.next_delay(object.uid().unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn objects_that_keep_failing_back_off_and_spread_out() {
        let failures = Failures::default();
        let round =
            || BTreeSet::from_iter((0..100).map(|uid| failures.next_delay(uid.to_string())));
        assert!(round().iter().all(|delay| *delay <= FIRST_DELAY));
        (0..40).for_each(|_| drop(round()));
        let late = round();
        assert!(late.iter().all(|delay| (LONGEST_DELAY / 2..=LONGEST_DELAY).contains(delay)));
        assert!(late.len() > 50, "they come back together");
    }
}
