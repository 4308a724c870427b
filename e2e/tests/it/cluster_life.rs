//! The main job: from `clusterctl init` to a running cluster, and back to nothing.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use capve_e2e::{Guests, Lab, eventually, proxmox::TOKEN_ID};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, bases_and_vms, count_writes, disks_and_seeds,
    fixture::condition, labs,
};

const WAIT_TIMEOUT: u64 = 600;

fn texts<'a>(objects: &'a [Value], pointer: &str) -> BTreeSet<&'a str> {
    objects.iter().filter_map(|object| object.pointer(pointer)?.as_str()).collect()
}

/// Checks that Cluster API, the workload cluster and Proxmox agree on `count` machines with no
/// seed left, and returns the ProxmoxMachines.
async fn settled(lab: &Lab, count: usize) -> Result<Vec<Value>> {
    let machines = lab.shell.list("machines").await?;
    let is_up = |machine: &Value| {
        machine["status"]["phase"] == "Running"
            && ["Ready", "UpToDate"].iter().all(|kind| condition(machine, kind)["status"] == "True")
    };
    ensure!(
        machines.len() == count && machines.iter().all(is_up),
        "{}",
        lab.shell.run("kubectl get machines,proxmoxmachines").await?
    );

    let ours = lab.shell.list("proxmoxmachines").await?;
    let addresses = texts(&ours, "/status/addresses/1/address");
    ensure!(
        addresses.len() == count && addresses.iter().all(|address| address.starts_with("127.1.0.")),
        "the pool gave {addresses:?}"
    );
    ensure!(ours.iter().all(|machine| {
        machine["status"]["addresses"][2].is_null()
            && ["Reconciled", "Bootstrapped"]
                .iter()
                .all(|kind| condition(machine, kind)["status"] == "True")
    }));

    let (_, vms) = bases_and_vms(&lab.proxmox);
    let provider_ids: Vec<_> = vms
        .iter()
        .filter_map(|vm| Some(vm.config.get("smbios1")?.replace("uuid=", "proxmox://")))
        .collect();
    let nodes = lab.shell.workload("life").await?.list("nodes").await?;
    for objects in [&machines, &ours, &nodes] {
        ensure!(
            texts(objects, "/spec/providerID") == provider_ids.iter().map(String::as_str).collect(),
            "provider IDs differ"
        );
    }
    let hosts = texts(&nodes, "/metadata/labels/topology.kubernetes.io~1zone");
    ensure!(hosts == texts(&ours, "/status/node"), "the Nodes' zones are {hosts:?}");
    ensure!(vms.len() == count && nodes.len() == count && vms.iter().all(|vm| vm.running));
    ensure!(
        disks_and_seeds(&lab.proxmox).len() == count,
        "volumes: {:?}",
        disks_and_seeds(&lab.proxmox)
    );
    Ok(ours)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_created_scaled_rolled_and_deleted_without_a_trace() -> Result<()> {
    let lab = labs::start("cluster-life", Guests::Modelled).await;
    let (_manager, shell) = (lab.start_manager("capve", &[]).await?, &lab.shell);

    let generated = shell.run("clusterctl generate cluster life --control-plane-machine-count 3 --worker-machine-count 2").await?;
    shell.pipe("kubectl apply -f -", &shell.adapt(&generated)?).await?;
    eventually("five machines", WAIT_TIMEOUT, || settled(&lab, 5)).await?;
    let control_plane = shell.list("proxmoxmachines -l cluster.x-k8s.io/control-plane").await?;
    assert_eq!(texts(&control_plane, "/status/node"), ["pve1", "pve2", "pve3"].into());
    assert_contains(shell.run("clusterctl describe cluster life").await?, "3/3");

    // Only with external etcd is there ever a second control plane machine, and so its kind of join.
    crate::rendered::assert_kubeadm_accepts(&crate::rendered::delivered_seeds(&lab), 5);

    shell.run("kubectl scale machinedeployment life-md-0 --replicas 3").await?;
    eventually("a third worker", WAIT_TIMEOUT, || settled(&lab, 6)).await?;
    let old_workers = shell.list("proxmoxmachines -l cluster.x-k8s.io/deployment-name").await?;
    assert_eq!(texts(&old_workers, "/status/node").len(), 3);

    let mut template = shell.get("proxmoxmachinetemplate life-md-0").await?;
    template["metadata"] = json!({"name": "life-md-1"});
    template["spec"]["template"]["spec"]["hardware"]["memory"] = json!(8192);
    shell.apply(&[template]).await?;
    let switch =
        json!({"spec": {"template": {"spec": {"infrastructureRef": {"name": "life-md-1"}}}}});
    shell
        .run(&format!("kubectl patch machinedeployment life-md-0 --type merge -p {switch}"))
        .await?;
    let rolled = eventually("the rollout", WAIT_TIMEOUT, || async {
        let machines = settled(&lab, 6).await?;
        ensure!(
            texts(&machines, "/metadata/name").is_disjoint(&texts(&old_workers, "/metadata/name")),
            "old workers are left"
        );
        Ok(machines)
    })
    .await?;
    assert!(texts(&control_plane, "/metadata/name").is_subset(&texts(&rolled, "/metadata/name")));
    assert_eq!(
        bases_and_vms(&lab.proxmox).1.iter().filter(|vm| vm.config["memory"] == "8192").count(),
        3
    );

    // `settled` also finds a Node that has outlived its VM.
    let switch = json!({"spec": {"machineTemplate": {"spec": {"infrastructureRef": {"name": "life-md-1"}}}}});
    shell
        .run(&format!(
            "kubectl patch kubeadmcontrolplane life-control-plane --type merge -p {switch}"
        ))
        .await?;
    eventually("the control plane's rollout", WAIT_TIMEOUT, || async {
        ensure!(
            texts(&settled(&lab, 6).await?, "/metadata/name")
                .is_disjoint(&texts(&control_plane, "/metadata/name")),
            "old ones are left"
        );
        Ok(())
    })
    .await?;

    let range = &shell.variables["IP_RANGE"];
    let pool = format!("globalinclusterippool.ipam.cluster.x-k8s.io/capve-{range}");
    shell.run("kubectl delete cluster life --wait=false").await?;
    eventually("every object to go", WAIT_TIMEOUT, || async {
        // What stays is the pool, which clusters share, and the lab's own Secrets for external etcd.
        let left = shell.run("kubectl get cluster-api,secrets -o name").await?;
        let expected = [&*pool, "secret/life-apiserver-etcd-client", "secret/life-etcd"];
        ensure!(left.lines().eq(expected), "{left}");
        Ok(())
    })
    .await?;
    assert_nothing_left(&lab.proxmox);

    let count = |ending| count_writes(&lab.proxmox, ending);
    // One builder, a base on each node, and a clone for each machine.
    assert_eq!((count("/download-url"), count("/qemu"), count("/clone")), (1, 4, 12));
    assert!(
        lab.proxmox
            .simulator
            .requests()
            .iter()
            .all(|request| request.user == TOKEN_ID && request.status != 403)
    );
    Ok(())
}
