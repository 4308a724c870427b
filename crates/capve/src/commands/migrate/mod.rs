//! `capve migrate`.
//!
//! It reads everything, works out every step and the way back from each, and saves that before its
//! first write. A later run only carries on with the saved steps.

mod api;
mod cappx;
mod components;
mod definitions;
mod examination;
mod journal;
mod machines;
mod plan;
mod snapshot;
mod step;
mod survey;

use std::{io::stdin, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::Args;
use kube::Client;

use self::{
    examination::Certificate,
    journal::{Journal, Plan, Progress},
    plan::{IN_PROGRESS, Planner},
    snapshot::Snapshot,
    step::{Failure, Step},
    survey::Survey,
};
use super::{Exit, NoAnswer, findings::Finding, moves::connect, output, trust};
use crate::duration;

const REFRESH: &str =
    "Run `kubectl api-resources` once, as kubectl may remember the other version of the kinds.";

#[derive(Args)]
pub struct Options {
    /// Migrate, or go on with a migration that was interrupted
    #[arg(long)]
    apply: bool,
    /// Go back to the old provider, which is possible until the unpausing begins
    #[arg(long, conflicts_with = "apply")]
    back: bool,
    /// The folder for the saved objects and the plan. It holds credentials
    #[arg(long, default_value = "capve-migration")]
    folder: PathBuf,
    /// The configuration with which clusterctl finds CAPVE, such as dist/clusterctl.yaml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long to wait for CAPVE's manager before unpausing; 0s does not wait
    #[arg(long, default_value = "5m", value_parser = duration::parse)]
    wait: Duration,
    /// Stop just before unpausing, so that you can look around and still go back
    #[arg(long, requires = "apply")]
    stay_paused: bool,
    #[command(flatten)]
    trust: trust::Options,
    #[command(flatten)]
    output: output::Options,
}

fn unread(error: kube::Error) -> NoAnswer {
    let error = api::message(&error);
    NoAnswer(format!(
        "cannot read the management cluster: {error}; point KUBECONFIG at it, as its administrator"
    ))
}

pub async fn run(options: Options) -> Result<Exit> {
    let (client, journal) = (connect().await?, Journal::at(&options.folder)?);
    let Some((plan, progress)) = journal.load()? else {
        ensure!(
            !options.back,
            "{} has no migration to take back; name the --folder that has",
            journal.folder()
        );
        return begin(&client, &journal, &options).await;
    };
    ensure!(
        plan.cluster_id == snapshot::cluster_id(&client).await.map_err(unread)?,
        "{} has the migration of another management cluster; name another --folder, or change KUBECONFIG",
        journal.folder()
    );
    let migration =
        Migration { client: &client, journal: &journal, plan: &plan, options: &options };
    if options.back {
        return migration.go_back(progress).await;
    }
    ensure!(
        progress.undoing.is_none(),
        "the way back to {} was interrupted; finish it with --back",
        plan.source
    );
    if options.apply || progress.entry == plan.entries.len() {
        return migration.go_on(progress).await;
    }
    eprintln!(
        "A migration from {} has come to step {} of {}. {}",
        plan.source,
        progress.entry + 1,
        plan.entries.len(),
        migration.choices(progress)
    );
    Ok(Exit::Found)
}

/// Reports on the management cluster, and migrates it if that is asked for and nothing is in the way.
async fn begin(client: &Client, journal: &Journal, options: &Options) -> Result<Exit> {
    let mut trust = options.trust.load()?;
    let snapshot = Snapshot::read(client).await.map_err(unread)?;
    if let Some(folder) =
        snapshot.clusters().find_map(|it| it["metadata"]["annotations"][IN_PROGRESS].as_str())
    {
        bail!(
            "a migration has been begun with its plan in {folder}; run this there, or name that --folder"
        );
    }
    let Some(source) = snapshot.source else {
        eprintln!(
            "This management cluster has neither CAPMOX nor CAPPX, so there is nothing to migrate."
        );
        return Ok(Exit::Well);
    };
    let mut survey = Survey::make(&snapshot, source, &trust).await;
    while let Some(certificate) = survey.untrusted.first()
        && options.apply
        && !trust.fingerprints.contains(&certificate.fingerprint)
        && is_trusted_by_user(certificate)
    {
        trust.fingerprints.push(certificate.fingerprint);
        survey = Survey::make(&snapshot, source, &trust).await;
    }
    let components = components::render(options.config.as_deref()).unwrap_or_else(|error| {
        survey.report.management.findings.push(Finding::obstacle(format_args!("{error:#}")));
        Vec::new()
    });
    options.output.print(&survey.report)?;
    if survey.report.has_obstacle() {
        eprintln!("Nothing was changed. Put each obstacle right, and run this again.");
        return Ok(Exit::Found);
    }
    if !options.apply {
        eprintln!("Nothing stands in the way, and nothing was changed. Add --apply to migrate.");
        return Ok(Exit::Well);
    }
    let folder = journal.folder().to_string();
    let planner = Planner {
        client,
        snapshot: &snapshot,
        source,
        results: &survey.results,
        components: &components,
        folder,
    };
    let plan = planner.plan().await.map_err(unread)?;
    journal.begin(&plan, &snapshot.everything())?;
    Migration { client, journal, plan: &plan, options }.go_on(Progress::default()).await
}

fn is_trusted_by_user(Certificate { endpoint, fingerprint }: &Certificate) -> bool {
    eprint!(
        "{endpoint} shows a certificate that nothing vouches for. Its fingerprint is\n\n  {fingerprint}\n\n\
         Proxmox lists the true one under System > Certificates. Trust it until it is renewed? [y/N] "
    );
    let mut answer = String::new();
    stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

struct Migration<'a> {
    client: &'a Client,
    journal: &'a Journal,
    plan: &'a Plan,
    options: &'a Options,
}

impl Migration<'_> {
    fn choices(&self, progress: Progress) -> String {
        match progress.entry < self.plan.point_of_no_return {
            true => format!("Go on with --apply, or return to {} with --back.", self.plan.source),
            false => "Finish it with --apply.".to_owned(),
        }
    }

    async fn go_on(&self, mut progress: Progress) -> Result<Exit> {
        let count = self.plan.entries.len();
        for (index, entry) in self.plan.entries.iter().enumerate().skip(progress.entry) {
            if index == self.plan.point_of_no_return
                && progress.entry < index
                && self.options.stay_paused
            {
                eprintln!(
                    "CAPVE is installed, and the Clusters are still paused. {}",
                    self.choices(progress)
                );
                return Ok(Exit::Well);
            }
            progress.entry = index;
            self.journal.record(progress)?;
            let what = entry.step.describe();
            eprintln!("[{}/{count}] {what}", index + 1);
            match entry.step.run(self.client, self.options.wait).await {
                Ok(()) => {}
                Err(failure @ Failure::Changed(_)) => {
                    eprintln!(
                        "error: {failure}. Stop whatever changes it, return with --back, and begin again."
                    );
                    return Ok(Exit::Found);
                }
                Err(failure) if matches!(entry.step, Step::AwaitAvailable(_)) => {
                    eprintln!(
                        "error: CAPVE's manager has not come up: {failure}. {}",
                        self.choices(progress)
                    );
                    return Ok(Exit::Found);
                }
                Err(failure) => {
                    bail!(NoAnswer(format!("cannot {what}: {failure}. {}", self.choices(progress))))
                }
            }
        }
        self.journal.record(Progress { entry: count, undoing: None })?;
        eprintln!(
            "CAPVE has taken over from {}. {} has the old objects and their credentials; delete it once you are content.\n{REFRESH}",
            self.plan.source,
            self.journal.folder()
        );
        Ok(Exit::Well)
    }

    async fn go_back(&self, mut progress: Progress) -> Result<Exit> {
        ensure!(
            progress.entry < self.plan.point_of_no_return,
            "the Clusters have been handed to CAPVE, which may have changed their machines, so there is no way back; finish with --apply"
        );
        let begun = self.plan.entries.iter().take(progress.entry + 1);
        let steps = Vec::from_iter(begun.rev().flat_map(|entry| &entry.undo));
        for (index, step) in steps.iter().enumerate().skip(progress.undoing.unwrap_or(0)) {
            progress.undoing = Some(index);
            self.journal.record(progress)?;
            let what = step.describe();
            eprintln!("[{}/{}] {what}", index + 1, steps.len());
            if let Err(failure) = step.run(self.client, self.options.wait).await {
                bail!(NoAnswer(format!("cannot {what}: {failure}. Go on with --back.")));
            }
        }
        self.journal.discard()?;
        eprintln!("{} is back, and every object is as it was.\n{REFRESH}", self.plan.source);
        Ok(Exit::Well)
    }
}
