//! The `topology-identity` flavour under the real topology controller.

use anyhow::{Result, ensure};
use capve_api::keys;
use capve_e2e::{Shell, eventually};
use serde_json::{Value, json};

use crate::support::{assert_contains, bases_and_vms, fixture::WAIT_TIMEOUT, identity_for, labs};

const OLD: &str = "v1.36.2";
const NEW: &str = "v1.36.3";

/// Waits for one control plane machine and one worker of `version`, and the worker's `memory`.
async fn until_rolled(shell: &Shell, version: &str, memory: &str) -> Result<()> {
    eventually(version, WAIT_TIMEOUT, || async {
        let machines = shell.list("machines -n classy").await?;
        let is_done = |it: &Value| {
            it["status"]["phase"] == "Running"
                && it["status"]["nodeInfo"]["kubeletVersion"] == version
        };
        let sizes = shell
            .run("kubectl get pxm -n classy -o jsonpath={.items[*].spec.hardware.memory}")
            .await?;
        let mut sizes = Vec::from_iter(sizes.split(' '));
        sizes.sort();
        ensure!(
            machines.iter().all(is_done) && sizes == ["3000", memory],
            "{}",
            shell.run("clusterctl describe cluster classy -n classy").await?
        );
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_class_makes_a_cluster_which_a_new_version_and_a_new_size_roll() -> Result<()> {
    let (lab, _) = labs::shared().await;
    let shell =
        &lab.shell.clone().with([("CONTROL_PLANE_MEMORY", "3000"), ("PROXMOX_IDENTITY", "classy")]);
    shell.run("kubectl create namespace classy").await?;
    let generate = format!(
        "clusterctl generate cluster classy -n classy --flavor topology-identity --kubernetes-version {OLD} --worker-machine-count 1"
    );
    let mut objects: Vec<Value> =
        serde_saphyr::from_multiple(&shell.adapt(&shell.run(&generate).await?)?)?;
    for template in objects.iter_mut().filter(|it| it["kind"].to_string().contains("Proxmox")) {
        template["spec"]["template"]["metadata"] =
            json!({"labels": {keys::capi::WATCH_FILTER: labs::SHARED_FILTER}});
    }
    objects.extend(identity_for(shell, "classy", "classy"));
    shell.apply(&objects).await?;
    until_rolled(shell, OLD, "4096").await?;

    // The topology controller finds out by a dry run that the worker's template has to be replaced.
    let cluster = shell.get("cluster classy -n classy").await?;
    let variables = cluster["spec"]["topology"]["variables"].as_array().unwrap();
    let hardware = variables.iter().position(|it| it["name"] == "hardware").unwrap();
    for (field, value, cause) in [("cores", json!(8), "cores"), ("disk", json!("100"), "unit")] {
        let path = format!("/spec/topology/variables/{hardware}/value/{field}");
        let patch = json!([{"op": "add", "path": path, "value": value}]);
        let command = format!("kubectl patch cluster classy -n classy --type json -p {patch}");
        assert_contains(
            shell.run(&command).await.unwrap_err().to_string().split_once("failed").unwrap().1,
            cause,
        );
    }
    let patch = json!([
        {"op": "replace", "path": "/spec/topology/version", "value": NEW},
        {"op": "replace", "path": format!("/spec/topology/variables/{hardware}/value/memory"), "value": "8Gi"},
    ]);
    shell.run(&format!("kubectl patch cluster classy -n classy --type json -p {patch}")).await?;
    until_rolled(shell, NEW, "8Gi").await?;

    shell.run("kubectl delete cluster classy -n classy --timeout 10m").await?;
    assert!(
        bases_and_vms(&lab.proxmox).1.iter().all(|vm| !vm.config["name"].starts_with("classy"))
    );
    Ok(())
}
