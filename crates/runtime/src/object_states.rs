//! What a controller remembers of each object between reconciles, all of which can be lost.

use std::{collections::HashMap, sync::Arc};

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::{Change, Object};

/// A callback that asks for another reconcile of one object.
type Wake = Arc<dyn Fn() + Send + Sync>;

pub struct ObjectStates<K: Object, T> {
    /// The states by UID, so that a new object of an old name starts afresh.
    known: Mutex<HashMap<String, Arc<tokio::sync::Mutex<T>>>>,
    wake_ups: UnboundedSender<ObjectRef<K>>,
}

impl<K: Object, T> ObjectStates<K, T> {
    /// An empty set of states, and the stream of objects that ask for another reconcile.
    pub fn new() -> (Self, UnboundedReceiver<ObjectRef<K>>) {
        let (wake_ups, woken) = unbounded();
        (Self { known: Mutex::default(), wake_ups }, woken)
    }

    pub async fn lock(&self, object: &K, new: impl FnOnce(Wake) -> T) -> OwnedMutexGuard<T> {
        let start = || {
            let wake_ups = self.wake_ups.clone();
            let key = ObjectRef::from_obj(object);
            Arc::new(new(Arc::new(move || drop(wake_ups.unbounded_send(key.clone())))).into())
        };
        let state =
            self.known.lock().entry(object.uid().unwrap_or_default()).or_insert_with(start).clone();
        state.lock_owned().await
    }

    /// Looks at the object's state, if it has one that no reconcile is using.
    pub fn peek<R>(&self, object: &K, look: impl FnOnce(&T) -> R) -> Option<R> {
        let known = self.known.lock();
        let state = known.get(&object.uid()?)?.try_lock().ok()?;
        Some(look(&state))
    }

    /// Forgets the object that `change` has removed or replaced, and returns it.
    pub fn forget<'a>(&self, change: &'a Change<K>) -> Option<&'a K> {
        let replaced = change.before.as_ref().filter(|before| before.uid() != change.object.uid());
        let gone = replaced.or(change.removed.then_some(&change.object))?;
        self.known.lock().remove(&gone.uid().unwrap_or_default());
        Some(gone)
    }
}
