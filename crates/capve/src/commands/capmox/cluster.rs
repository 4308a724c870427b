//! Converts the spec of a ProxmoxCluster, or of its template.

use serde_json::{Value, json};

use super::{
    credentials::Credentials,
    fields::{Fields, pruned},
};
use crate::commands::findings::Finding;

/// The highest ratios that `scheduling` takes. They stand for CAPMOX's lack of a limit.
const ANY_CPU_OVERCOMMIT: u32 = 100;
const ANY_MEMORY_OVERCOMMIT: f64 = 10.0;

/// Converts the `spec` of a ProxmoxCluster in `namespace`.
pub fn convert(spec: &Value, namespace: &str, credentials: &Credentials) -> (Value, Vec<Finding>) {
    let mut fields = Fields::new(spec);
    // Each machine gets these written out.
    for key in ["allowedNodes", "dnsServers", "ipv4Config", "ipv6Config", "zoneConfig"] {
        fields.take(key);
    }
    if fields.take_flag("externalManagedControlPlane") == Some(true) {
        fields.note(
            "externalManagedControlPlane",
            "left out, as CAPVE needs no endpoint to be ready",
        );
    }
    fields.leave_out("cloneSpec", "only the patches of a ClusterClass used it");
    let [host, port] =
        ["host", "port"].map(|it| fields.take(&format!("controlPlaneEndpoint/{it}")));
    let percent = fields.take("schedulerHints/memoryAdjustment");
    let memory_overcommit = match percent.as_f64() {
        Some(0.0) => json!(ANY_MEMORY_OVERCOMMIT),
        Some(percent) => json!((percent / 100.0).clamp(0.1, ANY_MEMORY_OVERCOMMIT)),
        None => percent,
    };
    let mut spec = credentials.site(&mut fields, namespace);
    spec["scheduling"] =
        json!({"cpuOvercommit": ANY_CPU_OVERCOMMIT, "memoryOvercommit": memory_overcommit});
    if !host.is_null() {
        let port = if port.is_null() { json!(6443) } else { port };
        spec["controlPlaneEndpoint"] = json!({"host": host, "port": port});
    }
    (pruned(spec), fields.finish())
}
