//! Converts a ClusterClass.
//!
//! Its patches put values of CAPMOX's shape into CAPMOX's fields, and no other path could take them.
//! So they give way to three variables, each of which holds a whole spec of ours.

use serde_json::{Value, json};

use super::{API_VERSION, lookup::is_capmox};
use crate::commands::manifest::{
    objects::items,
    topology::{reference_in, worker_reference},
};

pub const CLUSTER_VARIABLE: &str = "proxmoxCluster";
pub const CONTROL_PLANE_VARIABLE: &str = "controlPlaneMachine";
pub const WORKER_VARIABLE: &str = "workerMachine";

/// A variable, or one property of it, that only the patches of CAPMOX's kinds have read.
pub struct Unused {
    pub variable: String,
    pub property: Option<String>,
}

impl Unused {
    /// Takes it out of a list of variables, or of their definitions.
    pub fn remove_from(&self, list: &mut Vec<Value>) {
        let Some(property) = &self.property else {
            list.retain(|entry| entry["name"] != self.variable);
            return;
        };
        let Some(entry) = list.iter_mut().find(|entry| entry["name"] == self.variable) else {
            return;
        };
        let schema = |key| format!("/schema/openAPIV3Schema/{key}");
        for path in
            ["/value".to_owned(), schema("properties"), schema("default"), schema("example")]
        {
            if let Some(fields) = entry.pointer_mut(&path).and_then(Value::as_object_mut) {
                fields.remove(property);
            }
        }
        if let Some(schema) = entry.pointer_mut("/schema/openAPIV3Schema") {
            let required = items(&schema["required"]).filter(|name| *name != property);
            let required = required.cloned().collect();
            set_list(schema, "required", required);
        }
    }
}

/// Sets a list, or removes it if it is empty, which Cluster API would refuse.
pub fn set_list(object: &mut Value, key: &str, list: Vec<Value>) {
    if let Some(fields) = object.as_object_mut() {
        match list.is_empty() {
            true => fields.remove(key),
            false => fields.insert(key.to_owned(), list.into()),
        };
    }
}

/// The text in which the patches of CAPMOX's kinds name variables, or that of all other patches.
fn variable_uses(class: &Value, of_capmox: bool) -> String {
    let mut text = String::new();
    for patch in items(&class["spec"]["patches"]) {
        for definition in items(&patch["definitions"]) {
            if is_capmox(&definition["selector"]) == of_capmox {
                let sources = items(&definition["jsonPatches"]).map(|it| &it["valueFrom"]);
                text.extend(sources.chain([&patch["enabledIf"]]).map(Value::to_string));
            }
        }
    }
    text
}

pub fn unused_variables(class: &Value) -> Vec<Unused> {
    let (removed, kept) = (variable_uses(class, true), variable_uses(class, false));
    let mut unused = Vec::new();
    for definition in items(&class["spec"]["variables"]) {
        let Some(variable) = definition["name"].as_str().filter(|name| removed.contains(name))
        else {
            continue;
        };
        let mut add = |property| unused.push(Unused { variable: variable.to_owned(), property });
        if !kept.contains(variable) {
            add(None);
            continue;
        }
        let is_read_whole = kept.split(variable).skip(1).any(|rest| !rest.starts_with('.'));
        let properties = definition["schema"]["openAPIV3Schema"]["properties"].as_object();
        for (property, _) in properties.into_iter().flatten().filter(|_| !is_read_whole) {
            let path = format!("{variable}.{property}");
            if removed.contains(&path) && !kept.contains(&path) {
                add(Some(property.clone()));
            }
        }
    }
    unused
}

/// `class` with our variables and their patches, and the text of a note that says so.
pub fn convert(class: &Value) -> (Value, String) {
    let spec = &class["spec"];
    let mut patches = Vec::new();
    for mut patch in items(&spec["patches"]).cloned() {
        let others = items(&patch["definitions"]).filter(|it| !is_capmox(&it["selector"]));
        let others = Vec::from_iter(others.cloned());
        if !others.is_empty() || patch["definitions"].is_null() {
            set_list(&mut patch, "definitions", others);
            patches.push(patch);
        }
    }
    let mut variables = Vec::from_iter(items(&spec["variables"]).cloned());
    let mut gone = Vec::new();
    for unused in unused_variables(class) {
        unused.remove_from(&mut variables);
        gone.push(
            unused
                .property
                .map_or(unused.variable.clone(), |it| format!("{}.{it}", unused.variable)),
        );
    }

    let mut roles =
        vec![(CLUSTER_VARIABLE, "ProxmoxCluster", json!({"infrastructureCluster": true}))];
    if is_capmox(reference_in(&spec["controlPlane"]["machineInfrastructure"])) {
        roles.push((CONTROL_PLANE_VARIABLE, "ProxmoxMachine", json!({"controlPlane": true})));
    }
    let workers =
        items(&spec["workers"]["machineDeployments"]).filter(|it| is_capmox(worker_reference(it)));
    let names = Vec::from_iter(workers.map(|worker| &worker["class"]));
    if !names.is_empty() {
        roles.push((
            WORKER_VARIABLE,
            "ProxmoxMachine",
            json!({"machineDeploymentClass": {"names": names}}),
        ));
    }
    let new_names = Vec::from_iter(roles.iter().map(|(name, ..)| *name)).join(", ");
    for (name, kind, resources) in roles {
        let description = format!("The spec of a {kind}.");
        let schema = json!({"type": "object", "description": description, "x-kubernetes-preserve-unknown-fields": true});
        variables.push(json!({"name": name, "required": name != WORKER_VARIABLE, "schema": {"openAPIV3Schema": schema}}));
        let selector = json!({"apiVersion": API_VERSION, "kind": format!("{kind}Template"), "matchResources": resources});
        let operation = json!({"op": "replace", "path": "/spec/template/spec", "valueFrom": {"variable": name}});
        patches.push(json!({"name": name, "definitions": [{"selector": selector, "jsonPatches": [operation]}]}));
    }

    let mut converted = class.clone();
    set_list(&mut converted["spec"], "patches", patches);
    set_list(&mut converted["spec"], "variables", variables);
    let mut note = format!(
        "each Cluster now gives whole specs in the variables {new_names}, which replace the patches of CAPMOX's kinds"
    );
    if !gone.is_empty() {
        note += &format!(" and the variables {}", gone.join(", "));
    }
    (converted, note)
}
