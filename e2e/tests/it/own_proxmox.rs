//! The two ways to use the lab with a Proxmox that it did not start. Another lab's simulator plays that part.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Output,
};

use anyhow::{Context, Result, ensure};
use capve_api::keys;
use capve_e2e::{
    Guests, Lab, Shell, eventually,
    proxmox::{TOKEN_ID, lab_setup},
    pveum::paste,
};
use capve_vm::Claim;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::{process::Command, sync::Mutex};

use crate::support::{
    assert_contains, assert_nothing_left, count_writes,
    fixture::{WAIT_TIMEOUT, condition},
    labs, three_nodes, writes,
};

/// A lab that is down does not hold its ports, and another of its kind could take them.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

/// A checkout of its own, whose lab ends with it.
struct Checkout(PathBuf);

impl Checkout {
    fn new(name: &str) -> Self {
        Self(labs::copy_of_checkout(name))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(labs::CAPVE_LAB);
        command.args(arguments.split(' ')).current_dir(&self.0).kill_on_drop(true);
        // Whoever runs the tests may have these set for a Proxmox of their own.
        for (name, _) in std::env::vars()
            .filter(|(name, _)| name.starts_with("PROXMOX_") || name.starts_with("CAPVE_E2E_"))
        {
            command.env_remove(name);
        }
        command
    }

    async fn lab(&self, arguments: &str) -> Result<String> {
        printed(self.command(arguments).output().await?)
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let _ = self.command("down").as_std_mut().output();
    }
}

fn printed(output: Output) -> Result<String> {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{text}");
    Ok(text)
}

/// The provider IDs of the cluster's two machines, once they run and have no seed.
async fn settled(shell: &Shell) -> Result<Vec<Value>> {
    eventually("two machines", WAIT_TIMEOUT, || async {
        let (machines, ours) =
            (shell.list("machines").await?, shell.list("proxmoxmachines").await?);
        ensure!(
            machines.len() == 2
                && machines.iter().all(|machine| machine["status"]["phase"] == "Running")
        );
        for kind in ["Reconciled", "Bootstrapped"] {
            ensure!(ours.iter().all(|machine| condition(machine, kind)["status"] == "True"));
        }
        for machine in &ours {
            let claim = machine["metadata"]["annotations"][keys::CLAIM].as_str().unwrap();
            ensure!(claim.parse::<Claim>()?.seed.is_none());
        }
        ensure!(
            shell.get("cluster own").await?["status"]["initialization"]["controlPlaneInitialized"]
                == true
        );
        Ok(ours.iter().map(|machine| machine["spec"]["providerID"].clone()).collect())
    })
    .await
}

