//! The user's own cloud-config.

use capve_cloudinit::CloudConfig;
use serde_json::{Value, json};

use crate::CommonSpec;

/// `cloudInit.user` and the SSH keys, with the names and types that cloud-init expects where CAPPX's differ.
pub fn user_config(spec: &CommonSpec) -> CloudConfig {
    let user = spec.user_data.as_ref();
    let mut config = json!(user);
    if !spec.ssh_keys.is_empty() {
        let own = user.and_then(|user| user.ssh_authorized_keys.as_ref()).into_iter().flatten();
        config["ssh_authorized_keys"] = json!(Vec::from_iter(own.chain(&spec.ssh_keys)));
    }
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
    use crate::common::tests::common;

    #[test]
    fn user_config_takes_cloud_inits_names_and_types() {
        let user = json!({
            "runCmd": ["a"], "writeFiles": [{"path": "/b"}], "ssh_authorized_keys": [], "ssh_pwauth": false,
            "chpasswd": {"expire": "False"}, "ca_certs": {"trusted": []},
            "users": [{"name": "c", "inactive": 5, "groups": [], "sudo": ["x", "y"]}],
        });
        assert_eq!(
            Value::Object(user_config(&common(json!({"cloudInit": {"user": user}})))),
            json!({
                "runcmd": ["a"], "write_files": [{"path": "/b"}], "ssh_pwauth": false,
                "chpasswd": {"expire": false}, "users": [{"name": "c", "inactive": "5", "sudo": "x\nc y"}],
            })
        );
    }
}
