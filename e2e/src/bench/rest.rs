//! Starts the manager on many settled machines, and watches what it does.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use capve_api::keys;
use capve_simulator::VmSummary;
use capve_vm::Claim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::sleep;
use uuid::Uuid;

use super::{
    kubernetes::{each, path},
    stage::{Pair, Site, Stage, secret},
    table::Table,
    usage,
};
use crate::{Process, wait::soon};

const CLUSTER_SIZE: usize = 100;
const PROTOTYPE: &str = "prototype";
const FIRST_VMID: usize = 20_000;
const REST: Duration = Duration::from_secs(120);
const UNRELATED: &str = "what-an-unrelated-secret-holds";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/capve-system/leases/capve-manager";

/// The CPU time and peak memory of a manager, from its start to the end of the idle period.
pub struct Cost {
    cpu_seconds: f64,
    peak_mib: f64,
}

pub async fn run(stage: &Stage, table: &Table) -> Result<Cost> {
    let site = Site::start(10).await?;
    populate(stage, &site, 1000).await?;
    let ([objects, events], start) = (stage.kubernetes.writes().await?, site.simulator().second());
    let manager = restart(stage, &site, 1000).await?;
    let (quiet, cpu) = (site.simulator().second(), usage::cpu_seconds(&manager)?);
    sleep(REST).await;
    let (cost, end) = (Cost::of(&manager)?, site.simulator().second());
    let writes = stage.kubernetes.writes().await?.iter().sum::<f64>() - objects - events;
    let a_minute = site.requests(quiet, end)[0] as f64 * 60.0 / (end - quiet);
    table.at_most("1,000 settled machines: Proxmox requests", a_minute, 30.0, " a minute");
    table.at_most("↳ CPU", 100.0 * (cost.cpu_seconds - cpu) / (end - quiet), 1.0, "% of a core");
    table.at_most("↳ resident memory, at its peak since the start", cost.peak_mib, 50.0, " MiB");
    table.at_most("↳ Kubernetes writes, the restart included", writes, 0.0, "");
    table.at_most(
        "↳ Proxmox writes, the restart included",
        site.requests(start, end)[1] as f64,
        0.0,
        "",
    );

    stop(manager).await?;
    table.at_most(
        "↳ from the lease to a new machine's claim",
        time_to_claim(stage, &site).await?,
        5.0,
        " s",
    );
    Ok(cost)
}

pub async fn run_tenfold(stage: &Stage, thousand: &Cost, table: &Table) -> Result<()> {
    let site = Site::start(64).await?;
    populate(stage, &site, 10_000).await?;
    let data = json!({"value": UNRELATED.repeat(30)});
    let secrets =
        (0..10_000).map(|index| secret("c0", &format!("unrelated-{index}"), data.clone()));
    each(secrets.map(async |secret| stage.kubernetes.create(&secret).await)).await?;
    let manager = restart(stage, &site, 10_000).await?;
    sleep(REST).await;
    let cost = Cost::of(&manager)?;
    for (case, own, other, unit) in [
        (
            "10,000 machines: CPU time of a restart and a rest",
            cost.cpu_seconds,
            thousand.cpu_seconds,
            "s",
        ),
        ("↳ resident memory, at its peak", cost.peak_mib, thousand.peak_mib, "MiB"),
    ] {
        let measured = format!("{own:.1} {unit}, {:.1}× that of 1,000", own / other);
        table.row(case, measured, "12×", own <= 12.0 * other);
    }
    ensure!(
        usage::remembers(&manager, &site.proxmox.token_secret)?,
        "the search misses even the token"
    );
    let is_held = usage::remembers(&manager, UNRELATED)?
        || usage::remembers(&manager, &BASE64_STANDARD.encode(UNRELATED))?;
    table.row(
        "↳ 10,000 unrelated Secrets in its memory",
        if is_held { "found" } else { "none" },
        "none",
        !is_held,
    );
    Ok(())
}

impl Cost {
    fn of(manager: &Process) -> Result<Self> {
        Ok(Self { cpu_seconds: usage::cpu_seconds(manager)?, peak_mib: usage::peak_mib(manager)? })
    }
}

async fn stop(manager: Process) -> Result<()> {
    manager.signal(Signal::TERM)?;
    soon("the manager to stop", 30, || async { manager.exit_status().context("it runs") })
        .await
        .map(drop)
}

/// Starts the manager, and waits until it has read each of `count` VMs.
async fn restart(stage: &Stage, site: &Site, count: usize) -> Result<Process> {
    let start = site.simulator().second();
    let manager = stage.start_manager().await?;
    soon("every VM to be read", 600, || async {
        let requests = site.simulator().requests();
        let reads = requests.iter().filter(|it| it.second > start && it.path.ends_with("/config"));
        (reads.count() >= count).then_some(()).context("some are not")
    })
    .await?;
    Ok(manager)
}

