//! Reads a file's objects, and finds some among them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use capve_api::{ProxmoxCluster, ProxmoxClusterIdentity, site::SiteSpec};
use kube::{Resource, ResourceExt};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::schema;
use crate::files;

/// The objects of a YAML stream, with each List replaced by its items.
pub fn parse(yaml: &str) -> Result<Vec<Value>> {
    // The parser would quote the lines around a mistake, and one of them may hold the token.
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).map_err(|error| {
        anyhow!("it is not YAML: {}{}", error.without_snippet(), files::no_break_space_hint(yaml))
    })?;
    let objects: Vec<_> = (documents.into_iter())
        .flat_map(|mut document| match document.get_mut("items").map(Value::take) {
            Some(Value::Array(items)) => items,
            _ => vec![document],
        })
        .collect();
    Ok(objects)
}

/// The items of a list; none if `list` is anything else.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The objects that belong to `cluster` or to no cluster, in a file that has several.
pub fn objects_of(objects: &[Value], cluster: &ProxmoxCluster) -> Result<Vec<Value>> {
    let (near, far): (Vec<_>, Vec<_>) = objects.iter().partition(|object| {
        object["metadata"]["namespace"].as_str() == cluster.metadata.namespace.as_deref()
    });
    let refers_to =
        |object: &Value, wanted: &str| object["spec"]["infrastructureRef"]["name"] == wanted;
    let owner =
        near.iter().find(|it| it["kind"] == "Cluster" && refers_to(it, &cluster.name_any()));
    let owner = owner.with_context(|| {
        format!("it has several ProxmoxClusters, and lacks the Cluster of {}", cluster.name_any())
    })?;
    let is_member = |object: &Value| object["spec"]["clusterName"] == name(owner);
    let belongs = |object: &&Value| match object["kind"].as_str().unwrap_or_default() {
        "ProxmoxMachine" => near.iter().any(|it| is_member(it) && refers_to(it, name(object))),
        kind if kind.ends_with("ControlPlane") => {
            owner["spec"]["controlPlaneRef"]["name"] == name(object)
        }
        _ => object["spec"]["clusterName"].is_null() || is_member(object),
    };
    let is_shared =
        |object: &&Value| object["kind"] == "Secret" || object["kind"] == "ProxmoxClusterIdentity";
    let shared = far.into_iter().filter(is_shared);
    Ok(near.iter().copied().filter(belongs).chain(shared).cloned().collect())
}

/// The identity that `site` names, if it is among `objects`.
pub fn identity_of(objects: &[Value], site: &SiteSpec) -> Result<Option<ProxmoxClusterIdentity>> {
    let Some(wanted) = &site.identity_ref else { return Ok(None) };
    let identities = of_kind::<ProxmoxClusterIdentity>(objects)?;
    Ok(identities.into_iter().find(|identity| identity.name_any() == wanted.name))
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// An object's namespace, which is empty if it has none.
pub fn namespace(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or_default()
}

pub fn kind(object: &Value) -> &str {
    object["kind"].as_str().unwrap_or_default()
}

/// The objects of one kind. One that `kubectl apply` would refuse is refused.
pub fn of_kind<K>(objects: &[Value]) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned + Serialize,
{
    let read = |object: &Value| {
        ensure!(
            object["apiVersion"] == *K::api_version(&()),
            "its apiVersion is not {}; is it another provider's?",
            K::api_version(&())
        );
        schema::validate(object)?;
        let typed: K = serde_path_to_error::deserialize(object)?;
        if let Some(path) = unknown_field(&object["spec"], &json!(typed)["spec"]) {
            bail!("there is no field spec{path}; `kubectl explain` lists them");
        }
        Ok(typed)
    };
    (objects.iter().filter(|object| object["kind"] == *K::kind(&())))
        .map(|object| read(object).with_context(|| format!("{} {}", K::kind(&()), name(object))))
        .collect()
}

/// The path of a field that was `given`, and did not survive being read.
fn unknown_field(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields.iter().find_map(|(key, value)| match kept.get(key) {
            None => (!value.is_null()).then(|| format!(".{key}")),
            Some(kept) => unknown_field(value, kept).map(|path| format!(".{key}{path}")),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            unknown_field(item, &kept[index]).map(|path| format!("[{index}]{path}"))
        }),
        _ => None,
    }
}
