//! Views of the whole cluster (`PVE::API2::Cluster`).

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{
    error::{ApiError, Result},
    model::{Node, State, ha::sid},
    schema::{Kind::OneOf, VMID},
};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/version", version),
        Route::new(Method::GET, "/nodes", nodes),
        Route::new(Method::GET, "/cluster/resources", resources)
            .takes(&[("type", OneOf(&["vm", "storage", "node", "sdn"]))]),
        Route::new(Method::GET, "/cluster/status", status)
            .needs(|call| call.require("/", &["Sys.Audit"])),
        Route::new(Method::GET, "/cluster/nextid", next_id).takes(&[("vmid", VMID)]),
    ]
}

async fn version(call: Call) -> Result {
    let (release, version) = if call.is_v8() { ("8.4", "8.4.21") } else { ("9.2", "9.2.11") };
    Ok(json!({"release": release, "version": version, "repoid": "0000000000000000"}))
}

async fn nodes(call: Call) -> Result {
    let state = call.state();
    Ok(state.nodes.iter().map(|node| node_entry(&state, &call.caller, node)).collect())
}

/// The cluster's resources, without those that the caller may not see.
async fn resources(call: Call) -> Result {
    let state = call.state();
    let wanted = |kind| call.get("type").is_none_or(|wanted| wanted == kind);
    let mut entries = Vec::new();
    let may_see =
        |path: String, privilege| state.access.check(&call.caller, &path, &[privilege]).is_ok();
    if wanted("pool") {
        let pools =
            state.access.pools.keys().filter(|name| may_see(format!("/pool/{name}"), "Pool.Audit"));
        entries.extend(
            pools.map(|name| json!({"id": format!("/pool/{name}"), "type": "pool", "pool": name})),
        );
    }
    if wanted("vm") {
        entries.extend(
            vm_entries(&state, &call.caller).chain(container_entries(&state, &call.caller)),
        );
    }
    for node in &state.nodes {
        if wanted("node") {
            entries.push(node_entry(&state, &call.caller, node));
        }
        if wanted("storage") {
            entries.extend(storage_entries(&state, &call.caller, node));
        }
        if wanted("sdn") && may_see("/sdn/zones/localnetwork".to_owned(), "SDN.Audit") {
            entries.push(zone_entry(&node.profile.name, call.is_v8()));
        }
    }
    Ok(entries.into())
}

fn zone_entry(node: &str, is_v8: bool) -> Value {
    let zone = "localnetwork";
    let mut entry = if is_v8 {
        json!({"id": format!("sdn/{node}/{zone}"), "type": "sdn", "sdn": zone})
    } else {
        json!({"id": format!("network/{node}/zone/{zone}"), "type": "network", "network": zone, "network-type": "zone"})
    };
    (entry["node"], entry["status"]) = (json!(node), json!("ok"));
    entry
}

fn vm_entries(state: &State, caller: &str) -> impl Iterator<Item = Value> {
    let visible =
        move |vmid| state.access.check(caller, &format!("/vms/{vmid}"), &["VM.Audit"]).is_ok();
    state.vms.iter().filter(move |(vmid, _)| visible(**vmid)).map(|(vmid, vm)| {
        let mut entry = json!({"id": format!("qemu/{vmid}"), "type": "qemu", "vmid": vmid, "node": vm.node, "status": "unknown"});
        for (key, value) in vm.config.iter().filter(|(key, _)| ["lock", "tags"].contains(&key.as_str())) {
            entry[key] = json!(value);
        }
        if let Some(ha_state) = state.ha.state(&sid(*vmid)) {
            entry["hastate"] = json!(ha_state);
        }
        if let Some(sample) = state.samples.get(vmid) {
            entry["name"] = json!(sample.name);
            entry["status"] = json!(sample.status);
            entry["template"] = json!(u8::from(sample.template));
            entry["maxcpu"] = json!(sample.cpus);
            entry["maxmem"] = json!(sample.memory_bytes);
            entry["mem"] = json!(sample.used_bytes);
        }
        entry
    })
}

