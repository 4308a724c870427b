//! The sample's cluster, and one with a class, move from CAPMOX and then live on.

use std::{collections::BTreeSet, fs};

use anyhow::{Result, ensure};
use capve_e2e::{
    Guests, Lab, Shell, condition, documents, eventually,
    proxmox::{Proxmox, TOKEN_ID},
};
use capve_simulator::{Profile, Server};
use serde_json::{Value, json};

use super::{
    assert_restored,
    capmox_manager::{
        Manager, NAMESPACE, TEMPLATE, as_created, dead_webhook, definitions, recorded,
    },
    install_old_provider,
    interruption::Interrupter,
    migrate, stated,
};
use crate::support::{
    assert_config, assert_contains, capmox, count_writes, fixture::WAIT_TIMEOUT, labs,
    proxmox_with, writes,
};

/// The manifests that the user keeps in Git: the sample's, and those of the cluster with a class.
fn manifests(lab: &Lab, proxmox: &Proxmox, url: &str) -> Result<String> {
    let port: u16 = lab.shell.variables["CONTROLPLANE_PORT"].parse()?;
    let files = [
        "proxmoxcluster",
        "proxmoxmachinetemplate",
        "kubeadmconfigtemplate",
        "kubeadmcontrolplane",
        "machinedeployment",
        "cluster",
    ];
    let mut objects = Vec::from_iter(files.into_iter().flat_map(recorded).map(as_created));
    objects.extend(serde_saphyr::from_multiple::<Value>(capmox::CLASS)?);
    objects.push(capmox::secret("own", url, TOKEN_ID, &proxmox.token_secret));
    objects.push(capmox::cluster_of_class("127.0.0.2", port));
    for object in &mut objects {
        object["metadata"]["namespace"] = json!(NAMESPACE);
        // Cluster API dials it.
        if let Some(endpoint) = object.pointer_mut("/spec/controlPlaneEndpoint") {
            *endpoint = json!({"host": "127.0.0.1", "port": port});
        }
        // A modelled Node is Ready only with a network add-on.
        for path in ["/spec/kubeadmConfigSpec", "/spec/template/spec/kubeadmConfigSpec"] {
            if let Some(config) = object.pointer_mut(path) {
                config["files"] = json!([{"path": "/etc/capve/settings", "content": "cni_url=https://cni.example"}]);
                config["postKubeadmCommands"] = json!(["/etc/capve/install-cni.sh"]);
            }
        }
    }
    lab.shell.adapt(&documents(&objects))
}

/// Waits for `count` Machines that all run, and returns their names.
async fn until_running(shell: &Shell, count: usize) -> Result<BTreeSet<String>> {
    eventually(&format!("{count} Machines"), WAIT_TIMEOUT, || async {
        let machines = shell.list(&format!("machines -n {NAMESPACE}")).await?;
        let is_done = |it: &Value| {
            it["status"]["phase"] == "Running" && condition(it, "UpToDate")["status"] == "True"
        };
        ensure!(machines.len() == count && machines.iter().all(is_done), "{}", json!(machines));
        Ok(machines.iter().map(|machine| machine["metadata"]["name"].to_string()).collect())
    })
    .await
}

