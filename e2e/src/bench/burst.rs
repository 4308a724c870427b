//! Makes and deletes machines, and has the bare script do the same.

use anyhow::Result;
use serde_json::json;

use super::{
    chart::Panel,
    floor::Script,
    stage::{Pair, Site, Stage, last},
    table::Table,
};

const NAMESPACE: &str = "burst";
const NODES: usize = 10;
const MACHINES: usize = 100;

/// The figures of one round of creating and deleting machines. Each phase is timed from its start.
struct Round {
    /// The node of each VM.
    nodes: Vec<String>,
    running: Vec<f64>,
    deleted: f64,
    requests: usize,
    writes: f64,
}

async fn round(stage: &Stage, site: &Site, name: &str, count: usize) -> Result<Round> {
    let pair = |index| site.pair(NAMESPACE, &format!("{name}-{index}"), json!({}));
    let pairs: Vec<Pair> = (0..count).map(pair).collect();
    stage.prepare(&pairs).await?;
    let ([before, _], start) = (stage.kubernetes.writes().await?, site.simulator().second());
    stage.release(&pairs).await?;
    let running = site.ends("qmstart", start, count, |_| true).await?;
    stage.until_running(&pairs).await?;
    let [after, _] = stage.kubernetes.writes().await?;

    let end = site.simulator().second();
    stage.delete(&pairs).await?;
    let deleted = last(&site.ends("imgdel", end, count, |_| true).await?);
    stage.until_gone(&pairs).await?;
    Ok(Round {
        nodes: site.tasks("qmstart", start).into_iter().map(|task| task.node).collect(),
        requests: site.requests(start, start + last(&running))[0],
        writes: after - before,
        running,
        deleted,
    })
}

pub async fn run(stage: &Stage, storage: &str, table: &Table) -> Result<Panel> {
    let (site, _manager) = (Site::start(NODES).await?, stage.start_manager().await?);
    stage.add_cluster(NAMESPACE, &site, json!({"diskStorage": storage})).await?;
    let is_shared = storage == "ceph";
    let (title, bases) = if is_shared { ("shared storage", 1) } else { ("LVM-thin", NODES) };

    let cold = round(stage, &site, "cold", MACHINES).await?;
    let [downloads, imports] = ["download", "qmcreate"].map(|kind| site.tasks(kind, 0.0).len());
    table.row(
        &format!("100 from a cold image, {title}: downloads and imports"),
        format_args!("{downloads} and {imports}, all running in {:.1} s", last(&cold.running)),
        &format!("{bases} and {bases}"),
        [downloads, imports] == [bases; 2],
    );

    let script = Script::new(&site, is_shared)?;
    let compare = |case: &str, own: f64, floor: f64, on_paper: f64, limit: f64| {
        table.ratio(case, [own, floor], "the floor of", limit);
        table.ratio("↳ that floor", [floor, on_paper], "the arithmetic's", 1.05);
    };
    if !is_shared {
        let one = round(stage, &site, "one", 1).await?;
        let (floor, _) = script.run(&one.nodes).await?;
        compare("1 machine", last(&one.running), last(&floor), script.on_paper(&one.nodes).0, 1.25);
    }
    let warm = round(stage, &site, "warm", MACHINES).await?;
    let ((floor, floor_deleted), on_paper) =
        (script.run(&warm.nodes).await?, script.on_paper(&warm.nodes));
    compare(&format!("100 machines, {title}"), last(&warm.running), last(&floor), on_paper.0, 1.2);
    compare("Deleting them", warm.deleted, floor_deleted, on_paper.1, 1.25);
    table.at_most("Proxmox requests for each", warm.requests as f64 / MACHINES as f64, 20.0, "");
    table.at_most("Kubernetes writes for each", warm.writes / MACHINES as f64, 8.0, "");
    let failures = site.failures();
    for failure in &failures {
        eprintln!("Failed: {failure}");
    }
    table.at_most("Failed requests and tasks, in all of this", failures.len() as f64, 0.0, "");
    Ok(Panel { title, own: warm.running, floor })
}
