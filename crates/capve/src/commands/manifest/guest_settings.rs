//! Checks the settings that the cluster templates write to a guest. The API server takes them for any
//! text, so a mistake would show only once a VM had booted.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::{
    objects::{items, name},
    schema, topology,
};

/// Each setting, its variable in the ClusterClass, and its variable in the templates.
const SETTINGS: [(&str, &str, &str); 5] = [
    ("http_proxy", "httpProxy", "NODE_HTTP_PROXY"),
    ("no_proxy", "noProxy", "NODE_NO_PROXY"),
    ("registry_mirror", "registryMirror", "REGISTRY_MIRROR"),
    ("binaries_url", "kubernetesBinariesURL", "KUBERNETES_BINARIES_URL"),
    ("cni_url", "cniURL", "CNI_URL"),
];

pub fn check(objects: &[Value]) -> Result<()> {
    let schemas = topology::own_variable_schemas()?;
    for object in objects {
        let lists = ["/spec/kubeadmConfigSpec/files", "/spec/template/spec/files"];
        let mut files = lists.iter().filter_map(|path| object.pointer(path)).flat_map(items);
        if let Some(file) = files.find(|file| file["path"] == "/etc/capve/settings") {
            check_file(file["content"].as_str().unwrap_or_default(), &schemas)
                .with_context(|| format!("/etc/capve/settings in {}", name(object)))?;
        }
    }
    Ok(())
}

fn check_file(content: &str, schemas: &Map<String, Value>) -> Result<()> {
    for (key, value) in content.lines().filter_map(|line| line.split_once('=')) {
        let Some((_, in_class, variable)) = SETTINGS.iter().find(|(known, ..)| *known == key)
        else {
            continue;
        };
        let schema = schemas.get(*in_class).unwrap_or(&Value::Null);
        let meaning = schema["description"].as_str().unwrap_or_default();
        // The schema's own error would quote the value, and a proxy's may hold a password.
        let result = schema::default_and_validate(schema, json!(value)).ok();
        result.with_context(|| format!("{variable} is malformed. {meaning}"))?;
    }
    Ok(())
}