async fn run_under_capmox(
    lab: &Lab,
    proxmox: &Proxmox,
    url: &str,
    manifests: &str,
) -> Result<Shell> {
    let mut own_secret =
        capmox::secret("capmox-manager-credentials", url, TOKEN_ID, &proxmox.token_secret);
    own_secret["metadata"]["namespace"] = json!("capmox-system");
    let shell = install_old_provider(
        lab,
        "capmox-system",
        "v1beta2",
        [definitions(), vec![own_secret]].concat(),
    )
    .await?;
    // The sample's template, with tags and a further disk.
    let template = json!({
        "vmid": TEMPLATE, "name": "golden", "agent": "1", "boot": "order=scsi0", "cores": 3, "memory": 2048, "ostype": "l26",
        "net0": "virtio,bridge=vmbr0", "scsi0": "ceph:4", "virtio1": "ceph:8", "scsihw": "virtio-scsi-single", "tags": "k8s;v1.36.3",
    });
    proxmox.admin("POST /nodes/pve1/qemu", template).await?;
    proxmox.admin(&format!("POST /nodes/pve1/qemu/{TEMPLATE}/template"), json!({})).await?;
    shell.run(&format!("kubectl create namespace {NAMESPACE}")).await?;
    shell.pipe("kubectl apply -f -", manifests).await?;

    let manager = Manager { shell: &shell, proxmox };
    eventually("four VMs", WAIT_TIMEOUT, || async {
        ensure!(
            manager.reconcile().await? == 4,
            "{}",
            shell.run("kubectl get machines,clusters -A").await?
        );
        Ok(())
    })
    .await?;
    until_running(&shell, 4).await?;
    manager.eject_workers_seeds().await?;
    shell.apply(&[dead_webhook()]).await?;
    Ok(shell)
}

/// The report writes nothing, and no certificate is trusted unasked. Returns the flags that trust Proxmox.
async fn report(shell: &Shell, proxmox: &Proxmox) -> Result<String> {
    for flags in ["", "--apply"] {
        let refused = shell.run(&migrate(shell, flags)).await.unwrap_err();
        assert_contains(
            refused,
            "shows a certificate that nothing vouches for, with the fingerprint",
        );
    }
    let ca_file = shell.home.join("own-ca.pem");
    fs::write(&ca_file, proxmox.simulator.ca_pem())?;
    let trust = format!("--ca-file {}", ca_file.display());
    crate::support::revoke(proxmox, "Sys.AccessNetwork");
    let refused = shell.run(&migrate(shell, &trust)).await.unwrap_err();
    assert_contains(refused, "OBSTACLE  privileges: the credentials lack Sys.AccessNetwork");
    proxmox.change_role(|_| {})?;
    let said = shell.run(&migrate(shell, &trust)).await?;
    println!("{said}");
    assert_contains(&said, "keeps its VMs (3) and address claims (3)");
    assert_contains(&said, "checks: left out");
    Ok(trust)
}

