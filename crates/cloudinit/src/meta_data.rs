//! The meta-data document. Bootstrap data reads it as `{{ ds.meta_data.<key> }}`.

use serde_json::json;

use crate::document;

pub struct MetaData<'a> {
    pub instance_id: String,
    pub hostname: &'a str,
    pub provider_id: String,
    /// Such as `v1.36.3`.
    pub kubernetes_version: Option<&'a str>,
    /// Host and port.
    pub control_plane_endpoint: Option<(&'a str, u16)>,
}

impl MetaData<'_> {
    pub(crate) fn render(&self) -> String {
        let mut keys = json!({
            "instance-id": self.instance_id,
            "local-hostname": self.hostname,
            "provider_id": self.provider_id,
        });
        if let Some(version) = self.kubernetes_version {
            keys["kubernetes_version"] = json!(version);
        }
        if let Some((host, port)) = self.control_plane_endpoint {
            (keys["control_plane_host"], keys["control_plane_port"]) = (json!(host), json!(port));
        }
        document::render(&keys)
    }
}
