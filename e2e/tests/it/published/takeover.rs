//! A management cluster moves from CAPPX to CAPVE, by the steps in the docs. CAPPX's CRDs are built
//! from its fields, and the test plays its manager.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use capve_api::keys;
use capve_e2e::{Guests, Lab, eventually};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, cappx, disks_and_seeds,
    fixture::{Fixture, GROUP, WAIT_TIMEOUT, condition},
    labs, merge, writes,
};

/// The schema of `kind`'s spec, with its defaults.
fn spec_schema(kind: &str) -> Value {
    let mut root = json!({});
    for row in super::read("cappx/spec-fields.tsv").lines().filter(|row| row.starts_with(kind)) {
        let [_, path, field_type, _, default, _] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let keys =
            format!("properties/{}", path.replace('.', "/properties/").replace("[]", "/items"));
        let field = keys.split('/').fold(&mut root, |schema, key| &mut schema[key]);
        field["type"] = json!(field_type);
        if let Ok(default) = serde_json::from_str(default) {
            field["default"] = default;
        }
    }
    root["properties"]["spec"].take()
}

fn definition(kind: &str, spec: Value) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}});
    let version = json!({"name": "v1beta1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}"), "labels": {"cluster.x-k8s.io/v1beta1": "v1beta1"}},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

/// Puts CAPPX in CAPVE's place, under its own name in clusterctl.
async fn install_cappx(lab: &Lab) -> Result<()> {
    let wrapped = |key: &str, schema: Value| json!({"type": "object", "properties": {key: schema}});
    let components = [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "cappx-system"}}),
        definition("ProxmoxCluster", spec_schema("ProxmoxCluster")),
        definition("ProxmoxMachine", spec_schema("ProxmoxMachine")),
        definition(
            "ProxmoxMachineTemplate",
            wrapped("template", wrapped("spec", spec_schema("ProxmoxMachine"))),
        ),
    ];
    let series = json!([{"major": 0, "minor": 4, "contract": "v1beta1"}]);
    let metadata = json!({"apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3", "kind": "Metadata", "releaseSeries": series});
    let file = lab.folder.join("infrastructure-proxmox/v0.4.0/infrastructure-components.yaml");
    capve_manifests::write(&file, &components.map(|object| format!("{object}\n")).join("---\n"))?;
    fs::write(file.with_file_name("metadata.yaml"), metadata.to_string())?;

    let path =
        Path::new(&lab.shell.variables["XDG_CONFIG_HOME"]).join("cluster-api/clusterctl.yaml");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    let provider = json!({"name": "proxmox", "type": "InfrastructureProvider", "url": file});
    config["providers"].as_array_mut().unwrap().push(provider);
    fs::write(path, config.to_string())?;
    lab.shell.run("clusterctl delete --infrastructure capve --include-crd").await?;
    init(&lab.shell, "proxmox:v0.4.0").await?;
    lab.shell.run("kubectl wait --for=condition=Established crd --all").await.map(drop)
}

/// clusterctl tests for cert-manager in a namespace of its own. While the one from its last run is
/// still being deleted that fails, and it sets out to download cert-manager.
async fn init(shell: &capve_e2e::Shell, provider: &str) -> Result<()> {
    shell.run("kubectl wait --for=delete namespace/cert-manager-test --timeout 10m").await?;
    shell.run(&format!("clusterctl init --infrastructure {provider}")).await.map(drop)
}

/// A provisioned cluster with the running machine `whole`, and `half`, which CAPPX has not finished.
async fn run_under_cappx(fixture: &Fixture) {
    let spec = json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 1}, "storage": {"name": cappx::STORAGE, "path": "/a"}});
    fixture.create_cluster_with(spec, json!({"ca.crt": ""})).await;
    fixture
        .patch("proxmoxcluster/c", json!({"metadata": {"finalizers": [keys::CLUSTER_FINALIZER]}}))
        .await;
    fixture
        .patch("proxmoxcluster/c --subresource status", json!({"status": {"ready": true}}))
        .await;
    for (name, vmid) in [("whole", 100), ("half", 101)] {
        let mut left = cappx::make_vm(&fixture.proxmox, name, vmid).await;
        let status = json!({"status": left["status"].take()});
        if name == "half" {
            left["spec"]["providerID"] = Value::Null;
        }
        let mut objects = fixture
            .machine(name, json!({"hardware": {"disk": "+10G"}, "network": {"ipConfig": {}}}));
        merge(&mut objects[0], left);
        objects[0]["spec"]["image"].as_object_mut().unwrap().remove("cloneMode");
        fixture.shell.apply(&objects).await.unwrap();
        if name == "whole" {
            fixture.patch("proxmoxmachine/whole --subresource status", status).await;
        }
    }
    fixture.until("machine/whole", |machine| machine["status"]["phase"] == "Provisioned").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs CAPVE_TEST_DATA"]
