//! Times real workers from the stock template until their Nodes are Ready, with and without its preparation.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use capve_api::keys;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    kubernetes::{CAPI, Kubernetes},
    table::Table,
};
use crate::{Lab, Settings, condition, documents, real, wait::soon};

const CLUSTER: &str = "bench";
/// The template's pool of workers, and its copy that has no preparation.
const PREPARED: &str = "bench-md-0";
const STOCK: &str = "bench-stock";
/// Emulation is slow, and the control plane waits for the build.
const WAIT_TIMEOUT: u64 = 2400;
/// A new control plane keeps a core busy for a while.
const SETTLING: Duration = Duration::from_secs(45);

/// The stages of a worker, each with what its console shows at the end. The last ends with a Ready Node.
const STAGES: [(&str, Option<&str>); 4] = [
    ("the VM's creation", Some("")),
    ("its boot", Some("running 'modules:final'")),
    ("installing and configuring", Some("[preflight]")),
    ("joining and the network add-on", None),
];

struct Worker {
    /// When each of the stages ended, in seconds since the pool was scaled up.
    ends: Vec<f64>,
    /// The bytes that the mirror served in that time.
    fetched: u64,
}

/// Runs this case in a new process, whose network namespace has no uplink.
pub fn run_isolated() -> Result<()> {
    real::ensure_images()?;
    let mut command = Command::new("unshare");
    command.arg("--net").arg(std::env::current_exe()?).args(["--guests=real", "bench"]);
    let status = command.status().context("cannot run unshare")?;
    ensure!(status.success(), "the case `guests` has failed; it needs root");
    Ok(())
}

pub async fn run(settings: &Settings, table: &Table) -> Result<()> {
    let lab = Lab::start(settings).await?;
    let _manager = lab.start_manager("capve", &["--leader-elect=false"]).await?;
    let kubernetes = Kubernetes::new(lab.server.client.clone());
    let generate = format!("clusterctl generate cluster {CLUSTER} --worker-machine-count 0");
    let manifest = lab.shell.adapt(&lab.shell.run(&generate).await?)?;
    lab.shell.pipe("kubectl apply -f -", &with_stock_pool(&manifest)?).await?;
    soon("the control plane", WAIT_TIMEOUT, || async {
        let machine = machine_with(&kubernetes, keys::capi::CONTROL_PLANE).await?;
        ensure!(machine.as_ref().is_some_and(has_ready_node), "it is {machine:#?}");
        Ok(())
    })
    .await?;
    sleep(SETTLING).await;

    let prepared = add_and_remove_worker(&lab, &kubernetes, PREPARED).await?;
    let stock = add_and_remove_worker(&lab, &kubernetes, STOCK).await?;
    let totals = [&prepared, &stock].map(|worker| worker.ends[STAGES.len() - 1]);
    table.ratio("A prepared worker until its Node is Ready", totals, "a stock one's", 0.6);
    for (index, (stage, _)) in STAGES.iter().enumerate() {
        let [own, other] = [&prepared, &stock].map(|Worker { ends, .. }| {
            ends[index] - index.checked_sub(1).map_or(0.0, |before| ends[before])
        });
        table.detail(&format!("↳ {stage}"), format_args!("{own:.0} s against {other:.0} s"));
    }
    let bytes = format!("{} against {}", prepared.fetched, stock.fetched);
    table.row("↳ bytes from outside", bytes, "0", prepared.fetched == 0);
    Ok(())
}

/// Adds the pool `STOCK`. Every machine goes to one node, which so has both images before any worker.
fn with_stock_pool(manifest: &str) -> Result<String> {
    let mut objects = Vec::new();
    for mut object in serde_saphyr::from_multiple::<Value>(manifest)? {
        if object["kind"] == "ProxmoxMachineTemplate" {
            object["spec"]["template"]["spec"]["node"] = json!("pve1");
        }
        if object["metadata"]["name"] == PREPARED {
            let mut copy: Value = object.to_string().replace(PREPARED, STOCK).parse()?;
            if let Some(Value::Object(image)) = copy.pointer_mut("/spec/template/spec/image") {
                image.remove("preparation").context("the template has no preparation")?;
            }
            objects.push(copy);
        }
        objects.push(object);
    }
    Ok(documents(&objects))
}

async fn add_and_remove_worker(lab: &Lab, kubernetes: &Kubernetes, pool: &str) -> Result<Worker> {
    let mirror = lab.mirror.as_ref().context("the lab has no real guests")?;
    let selector = format!("{}={pool}", keys::capi::DEPLOYMENT_NAME);
    let scale = async |replicas: u32| {
        lab.shell
            .run(&format!("kubectl scale machinedeployment {pool} --replicas {replicas}"))
            .await
    };
    let ([_, fetched_before], started) = (mirror.traffic(), Instant::now());
    scale(1).await?;
    let mut ends = Vec::new();
    while let Some((stage, mark)) = STAGES.get(ends.len()) {
        ensure!(started.elapsed().as_secs() < WAIT_TIMEOUT, "{pool} is stuck in {stage}");
        let machine = machine_with(kubernetes, &selector).await?.unwrap_or_default();
        let has_ended = match mark {
            Some(mark) => console(lab, &machine).is_some_and(|text| text.contains(mark)),
            None => has_ready_node(&machine),
        };
        if has_ended {
            ends.push(started.elapsed().as_secs_f64());
        } else {
            sleep(Duration::from_millis(500)).await;
        }
    }
    let [_, fetched_after] = mirror.traffic();

    scale(0).await?;
    soon("the worker to go", WAIT_TIMEOUT, || async {
        ensure!(machine_with(kubernetes, &selector).await?.is_none(), "it is there");
        Ok(())
    })
    .await?;
    Ok(Worker { ends, fetched: fetched_after - fetched_before })
}

/// The Machine that has the label in `selector`.
async fn machine_with(kubernetes: &Kubernetes, selector: &str) -> Result<Option<Value>> {
    let list = kubernetes.get(&format!("/apis/{CAPI}/machines?labelSelector={selector}")).await?;
    Ok(list["items"].get(0).cloned())
}

fn has_ready_node(machine: &Value) -> bool {
    condition(machine, "NodeReady")["status"] == "True"
}

/// What the VM of `machine` has printed, once it has been started.
fn console(lab: &Lab, machine: &Value) -> Option<String> {
    let name = machine["spec"]["infrastructureRef"]["name"].as_str()?;
    let bytes = fs::read(lab.folder.join(format!("logs/console-{name}.log"))).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
