//! Turns CAPMOX's objects, `v1alpha1` or `v1alpha2`, into ours.
//!
//! `convert` and `migrate` both use this, so that a manifest gives what the live object was given.

mod class;
mod cluster;
pub mod credentials;
mod fields;
pub mod lookup;
mod machine;
pub mod network;
mod pools;
#[cfg(test)]
mod tests;
mod topology;

use std::collections::BTreeMap;

use anyhow::Result;
use capve_api::machine::ProxmoxMachineSpec;
use capve_spec::CommonSpec;
use serde_json::{Value, json};

use self::{
    credentials::Credentials,
    lookup::{Objects, is_capmox, is_capmox_class},
    machine::{Machine, PLACEHOLDER},
    topology::Topology,
};
use super::{
    findings::{Finding, Severity},
    manifest::{
        objects::{items, kind, name, namespace},
        schema,
        topology::class_name,
    },
    trust::Trust,
};

pub const API_VERSION: &str = "infrastructure.cluster.x-k8s.io/v1beta1";
const TOPOLOGY_OWNED: &str = "topology.cluster.x-k8s.io/owned";
const TOPOLOGY_DEPLOYMENT: &str = "topology.cluster.x-k8s.io/deployment-name";
const WITH_ITS_CLUSTERS: &str = "the settings of a class move to its Clusters; convert the class, its templates and its Clusters together";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Default)]
pub struct Settings {
    pub trust: Trust,
    /// The endpoint for credentials whose Secret is not among the objects.
    pub endpoint: Option<String>,
    /// The names of the ProxmoxClusters that Cluster API has made, by the names of their Clusters.
    pub proxmox_clusters: BTreeMap<String, String>,
    /// Whether the objects are all that a management cluster has.
    pub is_complete: bool,
}

pub struct Conversion {
    /// What becomes of each object, in the same order.
    pub results: Vec<Converted>,
    pub findings: Vec<Finding>,
}

pub struct Converted {
    pub object: Value,
    /// The objects that are to be made beside it.
    pub added: Vec<Value>,
}

struct Converter<'a> {
    objects: Objects<'a>,
    credentials: Credentials<'a>,
    settings: &'a Settings,
    /// Each Cluster that has one of CAPMOX's classes, with its conversion.
    topologies: Vec<(&'a Value, Result<Topology>)>,
}

pub fn convert(all: &[Value], settings: &Settings) -> Conversion {
    let objects = Objects(all);
    let credentials =
        Credentials { objects, trust: &settings.trust, endpoint: settings.endpoint.as_deref() };
    let mut converter = Converter { objects, credentials, settings, topologies: Vec::new() };
    for cluster in all.iter().filter(|object| kind(object) == "Cluster") {
        if let Some(class) = objects.class_of(cluster).filter(|class| is_capmox_class(class)) {
            converter.topologies.push((cluster, converter.topology(cluster, class)));
        }
    }

    let mut conversion = Conversion { results: Vec::new(), findings: Vec::new() };
    for old in all {
        let mut findings = Vec::new();
        let mut result = converter.object(old, &mut findings);
        result.added.iter_mut().chain([&mut result.object]).for_each(update_references);
        if is_capmox(old) {
            if let Some(annotations) = result.object.pointer_mut("/metadata/annotations") {
                json_patch::merge(annotations, &json!({LAST_APPLIED: null}));
            }
            if !findings.iter().any(Finding::is_obstacle) {
                findings.extend(refusal(&result.object));
            }
        }
        if !settings.is_complete && objects.has_other_of_its_name(old) {
            findings.push(Finding::obstacle("it is there twice, and the two differ; convert the files of one namespace at a time"));
        }
        if !findings.is_empty() {
            let cluster = objects
                .clusters_of(old)
                .first()
                .map(|it| (namespace(it).to_owned(), name(it).to_owned()));
            let placed = findings
                .into_iter()
                .map(|it| Finding { cluster: cluster.clone(), ..it.about(old) });
            conversion.findings.extend(placed);
        }
        conversion.results.push(result);
    }
    conversion
}

/// Gives `value`, and each reference in it to one of CAPMOX's kinds, our version.
fn update_references(value: &mut Value) {
    if is_capmox(value) {
        value["apiVersion"] = json!(API_VERSION);
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(update_references),
        Value::Array(list) => list.iter_mut().for_each(update_references),
        _ => {}
    }
}