/// Migrates as far as can be undone and comes back, and does the same from halfway through the objects.
async fn go_and_come_back(shell: &Shell, trust: &str) -> Result<()> {
    let before = stated(shell).await?;
    shell.pipe(&migrate(shell, "--apply --stay-paused --wait 0s"), "y\n").await?;
    let identity = shell
        .get("proxmoxclusteridentities.v1beta1.infrastructure.cluster.x-k8s.io capmox")
        .await?;
    assert_eq!(identity["spec"]["serverRef"]["tls"]["fingerprints"].as_array().unwrap().len(), 1);
    // The garbage collector would take these if it looked for an owner in a version that is gone.
    for object in
        shell.list(&format!("ipaddressclaims,inclusterippools,secrets -n {NAMESPACE}")).await?
    {
        assert!(!object["metadata"]["ownerReferences"].to_string().contains("Proxmox"), "{object}");
    }
    let elsewhere = shell.run("capve migrate --folder /nonexistent").await.unwrap_err();
    assert_contains(elsewhere, "a migration has been begun");
    let kills =
        Interrupter::start(shell).await?.run_to_its_end(&migrate(shell, "--back"), 0).await?;
    assert!(kills > 50, "{kills}");
    assert_restored(shell, &before).await?;

    let interrupter = Interrupter::start(shell).await?;
    for _ in 0..20 {
        assert!(
            interrupter.run_once(&migrate(shell, &format!("--apply {trust}"))).await?.is_none()
        );
    }
    shell.run(&migrate(shell, "--back")).await?;
    assert_restored(shell, &before).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs CAPVE_TEST_DATA"]
async fn what_capmox_left_is_migrated_under_kills_and_then_scaled_rolled_and_deleted() -> Result<()>
{
    let lab = &labs::start("capmox", Guests::Modelled).await;
    let proxmox = &proxmox_with(Profile::shared_storage(), lab.guests.clone());
    let server = Server::start(proxmox.simulator.clone(), 0).await?;
    let manifests = manifests(lab, proxmox, &server.url())?;
    let shell = &run_under_capmox(lab, proxmox, &server.url(), &manifests).await?;
    let kubectl = async |line: &str| shell.run(&format!("kubectl -n {NAMESPACE} {line}")).await;
    let (machines, vms, sent) =
        (until_running(shell, 4).await?, proxmox.simulator.vms(), writes(proxmox).len());
    let uids = "get proxmoxclusters,proxmoxmachines,proxmoxmachinetemplates,ipaddressclaims,machinesets -o jsonpath={.items[*].metadata.uid}";
    let uids_before = kubectl(uids).await?;

    let trust = report(shell, proxmox).await?;
    go_and_come_back(shell, &trust).await?;

    // The lab runs no Pods, so the test starts the managers when the command waits for one.
    let (interrupter, line) =
        (Interrupter::start(shell).await?, migrate(shell, &format!("--apply --wait 1s {trust}")));
    let kills = interrupter.run_to_its_end(&line, 1).await?;
    assert!(kills > 50, "{kills}");
    assert_contains(
        shell.get("deployments -n capi-system").await?,
        "kubectl.kubernetes.io/restartedAt",
    );
    lab.restart_cluster_api()?;
    let _manager = lab.start_manager("capve", &[]).await?;
    let available = json!({"status": {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}});
    shell.run(&format!("kubectl -n capve-system patch deployment capve-controller-manager --subresource status --type merge -p {available}")).await?;
    interrupter.run_to_its_end(&line, 0).await?;
    assert_contains(
        shell.run(&migrate(shell, "--back")).await.unwrap_err(),
        "there is no way back",
    );
    shell.run("kubectl api-resources").await?;

    eventually("CAPVE to have every machine", WAIT_TIMEOUT, || async {
        for object in
            shell.list(&format!("proxmoxmachines,proxmoxclusters,clusters -n {NAMESPACE}")).await?
        {
            let wanted: &[_] = match object["kind"].as_str() {
                Some("ProxmoxMachine") => &["Ready", "Reconciled", "AddressesKnown"],
                Some("Cluster") if object["spec"]["topology"].is_object() => {
                    &["TopologyReconciled"]
                }
                Some("Cluster") => &["InfrastructureReady"],
                _ => &["Ready", "Schedulable", "CapacityAvailable"],
            };
            let holds = |it: &Value| {
                it["status"] == "True"
                    && it["observedGeneration"] == object["metadata"]["generation"]
            };
            ensure!(wanted.iter().all(|kind| holds(condition(&object, kind))), "{object}");
        }
        Ok(())
    })
    .await?;
    assert_eq!(
        (until_running(shell, 4).await?, kubectl(uids).await?),
        (machines.clone(), uids_before)
    );
    assert_eq!(writes(proxmox).len(), sent + 4);
    let mut now = proxmox.simulator.vms();
    for vm in now.iter_mut().filter(|vm| vm.vmid != TEMPLATE) {
        assert_contains(
            vm.config.remove("description").unwrap(),
            "capve-owner: ProxmoxMachine/sample-207c/",
        );
    }
    assert_eq!(now, vms);
    assert_eq!(
        shell.list("deployments,secrets,providers -n capmox-system").await?,
        [Value::Null; 0]
    );

    // What is in Git converts to what the cluster has now.
    let infrastructure =
        kubectl("get cluster classy -o jsonpath={.spec.infrastructureRef.name}").await?;
    let convert = format!("capve convert -f - {trust} --proxmox-cluster classy={infrastructure}");
    let converted = shell.pipe(&convert, &manifests).await?;
    let specs = "get proxmoxclusters,proxmoxmachinetemplates,clusters,inclusterippools -o jsonpath={.items[*].spec}";
    let specs_before = kubectl(specs).await?;
    shell.pipe("kubectl apply --server-side --force-conflicts -f -", &converted).await?;
    assert_eq!(kubectl(specs).await?, specs_before);

    kubectl("scale machinedeployment legacy-workers --replicas 3").await?;
    let one_worker = json!([{"op": "replace", "path": "/spec/topology/workers/machineDeployments/0/replicas", "value": 1}]);
    kubectl(&format!("patch cluster classy --type json -p {one_worker}")).await?;
    assert!(until_running(shell, 6).await?.is_superset(&machines));
    let now = proxmox.simulator.vms();
    let new_vm = |start: &str| {
        now.iter()
            .find(|vm| vm.config["name"].starts_with(start) && !vm.config.contains_key("ide0"))
            .unwrap()
    };
    assert_config(new_vm("legacy-workers"), "cores=4 sockets=2 memory=16384");
    assert_contains(&new_vm("legacy-workers").config["scsi0"], "size=100G");
    assert_config(new_vm("classy-pool"), "cores=3 memory=2048");
    assert_contains(&new_vm("classy-pool").config["net1"], "tag=30");
    assert_contains(&new_vm("classy-pool").config["virtio1"], "size=8G");
    assert!((500..600).contains(&new_vm("classy-pool").vmid));

    let mut template =
        shell.get(&format!("proxmoxmachinetemplate legacy-worker -n {NAMESPACE}")).await?;
    template["metadata"] = json!({"name": "next", "namespace": NAMESPACE});
    template["spec"]["template"]["spec"]["hardware"]["memory"] = json!(8192);
    shell.apply(&[template]).await?;
    let machine = json!({"spec": {"infrastructureRef": {"name": "next"}}});
    kubectl(&format!(
        "patch machinedeployment legacy-workers --type merge -p {}",
        json!({"spec": {"template": machine}})
    ))
    .await?;
    kubectl(&format!(
        "patch kubeadmcontrolplane legacy-control-plane --type merge -p {}",
        json!({"spec": {"machineTemplate": machine}})
    ))
    .await?;
    // A field that leaves the variable must leave the machines too.
    let no_notes = json!([{"op": "remove", "path": "/spec/topology/variables/3/value/options"}]);
    kubectl(&format!("patch cluster classy --type json -p {no_notes}")).await?;
    eventually("the rollouts", WAIT_TIMEOUT, || async {
        let vms = proxmox.simulator.vms();
        let rolled =
            vms.iter().filter(|vm| vm.config.get("memory").is_some_and(|it| it == "8192")).count();
        let has_notes = vms
            .iter()
            .any(|vm| vm.config.get("description").is_some_and(|it| it.contains("a worker")));
        ensure!(vms.len() == 7 && rolled == 4 && !has_notes, "{vms:?}");
        Ok(())
    })
    .await?;
    assert_eq!(until_running(shell, 6).await?.intersection(&machines).count(), 1);

    kubectl("delete clusters --all --timeout 10m").await?;
    eventually("all else to go", WAIT_TIMEOUT, || async {
        let kinds = "proxmoxclusters,proxmoxmachines,ipaddressclaims,ipaddresses.ipam.cluster.x-k8s.io,inclusterippools";
        let left = kubectl(&format!("get {kinds} -o name")).await? + &kubectl("get secrets own own-capve --ignore-not-found -o name").await?;
        ensure!(left.is_empty(), left);
        Ok(())
    })
    .await?;
    assert_eq!(proxmox.simulator.vms(), vms[4..]);
    assert_eq!(proxmox.simulator.volumes(), ["ceph:base-9000-disk-0", "ceph:base-9000-disk-1"]);
    assert_eq!(count_writes(proxmox, "/qemu/100/status/start"), 1);
    Ok(())
}
