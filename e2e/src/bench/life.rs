//! Counts Proxmox's requests over the whole lives of machines: they run, join, lose their seeds and go.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::sleep;

use super::{
    kubernetes::{each, path},
    stage::{Pair, Site, Stage},
    table::Table,
};

const NODES: usize = 10;
const MACHINES: usize = 100;
const TEMPLATE: &str = "plain";
/// Long enough for Proxmox to sample a new template, which it lists with no name until then.
const TWO_SAMPLES: Duration = Duration::from_secs(21);

/// What machines are made from.
struct Source {
    title: &'static str,
    namespace: &'static str,
    storage: &'static str,
    /// How many nodes have a template in the burst. With none, the image is a URL.
    templates: usize,
}

const SOURCES: [Source; 3] = [
    Source { title: "a URL", namespace: "url", storage: "local-lvm", templates: 0 },
    Source { title: "a template", namespace: "local", storage: "local-lvm", templates: NODES },
    Source { title: "a shared template", namespace: "shared", storage: "ceph", templates: 1 },
];

/// The requests for each machine, by route.
type Profile = BTreeMap<String, f64>;

pub async fn run(stage: &Stage, table: &Table) -> Result<()> {
    let _manager = stage.start_manager().await?;
    // Each has a Proxmox of its own.
    let profiles = try_join_all(SOURCES.iter().map(|source| measure(stage, source))).await?;
    for (Source { title, .. }, [lone, burst]) in SOURCES.iter().zip(profiles) {
        for (whose, profile, limit) in [("one machine", lone, 60.0), ("each of 100", burst, 36.0)] {
            let case = format!("Requests in the life of {whose}, from {title}");
            let requests = profile.values().sum();
            table.at_most(&case, requests, limit, "");
            if requests > limit {
                profile.iter().for_each(|(route, count)| eprintln!("{count:6.2} {route}"));
            }
        }
    }
    Ok(())
}

/// The profiles of one machine and of a burst, once the image is in place.
async fn measure(stage: &Stage, source: &Source) -> Result<[Profile; 2]> {
    let site = Site::start(NODES).await?;
    add_templates(&site, source, 1..=source.templates.min(1)).await?;
    stage.add_cluster(source.namespace, &site, json!({"diskStorage": source.storage})).await?;
    live(stage, &site, source, "cold", NODES).await?;
    let lone = live(stage, &site, source, "lone", 1).await?;
    add_templates(&site, source, 2..=source.templates).await?;
    Ok([lone, live(stage, &site, source, "burst", MACHINES).await?])
}

async fn add_templates(site: &Site, source: &Source, nodes: RangeInclusive<usize>) -> Result<()> {
    for number in nodes {
        site.proxmox.add_plain_template(TEMPLATE, number, source.storage).await?;
    }
    sleep(TWO_SAMPLES).await;
    Ok(())
}

async fn live(
    stage: &Stage,
    site: &Site,
    source: &Source,
    name: &str,
    count: usize,
) -> Result<Profile> {
    let pair = |index| {
        let mut pair = site.pair(source.namespace, &format!("{name}-{index}"), json!({}));
        if source.templates > 0 {
            pair.machine["spec"]["image"] = json!({"template": {"name": TEMPLATE}});
        }
        pair
    };
    let pairs: Vec<Pair> = (0..count).map(pair).collect();
    stage.prepare(&pairs).await?;

    let start = site.simulator().second();
    stage.release(&pairs).await?;
    site.ends("qmstart", start, count, |_| true).await?;
    sleep(site.simulator().profile().timing.agent).await;
    let join = async |pair: &Pair| {
        let joined = json!({"status": {"nodeRef": {"name": name}}});
        stage.kubernetes.patch(&format!("{}/status", path(&pair.owner)), joined).await
    };
    each(pairs.iter().map(join)).await?;
    site.ends("imgdel", start, count, |_| true).await?;
    each(pairs.iter().map(|pair| stage.until_seedless(&pair.machine))).await?;
    stage.delete(&pairs).await?;
    stage.until_gone(&pairs).await?;

    let routes = site.proxmox.requests_by_route(start).into_iter();
    Ok(routes.map(|(route, requests)| (route, requests as f64 / count as f64)).collect())
}
