//! A cluster moves from CAPPX, whose CRDs are built from its fields.

use std::fs;

use anyhow::{Result, ensure};
use capve_api::keys;
use capve_e2e::{Guests, Lab, Shell, eventually};
use serde_json::{Value, json};

use super::{assert_restored, definition, install_old_provider, migrate, stated, template_of};
use crate::published::read;
use crate::support::{
    assert_contains, assert_nothing_left, cappx, disks_and_seeds,
    fixture::{Fixture, WAIT_TIMEOUT, condition},
    labs, merge, writes,
};

/// The schema of `kind`'s spec, with its defaults.
fn spec_schema(kind: &str) -> Value {
    let mut root = json!({});
    for row in read("cappx/spec-fields.tsv").lines().filter(|row| row.starts_with(kind)) {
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

async fn install_cappx(lab: &Lab) -> Result<Shell> {
    let kinds = [
        ("ProxmoxCluster", spec_schema("ProxmoxCluster")),
        ("ProxmoxMachine", spec_schema("ProxmoxMachine")),
        ("ProxmoxMachineTemplate", template_of(spec_schema("ProxmoxMachine"))),
    ];
    let labels = json!({"cluster.x-k8s.io/v1beta1": "v1beta1"});
    let definitions =
        kinds.map(|(kind, spec)| definition(kind, &[("v1beta1", spec)], labels.clone()));
    install_old_provider(lab, "cappx-system", "v1beta1", definitions.into()).await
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
async fn what_cappx_left_is_taken_over_with_no_reboot_and_its_manifests_go_on_working() -> Result<()>
{
    let lab = &labs::start("takeover", Guests::Modelled).await;
    let shell = &install_cappx(lab).await?;
    // The lab's own Proxmox is left to the manifests.
    let fixture =
        Fixture::on(shell, "cappx", crate::support::proxmox(crate::support::three_nodes())).await;
    let proxmox = &fixture.proxmox;
    run_under_cappx(&fixture).await;
    let (vms, sent) = (proxmox.simulator.vms(), writes(proxmox).len());
    let provider_id = fixture.get("proxmoxmachine/whole").await["spec"]["providerID"].take();

    let ca_file = lab.folder.join("own-ca.pem");
    fs::write(&ca_file, proxmox.simulator.ca_pem())?;
    let apply = migrate(shell, &format!("--apply --wait 0s --ca-file {}", ca_file.display()));
    let before = stated(shell).await?;
    assert_contains(shell.run(&migrate(shell, "")).await.unwrap_err(), "nothing vouches for");
    shell.run(&format!("{apply} --stay-paused")).await?;
    shell.run(&migrate(shell, "--back")).await?;
    assert_restored(shell, &before).await?;

    let mut entry = shell.get("provider infrastructure-proxmox -n cappx-system").await?;
    assert_contains(shell.run(&apply).await?, "CAPPX has not finished it");

    // As if someone had installed CAPPX again.
    entry["metadata"]["resourceVersion"] = Value::Null;
    shell.apply(&[entry]).await?;
    ensure!(lab.start_manager("refusing", &[]).await.is_err(), "the manager has started");
    let said = fs::read_to_string(lab.folder.join("logs/refusing.log"))?;
    assert_contains(said, "`capve migrate` takes over from it");
    shell.run("clusterctl delete --infrastructure proxmox").await?;

    let _manager = lab.start_manager("capve", &[]).await?;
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
    assert_eq!(writes(proxmox)[sent..], ["PUT /nodes/pve2/qemu/100/config"]);
    let mut now = proxmox.simulator.vms();
    let notes = now[0].config.remove("description").unwrap();
    assert!(notes.starts_with("capve-owner: ProxmoxMachine/cappx/whole installation="), "{notes}");
    assert_eq!(now, vms);

    fixture.delete("cluster/c").await;
    fixture.until_gone("cluster/c").await;
    assert_eq!(proxmox.simulator.vms(), vms[1..]);
    assert!(
        disks_and_seeds(proxmox).iter().all(|left| left.contains("101") || left.contains("half"))
    );
    assert!(proxmox.simulator.has_storage(cappx::STORAGE));

    run_cappxs_manifests(lab).await?;
    // clusterctl takes what the command has installed for its own.
    shell.run("clusterctl delete --infrastructure capve").await?;
    assert_eq!(shell.list("deployments -n capve-system").await?, [Value::Null; 0]);
    Ok(())
}

/// CAPPX's own manifests give running VMs.
async fn run_cappxs_manifests(lab: &Lab) -> Result<()> {
    // Its port is fixed, so the lab's own number goes into the loopback address.
    let [high, low] = lab.shell.variables["CONTROLPLANE_PORT"].parse::<u16>()?.to_be_bytes();
    let shell = lab.shell.clone().with([("CONTROLPLANE_HOST", format!("127.{high}.{low}.1"))]);
    for file in ["cluster-template.yaml", "machine-deployment.yaml"] {
        let line = "clusterctl generate cluster old --from - --control-plane-machine-count 1 --worker-machine-count 1";
        let generated = shell.pipe(line, &read(&format!("cappx/{file}"))).await?;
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
