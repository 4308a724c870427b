//! Makes machines while ten others of the same cluster wait for something that hangs.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    kubernetes::path,
    stage::{Pair, Site, Stage, last},
    table::Table,
};

const NAMESPACE: &str = "hanging";
/// The number of healthy nodes. The tenth node is left for the machines that hang.
const SOUND_NODES: usize = 9;

struct Scene<'a> {
    stage: &'a Stage,
    site: Site,
}

impl Scene<'_> {
    fn victims(&self, name: &str, spec: Value) -> Vec<Pair> {
        let pair =
            |index| self.site.pair(NAMESPACE, &format!("{name}-victim-{index}"), spec.clone());
        (0..10).map(pair).collect()
    }

    /// How long `count` machines on healthy nodes take to run, if `victims` start just before them.
    async fn time(&self, name: &str, count: usize, victims: &[Pair]) -> Result<f64> {
        let Self { stage, site } = self;
        let pair = |index| {
            let node = format!("pve{}", 1 + index % SOUND_NODES);
            site.pair(NAMESPACE, &format!("{name}-{index}"), json!({"node": node}))
        };
        let pairs = Vec::from_iter((0..count).map(pair));
        stage.prepare(&pairs).await?;
        stage.prepare(victims).await?;
        stage.release(victims).await?;
        let start = site.simulator().second();
        stage.release(&pairs).await?;
        let running = site.ends("qmstart", start, count, |_| true).await?;
        stage.until_running(&pairs).await?;
        stage.delete(&pairs).await?;
        stage.until_gone(&pairs).await?;
        Ok(last(&running))
    }

    /// Waits for `victims` to run, and deletes them, so that they do not affect the next case.
    async fn recover(&self, victims: &[Pair]) -> Result<()> {
        self.stage.until_running(victims).await?;
        self.stage.delete(victims).await?;
        self.stage.until_gone(victims).await
    }
}

pub async fn run(stage: &Stage, table: &Table) -> Result<()> {
    let (site, other) = (Site::start(SOUND_NODES + 1).await?, Site::start(3).await?);
    let _manager = stage.start_manager().await?;
    let cluster = stage.add_cluster(NAMESPACE, &site, json!({"diskStorage": "local-lvm"})).await?;
    stage.kubernetes.create(&other.secret(NAMESPACE, "other")).await?;
    let domains = json!([{"name": "other", "serverRef": other.server_ref("other")}]);
    stage.kubernetes.patch(&path(&cluster), json!({"spec": {"failureDomains": domains}})).await?;
    let scene = Scene { stage, site };
    let (simulator, count) = (scene.site.simulator(), 10 * SOUND_NODES);
    scene.time("bases", SOUND_NODES, &[]).await?;
    let alone = scene.time("alone", count, &[]).await?;
    let report = |what: &str, time| {
        table.ratio(
            &format!("90 machines beside a {what} that hangs"),
            [time, alone],
            "their usual",
            1.1,
        )
    };

    let victims = scene.victims("node", json!({"node": "pve10"}));
    simulator.set_hanging("pve10", true);
    report("node", scene.time("node", count, &victims).await?);
    simulator.set_hanging("pve10", false);
    scene.recover(&victims).await?;

    let victims = scene.victims("storage", json!({"storage": "ceph"}));
    simulator.set_storage_hanging("ceph", true);
    report("storage", scene.time("storage", count, &victims).await?);
    simulator.set_storage_hanging("ceph", false);
    scene.recover(&victims).await?;

    other.simulator().set_hanging("pve1", true);
    let victims = scene.victims("site", json!({"failureDomain": "other"}));
    report("site", scene.time("site", count, &victims).await?);
    Ok(())
}
