//! `capve check`.

use std::{collections::HashSet, fmt, path::PathBuf};

use anyhow::Result;
use capve_api::conditions::Reason;
use capve_preflight::{Check, Depth, Needs, Status, Topic, examine};
use capve_proxmox::{Client, Fingerprint};
use clap::Args;
use futures::future::try_join_all;
use serde::Serialize;

use super::{
    Exit, NoAnswer, connect,
    manifest::Manifest,
    output,
    target::{Target, variable},
};
use crate::scheduler_config;

#[derive(Args)]
pub struct Options {
    /// Check for this cluster, as `clusterctl generate cluster` prints it; - is standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    scheduler: scheduler_config::Options,
    #[command(flatten)]
    output: output::Options,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    checks: Vec<Check>,
}

pub async fn run(options: Options) -> Result<Exit> {
    let scheduler = options.scheduler.load()?;
    let (target, mut needs) = match options.file.as_deref().map(Manifest::read).transpose()? {
        Some(manifest) => (Target::from_manifest(&manifest)?, manifest.needs),
        None => (Target::from_environment()?, Needs::default()),
    };
    if options.file.is_none() {
        needs.bridge = Some(variable("PROXMOX_BRIDGE").unwrap_or("vmbr0".to_owned()));
    }

    let (mut checks, mut clients) = (Vec::new(), Vec::new());
    let endpoints = target.connections().map(|connection| connect::check(connection, &target));
    for (more, client) in try_join_all(endpoints).await? {
        let news: Vec<_> = more.into_iter().filter(|check| !checks.contains(check)).collect();
        checks.extend(news);
        clients.extend(client);
    }
    checks.extend(one_cluster(&clients).await);
    checks.extend(options.file.is_none().then(ca_reaches_the_template).flatten());
    if !clients.is_empty() {
        let (site, version) = connect::open(&target, scheduler).await?;
        let examination = examine(&site, &version, &needs, Depth::EveryNode).await;
        checks.extend(examination.map_err(NoAnswer::from)?.checks);
    }

    let ok = checks.iter().all(|check| check.status != Status::Failed);
    options.output.print(&Report { ok, checks })?;
    Ok(match (ok, clients.is_empty()) {
        (true, _) => Exit::Well,
        (false, false) => Exit::Found,
        (false, true) => Exit::NoAnswer,
    })
}

/// An endpoint that does not tell its cluster fails another check.
async fn one_cluster(clients: &[Client]) -> Option<Check> {
    let mut clusters = HashSet::<Fingerprint>::new();
    for client in clients.iter().filter(|_| clients.len() > 1) {
        let cluster = async { client.cluster_ca(&client.answering_node().await?.0).await };
        clusters.extend(cluster.await);
    }
    (clusters.len() > 1).then(|| {
        Check::failed(
            Topic::Endpoint,
            Reason::WrongSite,
            "the endpoints lead to different Proxmox clusters",
            "list only nodes of one cluster in serverRef.fallbackEndpoints",
        )
    })
}

/// clusterctl reads no files, so a CA that only this command has would fail later.
fn ca_reaches_the_template() -> Option<Check> {
    let is_set = |name| variable(name).is_some();
    (is_set("PROXMOX_CA_FILE") && !is_set("PROXMOX_CA_BASE64") && !is_set("PROXMOX_FINGERPRINT"))
        .then(|| {
            Check::warning(
                Topic::Tls,
                "the cluster template does not read PROXMOX_CA_FILE",
                r#"export PROXMOX_CA_BASE64=$(base64 <"$PROXMOX_CA_FILE" | tr -d '\n')"#,
            )
        })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.checks.iter().flat_map(|check| {
            let status = match check.status {
                Status::Ok => "ok",
                Status::Warning => "WARNING",
                Status::Failed => "FAILED",
            };
            let fix =
                check.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
            [[check.topic.to_string(), status.to_owned(), check.detail.clone()]]
                .into_iter()
                .chain(fix)
        });
        let verdict =
            if self.ok { "Proxmox is ready." } else { "Proxmox is not ready; see each fix." };
        writeln!(f, "{}\n{verdict}", output::table(["CHECK", "RESULT", "DETAIL"], rows))
    }
}
