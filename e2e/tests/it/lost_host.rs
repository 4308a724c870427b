//! A cluster in three failure domains loses a host, under the real Cluster API controllers.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use capve_api::keys;
use capve_e2e::{Guests, Lab, Shell, eventually};
use serde_json::{Value, json};

use crate::support::{bases_and_vms, disks_and_seeds, fixture::condition, labs};

const WAIT_TIMEOUT: u64 = 600;
const ZONE: &str = "topology.kubernetes.io/zone";

/// The stock template, with failure domains, and with workers whose kubelet sets no provider ID.
fn adapt(object: &mut Value) {
    match object["kind"].as_str().unwrap_or_default() {
        "ProxmoxCluster" => {
            let domain = |n| json!({"name": format!("rack{n}"), "nodes": [format!("pve{n}")]});
            object["spec"]["failureDomains"] = json!([1, 2, 3].map(domain));
            object["spec"]["abandonAfter"] = json!("3s");
        }
        "KubeadmConfigTemplate" => {
            let join = &mut object["spec"]["template"]["spec"]["joinConfiguration"];
            join["nodeRegistration"].as_object_mut().unwrap().remove("kubeletExtraArgs").unwrap();
        }
        _ => {}
    }
}

fn health_check() -> Value {
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "workers"},
        "spec": {
            "clusterName": "racks", "selector": {"matchLabels": {keys::capi::DEPLOYMENT_NAME: "racks-md-0"}},
            "checks": {"unhealthyNodeConditions": [{"type": "Ready", "status": "Unknown", "timeoutSeconds": 1}]},
        },
    })
}

/// Checks that six Machines run, and that their Nodes know where. Returns each Node's host.
async fn hosts(lab: &Lab, workload: &Shell) -> Result<BTreeMap<String, String>> {
    let (machines, nodes) = (lab.shell.list("machines").await?, workload.list("nodes").await?);
    let is_up = |machine: &Value| machine["status"]["phase"] == "Running";
    ensure!(
        machines.len() == 6 && nodes.len() == 6 && machines.iter().all(is_up),
        "{}",
        lab.shell.run("kubectl get machines,proxmoxmachines").await?
    );
    let (vms, mut hosts) = (bases_and_vms(&lab.proxmox).1, BTreeMap::new());
    for node in nodes {
        let (name, labels) =
            (node["metadata"]["name"].as_str().unwrap(), &node["metadata"]["labels"]);
        let host = vms.iter().find(|vm| vm.config["name"] == name).unwrap().node.clone();
        let machine =
            machines.iter().find(|it| it["spec"]["providerID"] == node["spec"]["providerID"]);
        ensure!(
            labels[keys::HOST_LABEL] == host
                && labels[ZONE] == host.replace("pve", "rack")
                && labels["topology.kubernetes.io/region"] == "simulated"
                && machine
                    .is_some_and(|machine| machine["status"]["failureDomain"] == labels[ZONE]),
            "{name} on {host} has {labels}"
        );
        hosts.insert(name.to_owned(), host);
    }
    Ok(hosts)
}

fn sorted<'a>(hosts: &'a BTreeMap<String, String>, set: &str) -> Vec<&'a str> {
    let of_set = hosts.iter().filter(|(name, _)| name.contains(set));
    let mut hosts = Vec::from_iter(of_set.map(|(_, host)| host.as_str()));
    hosts.sort();
    hosts
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_come_back_on_the_other_hosts_and_the_old_vms_go_when_theirs_returns() -> Result<()>
{
    let lab = labs::start("lost-host", Guests::Modelled).await;
    let (_manager, shell) = (lab.start_manager("capve", &[]).await?, &lab.shell);
    let generated = shell.run("clusterctl generate cluster racks --control-plane-machine-count 3 --worker-machine-count 3").await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&shell.adapt(&generated)?)?;
    objects.iter_mut().for_each(adapt);
    objects.push(health_check());
    shell.apply(&objects).await?;
    let workload = eventually("a kubeconfig", WAIT_TIMEOUT, || shell.workload("racks")).await?;
    let before = eventually("six machines", WAIT_TIMEOUT, || async {
        let hosts = hosts(&lab, &workload).await?;
        ensure!(disks_and_seeds(&lab.proxmox).len() == 6, "a seed is left");
        Ok(hosts)
    })
    .await?;
    for set in ["control-plane", "md-0"] {
        assert_eq!(sorted(&before, set), ["pve1", "pve2", "pve3"]);
    }

    // As a kubelet has it that was started with `--cloud-provider=external`.
    let (node, taint) =
        (before.keys().next().unwrap(), "node.cloudprovider.kubernetes.io/uninitialized");
    workload.run(&format!("kubectl taint node {node} {taint}=true:NoSchedule")).await?;
    eventually("the taint to be named", WAIT_TIMEOUT, || async {
        let cluster = shell.get("proxmoxcluster racks").await?;
        let labeled = condition(&cluster, "NodesLabeled");
        ensure!(labeled["reason"] == "WaitingForCloudController", "{labeled}");
        ensure!(labeled["message"].to_string().contains(node), "{labeled}");
        Ok(())
    })
    .await?;
    workload.run(&format!("kubectl taint node {node} {taint}-")).await?;

    // A workload cluster of the lab has no controller that would notice the kubelet's silence.
    let worker_on =
        |host| before.iter().find(|(name, on)| name.contains("md-0") && *on == host).unwrap().0;
    let (lost, silent) = (
        worker_on("pve3"),
        json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
    );
    lab.proxmox.simulator.cut_power("pve3").await;
    workload.run(&format!("kubectl patch node {lost} --subresource status -p {silent}")).await?;
    eventually("a new worker", WAIT_TIMEOUT, || async {
        let now = hosts(&lab, &workload).await?;
        ensure!(!sorted(&now, "md-0").contains(&"pve3"), "{now:?}");
        Ok(())
    })
    .await?;
    assert_eq!(bases_and_vms(&lab.proxmox).1.len(), 7);

    lab.proxmox.simulator.boot("pve3");
    eventually("the old VM to go", WAIT_TIMEOUT, || async {
        let cluster = shell.get("proxmoxcluster racks").await?;
        let is_true = |kind: &&str| condition(&cluster, kind)["status"] == "True";
        ensure!(
            ["CleanedUp", "NodesLabeled", "FailureDomainsAvailable"].iter().all(is_true),
            "{cluster}"
        );
        ensure!(disks_and_seeds(&lab.proxmox).len() == 6);
        Ok(())
    })
    .await?;
    let (_, vms) = bases_and_vms(&lab.proxmox);
    assert!(vms.iter().all(|vm| vm.running && vm.config["name"] != *lost));

    let moved = vms.iter().find(|vm| vm.config["name"] == *worker_on("pve1")).unwrap();
    let live = json!({"target": "pve3", "online": 1, "with-local-disks": 1});
    lab.proxmox.admin(&format!("POST /nodes/pve1/qemu/{}/migrate", moved.vmid), live).await?;
    eventually("the labels to follow", WAIT_TIMEOUT, || hosts(&lab, &workload)).await?;
    Ok(())
}
