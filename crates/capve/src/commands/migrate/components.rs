//! CAPVE's components, as `clusterctl init` would install them.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::snapshot::{INVENTORY, PROVIDER_LABEL};
use crate::commands::{
    capmox::credentials::CAPVE_NAMESPACE,
    manifest::objects::{self, kind},
};

/// The components of this program's own release, whose CRDs are those that it converts for.
const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));
const LABEL: &str = "infrastructure-capve";

/// Has clusterctl render the components, with its `config` if one is given. The entry for its
/// inventory comes last.
pub fn render(config: Option<&Path>) -> Result<Vec<Value>> {
    let mut command = Command::new("clusterctl");
    command.args(["generate", "provider", "--infrastructure", &format!("capve:{VERSION}")]);
    command.args(["--target-namespace", CAPVE_NAMESPACE]);
    if let Some(config) = config {
        command.arg("--config").arg(config);
    }
    let output =
        command.output().context("cannot run clusterctl; install it, and put it on PATH")?;
    ensure!(
        output.status.success(),
        "clusterctl does not find CAPVE {VERSION} ({}); pass --config with that release's clusterctl.yaml",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let mut components = objects::parse(&String::from_utf8_lossy(&output.stdout))?;
    ensure!(
        components.iter().any(|object| kind(object) == "Deployment"),
        "what clusterctl gives for CAPVE has no Deployment; pass --config with a release's clusterctl.yaml"
    );
    // clusterctl gives a namespace to each kind that it does not know to have none.
    for policy in
        components.iter_mut().filter(|it| kind(it).starts_with("ValidatingAdmissionPolicy"))
    {
        json_patch::merge(policy, &json!({"metadata": {"namespace": null}}));
    }
    let labels = json!({"clusterctl.cluster.x-k8s.io": "", "clusterctl.cluster.x-k8s.io/core": "inventory", PROVIDER_LABEL: LABEL});
    components.push(json!({
        "apiVersion": INVENTORY, "kind": "Provider", "metadata": {"name": LABEL, "namespace": CAPVE_NAMESPACE, "labels": labels},
        "providerName": "capve", "type": "InfrastructureProvider", "version": VERSION,
    }));
    Ok(components)
}
