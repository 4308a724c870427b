//! What `drain` and `rebalance` share: they make an object, and show its status as it changes.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use capve_api::{
    conditions::Reason,
    keys,
    maintenance::{Guest, GuestState},
};
use capve_runtime::{Object, kubernetes};
use clap::Args;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use super::{NoAnswer, output};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a manager may take to look at an object, or the API server to answer again. A new
/// leader needs 15 s.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Args)]
#[group(id = "scope")]
pub struct Scope {
    /// The Proxmox cluster, by its name or its CA's fingerprint [default: the only one that fits]
    #[arg(long, value_name = "NAME")]
    pub site: Option<String>,
    /// Address the manager that has this --watch-filter
    #[arg(long, value_name = "VALUE")]
    pub watch_filter: Option<String>,
    /// Only print what would be done
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "server", value_parser = ["client", "server", "true"], hide_possible_values = true)]
    dry_run: Option<String>,
}

impl Scope {
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// Creates `object`, for the manager that is meant.
    pub async fn create<K: Object + serde::Serialize>(
        &self,
        api: &Api<K>,
        mut object: K,
    ) -> Result<K> {
        if let Some(value) = &self.watch_filter {
            object.labels_mut().insert(keys::capi::WATCH_FILTER.to_owned(), value.clone());
        }
        api.create(&Default::default(), &object).await.map_err(refusal)
    }
}

pub async fn connect() -> Result<Client> {
    let unreachable =
        |error| NoAnswer(format!("cannot find the management cluster ({error}); set KUBECONFIG"));
    Ok(kubernetes::default_client().await.map_err(unreachable)?)
}

/// An error of the API server, as this program reports it.
pub fn refusal(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 422 => anyhow::anyhow!("{}", status.message),
        kube::Error::Api(status) if status.code == 404 => {
            NoAnswer("this cluster has no CAPVE that can move VMs; point KUBECONFIG at the management cluster, or upgrade it".into()).into()
        }
        kube::Error::Api(status) => NoAnswer(status.message).into(),
        other => NoAnswer(format!("cannot reach the management cluster: {other}")).into(),
    }
}

/// A name that no other object has.
pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{}", &uuid::Uuid::new_v4().simple().to_string()[..8])
}

/// Fails if `condition` says that the node or the site was not understood.
pub fn check_names(condition: &Condition) -> Result<()> {
    match condition.reason.parse() {
        Ok(Reason::SiteUnknown) => bail!("{}", condition.message),
        Ok(Reason::SiteAmbiguous) => bail!("{}, with --site", condition.message),
        _ => Ok(()),
    }
}

/// Reads one object again and again.
pub struct Watcher<K> {
    api: Api<K>,
    name: String,
    deadline: Option<Instant>,
    has_read: bool,
}

impl<K: Object> Watcher<K> {
    pub fn new(api: &Api<K>, object: &K, timeout: Option<Duration>) -> Self {
        // As with kubectl, zero is for ever.
        let deadline = timeout.filter(|it| !it.is_zero()).map(|it| Instant::now() + it);
        Self { api: api.clone(), name: object.name_any(), deadline, has_read: false }
    }

    /// The object, once its status is for its spec. `None` if the time is up.
    pub async fn next(
        &mut self,
        observed_generation: impl Fn(&K) -> Option<i64>,
    ) -> Result<Option<K>> {
        let began = Instant::now();
        loop {
            if std::mem::replace(&mut self.has_read, true) {
                sleep(POLL_INTERVAL).await;
            }
            let is_overdue = began.elapsed() > ANSWER_TIMEOUT;
            match self.api.get_opt(&self.name).await {
                _ if self.deadline.is_some_and(|deadline| Instant::now() > deadline) => {
                    return Ok(None);
                }
                Ok(Some(object)) if observed_generation(&object) == object.meta().generation => {
                    return Ok(Some(object));
                }
                Ok(None) => {
                    bail!(NoAnswer(format!("someone has deleted {} {}", K::kind(&()), self.name)))
                }
                Ok(Some(_)) if is_overdue => {
                    bail!(NoAnswer("no manager has looked at the request; check its Pods, and whether it needs --watch-filter".into()))
                }
                Err(error) if is_overdue => return Err(refusal(error)),
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }
}

/// Prints a line for each guest when something changes about it.
#[derive(Default)]
pub struct Progress {
    shown: BTreeMap<u32, Guest>,
    last_note: String,
}

fn title(guest: &Guest) -> String {
    match guest.owner.as_ref().or(guest.name.as_ref()) {
        Some(name) => format!("VM {} ({name})", guest.vm_id),
        None => format!("VM {}", guest.vm_id),
    }
}

fn say(line: &str) -> Result<()> {
    output::print(
        line.replace(char::is_control, " ")
            + "
",
    )
}

impl Progress {
    pub fn show(&mut self, guests: &[Guest]) -> Result<()> {
        let now = BTreeMap::from_iter(guests.iter().map(|guest| (guest.vm_id, guest.clone())));
        for (vmid, earlier) in &self.shown {
            let was_going = matches!(earlier.state, GuestState::Migrating | GuestState::Replacing);
            if was_going && !now.contains_key(vmid) {
                say(&format!("{} has left {}", title(earlier), earlier.node))?;
            }
        }
        for guest in guests {
            let is_new = self
                .shown
                .get(&guest.vm_id)
                .is_none_or(|it| (it.state, &it.message) != (guest.state, &guest.message));
            let target = guest.target.as_deref().unwrap_or_default();
            let why = guest.message.as_deref().unwrap_or_default();
            match guest.state {
                _ if !is_new => {}
                GuestState::Migrating => {
                    say(&format!("migrating {} from {} to {target}", title(guest), guest.node))?
                }
                GuestState::Replacing => {
                    say(&format!("replacing the Machine of {}", title(guest)))?
                }
                GuestState::Waiting => say(&format!("{} waits: {why}", title(guest)))?,
                _ => {}
            }
        }
        self.shown = now;
        Ok(())
    }

    /// Prints what is being waited for, unless that was the last thing to be noted.
    pub fn note(&mut self, text: &str) -> Result<()> {
        if self.last_note != text {
            text.clone_into(&mut self.last_note);
            say(&format!("waiting: {text}"))?;
        }
        Ok(())
    }
}

/// Prints what becomes of each of `guests`, if there are any.
pub fn print_table(guests: &[Guest]) -> Result<()> {
    if guests.is_empty() {
        return Ok(());
    }
    let rows = guests.iter().map(|guest| {
        let why = guest.message.as_deref().unwrap_or_default();
        let outcome = match (guest.state, &guest.target) {
            (_, Some(target)) => format!("moves to {target}"),
            (GuestState::Replacing, _) => format!("is replaced: {why}"),
            (GuestState::Waiting, _) => format!("waits: {why}"),
            _ => format!("stays: {why}"),
        };
        let name = guest.owner.clone().or(guest.name.clone()).unwrap_or("-".to_owned());
        let running = if guest.running { "yes" } else { "no" };
        [guest.vm_id.to_string(), name, guest.node.clone(), running.to_owned(), outcome]
    });
    output::print(output::table(["VMID", "NAME", "NODE", "RUNNING", "OUTCOME"], rows))
}
