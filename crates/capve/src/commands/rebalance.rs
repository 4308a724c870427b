//! `capve rebalance`.

use anyhow::{Result, bail};
use capve_api::{
    ProxmoxRebalance,
    conditions::{ConditionType, Reason},
    maintenance::{GuestState, ProxmoxRebalanceSpec},
};
use capve_controller::Conditions;
use clap::Args;
use kube::{Api, ResourceExt};

use super::{
    Exit, NoAnswer,
    moves::{self, Progress, Scope, Watcher, refusal},
    output,
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    scope: Scope,
    /// Begin no more migrations after this long, such as 30m [default: never]
    #[arg(long, value_name = "DURATION", value_parser = crate::duration::parse)]
    timeout: Option<std::time::Duration>,
}

pub async fn run(options: Options) -> Result<Exit> {
    let api = Api::all(moves::connect().await?);
    let mut spec = ProxmoxRebalanceSpec::default();
    spec.site = options.scope.site.clone();
    spec.dry_run = options.scope.is_dry_run().then_some(true);
    let object = ProxmoxRebalance::new(&moves::unique_name("rebalance"), spec);
    let object = options.scope.create(&api, object).await?;
    let watcher = Watcher::new(&api, &object, options.timeout);
    let exit = tokio::select! {
        exit = wait_for(watcher, options.scope.is_dry_run()) => exit,
        _ = tokio::signal::ctrl_c() => Ok(Exit::Found),
    };
    // Nothing is to move once no one is asking.
    let deleted = api.delete(&object.name_any(), &Default::default()).await.map_err(refusal);
    exit.and_then(|exit| deleted.map(|_| exit))
}

async fn wait_for(mut watcher: Watcher<ProxmoxRebalance>, is_dry_run: bool) -> Result<Exit> {
    let mut progress = Progress::default();
    while let Some(object) = watcher.next(|it| it.status.as_ref()?.observed_generation).await? {
        let status = object.status.unwrap_or_default();
        let Some(balanced) = Conditions::find(&status.conditions, ConditionType::Balanced) else {
            continue;
        };
        moves::check_names(balanced)?;
        if balanced.status == "Unknown" {
            if status.site.is_none() {
                bail!(NoAnswer(balanced.message.clone()));
            }
            progress.note(&balanced.message)?;
            continue;
        }
        let guests = status.guests.as_deref().unwrap_or_default();
        if !is_dry_run {
            progress.show(guests)?;
        }
        if balanced.reason == Reason::Migrating.to_string() {
            continue;
        }
        moves::print_table(guests)?;
        let is_stuck = guests.iter().any(|guest| guest.state == GuestState::Staying);
        let verdict = if is_stuck { "cannot be balanced in full" } else { "balanced" };
        let mode = if is_dry_run { " (dry run)" } else { "" };
        output::print(format_args!(
            "site {} {verdict}{mode}\n",
            status.site.as_deref().unwrap_or_default()
        ))?;
        return Ok(if is_stuck { Exit::Found } else { Exit::Well });
    }
    output::print("the time is up; a migration that has begun goes on\n").map(|()| Exit::Found)
}
