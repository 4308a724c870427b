//! The manual's script patches every node in turn, under the real Cluster API controllers.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use capve_e2e::{Guests, Lab, condition, eventually};
use serde_json::{Value, json};
use tokio::{process::Command, time::sleep};

use crate::support::{assert_contains, bases_and_vms, disks_and_seeds, labs};

const WAIT_TIMEOUT: u64 = 300;
const NODES: [&str; 3] = ["pve1", "pve2", "pve3"];
const FLAGS: [&str; 1] = ["--leader-elect=false"];
/// Longer than the manager takes to notice that a node is off.
const REBOOT: Duration = Duration::from_secs(12);

/// In place of `ssh`. It reads a node's boot ID from a file, and for any other command it removes
/// that file, which has the test reboot the node.
const SSH: &str = r#"#!/bin/sh
if [ "$2" = cat ]; then cat "${1#root@}"; else rm "${1#root@}"; fi
"#;

/// A folder with the manual's script, the stand-in for `ssh`, and each node's boot ID.
fn folder_with_script() -> Result<PathBuf> {
    let page = fs::read_to_string(labs::checkout().join("docs/maintenance.md"))?;
    let script = page.split("```sh\n").nth(1).and_then(|rest| rest.split("```").next());
    let folder = labs::folder("patch-site");
    for (name, text) in [("patch-site", script.context("the script")?), ("ssh", SSH)] {
        fs::write(folder.join(name), text)?;
        fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755))?;
    }
    for node in NODES {
        fs::write(folder.join(node), "first")?;
    }
    Ok(folder)
}

async fn run_script(lab: &Lab, folder: &Path) -> Result<String> {
    let path = format!("{}:{}:/usr/bin:/bin", folder.display(), lab.shell.bin.display());
    let mut command = Command::new("/bin/sh");
    command.arg("patch-site").args(NODES).current_dir(folder).kill_on_drop(true);
    let output = command.env_clear().envs(&lab.shell.variables).env("PATH", path).output().await?;
    let printed = String::from_utf8(output.stdout)?;
    ensure!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    Ok(printed)
}

/// Runs `capve`, checks its exit code, and returns all that it printed.
async fn capve(lab: &Lab, arguments: &str, code: i32) -> Result<String> {
    let output = lab.shell.output(&format!("capve {arguments}"), "").await?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    println!("$ capve {arguments}\n{printed}");
    assert_eq!(output.status.code(), Some(code), "capve {arguments}: {printed}");
    Ok(printed)
}

/// For each Machine, ProxmoxMachine and ProxmoxVM, by its UID: since when it has been ready.
async fn ready_since(lab: &Lab) -> Result<BTreeMap<String, Value>> {
    let objects = lab.shell.list("machines,proxmoxmachines,proxmoxvms").await?;
    ensure!(objects.len() == 13, "{}", lab.shell.run("kubectl get machines").await?);
    let mut since = BTreeMap::new();
    for object in &objects {
        let ready = condition(object, "Ready");
        ensure!(ready["status"] == "True", "{}: {ready}", object["metadata"]["name"]);
        since.insert(object["metadata"]["uid"].to_string(), ready["lastTransitionTime"].clone());
    }
    Ok(since)
}

fn hosts_of(lab: &Lab, set: &str) -> Vec<String> {
    let vms = bases_and_vms(&lab.proxmox).1.into_iter();
    let mut hosts =
        Vec::from_iter(vms.filter(|vm| vm.config["name"].contains(set)).map(|vm| vm.node));
    hosts.sort();
    hosts
}

async fn create_cluster_and_vm(lab: &Lab) -> Result<()> {
    let counts = "--control-plane-machine-count 3 --worker-machine-count 3";
    let generated = lab.shell.run(&format!("clusterctl generate cluster site {counts}")).await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&lab.shell.adapt(&generated)?)?;
    let cluster = objects.iter().find(|it| it["kind"] == "ProxmoxCluster").context("a cluster")?;
    objects.push(json!({
        "apiVersion": cluster["apiVersion"], "kind": "ProxmoxVM", "metadata": {"name": "registry"},
        "spec": {"sites": [{"name": "here", "serverRef": cluster["spec"]["serverRef"]}]},
    }));
    lab.shell.apply(&objects).await.map(drop)
}

