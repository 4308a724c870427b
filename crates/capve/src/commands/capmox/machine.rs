//! Converts the spec of a machine, or of a machine template.

use capve_api::keys;
use serde_json::{Value, json};

use super::{
    fields::{Fields, pruned, text},
    lookup::Objects,
    network,
};
use crate::commands::findings::Finding;

/// The name of the VM template or identity in a class's template, where each Cluster gives the real one.
pub const PLACEHOLDER: &str = "set-by-a-variable";

pub struct Machine {
    pub spec: Value,
    /// The annotation for its range of VMIDs, if it has one.
    pub annotations: Value,
    pub findings: Vec<Finding>,
}

/// Converts `spec`. `cluster` is the ProxmoxCluster that it takes its defaults from, or null.
pub fn convert(spec: &Value, cluster: &Value, objects: Objects) -> Machine {
    let mut all = Fields::new(spec);
    let fields = &mut all;
    let hardware = json!({
        "cpu": fields.take_nonzero("numCores"),
        "sockets": fields.take_nonzero("numSockets"),
        "memory": fields.take_nonzero("memoryMiB"),
    });
    let lacks_size = ["cpu", "sockets", "memory"].iter().any(|key| hardware[key].is_null());
    let is_full = fields.take_flag("full") != Some(false);
    let spec = pruned(json!({
        "providerID": fields.take("providerID"),
        "vmID": fields.take("virtualMachineID"),
        "placement": {"nodes": nodes(fields, cluster)},
        "image": {"template": template(fields), "cloneMode": if is_full { "Full" } else { "Linked" }},
        "hardware": hardware,
        "sizeFromTemplate": lacks_size.then_some(true),
        "disks": [root_disk(fields)],
        "storage": fields.take("storage"),
        "pool": fields.take("pool"),
        "networkDevices": network::devices(fields, cluster, objects),
        "network": {"vrfs": network::vrfs(fields)},
        "options": {"description": fields.take("description"), "tags": fields.take("tags")},
    }));
    let mut annotations = Value::Null;
    if fields.has("vmIDRange/start") {
        let [start, end] = ["vmIDRange/start", "vmIDRange/end"].map(|it| text(&fields.take(it)));
        annotations = json!({keys::VMID_RANGE: format!("{start}-{end}")});
    }
    fields.leave_out("checks", "CAPVE waits for neither the guest agent nor cloud-init");
    fields.leave_out("metadataSettings", "the meta-data always has the provider ID");
    if !fields.take("snapName").is_null() {
        fields.obstacle(
            "snapName",
            "CAPVE clones no snapshot; make a VM template of it, and name that",
        );
    }
    Machine { spec, annotations, findings: all.finish() }
}

fn nodes(fields: &mut Fields, cluster: &Value) -> Value {
    let [target, own, source] =
        ["target", "allowedNodes", "sourceNode"].map(|key| fields.take(key));
    let of_cluster = Fields::new(&cluster["spec"]).take("allowedNodes");
    if !target.is_null() {
        return json!([target]);
    }
    if let Some(allowed) = [own, of_cluster].into_iter().find(|list| !list.is_null()) {
        if !source.is_null() {
            fields.note("sourceNode", "left out, as CAPVE finds the VM template on any node");
        }
        return allowed;
    }
    if source.is_null() {
        return Value::Null;
    }
    fields.note(
        "sourceNode",
        "with no allowedNodes CAPMOX used only this node, so it becomes placement.nodes",
    );
    json!([source])
}

fn template(fields: &mut Fields) -> Value {
    if fields.has("templateID") {
        fields.leave_out("templateSelector", "CAPMOX ignores it beside a templateID");
        return json!({"vmID": fields.take("templateID")});
    }
    let tags = fields.take("templateSelector/matchTags");
    let policy = fields.take("templateSelector/matchPolicy");
    let other_tags = match text(&policy).as_str() {
        "" | "exact" => "None",
        "uniqueSubset" => "Any",
        "bestSubset" => "Fewest",
        _ => {
            fields.obstacle(
                "templateSelector/matchPolicy",
                "it must be exact, uniqueSubset or bestSubset",
            );
            "None"
        }
    };
    if tags.is_null() {
        fields.obstacle("templateID", "it names no VM template; set this or templateSelector");
        return json!({"name": PLACEHOLDER});
    }
    json!({"tags": tags, "otherTags": other_tags})
}

fn root_disk(fields: &mut Fields) -> Value {
    fields
        .leave_out("disks/bootVolume/disk", "CAPVE grows the disk that the VM template boots from");
    let size = match fields.take_nonzero("disks/bootVolume/sizeGb") {
        Value::Null => "+0".to_owned(),
        gib => format!("{}G", text(&gib)),
    };
    // Proxmox ignores a clone's format where the storage has no such one, and we would refuse the storage.
    if !fields.take("format").is_null() {
        fields.note("format", "left out, so the disk has its template's format; on a file storage, disks[].format can ask for another");
    }
    json!({"name": "root", "size": size})
}