async fn time_to_claim(stage: &Stage, site: &Site) -> Result<f64> {
    let pairs = [site.pair("c0", "new", json!({}))];
    stage.create(&pairs).await?;
    stage.release(&pairs).await?;
    let claimed = async {
        while stage.kubernetes.get(&path(&pairs[0].machine)).await?["spec"]["providerID"].is_null()
        {
            sleep(Duration::from_millis(20)).await;
        }
        anyhow::Ok(SystemTime::now())
    };
    let (_manager, claimed) = tokio::try_join!(stage.start_manager(), claimed)?;
    let acquired = stage.kubernetes.get(LEASE).await?["spec"]["acquireTime"].take();
    let MicroTime(acquired) = serde_json::from_value(acquired)?;
    Ok(claimed.duration_since(acquired.into())?.as_secs_f64())
}

/// Has the manager settle one machine in each cluster, stops it, and copies those.
async fn populate(stage: &Stage, site: &Site, count: usize) -> Result<()> {
    let (kubernetes, manager) = (&stage.kubernetes, stage.start_manager().await?);
    let namespaces = Vec::from_iter((0..count / CLUSTER_SIZE).map(|index| format!("c{index}")));
    each(
        namespaces
            .iter()
            .map(|it| stage.add_cluster(it, site, json!({"diskStorage": "local-lvm"}))),
    )
    .await?;
    let mut pairs = Vec::from_iter(namespaces.iter().map(|it| site.pair(it, PROTOTYPE, json!({}))));
    stage.create(&pairs).await?;
    stage.release(&pairs).await?;
    for Pair { owner, machine } in &mut pairs {
        stage.until(machine, "AddressesKnown", "AsExpected").await?;
        let joined = json!({"status": {"nodeRef": {"name": PROTOTYPE}}});
        *owner = kubernetes.patch(&format!("{}/status", path(owner)), joined).await?;
    }
    // Each cluster's next check notes its image.
    sleep(Duration::from_secs(61)).await;
    stop(manager).await?;

    // Without this, each copy would take a second write for its status.
    let statuses = async |operation: &str| {
        for kind in ["machines.cluster.x-k8s.io", "proxmoxmachines.infrastructure.cluster.x-k8s.io"]
        {
            let definition = format!("crd {kind}");
            let versions =
                stage.management.shell.get(&definition).await?["spec"]["versions"].take();
            let path = format!(
                "/spec/versions/{}/subresources",
                versions.as_array().map_or(1, Vec::len) - 1
            );
            let patch = json!([{"op": operation, "path": path, "value": {"status": {}}}]);
            stage
                .management
                .shell
                .run(&format!("kubectl patch {definition} --type json -p {patch}"))
                .await?;
        }
        sleep(Duration::from_secs(3)).await;
        anyhow::Ok(())
    };
    statuses("remove").await?;
    let vms = site.simulator().vms();
    for (cluster, Pair { machine, owner }) in pairs.into_iter().enumerate() {
        let prototype = Pair { machine: kubernetes.get(&path(&machine)).await?, owner };
        let copies = (1..CLUSTER_SIZE)
            .map(|index| copy(site, &prototype, &vms, cluster * CLUSTER_SIZE + index));
        stage.create(&copies.collect::<Result<Vec<_>>>()?).await?;
    }
    statuses("add").await?;
    sleep(site.simulator().profile().timing.sample_interval).await;
    Ok(())
}

/// Puts a copy of the prototype's VM on the site, and returns the objects that own it.
fn copy(site: &Site, prototype: &Pair, vms: &[VmSummary], number: usize) -> Result<Pair> {
    let stored = prototype.machine["metadata"]["annotations"][keys::CLAIM].as_str();
    let claim: Claim = stored.context("the prototype has no claim")?.parse()?;
    let (name, uuid) = (format!("m{number}"), Uuid::new_v4().to_string());
    let rename =
        |text: &str| text.replace(PROTOTYPE, &name).replace(&claim.uuid.to_string(), &uuid);
    let nodes = &site.simulator().profile().nodes;
    let (vmid, node) = (u32::try_from(FIRST_VMID + number)?, &nodes[number % nodes.len()].name);

    let original = vms.iter().find(|vm| vm.vmid == claim.vmid.get()).context("it has no VM")?;
    let config = original.config.iter().map(|(key, value)| (key.clone(), rename(value)));
    site.simulator().add_vm(VmSummary {
        vmid,
        node: node.clone(),
        running: true,
        config: config.collect(),
    });

    let anew = |object: &Value| {
        let mut object: Value = serde_json::from_str(&rename(&object.to_string()))?;
        for key in ["uid", "resourceVersion", "managedFields"] {
            object["metadata"][key].take();
        }
        anyhow::Ok(object)
    };
    let (mut machine, owner) = (anew(&prototype.machine)?, anew(&prototype.owner)?);
    let moved = Claim { vmid: vmid.try_into()?, node: node.parse()?, ..claim.clone() };
    let moved = json!(rename(&moved.to_string()));
    machine["metadata"]["annotations"][keys::CLAIM] = moved.clone();
    machine["status"]["claim"] = moved;
    (machine["status"]["vmID"], machine["status"]["node"]) = (json!(vmid), json!(node));
    machine["status"]["observedGeneration"] = json!(1);
    for condition in machine["status"]["conditions"].as_array_mut().into_iter().flatten() {
        condition["observedGeneration"] = json!(1);
    }
    Ok(Pair { machine, owner })
}
