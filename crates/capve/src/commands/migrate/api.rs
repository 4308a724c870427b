//! Reads objects of any kind from the management cluster, as JSON.

use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use serde_json::{Value, json};

use crate::commands::manifest::objects::{kind, name, namespace};

/// What stands for all objects of a kind.
pub fn every(api_version: &str, kind: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind})
}

/// No more of `object` than names it.
pub fn reference(object: &Value) -> Value {
    let metadata = json!({"name": name(object), "namespace": object["metadata"]["namespace"]});
    json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata})
}

/// The API for objects such as `like`, in its namespace if it has one.
pub fn api(client: &Client, like: &Value) -> Api<DynamicObject> {
    let api_version = like["apiVersion"].as_str().unwrap_or_default();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind(like)));
    match namespace(like) {
        "" => Api::all_with(client.clone(), &resource),
        namespace => Api::namespaced_with(client.clone(), namespace, &resource),
    }
}

/// What went wrong, in the API server's own words if it has answered.
pub fn message(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}

fn unless_missing<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        other => other.map(Some),
    }
}

/// The object that `like` names, or `None` if it or its kind does not exist.
pub async fn get(client: &Client, like: &Value) -> kube::Result<Option<Value>> {
    Ok(unless_missing(api(client, like).get(name(like)).await)?.map(|object| json!(object)))
}

/// The objects such as `like` that have these `labels`, or `None` if their kind is not served.
pub async fn list(client: &Client, like: &Value, labels: &str) -> kube::Result<Option<Vec<Value>>> {
    let listed = api(client, like).list(&ListParams::default().labels(labels)).await;
    let with_kind = |object| {
        let mut object = json!(object);
        // A list of one of Kubernetes' own kinds states this only once.
        json_patch::merge(
            &mut object,
            &json!({"apiVersion": like["apiVersion"], "kind": like["kind"]}),
        );
        object
    };
    Ok(unless_missing(listed)?.map(|list| list.items.into_iter().map(with_kind).collect()))
}

/// All objects of a kind, which need not be installed.
pub async fn all(client: &Client, api_version: &str, kind: &str) -> kube::Result<Vec<Value>> {
    Ok(list(client, &every(api_version, kind), "").await?.unwrap_or_default())
}
