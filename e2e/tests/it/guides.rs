//! The guides' own commands, in the lab. Its start has run `clusterctl init` in their place.

use std::fs;

use anyhow::{Context, Result, ensure};
use capve_e2e::{Guests, Shell, eventually, pveum::paste};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, bases_and_vms,
    fixture::{WAIT_TIMEOUT, condition},
    labs,
    manual::production_example,
    reader::Reader,
    writes,
};

/// Waits for `count` Machines that are up to date, whose Nodes are Ready and have `version`.
async fn until_ready(shell: &Shell, count: usize, version: &str) -> Result<Vec<Value>> {
    eventually(&format!("{count} Nodes of {version}"), WAIT_TIMEOUT, || async {
        let machines = shell.list("machines").await?;
        let is_done = |machine: &Value| {
            let is_true = |kind: &&str| condition(machine, kind)["status"] == "True";
            ["Ready", "NodeReady", "UpToDate"].iter().all(is_true)
                && machine["status"]["nodeInfo"]["kubeletVersion"] == version
        };
        ensure!(
            machines.len() == count && machines.iter().all(is_done),
            "{}",
            shell.run("kubectl get cluster,machines,proxmoxmachines").await?
        );
        shell.list("proxmoxmachines").await
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_gets_ready_nodes_and_follows_each_guide_until_nothing_is_left() -> Result<()> {
    let lab = labs::start("guides", Guests::Modelled).await;
    let (manager, simulator) = (lab.start_manager("capve", &[]).await?, &lab.proxmox.simulator);
    let reader = Reader::new("reader", &lab.shell)?;
    let printed = reader.follow("getting-started", "2.").await?;
    assert_contains(&printed, "Proxmox is ready");
    // The rest runs with the token that those commands make.
    paste(simulator, printed.split("\nCHECK").next().unwrap_or_default())?;
    assert_contains(lab.shell.run("capve check").await?, "all that is needed on /pool/k8s");
    assert_contains(reader.follow("getting-started", "3.").await?, " Ready ");
    let machines = until_ready(&lab.shell, 5, "v1.36.3").await?;
    let endpoint = &lab.shell.get("cluster first").await?["spec"]["controlPlaneEndpoint"]["host"];
    let mut addresses = Vec::from_iter(machines.iter().map(|it| &it["status"]["expectedAddress"]));
    addresses.push(endpoint);
    addresses.sort_by_key(|address| address.as_str());
    assert_eq!(json!(addresses), Value::from_iter((20..26).map(|host| format!("127.1.0.{host}"))));
    println!("{}", lab.shell.workload("first").await?.run("kubectl get nodes").await?);

    assert_contains(reader.follow("guides/troubleshooting", "").await?, "VMRunning");
    reader.follow("guides/gitops", "").await?;

    let token = "capve@pve!second";
    let credentials = [("PROXMOX_TOKENID", token), ("PROXMOX_SECRET", &simulator.add_token(token))];
    reader.switch_to(&lab.shell.clone().with(credentials))?;
    reader.follow("guides/token", "").await?;
    let rotated = simulator.requests().len();

    reader.follow("guides/pools", "").await?;
    eventually("two large workers", WAIT_TIMEOUT, || async {
        let vms = bases_and_vms(&lab.proxmox).1;
        let large = vms.iter().filter(|vm| vm.running && vm.config["memory"] == "16384");
        ensure!(vms.len() == 5 && large.count() == 2);
        Ok(())
    })
    .await?;
    reader.follow("guides/upgrading", "Kubernetes").await?;
    until_ready(&lab.shell, 5, "v1.36.4").await?;
    let requests = simulator.requests();
    let mut clones = requests[rotated..].iter().filter(|request| request.path.ends_with("/clone"));
    assert!(clones.clone().count() >= 7 && clones.all(|request| request.user == token));

    eventually("the seeds to go", WAIT_TIMEOUT, || async {
        ensure!(simulator.volumes().iter().all(|volume| !volume.contains("seed")));
        Ok(())
    })
    .await?;
    reader.follow("guides/backup", "Back up").await?;
    lab.shell
        .run(r#"kubectl patch cluster first --type merge -p {"spec":{"paused":true}}"#)
        .await?;
    drop(manager);
    let written = writes(&lab.proxmox);
    let rebuilt = labs::start("guides-rebuilt", Guests::Modelled).await;
    let _manager = rebuilt.start_manager("capve", &[]).await?;
    let kubeconfig = [("KUBECONFIG", &rebuilt.shell.variables["KUBECONFIG"])];
    reader.switch_to(&lab.shell.clone().with(kubeconfig))?;
    reader.follow("guides/backup", "Restore").await?;
    reader.follow("guides/backup", "ProxmoxVMs").await?;
    until_ready(&rebuilt.shell, 5, "v1.36.4").await?;
    assert_eq!(writes(&lab.proxmox), written);

    reader.follow("guides/uninstalling", "").await?;
    assert_nothing_left(&lab.proxmox);
    let left = rebuilt
        .shell
        .run("kubectl get crds,clusterroles,validatingadmissionpolicies -o name")
        .await?;
    assert!(!left.contains("proxmox") && !left.contains("capve"), "{left}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_production_example_comes_up_and_is_upgraded() -> Result<()> {
    let lab = labs::start("production", Guests::Modelled).await;
    let _manager = lab.start_manager("capve", &[]).await?;
    let shell = &lab.shell.clone().with([("IP_PREFIX", "24")]);
    let reader = Reader::new("production-reader", shell)?;
    let class = fs::read_to_string(labs::checkout().join("templates/clusterclass-capve.yaml"))?;
    fs::create_dir(reader.folder.join("templates"))?;
    fs::write(reader.folder.join("templates/clusterclass-capve.yaml"), shell.adapt(&class)?)?;
    let port = &shell.variables["CONTROLPLANE_PORT"];
    let example = production_example(&shell.variables["PROXMOX_URL"], &lab.proxmox).replacen(
        "  fromPool:",
        &format!("  port: {port}\n          fromPool:"),
        1,
    );
    fs::write(reader.folder.join("production.yaml"), shell.adapt(&example)?)?;

    reader.follow("guides/production", "Prepare").await?;
    reader.follow("guides/production", "Create").await?;
    let machines = until_ready(shell, 8, "v1.36.3").await?;
    let mut racks = Vec::from_iter(machines[..3].iter().map(|it| it["status"]["node"].as_str()));
    racks.sort();
    assert_eq!(json!(racks), json!(["pve1", "pve2", "pve3"]));
    for vm in bases_and_vms(&lab.proxmox).1 {
        let is_storage = vm.config["name"].contains("storage");
        assert_contains(&vm.config["net0"], "tag=20");
        assert_contains(&vm.config["tags"], "production");
        assert_eq!(vm.config["memory"], if is_storage { "32768" } else { "8192" });
        assert_eq!(vm.config.get("scsi1").is_some_and(|it| it.contains("size=200G")), is_storage);
    }
    assert_eq!(shell.list("machinehealthchecks").await?.len(), 2);
    let seeds = crate::rendered::delivered_seeds(&lab);
    let mounts = seeds.iter().filter_map(|seed| seed.cloud_config.get("bootcmd"));
    assert_eq!(mounts.filter(|it| it.to_string().contains("/var/lib/longhorn")).count(), 2);
    let first = seeds.iter().find(|seed| seed.runs("kubeadm init")).context("no seed")?;
    assert!(first.runs("s|image: .*|image: ghcr.io/kube-vip/"));

    reader.follow("guides/production", "Upgrade").await?;
    until_ready(shell, 8, "v1.36.4").await.map(drop)
}
