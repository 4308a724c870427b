//! Makes a cluster's snippet storage if there is none, and removes only what it has made.

use std::time::Duration;

use capve_api::{ProxmoxCluster, conditions::Reason, keys};
use capve_controller::{Context, connection, identity};
use capve_diagnosis::ConditionDetail;
use capve_preflight::{Check, Topic};
use capve_proxmox::{Error, Fingerprint, StorageId};
use capve_runtime::Object;
use capve_site::{
    Site,
    storages::{self, Removal},
};
use capve_spec::ResolvedFailureDomain;
use capve_vm::IN_FLIGHT;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use crate::connections::DomainConnections;

/// Each attempt writes to the cluster, and that would bring the next at once.
const PAUSE: Duration = Duration::from_secs(30);

/// How long a reason to leave a storage must last. Over NFS, a deleted file is listed for this long.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

/// A storage that Proxmox was asked to make. A list of these is stored as JSON in an annotation,
/// and every later release must be able to read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct CreatedStorage {
    site: Fingerprint,
    name: StorageId,
    path: String,
    /// When it was last asked for, in seconds since 1970.
    asked: u64,
}

impl CreatedStorage {
    fn is_same(&self, other: &Self) -> bool {
        *self == Self { asked: self.asked, ..other.clone() }
    }
}

