//! A node's status, containers, certificates and networks.

use http::Method;
use serde_json::{Value, json};

use super::{Call, Route};
use crate::{certificates::fingerprint, error::Result, model::Node, schema::Kind::OneOf};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/nodes/{node}/status", status)
            .needs(|call| call.require(&format!("/nodes/{}", call.node()), &["Sys.Audit"])),
        Route::new(Method::GET, "/nodes/{node}/lxc", containers),
        Route::new(Method::GET, "/nodes/{node}/certificates/info", certificates),
        Route::new(Method::GET, "/nodes/{node}/network", bridges)
            .takes(&[("type", OneOf(&["bridge", "any_bridge", "any_local_bridge"]))]),
    ]
}

/// The node's status. A running VM counts as using all its memory.
async fn status(call: Call) -> Result {
    let state = call.state();
    let node = state.node(call.node())?;
    let host = &node.profile;
    let running = state.vms.values().filter(|vm| vm.node == host.name && vm.is_running());
    let total = host.memory_gib << 30;
    let used = running.map(|vm| vm.memory_bytes()).sum::<u64>().min(total);
    Ok(json!({
        "uptime": call.simulator.second() as u64, "cpu": 0, "loadavg": ["0.00", "0.00", "0.00"],
        "cpuinfo": cpu_info(node, call.is_v8()),
        "memory": {"total": total, "used": used, "free": total - used},
    }))
}

/// A node's processor. What Perl cuts out of a line stays text (`ProcFSTools::read_cpuinfo`).
fn cpu_info(node: &Node, is_v8: bool) -> Value {
    let (cpu, cores) = (&node.cpu, node.profile.cores);
    let is_hvm = cpu.flags.contains("vmx") || cpu.flags.contains("svm");
    let mut info = json!({
        "cpus": cores, "cores": cores, "sockets": 1, "model": cpu.model, "mhz": "2000.000",
        "flags": Vec::from_iter(cpu.flags.iter().cloned()).join(" "),
        "hvm": if is_hvm { "1" } else { "" }, "user_hz": 100,
    });
    if !is_v8 {
        (info["vendor"], info["family"]) = (json!(cpu.vendor), json!("6"));
    }
    info
}

async fn containers(call: Call) -> Result {
    let all = call.state().containers.clone();
    let visible = all.iter().filter(|(vmid, container)| {
        container.node == call.node()
            && call.require(&format!("/vms/{vmid}"), &["VM.Audit"]).is_ok()
    });
    let entries = visible.map(|(vmid, container)| {
        json!({
            "vmid": vmid, "type": "lxc", "status": "running", "tags": container.tags,
            "cpus": container.cores, "maxmem": container.memory_gib << 30,
        })
    });
    Ok(entries.collect())
}

async fn certificates(call: Call) -> Result {
    let files = call.simulator.certificates.lock().files(call.node());
    let entries = files.into_iter().map(|(name, file)| {
        json!({"filename": name, "fingerprint": fingerprint(&file), "pem": file.pem()})
    });
    Ok(entries.collect())
}

/// The bridges that the caller may see or use (`PVE::API2::Network::index`).
async fn bridges(call: Call) -> Result {
    let state = call.state();
    let bridges = state.node(call.node())?.profile.bridges.iter().map(|name| (name, "bridge"));
    let vnets = state.vnets.keys().filter(|_| call.get("type") == Some("any_bridge"));
    let visible = bridges.chain(vnets.map(|name| (name, "vnet"))).filter(|(name, _)| {
        state
            .access
            .check(&call.caller, &state.bridge_path(name), &["SDN.Audit", "SDN.Use"])
            .is_ok()
    });
    let mtu = state.node(call.node())?.profile.mtu;
    let entries = visible.map(|(name, kind)| {
        let mut entry = json!({"iface": name, "type": kind, "active": 1});
        if mtu != 1500 {
            entry["mtu"] = json!(mtu.to_string());
        }
        entry
    });
    Ok(entries.collect())
}
