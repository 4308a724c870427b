//! The seed of a system that is set up by Ignition, such as Flatcar.
//!
//! Ignition reads only the user-data, so that carries the host name, the network and the meta-data.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::{MetaData, Network, Nic, document, networkd};

const META_DATA_FILE: &str = "/etc/capve/meta-data.env";

/// A config with our files, which includes `config` untouched. Where the two differ, `config` wins.
pub fn wrap(
    config: &[u8],
    version: &str,
    meta_data: &MetaData,
    network: &Network,
    nics: &[(&Nic, &str)],
    ssh_keys: &[String],
) -> Vec<u8> {
    let mut files = vec![
        ("/etc/hostname".to_owned(), format!("{}\n", meta_data.hostname)),
        (META_DATA_FILE.to_owned(), meta_data.render_as_variables()),
        ("/etc/proxmox-env".to_owned(), coreos_variables(meta_data, network)),
    ];
    // After the numbers that people give their own units, and before Afterburn's 20.
    for (name, text) in networkd::units(network, nics) {
        files.push((format!("/etc/systemd/network/15-capve-{name}"), text));
    }

    // Not every system lets a config include one of another major version.
    let (include, (key, value)) = match version.starts_with("2.") {
        true => ("append", ("filesystem", json!("root"))),
        false => ("merge", ("overwrite", json!(true))),
    };
    let files = files.iter().map(|(path, text)| {
        json!({"path": path, "mode": 0o644, "contents": source(text.as_bytes()), key: value})
    });
    let mut wrapper = json!({
        "ignition": {"version": version, "config": {include: [source(config)]}},
        "storage": {"files": Value::from_iter(files)},
    });
    if !ssh_keys.is_empty() {
        wrapper["passwd"] = json!({"users": [{"name": "core", "sshAuthorizedKeys": ssh_keys}]});
    }
    wrapper.to_string().into()
}

/// The variables that Flatcar templates for CAPMOX read. There too, an address has its prefix length.
fn coreos_variables(meta_data: &MetaData, network: &Network) -> String {
    let mut values = vec![
        ("HOSTNAME", meta_data.hostname.to_owned()),
        ("INSTANCE_ID", meta_data.instance_id.clone()),
        ("PROVIDER_ID", meta_data.provider_id.clone()),
    ];
    for (name, is_ipv4) in [("PRIVATE_IPV4", true), ("PRIVATE_IPV6", false)] {
        let mut addresses = network.nics.iter().flat_map(Nic::addresses);
        let first = addresses.find(|address| address.addr().is_ipv4() == is_ipv4);
        values.extend(first.map(|address| (name, address.to_string())));
    }
    values.iter().map(|(name, value)| format!("COREOS_CUSTOM_{name}={value}\n")).collect()
}

/// An empty network-config. Flatcar's Afterburn fails on any version but 1, which has no routes or
/// MTU.
pub fn network_config() -> String {
    document::render(&json!({"version": 1, "config": []}))
}

fn source(bytes: &[u8]) -> Value {
    json!({"source": format!("data:;base64,{}", BASE64_STANDARD.encode(bytes))})
}
