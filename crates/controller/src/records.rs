//! Keeps the controller's records on an object in two places, which are not lost together: each
//! is an annotation, and the status has a copy.
//!
//! A user gives a record up by removing its annotation. One more annotation lists the records, so
//! that this can be told from a `kubectl replace`, which takes that list along.

use std::collections::BTreeMap;

use capve_api::{ProxmoxCluster, ProxmoxVM, keys};
use capve_runtime::Object;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

/// Records by the key of their annotation.
pub type Records = BTreeMap<String, String>;

/// A kind of object that has records.
pub trait RecordOwner: Object {
    fn records_in_status(&self) -> Option<&Records>;
}

impl RecordOwner for ProxmoxCluster {
    fn records_in_status(&self) -> Option<&Records> {
        self.status.as_ref()?.records.as_ref()
    }
}

impl RecordOwner for ProxmoxVM {
    fn records_in_status(&self) -> Option<&Records> {
        self.status.as_ref()?.records.as_ref()
    }
}

fn is_record(key: &str) -> bool {
    key.starts_with(keys::ABANDONED_PREFIX)
        || [keys::IMAGES, keys::INSTALLATION, keys::MADE_STORAGES].contains(&key)
}

fn in_annotations(object: &impl RecordOwner) -> Records {
    let mut records = object.annotations().clone();
    records.retain(|key, _| is_record(key));
    records
}

/// The object's records, those whose annotations were lost included.
pub fn of(object: &impl RecordOwner) -> Records {
    let listed = object.annotations().get(keys::RECORDS).map_or("", String::as_str);
    let mut records = object.records_in_status().cloned().unwrap_or_default();
    records.retain(|key, _| !listed.split(',').any(|listed| listed == key));
    records.extend(in_annotations(object));
    records
}

/// Makes the two places agree, if the object is still as it was read.
pub async fn restore<K: RecordOwner>(client: &Client, object: &mut K) -> kube::Result<()> {
    let records = of(object);
    let copies = object.records_in_status().cloned().unwrap_or_default();
    // The status comes first: a record that is given up must leave it before it leaves the list.
    if copies != records {
        let mut patch = Value::from_iter(copies.into_keys().map(|key| (key, Value::Null)));
        records.iter().for_each(|(key, text)| patch[key] = json!(text));
        *object = object.patch_status_unchanged(client, json!({"records": patch})).await?;
    }
    let list = Vec::from_iter(records.keys().map(String::as_str)).join(",");
    let listed = object.annotations().get(keys::RECORDS).map_or("", String::as_str);
    if listed != list || in_annotations(object) != records {
        let mut annotations = json!(records);
        annotations[keys::RECORDS] = json!(list);
        let patch = json!({"metadata": {"annotations": annotations}});
        *object = object.patch_unchanged(client, patch).await?;
    }
    Ok(())
}

/// Sets each of `changes`, or removes it if it is `None`, if the object is still as it was read.
pub async fn write<K: RecordOwner>(
    client: &Client,
    object: &mut K,
    changes: &[(&str, Option<String>)],
) -> kube::Result<()> {
    restore(client, object).await?;
    let annotations = BTreeMap::from_iter(changes.iter().cloned());
    *object =
        object.patch_unchanged(client, json!({"metadata": {"annotations": annotations}})).await?;
    restore(client, object).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_record_comes_back_and_a_removed_one_does_not() {
        let has_it = |annotations: Value| {
            let spec = json!({"serverRef": {"endpoint": "a", "secretRef": {"name": "a"}}});
            let status = json!({"records": {keys::MADE_STORAGES: "[]"}});
            let cluster =
                json!({"metadata": {"annotations": annotations}, "spec": spec, "status": status});
            of(&serde_json::from_value::<ProxmoxCluster>(cluster).unwrap())
                .contains_key(keys::MADE_STORAGES)
        };
        assert!(has_it(json!({})));
        assert!(has_it(json!({keys::RECORDS: keys::IMAGES})), "the manifest is from before it");
        assert!(!has_it(json!({keys::RECORDS: keys::MADE_STORAGES})));
    }
}
