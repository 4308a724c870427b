//! As much of a Kubernetes API server as the controllers use, in memory, so that they can run on a
//! paused clock: versions, watches, patches and finalizers. It collects no garbage.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use axum::body::Body;
use base64::prelude::*;
use capve_controller::Conditions;
use futures::stream;
use http::{Method, Request, Response};
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::fault_injector::{FaultInjector, WriteFault};

/// How long watches lag behind a write that is to be followed by stale reads.
const LAG: Duration = Duration::from_secs(10);

/// Objects are named `resource/name`, as in `secrets/credentials`. Outside the manager's own
/// namespace `ns`, that is `resource/namespace:name`.
#[derive(Clone, Default)]
pub struct ApiServer {
    store: Arc<Mutex<Store>>,
    /// Not a `watch`, which wakes those who wait in a random order.
    changed: Arc<Notify>,
}

#[derive(Default)]
struct Store {
    objects: BTreeMap<String, Value>,
    /// A version is a length of this.
    history: Vec<Arc<Change>>,
    /// Each published event: the name of the object that it is about, its reason and its note.
    events: Vec<(String, String, String)>,
}

/// One version of an object.
pub struct Change {
    pub at: Instant,
    pub name: String,
    /// `ADDED`, `MODIFIED` or `DELETED`.
    pub kind: &'static str,
    pub object: Value,
}

/// What a patch may change.
#[derive(Clone, Copy)]
enum Part {
    /// Only a test can do this.
    Whole,
    Status,
    AllButStatus,
}