/// Tries the commands in ways that move nothing.
async fn look_before_patching(lab: &Lab) -> Result<()> {
    assert_contains(capve(lab, "drain pve9", 2).await?, "pve1, pve2, pve3");
    assert_contains(capve(lab, "drain pve1 --site elsewhere", 2).await?, "simulated");
    assert_contains(capve(lab, "drain pve2 --dry-run", 0).await?, "moves to pve");
    assert_contains(capve(lab, "rebalance --dry-run=client", 0).await?, "balanced (dry run)");
    assert_eq!(lab.shell.list("pxnm,pxrb").await?, Vec::<Value>::new());

    lab.proxmox.admin("POST /nodes/pve2/qemu", json!({"vmid": 100, "name": "nas"})).await?;
    assert_contains(capve(lab, "cordon pve2", 0).await?, "node pve2 cordoned");
    assert_contains(capve(lab, "cordon pve2", 0).await?, "already cordoned");
    let table = lab.shell.run("kubectl get pxnm --no-headers").await?;
    let columns = Vec::from_iter(table.split_whitespace());
    assert_eq!(columns[..4], ["pve2", "pve2", "simulated", "True"]);
    assert_eq!(columns[5..7], ["False", "GuestsRunning"]);
    lab.proxmox.admin("POST /nodes/pve2/qemu/100/status/start", Value::Null).await?;
    assert_contains(capve(lab, "drain pve2 --dry-run", 1).await?, "not this installation's");
    capve(lab, "drain pve2 --dry-run --ignore-other-guests", 0).await?;
    lab.proxmox.admin("POST /nodes/pve2/qemu/100/status/stop", Value::Null).await?;
    lab.proxmox.admin("DELETE /nodes/pve2/qemu/100", Value::Null).await?;
    assert_contains(capve(lab, "uncordon pve2", 0).await?, "node pve2 uncordoned");
    assert_contains(capve(lab, "uncordon pve2", 0).await?, "is not cordoned");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn each_node_is_rebooted_in_turn_and_the_same_machines_stay_ready_and_end_spread()
-> Result<()> {
    let lab = labs::start("patch-day", Guests::Modelled).await;
    let simulator = &lab.proxmox.simulator;
    let first_manager = lab.start_manager("capve", &FLAGS).await?;
    create_cluster_and_vm(&lab).await?;
    let before = eventually("seven VMs", WAIT_TIMEOUT, || async {
        ensure!(
            disks_and_seeds(&lab.proxmox).iter().all(|it| !it.contains("seed")),
            "a seed is left"
        );
        ready_since(&lab).await
    })
    .await?;
    // Copies of the prepared image have been migrated by now.
    let migrations = || simulator.tasks().iter().filter(|task| task.kind == "qmigrate").count();
    let copies = migrations();
    look_before_patching(&lab).await?;
    assert_eq!(migrations(), copies);

    let folder = folder_with_script()?;
    let reboot_each = async {
        eventually("a migration", WAIT_TIMEOUT, || async {
            (migrations() > copies).then_some(()).context("none")
        })
        .await?;
        drop(first_manager);
        let manager = lab.start_manager("capve-again", &FLAGS).await?;
        for node in NODES {
            eventually(&format!("the reboot of {node}"), WAIT_TIMEOUT, || async {
                ensure!(!folder.join(node).exists(), "{}", lab.shell.get("pxnm").await?);
                Ok(())
            })
            .await?;
            ensure!(!hosts_of(&lab, "").contains(&node.to_owned()), "{node} has a VM");
            simulator.cut_power(node).await;
            sleep(REBOOT).await;
            simulator.boot(node);
            fs::write(folder.join(node), "second")?;
        }
        Ok(manager)
    };
    let (printed, _manager) = tokio::try_join!(run_script(&lab, &folder), reboot_each)?;
    println!("{printed}");
    assert_contains(&printed, "node pve3 drained, and safe to reboot");
    assert_contains(&printed, "site simulated balanced");

    assert_eq!(ready_since(&lab).await?, before);
    for set in ["control-plane", "md-0"] {
        assert_eq!(hosts_of(&lab, set), NODES);
    }
    let vms = bases_and_vms(&lab.proxmox).1;
    assert!(vms.len() == 7 && vms.iter().all(|vm| vm.running), "{vms:?}");
    assert_eq!(lab.shell.list("pxnm,pxrb").await?, Vec::<Value>::new());
    Ok(())
}
