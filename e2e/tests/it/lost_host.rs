//! A cluster of the stock template loses a VM, a host and its whole site, under the real Cluster API
//! controllers and the template's own health check.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use capve_api::keys;
use capve_e2e::{Guests, Lab, Shell, eventually};
use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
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
            // The manager's clock cannot be set forward.
            assert_eq!(object["spec"]["abandonAfter"], "5m");
            object["spec"]["abandonAfter"] = json!("3s");
        }
        "KubeadmConfigTemplate" => {
            let join = &mut object["spec"]["template"]["spec"]["joinConfiguration"];
            join["nodeRegistration"].as_object_mut().unwrap().remove("kubeletExtraArgs").unwrap();
        }
        _ => {}
    }
}

/// Does what a workload cluster's node controller would, which the lab's lack. The change of the
/// Node's `Ready` condition is dated `minutes` back.
async fn set_ready(workload: &Shell, node: &str, status: &str, minutes: i64) -> Result<()> {
    let since = Time(Timestamp::now() - SignedDuration::from_mins(minutes));
    let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": since});
    let patch = json!({"status": {"conditions": [ready]}});
    workload
        .run(&format!("kubectl patch node {node} --subresource status -p {patch}"))
        .await
        .map(drop)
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
        let host = vms
            .iter()
            .find(|vm| vm.config.get("name").is_some_and(|it| it == name))
            .context("a Node has no VM")?
            .node
            .clone();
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
async fn a_stopped_vm_and_a_dead_host_heal_and_an_outage_of_the_site_replaces_nothing() -> Result<()>
{
    let lab = labs::start("lost-host", Guests::Modelled).await;
    let (_manager, shell) = (lab.start_manager("capve", &[]).await?, &lab.shell);
    let generated = shell.run("clusterctl generate cluster racks --control-plane-machine-count 3 --worker-machine-count 3").await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&shell.adapt(&generated)?)?;
    objects.iter_mut().for_each(adapt);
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

    let worker_on =
        |host| before.iter().find(|(name, on)| name.contains("md-0") && *on == host).unwrap().0;
    let replaced = async |lost: &[&String]| {
        for node in lost {
            set_ready(&workload, node, "Unknown", 6).await?;
        }
        // Cluster API 1.14 remediates no control plane with external etcd, as the lab's have. So the
        // test takes that one step for it, once the health check has asked for it.
        for node in lost.iter().filter(|node| node.contains("control-plane")) {
            let wait = format!(
                "kubectl wait machine/{node} --for condition=OwnerRemediated=false --timeout 10m"
            );
            shell.run(&wait).await?;
            shell.run(&format!("kubectl delete machine {node} --wait=false")).await?;
        }
        eventually("new machines", WAIT_TIMEOUT, || async {
            let now = hosts(&lab, &workload).await?;
            ensure!(lost.iter().all(|node| !now.contains_key(*node)), "{now:?}");
            Ok(now)
        })
        .await
    };
    let stopped = worker_on("pve2");
    let vmid = &shell.get(&format!("proxmoxmachine {stopped}")).await?["status"]["vmID"];
    lab.proxmox.admin(&format!("POST /nodes/pve2/qemu/{vmid}/status/stop"), json!({})).await?;
    let now = replaced(&[stopped]).await?;
    assert_eq!(bases_and_vms(&lab.proxmox).1.len(), 6);

    lab.proxmox.simulator.cut_power("pve3").await;
    let lost = Vec::from_iter(now.keys().filter(|node| now[*node] == "pve3"));
    let now = replaced(&lost).await?;
    assert!(lost.len() == 2 && now.values().all(|host| host != "pve3"), "{lost:?} {now:?}");
    assert_eq!(bases_and_vms(&lab.proxmox).1.len(), 8);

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
    assert!(vms.iter().all(|vm| vm.running && !lost.contains(&&vm.config["name"])));

    let moved = vms.iter().find(|vm| vm.config["name"] == *worker_on("pve1")).unwrap();
    let live = json!({"target": "pve3", "online": 1, "with-local-disks": 1});
    lab.proxmox.admin(&format!("POST /nodes/pve1/qemu/{}/migrate", moved.vmid), live).await?;
    let before =
        eventually("the labels to follow", WAIT_TIMEOUT, || hosts(&lab, &workload)).await?;
    site_outage_replaces_nothing(&lab, &workload, before).await
}

/// This is the worst case: the workload cluster's API goes on answering, so the check sees every Node fail.
async fn site_outage_replaces_nothing(
    lab: &Lab,
    workload: &Shell,
    before: BTreeMap<String, String>,
) -> Result<()> {
    let until_healthy = async |count: &str| {
        let wait = format!(
            "kubectl wait mhc/racks --for jsonpath={{.status.currentHealthy}}={count} --timeout 10m"
        );
        lab.shell.run(&wait).await
    };
    for host in ["pve1", "pve2", "pve3"] {
        lab.proxmox.simulator.cut_power(host).await;
    }
    for minutes in [0, 60] {
        for node in before.keys() {
            set_ready(workload, node, "Unknown", minutes).await?;
        }
        until_healthy("0").await?;
    }
    lab.shell
        .run("kubectl wait machines --all --for condition=HealthCheckSucceeded=false --timeout 10m")
        .await?;
    assert_eq!(
        condition(&lab.shell.get("mhc racks").await?, "RemediationAllowed")["status"],
        "False"
    );

    for host in ["pve1", "pve2", "pve3"] {
        lab.proxmox.simulator.boot(host);
    }
    // After a power cut the node controller starts anew too, and the guests come back one by one.
    for node in before.keys() {
        set_ready(workload, node, "Unknown", 0).await?;
    }
    for node in before.keys() {
        set_ready(workload, node, "True", 0).await?;
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    }
    until_healthy("6").await?;
    assert_eq!(eventually("six machines", WAIT_TIMEOUT, || hosts(lab, workload)).await?, before);
    Ok(())
}