fn container_entries(state: &State, caller: &str) -> impl Iterator<Item = Value> {
    state.containers.iter().filter_map(move |(vmid, container)| {
        state.access.check(caller, &format!("/vms/{vmid}"), &["VM.Audit"]).ok()?;
        Some(json!({
            "id": format!("lxc/{vmid}"), "type": "lxc", "vmid": vmid, "node": container.node,
            "status": "running", "tags": container.tags, "maxcpu": container.cores,
            "maxmem": container.memory_gib << 30, "mem": container.memory_gib << 30,
        }))
    })
}

fn node_entry(state: &State, caller: &str, node: &Node) -> Value {
    let name = &node.profile.name;
    let status = match (node.online, node.is_sampled()) {
        (false, _) => "offline",
        (true, false) => "unknown",
        (true, true) => "online",
    };
    let mut entry =
        json!({"id": format!("node/{name}"), "type": "node", "node": name, "status": status});
    if node.maintenance {
        entry["hastate"] = json!("maintenance");
    }
    if node.profile.is_arm {
        entry["host-arch"] = json!("aarch64");
    }
    if node.is_sampled()
        && state.access.check(caller, &format!("/nodes/{name}"), &["Sys.Audit"]).is_ok()
    {
        entry["maxcpu"] = json!(node.profile.cores);
        entry["maxmem"] = json!(node.profile.memory_gib << 30);
        entry["mem"] = json!(state.used_memory(name));
    }
    entry
}

fn storage_entries(state: &State, caller: &str, node: &Node) -> impl Iterator<Item = Value> {
    let enabled = state
        .storages
        .definitions
        .iter()
        .filter(|storage| storage.is_enabled_on(&node.profile.name));
    enabled.filter_map(move |storage| {
        let (name, node_name) = (&storage.name, &node.profile.name);
        state.access.check(caller, &format!("/storage/{name}"), &["Datastore.Audit"]).ok()?;
        let mut entry = json!({
            "id": format!("storage/{node_name}/{name}"), "type": "storage", "storage": name,
            "node": node_name, "plugintype": storage.kind.plugin(), "content": storage.content,
            "shared": u8::from(storage.is_shared()), "status": "unknown",
        });
        if node.is_sampled() && !node.inactive_storages.contains(name) {
            entry["status"] = json!("available");
            entry["maxdisk"] = json!(storage.size_gib << 30);
            entry["disk"] = json!(state.storages.used_bytes(node_name, storage));
        }
        Some(entry)
    })
}

async fn status(call: Call) -> Result {
    let state = call.state();
    let cluster = (state.nodes.len() > 1).then(|| {
        json!({
            "type": "cluster", "id": "cluster", "name": call.simulator.profile.name, "version": 1,
            "nodes": state.nodes.len(), "quorate": u8::from(state.is_quorate()),
        })
    });
    let nodes = state.nodes.iter().zip(1..).map(|(node, id)| {
        let name = &node.profile.name;
        json!({
            "type": "node", "id": format!("node/{name}"), "name": name, "nodeid": id, "level": "",
            "ip": call.simulator.address_of(name),
            "online": u8::from(node.online), "local": u8::from(*name == call.simulator.front_node),
        })
    });
    Ok(cluster.into_iter().chain(nodes).collect())
}

/// A free VMID, as a string. It reserves nothing and ignores permissions.
async fn next_id(call: Call) -> Result {
    let state = call.state();
    let free = match call.number("vmid") {
        Some(vmid) if state.has_guest(vmid) => {
            return Err(ApiError::parameter("vmid", format!("VM {vmid} already exists")));
        }
        Some(vmid) => Some(vmid),
        None => (100..1_000_000).find(|vmid| !state.has_guest(*vmid)),
    };
    Ok(free.ok_or("unable to get any free VMID".to_owned())?.to_string().into())
}
