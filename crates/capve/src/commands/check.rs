//! `capve check`.

use std::{collections::HashSet, fmt, path::PathBuf};

use anyhow::Result;
use capve_api::conditions::Reason;
use capve_preflight::{Check, Needs, Status, Topic};
use capve_proxmox::{Client, Fingerprint};
use clap::Args;
use futures::future::try_join_all;
use serde::Serialize;

use super::{
    Exit, connect,
    examination::{Examiner, choose_sites},
    manifest::Manifest,
    output,
    target::{Target, variable},
};
use crate::scheduler_config;

#[derive(Args)]
pub struct Options {
    /// Check for the cluster or the ProxmoxVMs in this file; - is standard input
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
    let mut examiner = Examiner::new(options.scheduler.load()?);
    let scheduler = options.scheduler.load()?;
    let parts = match options.file.as_deref().map(Manifest::read).transpose()? {
        Some(mut manifest) => {
            let targets = Target::of_manifest(&manifest)?;
            choose_sites(&mut manifest, &targets, scheduler).await;
            targets
                .into_iter()
                .zip(manifest.parts)
                .map(|(target, part)| (part.domain.name, target, part.needs))
                .collect()
        }
        None => {
            let bridge = Some(variable("PROXMOX_BRIDGE").unwrap_or("vmbr0".to_owned()));
            vec![(None, Target::from_environment()?, Needs { bridge, ..Needs::default() })]
        }
    };

    let mut domains = Vec::new();
    let mut all_answer = true;
    for (name, target, needs) in &parts {
        let mut checks = Vec::new();
        let mut clients = Vec::new();
        let endpoints = target.connections().map(|connection| connect::check(connection, target));
        for (more, client) in try_join_all(endpoints).await? {
            add_new_checks(&mut checks, more);
            clients.extend(client);
        }
        checks.extend(one_cluster(&clients).await);
        if options.file.is_none() {
            checks.extend(ca_reaches_the_template());
        }
        if !clients.is_empty() {
            add_new_checks(&mut checks, examiner.examine(target, needs).await?.1.checks);
        }
        all_answer &= !clients.is_empty();
        domains.push((name.as_deref(), checks));
    }

    let checks = Check::combine(domains.iter().map(|(name, checks)| (*name, &checks[..])));
    let ok = checks.iter().all(|check| check.status != Status::Failed);
    options.output.print(&Report { ok, checks })?;
    Ok(match (ok, all_answer) {
        (true, _) => Exit::Well,
        (false, true) => Exit::Found,
        (false, false) => Exit::NoAnswer,
    })
}

fn add_new_checks(checks: &mut Vec<Check>, mut more: Vec<Check>) {
    more.retain(|check| !checks.contains(check));
    checks.extend(more);
}

/// An endpoint that does not tell its cluster fails another check.
async fn one_cluster(clients: &[Client]) -> Option<Check> {
    let mut clusters = HashSet::<Fingerprint>::new();
    for client in clients.iter().filter(|_| clients.len() > 1) {
        let cluster = async { client.cluster_ca(&client.endpoint_node().await?.node).await };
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
