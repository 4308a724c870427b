//! The meta-data document. Bootstrap data reads it as `{{ ds.meta_data.<key> }}`.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::document;

pub struct MetaData<'a> {
    pub instance_id: String,
    pub hostname: &'a str,
    pub provider_id: String,
    /// The node that the VM is made on.
    pub proxmox_node: &'a str,
    pub zone: Option<&'a str>,
    /// The VM's static IP addresses, in the order of their NICs.
    pub addresses: Vec<IpAddr>,
    /// The Kubernetes version, such as `v1.36.3`.
    pub kubernetes_version: Option<&'a str>,
    /// The host and port of the workload cluster's API.
    pub control_plane_endpoint: Option<(&'a str, u16)>,
}

impl MetaData<'_> {
    /// The meta-data. Talos, and bootstrap templates that were written for CAPMOX, read two of its
    /// keys with hyphens.
    pub(crate) fn render(&self) -> String {
        let mut keys = self.keys();
        keys["provider-id"] = json!(self.provider_id);
        if let Some(version) = self.kubernetes_version {
            keys["kubernetes-version"] = json!(version);
        }
        document::render(&keys)
    }

    /// The meta-data as lines such as `provider_id=...`, which a shell and systemd read alike. A
    /// value that either would interpret is left out.
    pub(crate) fn render_as_variables(&self) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/+".contains(c);
        let keys = self.keys();
        let lines = keys.as_object().into_iter().flatten().filter_map(|(key, value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            text.chars().all(is_plain).then(|| format!("{}={text}\n", key.replace('-', "_")))
        });
        lines.collect()
    }

    fn keys(&self) -> Value {
        let mut keys = json!({
            "instance-id": self.instance_id,
            "local-hostname": self.hostname,
            "hostname": self.hostname,
            "provider_id": self.provider_id,
            "proxmox_node": self.proxmox_node,
        });
        if let Some(zone) = self.zone {
            keys["zone"] = json!(zone);
        }
        for (key, is_ipv4) in [("local-ipv4", true), ("local-ipv6", false)] {
            if let Some(address) = self.addresses.iter().find(|it| it.is_ipv4() == is_ipv4) {
                keys[key] = json!(address);
            }
        }
        if let Some(version) = self.kubernetes_version {
            keys["kubernetes_version"] = json!(version);
        }
        if let Some((host, port)) = self.control_plane_endpoint {
            keys["control_plane_host"] = json!(host);
            keys["control_plane_port"] = json!(port);
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_becomes_a_command_or_another_variable() {
        for host in ["a\nprovider_id=b", "$(a)", "a b", "a'"] {
            let meta_data = MetaData {
                instance_id: "i".into(),
                hostname: "h",
                provider_id: "proxmox://i".into(),
                proxmox_node: "n",
                zone: None,
                addresses: Vec::new(),
                kubernetes_version: None,
                control_plane_endpoint: Some((host, 1)),
            };
            let mut lines =
                Vec::from_iter(meta_data.render_as_variables().lines().map(String::from));
            lines.sort();
            assert_eq!(
                lines.join(" "),
                "control_plane_port=1 hostname=h instance_id=i local_hostname=h provider_id=proxmox://i proxmox_node=n"
            );
        }
    }
}