fn refusal(object: &Value) -> Option<Finding> {
    let error = validate(object).err()?;
    Some(Finding::obstacle(format_args!("CAPVE refuses the result: {error:#}")))
}

/// Holds a converted object to our rules, unless it has variables that are yet to be filled in.
fn validate(object: &Value) -> Result<()> {
    if object.to_string().contains("${") {
        return Ok(());
    }
    schema::validate(object)?;
    if kind(object) == "ProxmoxMachineTemplate" {
        let spec: ProxmoxMachineSpec =
            serde_json::from_value(object["spec"]["template"]["spec"].clone())?;
        CommonSpec::of_machine(&spec).network(&Default::default())?;
    }
    Ok(())
}

impl Converter<'_> {
    fn object(&self, old: &Value, findings: &mut Vec<Finding>) -> Converted {
        let mut new = Converted { object: old.clone(), added: Vec::new() };
        let is_template = kind(old).ends_with("Template");
        let spec = if is_template { "/spec/template/spec" } else { "/spec" };
        match kind(old) {
            _ if is_capmox(old) && !old.pointer(spec).is_some_and(Value::is_object) => {
                findings.push(Finding::obstacle(
                    "it has no spec; convert whole objects, and no patches of them",
                ));
            }
            "ProxmoxCluster" if is_capmox(old) => {
                let (spec, found) =
                    cluster::convert(&old["spec"], namespace(old), &self.credentials);
                new.object["spec"] = spec;
                new.added = pools::missing(self.objects, old);
                findings.extend(found);
            }
            "ProxmoxClusterTemplate" if is_capmox(old) => {
                new.object["spec"]["template"]["spec"] =
                    json!({"identityRef": {"name": PLACEHOLDER}});
                findings.push(match self.settings.is_complete || !self.topologies.is_empty() {
                    true => Finding::note("its spec moves to a variable of each Cluster"),
                    false => Finding::obstacle(WITH_ITS_CLUSTERS),
                });
            }
            "ProxmoxMachine" if is_capmox(old) => {
                findings.extend(self.machine(old, &mut new.object));
                // What only a new VM would lack does not keep one that exists from being taken over.
                if !old["spec"]["providerID"].is_null() {
                    findings.iter_mut().for_each(|finding| finding.severity = Severity::Note);
                }
            }
            "ProxmoxMachineTemplate" if is_capmox(old) && self.is_of_a_class(old) => {
                let Machine { spec, .. } =
                    machine::convert(&old["spec"]["template"]["spec"], &Value::Null, self.objects);
                new.object["spec"]["template"]["spec"] = json!({"image": spec["image"]});
                findings.push(Finding::note("its spec moves to a variable of each Cluster"));
            }
            "ProxmoxMachineTemplate" if is_capmox(old) => {
                let template = &mut new.object["spec"]["template"];
                findings.extend(self.machine(old, template));
                if let Some(set) = self.set_with(old, &template["spec"]) {
                    template["spec"] = set.spec.clone();
                }
            }
            "ClusterClass" if is_capmox_class(old) => {
                let (class, note) = class::convert(old);
                new.object = class;
                findings.push(Finding::note(note));
                let has_it = |cluster: &Value| self.objects.class_of(cluster) == Some(old);
                if !self.settings.is_complete && !self.topologies.iter().any(|(it, _)| has_it(it)) {
                    findings.push(Finding::obstacle(WITH_ITS_CLUSTERS));
                }
            }
            "Cluster" => self.cluster(old, &mut new, findings),
            "Secret" => new.added = self.credentials.convert(old),
            _ => {}
        }
        new
    }

    /// Converts the spec in `part`, which is the machine `old` or the `template` of the template `old`.
    fn machine(&self, old: &Value, part: &mut Value) -> Vec<Finding> {
        let clusters = self.objects.proxmox_clusters_of(old);
        let convert = |cluster: &Value| machine::convert(&part["spec"], cluster, self.objects);
        let Machine { spec, annotations, mut findings } =
            convert(clusters.first().copied().unwrap_or(&Value::Null));
        if clusters.is_empty() || !clusters.iter().all(|cluster| is_capmox(cluster)) {
            findings.push(Finding::obstacle(format_args!(
                "it takes its addresses from CAPMOX's ProxmoxCluster, which was not found; convert that and its Cluster together with it, label it with {}, or delete it",
                capve_api::keys::capi::CLUSTER_NAME
            )));
        } else if clusters[1..].iter().any(|cluster| convert(cluster).spec != spec) {
            findings.push(Finding::obstacle("several clusters use it, and it would differ for them; give each a template of its own"));
        }
        part["spec"] = spec;
        if !annotations.is_null() {
            json_patch::merge(part, &json!({"metadata": {"annotations": annotations}}));
        }
        findings
    }

    /// Whether `template` is one that a class has or had, and not a Cluster's copy of that.
    fn is_of_a_class(&self, template: &Value) -> bool {
        let quoted = format!("\"name\":{}", json!(name(template)));
        let names_it = |class: &Value| {
            let parts = ["controlPlane", "workers"];
            is_capmox_class(class)
                && parts.iter().any(|part| class["spec"][part].to_string().contains(&quoted))
        };
        items(&template["metadata"]["ownerReferences"]).any(|owner| owner["kind"] == "ClusterClass")
            || self.objects.within(namespace(template)).any(names_it)
    }

    fn topology(&self, cluster: &Value, class: &Value) -> Result<Topology> {
        let given = self.settings.proxmox_clusters.get(name(cluster)).map(String::as_str);
        let Some(infrastructure) = cluster["spec"]["infrastructureRef"]["name"].as_str().or(given)
        else {
            anyhow::bail!(
                "its pools are named for its ProxmoxCluster, whose name Cluster API chooses; pass --proxmox-cluster {}=<name>, with the name that `kubectl get proxmoxclusters` shows, or with any if it is yet to be made",
                name(cluster)
            );
        };
        topology::convert(cluster, class, infrastructure, &self.credentials)
    }

    fn cluster(&self, old: &Value, new: &mut Converted, findings: &mut Vec<Finding>) {
        match self.topologies.iter().find(|(cluster, _)| *cluster == old) {
            Some((_, Ok(topology))) => {
                new.object = topology.cluster.clone();
                if self.objects.proxmox_cluster_of(old).is_none() {
                    new.added = topology.pools.clone();
                }
                findings.extend(topology.findings.clone());
                for set in topology
                    .sets
                    .iter()
                    .filter(|_| !topology.findings.iter().any(Finding::is_obstacle))
                {
                    let spec = json!({"template": {"spec": set.spec}});
                    findings.extend(refusal(
                        &json!({"kind": "ProxmoxMachineTemplate", "metadata": {}, "spec": spec}),
                    ));
                }
                let lacks_template = |set: &topology::Set| {
                    !self
                        .objects
                        .within(namespace(old))
                        .any(|template| self.is_template_of(template, old, set))
                };
                if self.settings.is_complete && topology.sets.iter().any(lacks_template) {
                    findings.push(Finding::obstacle("its machine templates are not what its class gives, so machines would roll; let Cluster API finish what it is rolling out"));
                }
            }
            Some((_, Err(error))) => findings.push(Finding::obstacle(format_args!("{error:#}"))),
            None => {
                if let Some(class) =
                    class_name(old).filter(|_| self.objects.class_of(old).is_none())
                {
                    findings.push(Finding::note(format_args!("its class {class} was not found; if that is one for CAPMOX, convert the two together")));
                }
            }
        }
    }

    /// Whether Cluster API has made `template` for this `set` of `cluster`, and it is up to date.
    fn is_template_of(&self, template: &Value, cluster: &Value, set: &topology::Set) -> bool {
        let spec = &template["spec"]["template"]["spec"];
        kind(template) == "ProxmoxMachineTemplate"
            && is_made_for(template, cluster, set)
            && (self.objects.proxmox_cluster_of(cluster)).is_some_and(|defaults| {
                machine::convert(spec, defaults, self.objects).spec == set.present
            })
    }

    /// The set that Cluster API has made `template` for, if `spec` is what its class gives today.
    fn set_with(&self, template: &Value, spec: &Value) -> Option<&topology::Set> {
        self.topologies.iter().find_map(|(cluster, topology)| {
            let mut sets = topology.as_ref().ok()?.sets.iter();
            sets.find(|set| is_made_for(template, cluster, set) && set.present == *spec)
        })
    }
}

fn is_made_for(template: &Value, cluster: &Value, set: &topology::Set) -> bool {
    let labels = &template["metadata"]["labels"];
    namespace(template) == namespace(cluster)
        && !labels[TOPOLOGY_OWNED].is_null()
        && labels[capve_api::keys::capi::CLUSTER_NAME] == name(cluster)
        && labels[TOPOLOGY_DEPLOYMENT] == set.name
}
