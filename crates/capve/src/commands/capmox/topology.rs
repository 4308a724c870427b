//! Converts a Cluster that has a class: what the old class makes of it goes into its variables.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    class::{self, CLUSTER_VARIABLE, CONTROL_PLANE_VARIABLE, WORKER_VARIABLE, set_list},
    cluster,
    credentials::Credentials,
    fields::text,
    machine::{self, Machine},
    pools,
};
use crate::commands::{
    findings::Finding,
    manifest::{
        objects::{items, namespace},
        topology::objects_of,
    },
};

/// A version that stands for any, to show where a class puts the version.
const ANY_VERSION: &str = "v0.0.0-any";

pub struct Topology {
    pub cluster: Value,
    /// The pools that CAPMOX would have made for it, and that are not among the objects.
    pub pools: Vec<Value>,
    pub sets: Vec<Set>,
    pub findings: Vec<Finding>,
}

/// The machines of the control plane, or of one MachineDeployment.
pub struct Set {
    /// The MachineDeployment's name in the topology, or null for the control plane.
    pub name: Value,
    /// The spec that its machine template has today, converted.
    pub present: Value,
    /// The spec that the new class gives it, whose VM template follows the version if the old one did.
    pub spec: Value,
}

/// Converts `cluster`, which has `class`. Its ProxmoxCluster has the name `infrastructure`.
pub fn convert(
    cluster: &Value,
    class: &Value,
    infrastructure: &str,
    credentials: &Credentials,
) -> Result<Topology> {
    let objects = credentials.objects;
    let beside_class = Vec::from_iter(objects.within(namespace(class)).cloned());
    let rendered = objects_of(cluster, &beside_class)?;
    let mut of_any_version = cluster.clone();
    of_any_version["spec"]["topology"]["version"] = json!(ANY_VERSION);
    let general = objects_of(&of_any_version, &beside_class)?;

    let mut old = rendered.first().context("its class makes nothing")?.clone();
    old["metadata"]["name"] = json!(infrastructure);
    let (spec, mut findings) = cluster::convert(&old["spec"], namespace(cluster), credentials);

    let mut converted = cluster.clone();
    let topology = &mut converted["spec"]["topology"];
    let unused = class::unused_variables(class);
    let without_unused = |list: &Value| {
        let mut list = Vec::from_iter(items(list).cloned());
        unused.iter().for_each(|it| it.remove_from(&mut list));
        list
    };
    let mut variables = without_unused(&topology["variables"]);
    variables.push(json!({"name": CLUSTER_VARIABLE, "value": spec}));

    let mut sets = Vec::new();
    let mut workers = 0;
    for (pair, general) in rendered[1..].chunks(2).zip(general[1..].iter().step_by(2)) {
        let convert = |template: &Value| {
            machine::convert(&template["spec"]["template"]["spec"], &old, objects)
        };
        let Machine { spec: present, annotations, findings: more } = convert(&pair[0]);
        findings.extend(more);
        let spec = following_the_version(&present, &convert(general).spec);
        let (entry, variable) = if pair[1]["kind"] == "MachineDeployment" {
            workers += 1;
            (&mut topology["workers"]["machineDeployments"][workers - 1], WORKER_VARIABLE)
        } else {
            (&mut topology["controlPlane"], CONTROL_PLANE_VARIABLE)
        };
        let mut overrides = without_unused(&entry["variables"]["overrides"]);
        let own = json!({"name": variable, "value": spec});
        match variables.iter().find(|known| known["name"] == variable) {
            None => variables.push(own),
            Some(known) if *known != own => overrides.push(own),
            Some(_) => {}
        }
        let mut changes =
            json!({"variables": (!overrides.is_empty()).then(|| json!({"overrides": overrides}))});
        // No patch can set an annotation.
        if !annotations.is_null() {
            changes["metadata"] = json!({"annotations": annotations});
        }
        json_patch::merge(entry, &changes);
        sets.push(Set { name: entry["name"].clone(), present, spec });
    }
    set_list(topology, "variables", variables);
    // Cluster API refuses one that is empty.
    if topology["controlPlane"] == json!({}) {
        json_patch::merge(topology, &json!({"controlPlane": null}));
    }
    Ok(Topology { cluster: converted, pools: pools::missing(objects, &old), sets, findings })
}

/// `present`, with a selector that follows the Machine's version if that of `general` has it.
fn following_the_version(present: &Value, general: &Value) -> Value {
    let mut spec = present.clone();
    let mut selector = general["image"]["template"].clone();
    let tags = Vec::from_iter(items(&selector["tags"]).map(text));
    if tags.iter().any(|tag| tag.contains(ANY_VERSION)) {
        selector["tags"] = tags.iter().map(|tag| tag.replace(ANY_VERSION, "{version}")).collect();
        json_patch::merge(
            &mut spec["image"],
            &json!({"template": null, "byVersion": [{"template": selector}]}),
        );
    }
    spec
}
