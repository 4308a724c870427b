//! Decides when a reconcile that has failed on a call to Kubernetes is tried again.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use kube::{ResourceExt, runtime::controller::Action};
use parking_lot::Mutex;

use crate::{Object, is_outdated};

const FIRST_DELAY: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// The delays that are left for each object whose reconciles keep failing, by its UID.
#[derive(Default)]
pub struct Retries(Mutex<HashMap<String, ExponentialBackoff>>);

impl Retries {
    /// Counts a failure. The delay doubles with each, and up to half of it differs between objects.
    fn next_delay(&self, uid: String) -> Duration {
        let builder = ExponentialBuilder::new()
            .with_min_delay(FIRST_DELAY / 2)
            .with_max_delay(LONGEST_DELAY / 2)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(BuildHasherDefault::<DefaultHasher>::new().hash_one(&uid));
        self.0.lock().entry(uid).or_insert_with(|| builder.build()).next().unwrap_or(LONGEST_DELAY)
    }

    pub fn reset(&self, object: &impl Object) {
        self.0.lock().remove(&object.uid().unwrap_or_default());
    }

    /// The error policy of every controller.
    pub fn after_failure<K: Object>(&self, object: &K, error: &kube::Error) -> Action {
        if is_outdated(error) {
            return Action::requeue(FIRST_DELAY);
        }
        let kind = K::kind(&());
        let namespace = object.namespace_name();
        tracing::warn!(%kind, namespace, object = object.name_any(), %error, "reconcile failed; retrying");
        Action::requeue(self.next_delay(object.uid().unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn objects_that_keep_failing_back_off_and_spread_out() {
        let retries = Retries::default();
        let round = || BTreeSet::from_iter((0..100).map(|uid| retries.next_delay(uid.to_string())));
        assert!(round().iter().all(|delay| *delay <= FIRST_DELAY));
        (0..40).for_each(|_| drop(round()));
        let late = round();
        assert!(late.iter().all(|delay| (LONGEST_DELAY / 2..=LONGEST_DELAY).contains(delay)));
        assert!(late.len() > 50, "they come back together");
    }
}
