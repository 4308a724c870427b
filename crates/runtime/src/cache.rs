//! One watch for each kind, shared by every controller that cares.

use std::{collections::HashMap, pin::pin, sync::Arc};

use futures::{
    Stream, StreamExt,
    channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded},
    stream,
};
use kube::{
    Api,
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        reflector::{ObjectRef, Store, store::Writer},
        watcher::{self, Event, watcher},
    },
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Object, members::Members};

/// A page is in memory twice over while it is read.
const PAGE: u32 = 100;

/// An object that was added, changed or removed. The cache already shows it.
pub struct Change<K> {
    /// The object as it is now, or as it last was.
    pub object: Arc<K>,
    pub before: Option<Arc<K>>,
    pub removed: bool,
}

impl<K> Change<K> {
    /// Whether the object came, went, or changed in the part that `part` picks.
    pub fn touches<'a, T: PartialEq>(&'a self, part: impl Fn(&'a K) -> T) -> bool {
        self.removed || self.before.as_ref().is_none_or(|before| part(before) != part(&self.object))
    }
}

type Subscribers<K> = Arc<Mutex<Vec<UnboundedSender<Change<K>>>>>;

/// How far a cache has come.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Fill {
    Unknown,
    /// The API server does not have the kind, so far.
    NotInstalled,
    Whole,
}

pub struct Cache<K: Object> {
    pub store: Store<K>,
    fill: watch::Receiver<Fill>,
    members: Arc<Mutex<Members<K>>>,
    subscribers: Subscribers<K>,
}

impl<K: Object> Cache<K> {
    /// Starts watching, and goes on through any error for as long as the runtime lives.
    pub fn start(api: Api<DeserializeGuard<K>>, labels: Option<&str>) -> Self {
        let config = watcher::Config {
            label_selector: labels.map(String::from),
            ..crate::kubernetes::watch_config()
        }
        .page_size(PAGE);
        let writer = Writer::default();
        let subscribers = Subscribers::default();
        let (store, (progress, fill)) = (writer.as_reader(), watch::channel(Fill::Unknown));
        let members = Arc::new(Mutex::new(Members::new()));
        tokio::spawn(reflect(api, config, writer, progress, members.clone(), subscribers.clone()));
        Self { store, fill, members, subscribers }
    }

    pub async fn until(&self, least: Fill) {
        let _ = self.fill.clone().wait_for(|fill| *fill >= least).await;
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.store.get(&ObjectRef::new(name).within(namespace))
    }

    /// The objects that are labelled as part of the Cluster `name`.
    pub fn of_cluster(&self, namespace: &str, name: &str) -> Vec<Arc<K>> {
        self.members.lock().of(namespace, name)
    }

    /// The objects here that each change in `other` `concerns`.
    pub fn concerned_by<O: Object, F>(
        &self,
        other: &Cache<O>,
        concerns: F,
    ) -> impl Stream<Item = ObjectRef<K>> + Send + use<K, O, F>
    where
        F: Fn(&Change<O>, &K) -> bool + Send,
    {
        let store = self.store.clone();
        other.changes().flat_map(move |change| {
            let concerned = store.state_filter(|object| concerns(&change, object));
            stream::iter(concerned).map(|object| ObjectRef::from_obj(&*object))
        })
    }

    /// Every object that is there now, and then every change.
    pub fn changes(&self) -> UnboundedReceiver<Change<K>> {
        let (sender, receiver) = unbounded();
        let mut subscribers = self.subscribers.lock();
        for object in self.store.state() {
            let _ = sender.unbounded_send(Change { object, before: None, removed: false });
        }
        subscribers.push(sender);
        receiver
    }
}

async fn reflect<K: Object>(
    api: Api<DeserializeGuard<K>>,
    config: watcher::Config,
    mut writer: Writer<K>,
    progress: watch::Sender<Fill>,
    members: Arc<Mutex<Members<K>>>,
    subscribers: Subscribers<K>,
) {
    let store = writer.as_reader();
    let mut events = pin!(watcher(api, config).default_backoff());
    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => readable(event),
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                if status.code == 404 && *progress.borrow() != Fill::Whole =>
            {
                if progress.send_replace(Fill::NotInstalled) == Fill::Unknown {
                    tracing::info!(kind = %K::kind(&()), "not installed; waiting for it");
                }
                None
            }
            Err(error) => {
                tracing::warn!(kind = %K::kind(&()), %error, "watch failed; retrying");
                None
            }
        };
        let Some(event) = event else { continue };

        // A new listing replaces everything, and does not say what has gone meanwhile.
        let affected = |store: &Store<K>| -> HashMap<_, _> {
            let objects = match &event {
                Event::Apply(object) | Event::Delete(object) => {
                    Vec::from_iter(store.get(&ObjectRef::from_obj(object)))
                }
                Event::InitDone => store.state(),
                Event::Init | Event::InitApply(_) => Vec::new(),
            };
            objects.into_iter().map(|object| (ObjectRef::from_obj(&*object), object)).collect()
        };
        let mut subscribers = subscribers.lock();
        let mut members = members.lock();
        let mut before = affected(&store);
        before.values().for_each(|object| members.remove(object));
        writer.apply_watcher_event(&event);
        if matches!(event, Event::InitDone) {
            progress.send_replace(Fill::Whole);
        }
        let now = affected(&store);
        now.values().for_each(|object| members.add(object));
        let mut changes: Vec<_> =
            now.into_iter().map(|(key, object)| (object, before.remove(&key), false)).collect();
        changes.extend(before.into_values().map(|object| (object, None, true)));
        for (object, before, removed) in changes {
            subscribers.retain(|subscriber| {
                subscriber
                    .unbounded_send(Change {
                        object: object.clone(),
                        before: before.clone(),
                        removed,
                    })
                    .is_ok()
            });
        }
    }
}

/// Skips an object that cannot be read, so that it does not stop the watch for all others.
fn readable<K: Object>(event: Event<DeserializeGuard<K>>) -> Option<Event<K>> {
    let read = |DeserializeGuard(object): DeserializeGuard<K>| match object {
        Ok(mut object) => {
            object.meta_mut().managed_fields = None;
            Some(object)
        }
        Err(invalid) => {
            let namespace = invalid.metadata.namespace;
            let name = invalid.metadata.name;
            tracing::error!(kind = %K::kind(&()), namespace, name, error = invalid.error, "cannot read the object");
            None
        }
    };
    match event {
        Event::Apply(object) => read(object).map(Event::Apply),
        Event::Delete(object) => read(object).map(Event::Delete),
        Event::InitApply(object) => read(object).map(Event::InitApply),
        Event::Init => Some(Event::Init),
        Event::InitDone => Some(Event::InitDone),
    }
}
