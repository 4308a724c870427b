//! The steps that change the CRDs, and keep each object with its UID.
//!
//! Deleting a CRD would delete its objects, and a version cannot be dropped while it may be stored.
//! So each of CAPMOX's first becomes a bridge, which serves its versions and ours and has no schema.

use serde_json::{Value, json};

use super::{
    api::{every, reference},
    journal::Plan,
    snapshot::{Snapshot, stored_kind},
    step::{Step, generations},
};
use crate::commands::{
    capmox::API_VERSION,
    manifest::objects::{items, kind},
};

const OUR_VERSION: &str = "v1beta1";

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Back,
}

/// The bridge for the CRD `old`. On the way back it stores the old version, and does not serve ours,
/// which shows when the API server has taken it up.
fn bridge(old: &Value, direction: Direction) -> Value {
    let version = |name: &Value, served: bool, storage: bool| {
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        json!({"name": name, "served": served, "storage": storage, "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}})
    };
    let is_forward = direction == Direction::Forward;
    let own = items(&old["spec"]["versions"])
        .map(|it| version(&it["name"], true, !is_forward && it["storage"] == true));
    let mut bridge = old.clone();
    bridge["spec"]["versions"] =
        own.chain([version(&json!(OUR_VERSION), is_forward, is_forward)]).collect();
    bridge["spec"]["conversion"] = json!({"strategy": "None"});
    // With its annotation, cert-manager would put a webhook's CA back.
    bridge["metadata"]["annotations"] = json!({});
    bridge
}

fn set_stored_versions(definition: &Value, versions: &Value) -> Step {
    let patch = json!({"status": {"storedVersions": versions}});
    Step::Patch { target: reference(definition), patch, is_status: true }
}

fn old_kinds(snapshot: &Snapshot) -> Vec<Value> {
    snapshot.definitions.iter().map(stored_kind).collect()
}

fn new_kinds(snapshot: &Snapshot) -> Vec<Value> {
    old_kinds(snapshot).iter().map(|like| every(API_VERSION, kind(like))).collect()
}

/// The steps that put the old provider's objects back as they were saved.
fn restore_objects(snapshot: &Snapshot) -> impl Iterator<Item = Step> {
    let own = snapshot.objects.iter().filter(|object| kind(object).starts_with("Proxmox"));
    own.map(|object| Step::Rewrite {
        object: object.clone(),
        generation: None,
        has_status: !kind(object).ends_with("Template"),
    })
}

pub fn check_unchanged(plan: &mut Plan, snapshot: &Snapshot) {
    for like in old_kinds(snapshot) {
        let generations = generations(snapshot.of_kind(kind(&like)));
        plan.add(Step::CheckUnchanged { like, generations }, []);
    }
}

/// Turns CAPMOX's CRDs into bridges. The way back from there restores every object.
pub fn open_bridges(plan: &mut Plan, snapshot: &Snapshot) {
    let old = &snapshot.definitions;
    let mut undo = Vec::from_iter(old.iter().map(|it| Step::Write(bridge(it, Direction::Back))));
    undo.push(Step::AwaitKinds { served: old_kinds(snapshot), unserved: new_kinds(snapshot) });
    undo.extend(restore_objects(snapshot));
    for definition in old {
        undo.extend([
            Step::StoreAgain(stored_kind(definition)),
            set_stored_versions(definition, &definition["status"]["storedVersions"]),
            Step::Write(definition.clone()),
        ]);
    }
    for definition in old {
        plan.add(Step::Write(bridge(definition, Direction::Forward)), std::mem::take(&mut undo));
    }
    plan.add(Step::AwaitKinds { served: new_kinds(snapshot), unserved: Vec::new() }, []);
    check_unchanged(plan, snapshot);
}

/// Replaces the bridges with `ours`.
pub fn close_bridges(plan: &mut Plan, snapshot: &Snapshot, ours: &[Value]) {
    let old = &snapshot.definitions;
    let mut undo = Vec::from_iter(old.iter().map(|it| Step::Write(bridge(it, Direction::Forward))));
    undo.push(Step::AwaitKinds { served: old_kinds(snapshot), unserved: Vec::new() });
    for definition in ours {
        plan.add(set_stored_versions(definition, &json!([OUR_VERSION])), std::mem::take(&mut undo));
        plan.add(Step::Write(definition.clone()), []);
    }
}

/// Replaces CAPPX's CRDs, which have our version, with `ours`.
pub fn replace(plan: &mut Plan, snapshot: &Snapshot, ours: &[Value]) {
    let mut undo = Vec::from_iter(snapshot.definitions.iter().cloned().map(Step::Write));
    undo.push(Step::AwaitKinds { served: old_kinds(snapshot), unserved: Vec::new() });
    undo.extend(restore_objects(snapshot));
    for definition in ours {
        plan.add(Step::Write(definition.clone()), std::mem::take(&mut undo));
    }
    plan.add(Step::AwaitKinds { served: old_kinds(snapshot), unserved: Vec::new() }, []);
}

/// The step that stores `new`, which is the object `old` in our form.
pub fn rewrite(old: &Value, new: &Value) -> Step {
    let mut object = new.clone();
    let has_status = old["apiVersion"] != new["apiVersion"] && !kind(old).ends_with("Template");
    if old["apiVersion"] != new["apiVersion"] {
        // Whoever owned a label goes on owning it. The fields of the old spec are gone.
        let entries = items(&old["metadata"]["managedFields"])
            .filter(|it| !it["fieldsV1"]["f:metadata"].is_null());
        let carry_over = |entry: &Value| {
            let mut entry = entry.clone();
            entry["apiVersion"] = json!(API_VERSION);
            entry["fieldsV1"] = json!({"f:metadata": entry["fieldsV1"]["f:metadata"]});
            entry
        };
        object["metadata"]["managedFields"] = entries.map(carry_over).collect();
    }
    if has_status {
        let status = &old["status"];
        object["status"] = json!({});
        if status["initialization"]["provisioned"] == true || status["ready"] == true {
            let kept = json!({"initialization": {"provisioned": true}, "ready": true, "addresses": status["addresses"]});
            json_patch::merge(&mut object["status"], &kept);
        }
    }
    Step::Rewrite { object, generation: old["metadata"]["generation"].as_i64(), has_status }
}