/// A status code, and the reason that goes with it.
type Refusal = (u16, &'static str);

fn finalizers(object: &Value) -> &[Value] {
    object["metadata"]["finalizers"].as_array().map_or(&[], Vec::as_slice)
}

fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Gives `object` the status of `source`, or none if that has none.
fn copy_status(object: &mut Value, source: &Value) {
    match source.get("status") {
        Some(status) => object["status"] = status.clone(),
        None => drop(object.as_object_mut().unwrap().remove("status")),
    }
}

impl Store {
    fn put(&mut self, name: &str, mut object: Value) -> Value {
        if self.objects.get(name) != Some(&object) {
            object["metadata"]["resourceVersion"] = json!((self.history.len() + 1).to_string());
            let kind = if is_deleting(&object) && finalizers(&object).is_empty() {
                self.objects.remove(name);
                "DELETED"
            } else {
                self.objects.insert(name.to_owned(), object.clone()).map_or("ADDED", |_| "MODIFIED")
            };
            let (at, name) = (Instant::now(), name.to_owned());
            self.history.push(Arc::new(Change { at, name, kind, object: object.clone() }));
        }
        object
    }

    fn create(&mut self, name: &str, mut object: Value) -> Result<Value, Refusal> {
        if self.objects.contains_key(name) {
            return Err((409, "AlreadyExists"));
        }
        let (own_name, uid) = (name.split_once('/').unwrap().1, self.history.len().to_string());
        let (namespace, own_name) = own_name.split_once(':').unwrap_or(("ns", own_name));
        let is_global =
            ["namespaces/", "proxmoxclusteridentities/"].iter().any(|it| name.starts_with(it));
        let namespace = Some(namespace).filter(|_| !is_global);
        let metadata =
            json!({"name": own_name, "namespace": namespace, "uid": uid, "generation": 1});
        json_patch::merge(&mut object["metadata"], &metadata);
        Ok(self.put(name, object))
    }

    fn delete(&mut self, name: &str, options: &Value) -> Result<Value, Refusal> {
        let (object, uid) =
            (self.objects.get(name).ok_or((404, "NotFound"))?, &options["preconditions"]["uid"]);
        if !uid.is_null() && *uid != object["metadata"]["uid"] {
            return Err((409, "Conflict"));
        }
        if is_deleting(object) {
            return Ok(object.clone());
        }
        self.patch(
            name,
            &json!({"metadata": {"deletionTimestamp": Conditions::now()}}),
            Part::Whole,
        )
    }

    fn replace(&mut self, name: &str, mut manifest: Value) -> Result<Value, Refusal> {
        let before = self.objects.get(name).ok_or((404, "NotFound"))?;
        let mut metadata = before["metadata"].as_object().unwrap().clone();
        for key in ["labels", "annotations", "finalizers", "ownerReferences"] {
            metadata.remove(key);
            metadata.extend(manifest["metadata"].get(key).map(|it| (key.to_owned(), it.clone())));
        }
        manifest["metadata"] = metadata.into();
        self.update(name, manifest, Part::AllButStatus)
    }

    /// A list is a JSON patch, and anything else a merge patch.
    fn patch(&mut self, name: &str, patch: &Value, part: Part) -> Result<Value, Refusal> {
        let mut after = self.objects.get(name).ok_or((404, "NotFound"))?.clone();
        if patch.is_array() {
            let operations: json_patch::Patch = serde_json::from_value(patch.clone()).unwrap();
            json_patch::patch(&mut after, &operations).map_err(|_| (422, "Invalid"))?;
        } else {
            json_patch::merge(&mut after, patch);
        }
        self.update(name, after, part)
    }

    fn update(&mut self, name: &str, mut after: Value, part: Part) -> Result<Value, Refusal> {
        let before = &self.objects[name];
        if ["resourceVersion", "uid"]
            .iter()
            .any(|key| after["metadata"][key] != before["metadata"][key])
        {
            return Err((409, "Conflict"));
        }
        match part {
            Part::Whole => {}
            Part::AllButStatus => copy_status(&mut after, before),
            Part::Status => {
                let sent = std::mem::replace(&mut after, before.clone());
                copy_status(&mut after, &sent);
            }
        }
        let adds_finalizer = finalizers(&after).iter().any(|new| !finalizers(before).contains(new));
        if is_deleting(before) && adds_finalizer {
            return Err((422, "Invalid"));
        }
        if after["spec"] != before["spec"] {
            after["metadata"]["generation"] =
                json!(before["metadata"]["generation"].as_u64().map(|it| it + 1));
        }
        Ok(self.put(name, after))
    }

    fn publish(&mut self, event: &Value) {
        let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let about =
            format!("{}s/{}", text("/regarding/kind").to_lowercase(), text("/regarding/name"));
        self.events.push((about, text("/reason").to_owned(), text("/note").to_owned()));
    }
}

impl ApiServer {
    fn change<T>(&self, change: impl FnOnce(&mut Store) -> T) -> T {
        let result = change(&mut self.store.lock());
        self.changed.notify_waiters();
        result
    }

    pub fn create(&self, name: &str, object: Value) {
        self.change(|store| store.create(name, object)).unwrap();
    }

    pub fn create_secret(&self, name: &str, data: &[(&str, &str)]) {
        let data = data.iter().map(|(key, value)| (*key, BASE64_STANDARD.encode(value)));
        self.create(
            name,
            json!({"apiVersion": "v1", "kind": "Secret", "data": Value::from_iter(data)}),
        );
    }

    /// Merges `patch` into the object, status included.
    pub fn patch(&self, name: &str, patch: Value) {
        self.change(|store| store.patch(name, &patch, Part::Whole)).unwrap();
    }

    /// As `kubectl replace` does: annotations and finalizers that `manifest` lacks are dropped, and
    /// the UID and the status stay.
    pub fn replace(&self, name: &str, manifest: Value) {
        self.change(|store| store.replace(name, manifest)).unwrap();
    }

    /// The reason and note of each event about the object, oldest first. A repeat that only counts
    /// up an earlier event's series is not listed, as its note reaches no one.
    pub fn events(&self, name: &str) -> Vec<(String, String)> {
        let store = self.store.lock();
        let own = store.events.iter().filter(|(about, ..)| about == name);
        own.map(|(_, reason, note)| (reason.clone(), note.clone())).collect()
    }

    /// The object as a backup has it, which is all but the status.
    pub fn backup(&self, name: &str) -> Value {
        let mut object = self.get(name);
        object.as_object_mut().unwrap().remove("status");
        object
    }

    /// Sets the annotation `key` to `true`.
    pub fn annotate(&self, name: &str, key: &str) {
        self.patch(name, json!({"metadata": {"annotations": {key: "true"}}}));
    }

    pub fn delete(&self, name: &str) {
        self.change(|store| store.delete(name, &Value::Null)).unwrap();
    }

    pub fn list(&self, resource: &str) -> Vec<Value> {
        let (store, all) = (
            self.store.lock(),
            Selection { resource: resource.into(), namespace: None, label: None },
        );
        store
            .objects
            .iter()
            .filter(|(name, object)| all.has(name, object))
            .map(|(_, object)| object.clone())
            .collect()
    }

    /// Null if there is no such object.
    pub fn get(&self, name: &str) -> Value {
        self.store.lock().objects.get(name).cloned().unwrap_or_default()
    }

    /// The object as it is, or as it last was.
    pub fn last(&self, name: &str) -> Value {
        let store = self.store.lock();
        store.history.iter().rfind(|change| change.name == name).unwrap().object.clone()
    }

    /// Every change to any object but the first `skip`, oldest first.
    pub fn changes(&self, skip: usize) -> Vec<Arc<Change>> {
        self.store.lock().history[skip..].to_vec()
    }

    /// A client for the manager behind `injector`.
    pub fn client(&self, injector: Arc<FaultInjector>) -> Client {
        self.delayed_client(injector, |_| async {})
    }

    /// Like `client`. Each request first waits for `delay`, which is given its URL and method.
    pub fn delayed_client<F: Future<Output = ()> + Send + 'static>(
        &self,
        injector: Arc<FaultInjector>,
        delay: impl Fn(String) -> F + Send + 'static,
    ) -> Client {
        let session = Arc::new(Session {
            server: self.clone(),
            injector,
            stale: Mutex::default(),
            lags_until: Instant::now().into(),
        });
        let answer = move |request: Request<_>| {
            let delay = delay(format!("{} {}", request.uri(), request.method()));
            let session = session.clone();
            async move {
                delay.await;
                session.answer(request).await
            }
        };
        Client::new(tower::service_fn(answer), "ns")
    }
}