async fn what_cappx_left_is_taken_over_with_no_reboot_and_later_deleted() -> Result<()> {
    let lab = &labs::start("takeover", Guests::Modelled).await;
    let (shell, fixture) =
        (&lab.shell, Fixture::on(&lab.shell, "cappx", lab.proxmox.clone()).await);
    install_cappx(lab).await?;
    run_under_cappx(&fixture).await;
    let (vms, sent) = (lab.proxmox.simulator.vms(), writes(&lab.proxmox).len());
    let provider_id = fixture.get("proxmoxmachine/whole").await["spec"]["providerID"].take();

    fixture.patch("cluster/c", json!({"spec": {"paused": true}})).await;
    fixture.patch("secret/credentials", json!({"stringData": fixture.credentials()})).await;
    let mut entry = shell.get("provider infrastructure-proxmox -n cappx-system").await?;
    shell.run("clusterctl delete --infrastructure proxmox").await?;
    init(shell, &format!("capve:{}", capve_manifests::VERSION)).await?;

    // As if the step before the last had been forgotten.
    entry["metadata"]["resourceVersion"] = Value::Null;
    shell.apply(&[entry]).await?;
    ensure!(lab.start_manager("refusing", &[]).await.is_err(), "the manager has started");
    let said = fs::read_to_string(lab.folder.join("logs/refusing.log"))?;
    assert_contains(
        said,
        "run `clusterctl delete --infrastructure proxmox`, without --include-crd",
    );
    shell.run("clusterctl delete --infrastructure proxmox").await?;

    let _manager = lab.start_manager("capve", &[]).await?;
    fixture.patch("cluster/c", json!({"spec": {"paused": false}})).await;
    let whole = fixture
        .until("proxmoxmachine/whole", |found| condition(found, "Reconciled")["status"] == "True")
        .await;
    assert_eq!(
        json!([whole["spec"]["providerID"], whole["status"]["vmID"]]),
        json!([provider_id, 100])
    );
    fixture
        .until("machine/whole", |found| condition(found, "InfrastructureReady")["status"] == "True")
        .await;
    fixture.until_reason("proxmoxmachine/half", "Ready", "VMHalfMade").await;
    assert_eq!(writes(&lab.proxmox)[sent..], ["PUT /nodes/pve2/qemu/100/config"]);
    let mut now = lab.proxmox.simulator.vms();
    let notes = now[0].config.remove("description").unwrap();
    assert!(notes.starts_with("capve-owner: ProxmoxMachine/cappx/whole installation="), "{notes}");
    assert_eq!(now, vms);

    fixture.delete("cluster/c").await;
    fixture.until_gone("cluster/c").await;
    assert_eq!(lab.proxmox.simulator.vms(), vms[1..]);
    assert!(
        disks_and_seeds(&lab.proxmox)
            .iter()
            .all(|left| left.contains("101") || left.contains("half"))
    );
    assert!(lab.proxmox.simulator.has_storage(cappx::STORAGE));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs CAPVE_TEST_DATA"]
async fn cappxs_manifests_give_running_vms() -> Result<()> {
    let lab = labs::start("cappx-manifests", Guests::Modelled).await;
    let _manager = lab.start_manager("capve", &[]).await?;
    // Its port is fixed, so the lab's own number goes into the loopback address.
    let [high, low] = lab.shell.variables["CONTROLPLANE_PORT"].parse::<u16>()?.to_be_bytes();
    let shell = lab.shell.clone().with([("CONTROLPLANE_HOST", format!("127.{high}.{low}.1"))]);
    for file in ["cluster-template.yaml", "machine-deployment.yaml"] {
        let line = "clusterctl generate cluster old --from - --control-plane-machine-count 1 --worker-machine-count 1";
        let generated = shell.pipe(line, &super::read(&format!("cappx/{file}"))).await?;
        for object in serde_saphyr::from_multiple::<Value>(&generated)? {
            let image = &object["spec"]["template"]["spec"]["image"];
            if let Some((url, checksum)) = image["url"].as_str().zip(image["checksum"].as_str()) {
                lab.proxmox.simulator.stand_in_for(url, checksum, lab.proxmox.image.clone());
            }
        }
        shell.pipe("kubectl apply -f -", &generated).await?;
    }
    let ca = json!({"stringData": {"ca.crt": lab.proxmox.simulator.ca_pem()}});
    shell
        .pipe("kubectl patch secret old --type merge --patch-file /dev/stdin", &ca.to_string())
        .await?;

    eventually("a running VM for each replica", WAIT_TIMEOUT, || async {
        let (machines, sets) =
            (shell.list("proxmoxmachines").await?, shell.list("machinedeployments").await?);
        let wanted =
            1 + sets.iter().filter_map(|set| set["spec"]["replicas"].as_u64()).sum::<u64>();
        let running =
            machines.iter().filter(|machine| condition(machine, "Ready")["status"] == "True");
        ensure!(
            running.count() as u64 == wanted,
            "{}",
            shell.run("kubectl get proxmoxmachines").await?
        );
        assert_eq!(
            lab.proxmox.simulator.vms().iter().filter(|vm| vm.running).count() as u64,
            wanted
        );
        Ok(())
    })
    .await?;
    shell.run("kubectl delete cluster old --timeout 10m").await?;
    assert_nothing_left(&lab.proxmox);
    Ok(())
}
