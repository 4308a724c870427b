//! `capve cordon`, `drain` and `uncordon`.

use anyhow::{Result, bail};
use capve_api::{
    ProxmoxNodeMaintenance,
    conditions::{ConditionType, Reason},
    keys,
    maintenance::{Guest, GuestState, ProxmoxNodeMaintenanceSpec},
};
use capve_controller::Conditions;
use capve_proxmox::NodeName;
use clap::Args;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{Api, ResourceExt, api::Patch};
use serde_json::json;

use super::{
    Exit, NoAnswer,
    moves::{self, Progress, Scope, Watcher, refusal},
    output,
};

#[derive(Args)]
pub struct NodeOptions {
    /// The Proxmox node, such as pve1
    node: NodeName,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    target: NodeOptions,
    /// Have Cluster API replace each Machine that cannot migrate, where that loses no quorum or data disk
    #[arg(long)]
    replace_machines: bool,
    /// Succeed even if guests run there that are not this installation's
    #[arg(long)]
    ignore_other_guests: bool,
    /// How many migrations may run at once [default: 2]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=16))]
    parallel: Option<u8>,
    /// Stop waiting after this long, such as 30m; the drain goes on [default: never]
    #[arg(long, value_name = "DURATION", value_parser = crate::duration::parse)]
    timeout: Option<std::time::Duration>,
}

type Maintenances = Api<ProxmoxNodeMaintenance>;

impl NodeOptions {
    fn spec(&self) -> ProxmoxNodeMaintenanceSpec {
        let mut spec = ProxmoxNodeMaintenanceSpec::default();
        spec.node = self.node.to_string();
        spec.site = self.scope.site.clone();
        spec
    }

    /// The objects that cordon the node now.
    async fn existing(&self, api: &Maintenances) -> Result<Vec<ProxmoxNodeMaintenance>> {
        let mut objects = api.list(&Default::default()).await.map_err(refusal)?.items;
        objects.retain(|object| {
            let found = object.status.as_ref().and_then(|status| status.site.as_ref());
            let is_named = |site: &String| {
                object.spec.site.iter().chain(found).any(|it| it.eq_ignore_ascii_case(site))
            };
            object.spec.node.eq_ignore_ascii_case(self.node.as_str())
                && object.spec.dry_run != Some(true)
                && self.scope.site.as_ref().is_none_or(is_named)
                && object.labels().get(keys::capi::WATCH_FILTER) == self.scope.watch_filter.as_ref()
        });
        let site_of = |object: &ProxmoxNodeMaintenance| object.status.as_ref()?.site.clone();
        let mut sites = Vec::from_iter(objects.iter().filter_map(site_of));
        sites.sort();
        sites.dedup();
        if sites.len() > 1 {
            bail!(
                "a node {} is cordoned in {}; name one with --site",
                self.node,
                sites.join(" and ")
            );
        }
        Ok(objects)
    }

    /// Creates the object, and takes it away again if its node or site is not understood.
    async fn create(
        &self,
        api: &Maintenances,
        mut spec: ProxmoxNodeMaintenanceSpec,
    ) -> Result<ProxmoxNodeMaintenance> {
        let mut name = self.node.as_str().trim_end_matches('-').to_lowercase();
        if self.scope.is_dry_run() || api.get_opt(&name).await.map_err(refusal)?.is_some() {
            name = moves::unique_name(&name);
        }
        spec.dry_run = self.scope.is_dry_run().then_some(true);
        let object = self.scope.create(api, ProxmoxNodeMaintenance::new(&name, spec)).await?;
        let seen = Watcher::new(api, &object, None).next(observed_generation).await;
        let checked = seen.and_then(|seen| {
            let seen = seen.unwrap_or(object);
            condition(&seen, ConditionType::Cordoned).map_or(Ok(()), moves::check_names)?;
            Ok(seen)
        });
        if checked.is_err() || self.scope.is_dry_run() {
            api.delete(&name, &Default::default()).await.map_err(refusal)?;
        }
        checked
    }

    fn say(&self, what: &str) -> Result<()> {
        let mode = if self.scope.is_dry_run() { " (dry run)" } else { "" };
        output::print(format_args!("node {} {what}{mode}\n", self.node))
    }
}

fn observed_generation(object: &ProxmoxNodeMaintenance) -> Option<i64> {
    object.status.as_ref()?.observed_generation
}

fn condition(object: &ProxmoxNodeMaintenance, kind: ConditionType) -> Option<&Condition> {
    Conditions::find(&object.status.as_ref()?.conditions, kind)
}