/// One manager's view of the server.
struct Session {
    server: ApiServer,
    injector: Arc<FaultInjector>,
    /// What the next read of an object shows in its place.
    stale: Mutex<HashMap<String, Value>>,
    lags_until: Mutex<Instant>,
}

/// The objects that a list or a watch is for.
#[derive(Clone)]
struct Selection {
    resource: String,
    namespace: Option<String>,
    label: Option<String>,
}

impl Selection {
    fn key(&self, name: &str) -> String {
        match self.namespace.as_deref() {
            None | Some("ns") => format!("{}/{name}", self.resource),
            Some(namespace) => format!("{}/{namespace}:{name}", self.resource),
        }
    }

    fn has(&self, name: &str, object: &Value) -> bool {
        let labels = &object["metadata"]["labels"];
        name.split('/').next() == Some(&self.resource)
            && self.namespace.as_ref().is_none_or(|it| object["metadata"]["namespace"] == *it)
            && self.label.as_ref().is_none_or(|label| match label.split_once('=') {
                Some((key, value)) => labels[key] == value,
                None => !labels[label].is_null(),
            })
    }
}

impl Session {
    async fn answer(
        self: Arc<Self>,
        request: Request<kube::client::Body>,
    ) -> Result<Response<Body>, &'static str> {
        self.injector.survive().await;
        let (head, body) = request.into_parts();
        let query: HashMap<String, String> =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
        let path = head.uri.path();
        let mut parts: Vec<_> =
            path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
        let mut namespace = None;
        if let ["namespaces", name, _, ..] = parts[..] {
            namespace = Some(name.to_owned());
            parts.drain(..2);
        }
        let label = query.get("labelSelector").cloned();
        let selection = Selection { resource: parts[0].to_owned(), namespace, label };

