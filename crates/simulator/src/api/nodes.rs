//! A node's certificates and networks.

use http::Method;
use serde_json::json;

use super::{Call, Route};
use crate::{certificates::fingerprint, error::Result, schema::Kind::OneOf};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/nodes/{node}/certificates/info", certificates),
        Route::new(Method::GET, "/nodes/{node}/network", bridges)
            .takes(&[("type", OneOf(&["bridge", "any_bridge", "any_local_bridge"]))]),
    ]
}

async fn certificates(call: Call) -> Result {
    let certificates = &call.simulator.certificates;
    let renewed = call.simulator.renewed_ca.lock();
    let ca = renewed.as_ref().unwrap_or(&certificates.ca);
    let files = [("pve-root-ca.pem", ca), ("pve-ssl.pem", &certificates.leaf)];
    let entries = files.map(|(name, file)| json!({"filename": name, "fingerprint": fingerprint(file), "pem": file.pem()}));
    Ok(json!(entries))
}

/// Bridges that the caller may neither see nor use are left out (`PVE::API2::Network::index`).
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
    Ok(visible.map(|(name, kind)| json!({"iface": name, "type": kind, "active": 1})).collect())
}