/// A record that cannot be read proves nothing, and so removes nothing.
fn records(cluster: &ProxmoxCluster) -> Vec<CreatedStorage> {
    let stored = cluster.annotations().get(keys::MADE_STORAGES);
    stored.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

pub fn has_records(cluster: &ProxmoxCluster) -> bool {
    !records(cluster).is_empty()
}

async fn store(
    context: &Context,
    cluster: &mut ProxmoxCluster,
    records: &[CreatedStorage],
) -> kube::Result<()> {
    let value = (!records.is_empty()).then(|| json!(records).to_string());
    capve_controller::records::write(&context.client, cluster, &[(keys::MADE_STORAGES, value)])
        .await
}

/// Remembers one cluster's last failures to make its storages.
#[derive(Default)]
pub struct StorageCreator(Vec<(CreatedStorage, Instant, Check)>);

impl StorageCreator {
    /// Returns the failures, where Proxmox refuses. The checks report whatever keeps it from being asked.
    pub async fn ensure(
        &mut self,
        context: &Context,
        cluster: &mut ProxmoxCluster,
        connections: &DomainConnections,
    ) -> kube::Result<Vec<Check>> {
        self.0.retain(|(_, since, _)| since.elapsed() < PAUSE);
        for connected in connections.iter() {
            if let Some(site) = connected.site().filter(|_| !cluster.is_deleting())
                && let Some(wanted) = missing(context, &connected.domain, site).await
                && !self.0.iter().any(|(failed, ..)| failed.is_same(&wanted))
                && let Err(error) = make(context, cluster, site, &wanted).await?
            {
                let detail =
                    format!("cannot make storage {} at {}: {error}", wanted.name, wanted.path);
                let fix = "correct storage.path, or make the storage in Proxmox";
                let check = Check::failed(Topic::Storage, Reason::StorageUnavailable, detail, fix);
                self.0.push((wanted, Instant::now(), check));
            }
        }
        Ok(self.0.iter().map(|(.., check)| check.clone()).collect())
    }
}

/// The storage to make, if the domain needs one that is absent and that it may make.
async fn missing(
    context: &Context,
    domain: &ResolvedFailureDomain,
    site: &Site,
) -> Option<CreatedStorage> {
    let (name, path) = capve_spec::site::snippet_storage(&domain.site).ok()??;
    if let Some(bounds) = identity::bounds(context, &domain.site).ok()? {
        bounds.check_domain(domain).ok()?;
    }
    let is_due = site.reader.may_make_storages().await.ok()?
        && site.client.storage_config(&name).await.ok()?.is_none();
    let identity = if is_due { site.reader.identity().await.ok()? } else { return None };
    Some(CreatedStorage { site: identity, name, path, asked: context.sites.now() })
}

/// Records the storage first, so that it is known to be ours whatever happens next.
async fn make(
    context: &Context,
    cluster: &mut ProxmoxCluster,
    site: &Site,
    wanted: &CreatedStorage,
) -> kube::Result<Result<(), Error>> {
    let before = records(cluster);
    let is_other = |created: &&CreatedStorage| !created.is_same(wanted);
    let after = Vec::from_iter(before.iter().filter(is_other).chain([wanted]).cloned());
    store(context, cluster, &after).await?;
    let result = storages::make_snippet_storage(&site.reader, &wanted.name, &wanted.path).await;
    if result.as_ref().is_err_and(|error| !error.may_have_landed()) {
        // If there is such a storage later, it is someone else's.
        store(context, cluster, &before).await?;
    }
    Ok(result)
}

/// Removes, or knowingly leaves, each storage that the cluster has made. Returns why it cannot yet.
/// `blocked_since` is the caller's to keep between reconciles.
pub async fn remove_all(
    context: &Context,
    cluster: &mut ProxmoxCluster,
    connections: &DomainConnections,
    blocked_since: &mut Option<Instant>,
) -> kube::Result<Option<ConditionDetail>> {
    let mut left = records(cluster);
    while let Some(created) = left.pop() {
        match remove(context, cluster, connections, &created).await {
            Ok(Removal::Done) => {}
            Ok(Removal::Refused(why))
                if blocked_since.get_or_insert_with(Instant::now).elapsed() < REMOVAL_TIMEOUT =>
            {
                let text = format!("storage {} is about to be left, as {why}", created.name);
                return Ok(Some(ConditionDetail::new(Reason::Deleting, text)));
            }
            Ok(Removal::Refused(why)) => {
                let name = &created.name;
                let text =
                    format!("storage {name} stays, as {why}; `pvesm remove {name}` removes it");
                context.warn(cluster, &ConditionDetail::new(Reason::StorageLeftBehind, text)).await;
            }
            Err(ConditionDetail { reason, message }) => {
                let name = &created.name;
                let key = keys::MADE_STORAGES;
                let text = format!(
                    "cannot remove storage {name} yet: {message}. To leave it, remove the annotation {key}"
                );
                return Ok(Some(ConditionDetail::new(reason, text)));
            }
        }
        store(context, cluster, &left).await?;
    }
    Ok(None)
}

/// Removes a storage that the cluster has made, unless there is a reason to leave it.
async fn remove(
    context: &Context,
    cluster: &ProxmoxCluster,
    connections: &DomainConnections,
    created: &CreatedStorage,
) -> Result<Removal, ConditionDetail> {
    let judge = |error: Error| ConditionDetail::from(&error);
    let Some(site) = site_of(connections, created).await? else {
        return Ok(Removal::Refused(
            "the endpoint now leads to another Proxmox cluster".to_owned(),
        ));
    };
    let config = match site.client.storage_config(&created.name).await {
        // Removing a storage takes the rights on it along.
        Err(denied @ Error::Forbidden(_)) => return Ok(Removal::Refused(denied.to_string())),
        config => config.map_err(judge)?,
    };
    let Some(config) = config else {
        let may_still_land = context.sites.now().abs_diff(created.asked) < IN_FLIGHT.as_secs();
        let waiting = ConditionDetail::new(
            Reason::WaitingForProxmox,
            "the request for it could still arrive",
        );
        return if may_still_land { Err(waiting) } else { Ok(Removal::Done) };
    };
    if let Some(other) = other_user(context, cluster, created).await {
        return Ok(Removal::Refused(format!("ProxmoxCluster {other} names it too")));
    }
    if !config.is_only_for_snippets_at(&created.path) {
        return Ok(Removal::Refused("it has been changed".to_owned()));
    }
    match storages::remove_empty_storage(&site.reader, &created.name).await {
        Err(denied @ Error::Forbidden(_)) => Ok(Removal::Refused(denied.to_string())),
        removed => removed.map_err(judge),
    }
}

/// The site that has the storage, or `None` if every endpoint leads to another Proxmox cluster.
async fn site_of<'a>(
    connections: &'a DomainConnections,
    created: &CreatedStorage,
) -> Result<Option<&'a Site>, ConditionDetail> {
    let mut unreachable = None;
    for connected in connections.iter() {
        match &connected.answer {
            Ok((site, _)) => match site.reader.identity().await {
                Ok(identity) if identity == created.site => return Ok(Some(site)),
                Ok(_) => {}
                Err(error) => unreachable = Some(ConditionDetail::from(&error)),
            },
            Err(detail) => unreachable = Some(detail.clone()),
        }
    }
    unreachable.map_or(Ok(None), Err)
}

/// Another cluster that names the storage, and cannot be shown to be on another Proxmox.
async fn other_user(
    context: &Context,
    cluster: &ProxmoxCluster,
    created: &CreatedStorage,
) -> Option<String> {
    for other in context.proxmox_clusters.store.state_filter(|other| other.uid() != cluster.uid()) {
        for ResolvedFailureDomain { site: spec, .. } in ResolvedFailureDomain::all(&other) {
            let named = capve_spec::site::snippet_storage(&spec).ok().flatten();
            let identity = async {
                let site = connection::connect(context, other.namespace_name(), &spec).await;
                site.ok()?.reader.identity().await.ok()
            };
            if named.is_some_and(|(name, _)| name == created.name)
                && identity.await.is_none_or(|identity| identity == created.site)
            {
                return Some(other.name_any());
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users have stored this format. Never change it here: add the next one beside it.
    #[test]
    fn format_1_opens_whole() {
        let stored =
            json!([{"site": (["01"; 32].join(":")), "name": "a1", "path": "/a", "asked": 5}]);
        assert_eq!(
            json!(serde_json::from_value::<Vec<CreatedStorage>>(stored.clone()).unwrap()),
            stored
        );
    }
}