        let result = match (&head.method, &parts[..]) {
            (&Method::GET, [_]) if query.contains_key("watch") => {
                let events = self.watch(selection, query["resourceVersion"].parse().unwrap());
                return Ok(Response::new(events));
            }
            (&Method::GET, [_]) => Ok(self.list(&selection)),
            (&Method::GET, [_, name]) => self.read(&selection.key(name)),
            (&Method::PATCH | &Method::POST | &Method::DELETE, _) => {
                let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap();
                self.write(&head.method, &selection, &parts, body)
                    .await
                    .ok_or("connection closed")?
            }
            _ => panic!("{} {path} is not modelled", head.method),
        };
        let (code, body) = match result {
            Ok(object) => (200, object),
            Err((code, reason)) => (
                code,
                json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason}),
            ),
        };
        Ok(Response::builder().status(code).body(body.to_string().into()).unwrap())
    }

    fn read(&self, name: &str) -> Result<Value, Refusal> {
        self.injector.object_reads.lock().push(name.to_owned());
        let object = self.stale.lock().remove(name).unwrap_or_else(|| self.server.get(name));
        if object.is_null() { Err((404, "NotFound")) } else { Ok(object) }
    }

    fn list(&self, selection: &Selection) -> Value {
        let store = self.server.store.lock();
        let items = store.objects.iter().filter(|(name, object)| selection.has(name, object));
        let items: Vec<_> = items.map(|(_, object)| object).collect();
        json!({"metadata": {"resourceVersion": store.history.len().to_string()}, "items": items})
    }

    fn watch(self: Arc<Self>, selection: Selection, version: usize) -> Body {
        Body::from_stream(stream::unfold(version, move |version| {
            let (session, selection) = (self.clone(), selection.clone());
            async move {
                let (line, version) = session.next_event(&selection, version).await;
                let lags_until = *session.lags_until.lock();
                sleep_until(lags_until).await;
                Some((Ok::<_, Infallible>(line), version))
            }
        }))
    }

    /// The first watch event for `selection` after `version`, and the version that it brings.
    async fn next_event(&self, selection: &Selection, mut version: usize) -> (String, usize) {
        loop {
            let changed = self.server.changed.notified();
            for change in &self.server.store.lock().history[version..] {
                version += 1;
                let Change { name, kind, object, .. } = &**change;
                if selection.has(name, object) {
                    return (format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n"), version);
                }
            }
            changed.await;
        }
    }

    /// `None` if the reply is lost.
    async fn write(
        &self,
        method: &Method,
        selection: &Selection,
        path: &[&str],
        body: Value,
    ) -> Option<Result<Value, Refusal>> {
        let name =
            selection.key(path.get(1).copied().or(body["metadata"]["name"].as_str()).unwrap());
        let (before, mut result) = (self.server.get(&name), Ok(body.clone()));
        let part = if path.get(2) == Some(&"status") { Part::Status } else { Part::AllButStatus };
        let write = || {
            if path[0] != "events" {
                result = self.server.change(|store| match *method {
                    Method::POST => {
                        let mut object = body.clone();
                        copy_status(&mut object, &Value::Null);
                        store.create(&name, object)
                    }
                    Method::DELETE => store.delete(&name, &body),
                    _ => store.patch(&name, &body, part),
                });
            } else if method == Method::POST {
                self.server.store.lock().publish(&body);
            }
        };
        match self.injector.write_object(&path.join("/"), write).await {
            Some(WriteFault::LoseReply) => return None,
            Some(WriteFault::StaleRead) => {
                self.stale.lock().insert(name, before);
                *self.lags_until.lock() = Instant::now() + LAG;
            }
            _ => {}
        }
        Some(result)
    }
}