fn guests(object: &ProxmoxNodeMaintenance) -> &[Guest] {
    object.status.as_ref().and_then(|status| status.guests.as_deref()).unwrap_or_default()
}

/// Fails if the manager could not look at the node.
fn check_seen(object: &ProxmoxNodeMaintenance) -> Result<()> {
    match condition(object, ConditionType::SafeToReboot) {
        Some(unknown) if unknown.status == "Unknown" => bail!(NoAnswer(unknown.message.clone())),
        _ => Ok(()),
    }
}

pub async fn cordon(options: NodeOptions) -> Result<Exit> {
    let api = Api::all(moves::connect().await?);
    if !options.existing(&api).await?.is_empty() {
        return options.say("already cordoned").map(|()| Exit::Well);
    }
    let object = options.create(&api, options.spec()).await?;
    options.say("cordoned")?;
    check_seen(&object).map(|()| Exit::Well)
}

pub async fn uncordon(options: NodeOptions) -> Result<Exit> {
    let api = Api::all(moves::connect().await?);
    let existing = options.existing(&api).await?;
    for object in existing.iter().filter(|_| !options.scope.is_dry_run()) {
        api.delete(&object.name_any(), &Default::default()).await.map_err(refusal)?;
    }
    options.say(if existing.is_empty() { "is not cordoned" } else { "uncordoned" })?;
    Ok(Exit::Well)
}

pub async fn drain(options: Options) -> Result<Exit> {
    let target = &options.target;
    let api = Api::all(moves::connect().await?);
    let mut spec = target.spec();
    spec.drain = Some(true);
    spec.replace_machines = Some(options.replace_machines);
    spec.parallel_migrations = options.parallel;
    if target.scope.is_dry_run() {
        let object = target.create(&api, spec).await?;
        check_seen(&object)?;
        moves::print_table(guests(&object))?;
        if options.has_blockers(&object) {
            return target.say("would not be drained").map(|()| Exit::Found);
        }
        return target.say("drained").map(|()| Exit::Well);
    }
    let object = match target.existing(&api).await?.into_iter().next() {
        Some(existing) => {
            // A new generation has what failed tried again, and tells a fresh status from an old one.
            spec.attempt = Some(existing.spec.attempt.unwrap_or(0).saturating_add(1));
            spec.site = existing.spec.site.clone();
            let patch = Patch::Merge(json!({"spec": spec}));
            let patched = api
                .patch(&existing.name_any(), &Default::default(), &patch)
                .await
                .map_err(refusal)?;
            target.say("already cordoned").map(|()| patched)?
        }
        None => {
            let created = target.create(&api, spec).await?;
            target.say("cordoned").map(|()| created)?
        }
    };
    options.wait_for(Watcher::new(&api, &object, options.timeout)).await
}

impl Options {
    /// Whether a guest that counts would be stopped by a reboot, whatever is still to happen.
    fn has_blockers(&self, object: &ProxmoxNodeMaintenance) -> bool {
        let counts = |guest: &Guest| guest.owner.is_some() || !self.ignore_other_guests;
        guests(object).iter().any(|it| it.running && it.state == GuestState::Staying && counts(it))
    }

    async fn wait_for(&self, mut watcher: Watcher<ProxmoxNodeMaintenance>) -> Result<Exit> {
        let mut progress = Progress::default();
        while let Some(object) = watcher.next(observed_generation).await? {
            let Some(safe) = condition(&object, ConditionType::SafeToReboot) else { continue };
            moves::check_names(safe)?;
            progress.show(guests(&object))?;
            let (verdict, exit) = match safe.reason.parse() {
                _ if safe.status == "True" => {
                    ("drained, and safe to reboot".to_owned(), Exit::Well)
                }
                Ok(Reason::Migrating) => continue,
                Ok(Reason::GuestsRunning) if self.has_blockers(&object) => {
                    ("is not safe to reboot, as guests still run there".to_owned(), Exit::Found)
                }
                Ok(Reason::GuestsRunning) => {
                    ("drained; other guests still run there".to_owned(), Exit::Well)
                }
                Ok(Reason::PermissionDenied) => {
                    (format!("is not known to be safe to reboot: {}", safe.message), Exit::Found)
                }
                _ => {
                    progress.note(if safe.message.is_empty() {
                        &safe.reason
                    } else {
                        &safe.message
                    })?;
                    continue;
                }
            };
            moves::print_table(guests(&object))?;
            return self.target.say(&verdict).map(|()| exit);
        }
        self.target
            .say("is not drained yet; the drain goes on until it is uncordoned")
            .map(|()| Exit::Found)
    }
}
