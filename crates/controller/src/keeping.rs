//! What every controller that drives VMs needs.

use std::sync::Arc;

use capve_site::{KeeperError, Wake};
use futures::channel::mpsc::UnboundedSender;
use kube::runtime::reflector::ObjectRef;

use crate::{Finding, Object};

/// Sends `object` down the channel that its controller listens on.
pub fn wake<K: Object>(wake_ups: &UnboundedSender<ObjectRef<K>>, object: &K) -> Wake {
    let (wake_ups, key) = (wake_ups.clone(), ObjectRef::from_obj(object));
    Arc::new(move || drop(wake_ups.unbounded_send(key.clone())))
}

/// A failure to record a claim.
pub fn error(error: kube::Error) -> KeeperError {
    match error {
        kube::Error::Api(status) if status.is_conflict() || status.is_not_found() => {
            KeeperError::Stale
        }
        error => KeeperError::Failed(format!(
            "cannot record the claim: {}",
            Finding::from(error).message
        )),
    }
}
