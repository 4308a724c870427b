//! Keeps track of the images that have been used, and removes each once it has been unused for long.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::{ProxmoxMachine, ProxmoxVM};
use capve_site::Site;
use capve_spec::fields;
use capve_vm::{ImageId, ImageLedger, Source};
use futures::future::try_join_all;
use serde_json::json;
use tokio::time::Instant;

use crate::Context;

const RETENTION: Duration = Duration::from_secs(24 * 3600);
/// A base that a clone still needs may be due for months.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// Looks after the images of one ledger.
#[derive(Default)]
pub struct ImageCollector {
    last_sweep: Option<Instant>,
}

impl ImageCollector {
    /// Notes the images of `sources` in the `stored` ledger, and removes from `sites` what is due.
    /// Returns the ledger to store, if that has changed. What cannot be done now is left for later.
    pub async fn advance(
        &mut self,
        context: &Context,
        installation: &str,
        stored: Option<&String>,
        sources: &[Source],
        sites: &[&Arc<Site>],
    ) -> Option<String> {
        let now = context.sites.now();
        let before: ImageLedger =
            stored.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();

        // A base may be left by an owner that has gone.
        let listings = sites.iter().map(|site| site.images.images_with_bases(installation));
        let mut found =
            BTreeSet::from_iter(try_join_all(listings).await.ok()?.into_iter().flatten());
        let mut used = BTreeSet::from_iter(sources.iter().filter_map(Source::image_id));
        found.extend(used.iter().cloned());
        // Only an image that these sources do not name is worth a look at every object.
        if before.images().chain(&found).any(|image| !used.contains(image)) {
            used = images_in_use(context);
        }
        let mut ledger = before.updated(&found, &used, now);

        let due = ledger.due(retention(context), now);
        if !due.is_empty() && self.last_sweep.is_none_or(|last| last.elapsed() >= SWEEP_INTERVAL) {
            self.last_sweep = Some(Instant::now());
            ledger.remove(&sweep(installation, due, sites).await);
        }
        (ledger != before).then(|| json!(ledger).to_string())
    }
}

/// Starts to remove the `due` images. Returns those of which no site has anything left.
async fn sweep(
    installation: &str,
    due: BTreeSet<ImageId>,
    sites: &[&Arc<Site>],
) -> BTreeSet<ImageId> {
    let mut gone = due.clone();
    for site in sites {
        match site.images.collect(installation, due.clone()).await {
            Ok(gone_there) => gone = &gone & &gone_there,
            Err(error) => {
                tracing::warn!(%error, "cannot remove unused images");
                gone.clear();
            }
        }
    }
    gone
}

/// The longest retention of any cluster, since they share images.
fn retention(context: &Context) -> Duration {
    let clusters = context.proxmox_clusters.store.state();
    let retentions = clusters.iter().map(|cluster| fields::duration(&cluster.spec.image_retention));
    retentions.map(|stated| stated.unwrap_or(RETENTION)).max().unwrap_or(RETENTION)
}

fn images_in_use(context: &Context) -> BTreeSet<ImageId> {
    let mut sources = sources_of_machines(context, &context.proxmox_machines.store.state());
    sources.extend(sources_of_vms(context, &context.vms.store.state()));
    sources.iter().flat_map(|source| [source.image_id(), source.borrowed_id()]).flatten().collect()
}

pub fn sources_of_machines(context: &Context, machines: &[Arc<ProxmoxMachine>]) -> Vec<Source> {
    let mut distinct = Vec::new();
    for machine in machines {
        let image = &machine.spec.image;
        let version = image.by_version.as_ref().and_then(|_| context.kubernetes_version(machine));
        let image_and_version = (image, version);
        if !distinct.contains(&image_and_version) {
            distinct.push(image_and_version);
        }
    }
    let now = context.sites.now();
    distinct
        .into_iter()
        .flat_map(|(image, version)| capve_spec::source(image, version.as_deref(), now))
        .collect()
}

pub fn sources_of_vms(context: &Context, vms: &[Arc<ProxmoxVM>]) -> Vec<Source> {
    let images = vms.iter().filter_map(|vm| vm.spec.image.as_ref());
    images.flat_map(|image| capve_spec::source(image, None, context.sites.now())).collect()
}
