//! Keeps track of the images that have been used, and removes each once it has been unused for long.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::{ProxmoxMachine, ProxmoxMachineTemplate, ProxmoxVM, keys};
use capve_runtime::Object;
use capve_site::Site;
use capve_spec::{fields, prepared_source};
use capve_vm::{ImageId, ImageLedger, Source};
use futures::future::try_join_all;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::Instant;

use crate::Context;

const RETENTION: Duration = Duration::from_secs(24 * 3600);
/// A base that a clone still needs may be due for months.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// The most versions that one template is prepared for ahead of need.
const VERSION_LIMIT: usize = 16;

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
        let mut used = BTreeSet::from_iter(sources.iter().flat_map(Source::image_ids));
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

/// Whether any object names `image`.
pub fn is_in_use(context: &Context, image: &ImageId) -> bool {
    images_in_use(context).contains(image)
}

fn images_in_use(context: &Context) -> BTreeSet<ImageId> {
    let mut sources = sources_of_machines(context, &context.proxmox_machines.store.state());
    sources.extend(sources_of_vms(context, &context.vms.store.state()));
    for template in context.machine_templates.store.state() {
        let (image, now) = (&template.spec.template.spec.image, context.sites.now());
        for version in versions_ahead(context, &template).into_iter().flatten() {
            sources.extend(prepared_source(image, Some(&version), template.namespace_name(), now));
        }
    }
    sources.iter().flat_map(|source| source.image_ids().chain(source.borrowed_id())).collect()
}

pub fn sources_of_machines(context: &Context, machines: &[Arc<ProxmoxMachine>]) -> Vec<Source> {
    let mut distinct = Vec::new();
    for machine in machines {
        let image = &machine.spec.image;
        let has_versions = image.by_version.is_some() || image.preparation.is_some();
        let version = has_versions.then(|| context.kubernetes_version(machine)).flatten();
        let entry = (image.preparation.as_ref().map(|_| machine.namespace_name()), version, image);
        if !distinct.contains(&entry) {
            distinct.push(entry);
        }
    }
    let now = context.sites.now();
    let source = |(namespace, version, image): (Option<&str>, Option<String>, _)| {
        prepared_source(image, version.as_deref(), namespace.unwrap_or_default(), now)
    };
    distinct.into_iter().flat_map(source).collect()
}

pub fn sources_of_vms(context: &Context, vms: &[Arc<ProxmoxVM>]) -> Vec<Source> {
    let source = |vm: &Arc<ProxmoxVM>| {
        prepared_source(vm.spec.image.as_ref()?, None, vm.namespace_name(), context.sites.now())
            .ok()
    };
    vms.iter().filter_map(source).collect()
}

/// The Kubernetes versions that `template` asks to be prepared for, and each word that is not one.
pub fn versions_ahead(
    context: &Context,
    template: &ProxmoxMachineTemplate,
) -> Vec<Result<String, String>> {
    let listed =
        template.annotations().get(keys::PREPARE_AHEAD).filter(|_| !template.is_deleting());
    let mut versions = BTreeSet::new();
    for word in listed.into_iter().flat_map(|list| list.split([',', ';', ' ', '\n'])) {
        match word.to_lowercase().as_str() {
            "" | "false" => {}
            "true" => {
                let machines = context.proxmox_machines.store.state_filter(|machine| {
                    machine.namespace_name() == template.namespace_name()
                        && machine.annotations().get(keys::capi::CLONED_FROM_NAME)
                            == template.metadata.name.as_ref()
                });
                versions.extend(
                    machines.iter().filter_map(|it| context.kubernetes_version(it)).map(Ok),
                );
            }
            text => drop(versions.insert(fields::kubernetes_version(text).ok_or(word.to_owned()))),
        }
    }
    versions.into_iter().take(VERSION_LIMIT).collect()
}
