//! The fields that reach the guest through its seed.

use std::net::IpAddr;

use capve_api::machine::ProxmoxMachineSpec;
use capve_cloudinit::{Addressing, CloudConfig, Network};
use serde_json::{Value, json};

use crate::{
    Finding,
    site_spec::{given, parse},
};

/// Proxmox's word for "the bridge's MTU", which the guest learns from its NIC.
const INHERITED_MTU: u32 = 1;

pub fn network(spec: &ProxmoxMachineSpec) -> Result<Network, Finding> {
    let network = spec.network.clone().unwrap_or_default();
    let config = network.ip_config.unwrap_or_default();
    let ipv6 = addressing("network.ipConfig.ip6", &config.ip6, &config.gateway6)?;
    let ipv4 = addressing("network.ipConfig.ip", &config.ip, &config.gateway)?;
    let name_servers = words(&network.name_server).map(|word| {
        word.parse::<IpAddr>().map_err(|_| {
            Finding::invalid("network.nameServer", format_args!("{word:?} is not an IP address"))
        })
    });
    let mtu = spec.hardware.as_ref().and_then(|hardware| hardware.network_device.as_ref()?.mtu);
    Ok(Network {
        ipv4: ipv4.or(ipv6.is_none().then_some(Addressing::Dhcp)),
        ipv6,
        mtu: mtu.filter(|mtu| *mtu > INHERITED_MTU),
        name_servers: name_servers.collect::<Result<_, _>>()?,
        search_domains: words(&network.search_domain).map(String::from).collect(),
    })
}

fn addressing(
    field: &str,
    address: &Option<String>,
    gateway: &Option<String>,
) -> Result<Option<Addressing>, Finding> {
    Ok(match given(address) {
        Some("dhcp") => Some(Addressing::Dhcp),
        Some("auto") => Some(Addressing::Slaac),
        address => {
            let gateway = parse(&format!("the gateway of {field}"), given(gateway))?;
            parse(field, address)?.map(|address| Addressing::Static { address, gateway })
        }
    })
}

fn words(list: &Option<String>) -> impl Iterator<Item = &str> {
    given(list).unwrap_or_default().split([' ', ',', ';']).filter(|word| !word.is_empty())
}

/// `cloudInit.user`, with the names and types that cloud-init expects where CAPPX's differ.
pub fn user_config(spec: &ProxmoxMachineSpec) -> CloudConfig {
    let user = spec.cloud_init.as_ref().and_then(|cloud_init| cloud_init.user.as_ref());
    let mut config = json!(user);
    if let Some(expire) = config.pointer_mut("/chpasswd/expire") {
        *expire = json!(
            expire
                .as_str()
                .is_some_and(|text| ["true", "yes"].contains(&text.to_lowercase().as_str()))
        );
    }
    let users = config.get_mut("users").and_then(Value::as_array_mut).into_iter().flatten();
    for user in users {
        if let Some(inactive) = user.get_mut("inactive") {
            *inactive = json!(inactive.to_string());
        }
        // CAPPX requires a name; cloud-init takes a snap user's from its account, and refuses another.
        if let Some(user) = user.as_object_mut().filter(|user| user.contains_key("snapuser")) {
            user.remove("name");
        }
        // Not every release's schema takes a list. cloud-init puts the name before the first line.
        let separator = format!("\n{} ", user["name"].as_str().unwrap_or_default());
        if let Some(rules) = user["sudo"].as_array().filter(|rules| !rules.is_empty()) {
            user["sudo"] =
                json!(rules.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(&separator));
        }
    }
    drop_empty(&mut config);

    let Value::Object(config) = config else { return CloudConfig::new() };
    let rename = |key: String| match key.as_str() {
        "runCmd" => "runcmd".to_owned(),
        "writeFiles" => "write_files".to_owned(),
        _ => key,
    };
    config.into_iter().map(|(key, value)| (rename(key), value)).collect()
}

/// cloud-init's schema refuses empty lists and objects, which templates produce for variables that are not set.
fn drop_empty(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_empty),
        Value::Object(fields) => fields.retain(|_, field| {
            drop_empty(field);
            *field != json!([]) && *field != json!({})
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(mut fields: Value) -> ProxmoxMachineSpec {
        fields["image"] = json!({"url": "https://a.example/a.img"});
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn dhcp_is_the_default_unless_there_is_only_ipv6() {
        assert_eq!(network(&spec(json!({}))).unwrap().ipv4, Some(Addressing::Dhcp));
        let only_ipv6 =
            network(&spec(json!({"network": {"ipConfig": {"ip": "", "ip6": "auto"}}}))).unwrap();
        assert_eq!((only_ipv6.ipv4, only_ipv6.ipv6), (None, Some(Addressing::Slaac)));
    }

    #[test]
    fn name_servers_are_split_as_proxmox_splits_them() {
        let servers = |list| {
            network(&spec(json!({"network": {"nameServer": list}})))
                .map(|network| network.name_servers.len())
        };
        assert_eq!(servers("192.0.2.1, 192.0.2.2;2001:db8::1 "), Ok(3));
        assert_eq!(
            servers("192.0.2").unwrap_err().message,
            r#"network.nameServer: "192.0.2" is not an IP address"#
        );
    }

    #[test]
    fn user_config_takes_cloud_inits_names_and_types() {
        let user = json!({
            "runCmd": ["a"], "writeFiles": [{"path": "/b"}], "ssh_authorized_keys": [], "ssh_pwauth": false,
            "chpasswd": {"expire": "False"}, "ca_certs": {"trusted": []},
            "users": [{"name": "c", "inactive": 5, "groups": [], "sudo": ["x", "y"]}],
        });
        assert_eq!(
            Value::Object(user_config(&spec(json!({"cloudInit": {"user": user}})))),
            json!({
                "runcmd": ["a"], "write_files": [{"path": "/b"}], "ssh_pwauth": false,
                "chpasswd": {"expire": false}, "users": [{"name": "c", "inactive": "5", "sudo": "x\nc y"}],
            })
        );
    }
}
