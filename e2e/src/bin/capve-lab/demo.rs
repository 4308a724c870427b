//! Creates a cluster the way a user would, and shows how it goes.

use std::{cell::RefCell, collections::HashSet, time::Instant};

use anyhow::{Result, anyhow, ensure};
use capve_e2e::{Guests, Shell, condition, eventually, real::offline::BUSYBOX};
use serde_json::Value;

pub async fn run(shell: &Shell) -> Result<()> {
    let (control_plane, workers, notice) = match shell.guests.unwrap_or_default() {
        Guests::Modelled => (
            3,
            2,
            "Proxmox and its guests are SIMULATED. Kubernetes, Cluster API, clusterctl and CAPVE are real.",
        ),
        Guests::Real => {
            (1, 1, "Proxmox is SIMULATED; its guests are real. Without KVM they take many minutes.")
        }
    };
    let machines = control_plane + workers;
    let generate = format!(
        "clusterctl generate cluster demo --control-plane-machine-count {control_plane} --worker-machine-count {workers}"
    );
    println!("\n{notice}\n\n$ {generate} | capve-lab adapt | kubectl apply -f -");
    let manifest = shell.adapt(&shell.run(&generate).await?)?;
    println!("{}", shell.pipe("kubectl apply -f -", &manifest).await?);

    let (started, shown) = (Instant::now(), RefCell::new(HashSet::new()));
    eventually("the cluster; see .lab/logs", 1800, async || {
        let objects =
            shell.list("machines,proxmoxmachines -l cluster.x-k8s.io/cluster-name=demo").await?;
        for (name, state) in objects.iter().filter_map(state) {
            if shown.borrow_mut().insert((name.clone(), state.clone())) {
                println!("{:>4} s  {name:<26} {state}", started.elapsed().as_secs());
            }
        }
        let mut bootstraps = objects.iter().map(|object| condition(object, "Bootstrapped"));
        if let Some(failed) = bootstraps.find(|found| found["reason"] == "BootstrapFailed") {
            return Ok(Err(anyhow!("{}; the consoles are in .lab/logs", failed["message"])));
        }
        let is_done = |object: &&Value| {
            object["kind"] == "ProxmoxMachine"
                && condition(object, "AddressesKnown")["status"] == "True"
        };
        ensure!(
            objects.iter().filter(is_done).count() >= machines,
            "some machines have no address"
        );
        let cluster = shell.get("cluster demo").await?;
        let ready = ["controlPlane", "workers"]
            .map(|part| cluster["status"][part]["availableReplicas"].as_u64().unwrap_or(0));
        ensure!(
            ready.iter().sum::<u64>() >= machines as u64
                && condition(&cluster, "Available")["status"] == "True",
            "it is not available"
        );
        Ok(Ok(()))
    })
    .await??;

    for command in [
        "kubectl get machines",
        "kubectl get proxmoxmachines",
        "clusterctl describe cluster demo --grouping=false",
    ] {
        print!("\n$ {command}\n{}", shell.run(command).await?);
    }
    println!(
        "\nThe lab is still up, with its simulated Proxmox. Explore it after `. .lab/env`; stop it with `make lab-down`."
    );
    shell.workload("demo").await?;
    let example = if shell.guests == Some(Guests::Real) {
        format!("run -it hello --image {BUSYBOX} -- busybox sh")
    } else {
        "get nodes".to_owned()
    };
    println!("To use the new cluster: kubectl --kubeconfig .lab/demo.kubeconfig {example}");
    Ok(())
}

fn state(object: &Value) -> Option<(String, String)> {
    let state = match (object["kind"].as_str()?, condition(object, "Ready")) {
        ("Machine", _) => {
            object["status"].get("nodeRef").map(|_| "has joined the cluster".to_owned())?
        }
        (_, ready) if ready["status"] == "True" => {
            format!("VM {} is running", object["status"]["vmID"])
        }
        (_, ready) => {
            ready["message"].as_str().filter(|_| ready["reason"] != "WaitingForOwner")?.to_owned()
        }
    };
    Some((object["metadata"]["name"].as_str()?.to_owned(), state))
}
