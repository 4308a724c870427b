//! Finds the objects that another belongs with.

use serde_json::Value;

use crate::commands::manifest::{
    TEMPLATE_REFERENCES,
    objects::{items, kind, name, namespace},
    topology::{class_name, reference_in},
};

const OLD_VERSIONS: [&str; 2] =
    ["infrastructure.cluster.x-k8s.io/v1alpha1", "infrastructure.cluster.x-k8s.io/v1alpha2"];

/// Whether an object is of one of CAPMOX's kinds, or a reference or selector names one.
pub fn is_capmox(value: &Value) -> bool {
    kind(value).starts_with("Proxmox") && OLD_VERSIONS.iter().any(|it| value["apiVersion"] == *it)
}

pub fn is_capmox_class(object: &Value) -> bool {
    kind(object) == "ClusterClass" && is_capmox(reference_in(&object["spec"]["infrastructure"]))
}

/// All objects that are converted together.
#[derive(Clone, Copy)]
pub struct Objects<'a>(pub &'a [Value]);

impl<'a> Objects<'a> {
    /// The objects that are in a namespace. A manifest that names none may be for any.
    pub fn within(self, wanted: &str) -> impl Iterator<Item = &'a Value> {
        let is_there = move |own: &str| own == wanted || own.is_empty() || wanted.is_empty();
        self.0.iter().filter(move |object| is_there(namespace(object)))
    }

    pub fn find(self, of_kind: &str, within: &str, named: &str) -> Option<&'a Value> {
        self.within(within).find(|object| kind(object) == of_kind && name(object) == named)
    }

    /// Whether `find` could take another object for `object`.
    pub fn has_other_of_its_name(self, object: &Value) -> bool {
        let kinds = ["Secret", "Cluster", "ClusterClass", "ProxmoxCluster", "InClusterIPPool"];
        let is_twin = |other: &Value| {
            (kind(other), name(other)) == (kind(object), name(object)) && other != object
        };
        kinds.contains(&kind(object)) && self.within(namespace(object)).any(is_twin)
    }

    pub fn class_of(self, cluster: &Value) -> Option<&'a Value> {
        let topology = &cluster["spec"]["topology"];
        let other =
            topology["classRef"]["namespace"].as_str().or(topology["classNamespace"].as_str());
        self.find("ClusterClass", other.unwrap_or(namespace(cluster)), class_name(cluster)?)
    }

    pub fn proxmox_cluster_of(self, cluster: &Value) -> Option<&'a Value> {
        let reference = &cluster["spec"]["infrastructureRef"];
        self.find("ProxmoxCluster", namespace(cluster), reference["name"].as_str()?)
            .filter(|_| reference["kind"] == "ProxmoxCluster")
    }

    /// The Clusters that an object belongs to. Only a template can have several.
    pub fn clusters_of(self, object: &Value) -> Vec<&'a Value> {
        if kind(object) == "Cluster" {
            return Vec::from_iter(self.find("Cluster", namespace(object), name(object)));
        }
        let is_it = |to: &Value| to["kind"] == object["kind"] && to["name"] == name(object);
        let refers_to_it = |other: &&Value| {
            let paths = TEMPLATE_REFERENCES.iter().chain(&["/spec/infrastructureRef"]);
            paths.filter_map(|path| other.pointer(path)).any(is_it)
        };
        let referrers = Vec::from_iter(self.within(namespace(object)).filter(refers_to_it));
        let has_it = |cluster: &&Value| {
            let is_owner = |it: &Value| it["kind"] == "Cluster" && it["name"] == name(cluster);
            let is_member = |it: &&Value| {
                *it == *cluster
                    || it["spec"]["clusterName"] == name(cluster)
                    || cluster["spec"]["controlPlaneRef"]["name"] == name(it)
            };
            object["metadata"]["labels"][capve_api::keys::capi::CLUSTER_NAME] == name(cluster)
                || items(&object["metadata"]["ownerReferences"]).any(is_owner)
                || referrers.iter().any(is_member)
        };
        let clusters = self.within(namespace(object)).filter(|it| kind(it) == "Cluster");
        clusters.filter(has_it).collect()
    }

    /// The ProxmoxClusters that a machine or machine template takes its defaults from.
    pub fn proxmox_clusters_of(self, object: &Value) -> Vec<&'a Value> {
        let clusters = self.clusters_of(object);
        if !clusters.is_empty() {
            return clusters.iter().filter_map(|it| self.proxmox_cluster_of(it)).collect();
        }
        let all = self.within(namespace(object)).filter(|it| kind(it) == "ProxmoxCluster");
        Some(Vec::from_iter(all)).filter(|all| all.len() == 1).unwrap_or_default()
    }
}
