//! Keeps track of the images that a cluster has used, and removes each once it has been unused for long.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use capve_api::{ProxmoxCluster, ProxmoxMachine, keys};
use capve_controller::{Context, records};
use capve_site::Site;
use capve_spec::fields;
use capve_vm::{ImageId, Source};
use futures::future::try_join_all;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::Instant;

const RETENTION: Duration = Duration::from_secs(24 * 3600);
/// A base that a clone still needs may be due for months.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// For each image, since when no machine names it, in seconds since 1970. It is stored as JSON in an
/// annotation, and every later release must be able to read it.
type Ledger = BTreeMap<ImageId, Option<u64>>;

/// Remembers when one cluster's unused images were last looked for.
#[derive(Default)]
pub struct Collector(Option<Instant>);

impl Collector {
    /// `machines` are the cluster's. What cannot be done now is left for a later reconcile.
    pub async fn advance(
        &mut self,
        context: &Context,
        cluster: &mut ProxmoxCluster,
        machines: &[Arc<ProxmoxMachine>],
        sites: &[&Arc<Site>],
    ) -> kube::Result<()> {
        let (installation, now) = (context.installation(cluster).to_owned(), context.sites.now());
        let stored = cluster.annotations().get(keys::IMAGES);
        let before: Ledger =
            stored.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();

        // A base may be left by a cluster that has gone.
        let listings = sites.iter().map(|site| site.images_with_bases(&installation));
        let Ok(with_bases) = try_join_all(listings).await else { return Ok(()) };
        let mut used = BTreeSet::from_iter(
            sources(context, machines, now).iter().filter_map(Source::image_id),
        );
        // No cluster is a ProxmoxVM's, so each keeps track of the images of all.
        let mut of_vms = Vec::new();
        for vm in context.vms.store.state() {
            of_vms.extend(vm.spec.image.iter().flat_map(|it| capve_spec::source(it, None, now)));
        }
        used.extend(of_vms.iter().filter_map(Source::image_id));
        let known = BTreeSet::from_iter(
            before.keys().chain(&used).chain(with_bases.iter().flatten()).cloned(),
        );
        if known != used {
            let mut all = sources(context, &context.proxmox_machines.store.state(), now);
            all.extend(of_vms);
            used = all
                .iter()
                .flat_map(|source| [source.image_id(), source.borrowed_id()])
                .flatten()
                .collect();
        }
        let unused_since = |image: &ImageId| {
            (!used.contains(image)).then(|| before.get(image).copied().flatten().unwrap_or(now))
        };
        let mut ledger: Ledger =
            known.iter().map(|image| (image.clone(), unused_since(image))).collect();

        // Clusters share images, so the longest retention counts.
        let clusters = context.proxmox_clusters.store.state();
        let retentions = clusters
            .iter()
            .map(|other| fields::duration(&other.spec.image_retention).unwrap_or(RETENTION));
        let retention = retentions.max().unwrap_or(RETENTION).as_secs();
        let is_due =
            |since: &Option<u64>| since.is_some_and(|since| now.saturating_sub(since) >= retention);
        let due = BTreeSet::from_iter(
            ledger.iter().filter(|(_, since)| is_due(since)).map(|(image, _)| image.clone()),
        );
        if !due.is_empty() && self.0.is_none_or(|last| last.elapsed() >= SWEEP_INTERVAL) {
            self.0 = Some(Instant::now());
            let mut gone = due.clone();
            for site in sites {
                let there = site.collect(&installation, due.clone()).await;
                let there = there
                    .inspect_err(|error| tracing::warn!(%error, "cannot remove unused images"));
                gone = &gone & &there.unwrap_or_default();
            }
            ledger.retain(|image, _| !gone.contains(image));
        }
        if ledger != before {
            let changes = [
                (keys::IMAGES, Some(json!(ledger).to_string())),
                (keys::INSTALLATION, Some(installation)),
            ];
            records::write(&context.client, cluster, &changes).await?;
        }
        Ok(())
    }
}

fn sources(context: &Context, machines: &[Arc<ProxmoxMachine>], now: u64) -> Vec<Source> {
    let mut distinct = Vec::new();
    for machine in machines {
        let image = &machine.spec.image;
        let image_and_version =
            (image, image.by_version.as_ref().and_then(|_| context.kubernetes_version(machine)));
        if !distinct.contains(&image_and_version) {
            distinct.push(image_and_version);
        }
    }
    distinct
        .into_iter()
        .flat_map(|(image, version)| capve_spec::source(image, version.as_deref(), now))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users have stored this format. Never change it here: add the next one beside it.
    #[test]
    fn format_1_opens_whole() {
        let stored = json!({"ab".repeat(12): null, "cd".repeat(12): 5});
        assert_eq!(json!(serde_json::from_value::<Ledger>(stored.clone()).unwrap()), stored);
    }
}