async fn assert_private(folder: &Path, secret: &str) -> Result<()> {
    assert_eq!(fs::metadata(folder)?.permissions().mode() & 0o777, 0o700);
    let logs = fs::read_dir(folder.join("logs"))?.flatten().map(|entry| entry.path());
    for file in logs.chain(["env", "shell.json"].map(|name| folder.join(name))) {
        assert!(!String::from_utf8_lossy(&fs::read(&file)?).contains(secret), "{}", file.display());
    }
    // As another user of this machine would, who cannot read etcd's keys.
    let (port, ca) = (
        fs::read_to_string(folder.join("kept/etcd-port"))?,
        fs::read(folder.join("etcd-tls/ca.crt"))?,
    );
    let anyone = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_pem(&ca)?]);
    let own =
        [fs::read(folder.join("etcd-tls/tls.crt"))?, fs::read(folder.join("etcd-tls/tls.key"))?]
            .concat();
    let owner = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_pem(&ca)?]);
    let owner = owner.identity(reqwest::Identity::from_pem(&own)?);
    for (client, is_let_in) in [(owner, true), (anyone, false)] {
        let answer = client.build()?.get(format!("https://127.0.0.1:{port}/version")).send().await;
        assert_eq!(answer.is_ok(), is_let_in, "{answer:?}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lab_makes_a_cluster_survives_a_restart_and_moves_the_cluster_into_itself() -> Result<()>
{
    let _turn = ONE_AT_A_TIME.lock().await;
    let (other, checkout) =
        (labs::start("own-proxmox", Guests::Modelled).await, Checkout::new("bootstrap"));
    let mut variables = other.shell.variables.clone();
    variables.retain(|name, _| {
        ["PROXMOX_", "IMAGE_", "CONTROLPLANE_", "IP_", "NAME_"]
            .iter()
            .any(|start| name.starts_with(start))
    });
    let up = checkout.command("up --proxmox real").envs(&variables).output().await?;
    assert_contains(printed(up)?, "Proxmox is ready");
    let shell: Shell = serde_json::from_slice(&fs::read(checkout.0.join(".lab/shell.json"))?)?;
    let shell = shell.with(&variables);

    let manifest = shell.run("clusterctl generate cluster own --worker-machine-count 1").await?;
    shell.pipe("kubectl apply -f -", &manifest).await?;
    let (provider_ids, written) = (settled(&shell).await?, writes(&other.proxmox));
    assert_private(&checkout.0.join(".lab"), &other.proxmox.token_secret).await?;

    checkout.lab("down").await?;
    assert_contains(checkout.lab("up").await.unwrap_err(), "management cluster of a real Proxmox");
    checkout.lab("up --proxmox real").await?;
    shell.run("kubectl patch proxmoxcluster own --subresource status --type merge -p {\"status\":null}").await?;
    shell.run("kubectl wait proxmoxcluster/own --for condition=Ready --timeout 10m").await?;
    assert_eq!(settled(&shell).await?, provider_ids);

    let kubeconfig = shell.workload("own").await?.variables["KUBECONFIG"].clone();
    let (itself, _managers) = other.equip("itself", &kubeconfig).await?;
    let list_addresses = "kubectl get ipaddresses.ipam.cluster.x-k8s.io \
        -o custom-columns=NAME:.metadata.name,ADDRESS:.spec.address --no-headers";
    let addresses = shell.run(list_addresses).await?;
    assert_eq!(addresses.lines().count(), 3, "the endpoint's and each machine's");
    // clusterctl copies a global object and what it owns, and deletes only the rest.
    let copied = shell
        .run("kubectl get ipaddresses.ipam.cluster.x-k8s.io,globalinclusterippools -o name")
        .await?;
    shell.run(&format!("clusterctl move --to-kubeconfig {kubeconfig}")).await?;
    assert_eq!(shell.run("kubectl get cluster-api,secrets -o name").await?, copied);
    checkout.lab("down").await?;
    assert_eq!((settled(&itself).await?, writes(&other.proxmox)), (provider_ids, written));
    assert_eq!(itself.run(list_addresses).await?, addresses);

    itself.run("kubectl scale machinedeployment own-md-0 --replicas 0").await?;
    let one_left = || async {
        (crate::support::bases_and_vms(&other.proxmox).1.len() == 1).then_some(()).context("two")
    };
    eventually("the cluster to manage itself", WAIT_TIMEOUT, one_left).await
}

fn trial(checkout: &Checkout, other: &Lab, vmids: &str) -> Command {
    let mut command = checkout.command("e2e-proxmox");
    for name in [
        "URL",
        "TOKENID",
        "SECRET",
        "CA_FILE",
        "IMAGE_URL",
        "IMAGE_CHECKSUM",
        "CONTROLPLANE_HOST",
        "CONTROLPLANE_PORT",
    ] {
        let variables = &other.shell.variables;
        let value = variables.get(name).or(variables.get(&format!("PROXMOX_{name}")));
        command.env(format!("CAPVE_E2E_{name}"), value.unwrap());
    }
    command.env("CAPVE_E2E_POOL", "ci").env("CAPVE_E2E_VMID_RANGE", vmids);
    // It has variables of its own, and must not fall back on these.
    command.env("PROXMOX_BRIDGE", "vmbr7");
    command
}

#[tokio::test(flavor = "multi_thread")]
async fn the_end_to_end_test_keeps_to_its_pool_and_range_and_cleans_up_however_it_ends()
-> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (other, checkout) =
        (labs::start("e2e-proxmox", Guests::Modelled).await, Checkout::new("trial"));
    let proxmox = &other.proxmox;
    assert_contains(checkout.lab("e2e-proxmox").await.unwrap_err(), "set CAPVE_E2E_URL, ");
    let mut setup = lab_setup(&three_nodes())?;
    setup.pool = "ci".parse().ok();
    paste(&proxmox.simulator, &setup.to_string())?;

    let passed = printed(trial(&checkout, &other, "9000-9004").output().await?)?;
    assert_contains(passed, "passed, and left no VM or seed");
    assert_nothing_left(proxmox);
    let requests = proxmox.simulator.requests();
    let creates = requests
        .iter()
        .filter(|request| request.user == TOKEN_ID && request.path.ends_with("/qemu"));
    let made: Vec<_> = creates
        .map(|create| format!("{} {}", create.parameters["vmid"], create.parameters["pool"]))
        .collect();
    assert_eq!(made, Vec::from_iter((9000..=9004).map(|vmid| format!("{vmid} ci"))));
    assert_eq!(fs::read_dir(checkout.0.join(".lab-e2e"))?.count(), 1, "only the logs stay");

    let before = count_writes(proxmox, "/start");
    let mut interrupted =
        trial(&checkout, &other, "9010-9019").stdout(std::process::Stdio::null()).spawn()?;
    let started =
        || async { (count_writes(proxmox, "/start") > before).then_some(()).context("none") };
    eventually("a VM", WAIT_TIMEOUT, started).await?;
    kill_process(Pid::from_raw(interrupted.id().unwrap() as i32).unwrap(), Signal::TERM)?;
    assert!(!interrupted.wait().await?.success());
    assert_nothing_left(proxmox);
    Ok(())
}
