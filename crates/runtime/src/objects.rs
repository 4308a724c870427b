//! Reads and guarded writes that are the same for every kind.

use std::{collections::BTreeSet, fmt::Debug};

use capve_api::{capi::Cluster, keys};
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some("capve".to_owned()), ..PatchParams::default() }
}

/// The scope of a kind: namespaced, or cluster-wide.
pub trait KindScope: Sized {
    /// The API for objects in `namespace`, which a cluster-scoped kind ignores.
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K>;
}

impl KindScope for NamespaceResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, namespace: &str) -> Api<K> {
        Api::namespaced(client, namespace)
    }
}

impl KindScope for ClusterResourceScope {
    fn api<K: Resource<DynamicType = (), Scope = Self>>(client: Client, _: &str) -> Api<K> {
        Api::all(client)
    }
}

/// A Kubernetes object.
pub trait Object:
    Resource<DynamicType = (), Scope: KindScope>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    fn namespace_name(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn is_deleting(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// Whether `clusterctl move` is deleting it here because it now lives elsewhere.
    fn is_moving(&self) -> bool {
        self.annotations().contains_key(keys::capi::DELETE_FOR_MOVE)
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers().iter().any(|finalizer| finalizer == name)
    }

    /// The finalizers, with or without `name`.
    fn finalizers_with(&self, name: &str, present: bool) -> Vec<String> {
        let others = self.finalizers().iter().filter(|finalizer| *finalizer != name).cloned();
        others.chain(present.then(|| name.to_owned())).collect()
    }

    fn api(&self, client: &Client) -> Api<Self> {
        Self::Scope::api(client.clone(), self.namespace_name())
    }

    /// The object as the API server has it now. A cache may be older than our own last write.
    fn reread(&self, client: &Client) -> impl Future<Output = kube::Result<Option<Self>>> + Send {
        async { self.api(client).get_opt(&self.name_any()).await }
    }

    /// Merges `patch` in, or fails with a conflict if the object has changed since it was read.
    fn patch_unchanged(
        &self,
        client: &Client,
        mut patch: Value,
    ) -> impl Future<Output = kube::Result<Self>> + Send {
        patch["metadata"]["resourceVersion"] = json!(self.resource_version());
        async {
            self.api(client).patch(&self.name_any(), &patch_params(), &Patch::Merge(patch)).await
        }
    }

    /// Merges fields into the status, or fails with a conflict if the object has changed since it
    /// was read.
    fn patch_status_unchanged(
        &self,
        client: &Client,
        status: Value,
    ) -> impl Future<Output = kube::Result<Self>> + Send {
        let metadata = json!({"resourceVersion": self.resource_version()});
        let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
        async move { self.api(client).patch_status(&self.name_any(), &patch_params(), &patch).await }
    }

    fn set_finalizer(
        &self,
        client: &Client,
        name: &str,
        present: bool,
    ) -> impl Future<Output = kube::Result<Self>> + Send {
        async move {
            if self.has_finalizer(name) == present {
                return Ok(self.clone());
            }
            self.patch_unchanged(
                client,
                json!({"metadata": {"finalizers": self.finalizers_with(name, present)}}),
            )
            .await
        }
    }

    /// Changes the status from `old` to `new`, of this object and not of a later one with its name.
    /// A field in which the two agree keeps whatever has been written to it since `old` was read.
    fn write_status(
        &self,
        client: &Client,
        old: Option<&impl Serialize>,
        new: &impl Serialize,
    ) -> impl Future<Output = kube::Result<()>> + Send {
        let mut operations =
            vec![json!({"op": "test", "path": "/metadata/uid", "value": self.uid()})];
        match (json!(old), json!(new)) {
            (Value::Object(old), Value::Object(new)) => {
                for field in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                    let path = format!("/status/{field}");
                    match new.get(field) {
                        value if value == old.get(field) => {}
                        Some(value) => {
                            operations.push(json!({"op": "add", "path": path, "value": value}))
                        }
                        // Removing a field fails unless it is there.
                        None => operations.extend([
                            json!({"op": "add", "path": path, "value": null}),
                            json!({"op": "remove", "path": path}),
                        ]),
                    }
                }
            }
            (_, new) => operations.push(json!({"op": "add", "path": "/status", "value": new})),
        }
        let patch = serde_json::from_value(operations.into());
        async {
            let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
            self.api(client).patch_status(&self.name_any(), &patch_params(), &patch).await.map(drop)
        }
    }
}

impl<K> Object for K where
    K: Resource<DynamicType = (), Scope: KindScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

pub fn is_paused(object: &impl Object, cluster: Option<&Cluster>) -> bool {
    object.annotations().contains_key(keys::capi::PAUSED)
        || cluster.is_some_and(|cluster| cluster.spec.paused)
}

/// Whether a write failed because its object had changed or gone. That is routine: Cluster API writes too.
pub fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_conflict() || status.is_not_found())
}
