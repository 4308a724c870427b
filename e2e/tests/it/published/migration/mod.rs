//! A management cluster moves to CAPVE with `capve migrate`. The old provider's CRDs are built here,
//! and the tests play its manager.

mod capmox;
mod capmox_manager;
mod cappx;
mod interruption;

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Result;
use capve_e2e::{Lab, Shell, documents};
use serde_json::{Value, json};

use crate::support::fixture::GROUP;

/// A CRD that has a status of any shape, and stores the last of its `versions`.
fn definition(kind: &str, versions: &[(&str, Value)], labels: Value) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let version = |(name, spec): &(&str, Value)| {
        let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}});
        let storage = *name == versions.last().unwrap().0;
        json!({"name": name, "served": true, "storage": storage, "schema": schema, "subresources": {"status": {}}})
    };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}"), "labels": labels},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": Vec::from_iter(versions.iter().map(version))},
    })
}

/// The schema of a template's spec.
fn template_of(spec: Value) -> Value {
    let metadata = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let template = json!({"type": "object", "properties": {"metadata": metadata, "spec": spec}});
    json!({"type": "object", "properties": {"template": template}})
}

/// Has clusterctl put a provider with `components` in CAPVE's place, under the name `proxmox`.
/// Returns a shell in which `capve` finds clusterctl.
async fn install_old_provider(
    lab: &Lab,
    namespace: &str,
    contract: &str,
    mut components: Vec<Value>,
) -> Result<Shell> {
    let labels = json!({"control-plane": "controller-manager"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "manager", "image": "registry.example/old:v1"}]}});
    components.extend([
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "old-manager", "namespace": namespace},
            "spec": {"selector": {"matchLabels": labels}, "template": pod},
        }),
    ]);
    let series = json!([{"major": 0, "minor": 4, "contract": contract}]);
    let metadata = json!({"apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3", "kind": "Metadata", "releaseSeries": series});
    let file = lab.folder.join("infrastructure-proxmox/v0.4.0/infrastructure-components.yaml");
    capve_manifests::write(&file, &documents(&components))?;
    fs::write(file.with_file_name("metadata.yaml"), metadata.to_string())?;

    let path =
        Path::new(&lab.shell.variables["XDG_CONFIG_HOME"]).join("cluster-api/clusterctl.yaml");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let provider = json!({"name": "proxmox", "type": "InfrastructureProvider", "url": file});
    config["providers"].as_array_mut().unwrap().push(provider);
    fs::write(path, config.to_string())?;
    let shell = lab.shell.clone().with([("PATH", lab.shell.bin.display())]);
    shell.run("clusterctl delete --infrastructure capve --include-crd").await?;
    // clusterctl tests for cert-manager in a namespace of its own. While the one from its last run is
    // still being deleted that fails, and it sets out to download cert-manager.
    shell.run("kubectl wait --for=delete namespace/cert-manager-test --timeout 10m").await?;
    shell.run("clusterctl init --infrastructure proxmox:v0.4.0").await?;
    shell.run("kubectl wait --for=condition=Established crd --all").await?;
    shell.run("kubectl api-resources").await?;
    Ok(shell)
}

/// The command line of `capve migrate` with `flags`.
fn migrate(shell: &Shell, flags: &str) -> String {
    format!("capve migrate --folder {} {flags}", shell.home.join("migration").display())
}

/// All that users and controllers have stated in the objects that a migration can touch, by their names.
async fn stated(shell: &Shell) -> Result<BTreeMap<String, Value>> {
    shell.run("kubectl api-resources").await?;
    let kinds = "proxmoxclusters,proxmoxmachines,proxmoxmachinetemplates,clusters,clusterclasses,machines,machinedeployments,\
                 ipaddressclaims,inclusterippools,secrets,deployments,providers,clusterroles,\
                 validatingwebhookconfigurations,validatingadmissionpolicies";
    let mut objects = shell.list(&format!("{kinds} -A")).await?;
    objects.extend(shell.list("crds -l cluster.x-k8s.io/provider=infrastructure-proxmox").await?);
    objects.extend(shell.list("crds -l cluster.x-k8s.io/provider=infrastructure-capve").await?);
    let mut all = BTreeMap::new();
    for mut object in objects {
        let kind = object["kind"].as_str().unwrap().to_owned();
        let mut changes = json!({"metadata": {"resourceVersion": null, "generation": null}});
        if kind == "Provider" || kind.ends_with("WebhookConfiguration") {
            // These are deleted, and made again.
            changes["metadata"]["uid"] = Value::Null;
            changes["metadata"]["creationTimestamp"] = Value::Null;
        }
        if !kind.starts_with("Proxmox") {
            changes["status"] = Value::Null;
        }
        json_patch::merge(&mut object, &changes);
        all.insert(
            format!("{kind} {} {}", object["metadata"]["namespace"], object["metadata"]["name"]),
            object,
        );
    }
    Ok(all)
}

async fn assert_restored(shell: &Shell, before: &BTreeMap<String, Value>) -> Result<()> {
    let after = stated(shell).await?;
    assert_eq!(json_patch::diff(&json!(before), &json!(after)).0, []);
    Ok(())
}
