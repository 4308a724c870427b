//! Finds a Cluster's objects without going through those of every other.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use capve_api::keys;
use kube::ResourceExt;

use crate::Object;

/// An index of objects by namespace and Cluster, and then by name.
pub struct Members<K>(HashMap<(String, String), BTreeMap<String, Arc<K>>>);

fn cluster_of(object: &impl Object) -> Option<(String, String)> {
    let name = object.labels().get(keys::capi::CLUSTER_NAME)?;
    Some((object.namespace_name().to_owned(), name.clone()))
}

impl<K: Object> Members<K> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    pub fn of(&self, namespace: &str, cluster: &str) -> Vec<Arc<K>> {
        let members = self.0.get(&(namespace.to_owned(), cluster.to_owned()));
        members.into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub fn add(&mut self, object: &Arc<K>) {
        if let Some(cluster) = cluster_of(&**object) {
            self.0.entry(cluster).or_default().insert(object.name_any(), object.clone());
        }
    }

    pub fn remove(&mut self, object: &K) {
        let Some(cluster) = cluster_of(object) else { return };
        let members = self.0.entry(cluster.clone()).or_default();
        members.remove(&object.name_any());
        if members.is_empty() {
            self.0.remove(&cluster);
        }
    }
}
