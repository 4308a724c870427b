//! Finds the Proxmox cluster that an object means, among those that clusters and VMs name.

use std::sync::Arc;

use capve_api::{conditions::Reason, site::SiteSpec};
use capve_controller::{Context, connection};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{Fingerprint, NodeName};
use capve_runtime::{Object, is_paused};
use capve_site::{
    Cordon, Site,
    intervals::{RESYNC, SETTINGS_TTL},
    with_site_timeout,
};
use capve_spec::ResolvedFailureDomain;
use futures::future::join_all;

/// One Proxmox cluster, through every set of credentials that leads to it.
#[derive(Clone)]
pub struct FoundSite {
    pub identity: Fingerprint,
    pub name: String,
    /// The connection that sees the most.
    pub site: Arc<Site>,
    pub others: Vec<Arc<Site>>,
    /// Whether that connection sees every guest.
    pub sees_all_guests: bool,
    nodes: Vec<NodeName>,
}

impl FoundSite {
    /// The node that `cordon` is for, by the name that Proxmox has for it.
    pub fn node_of(&self, cordon: &Cordon) -> Option<&NodeName> {
        self.nodes.iter().find(|node| cordon.is_for_node(node))
    }
}

/// The one site that `wanted` fits. If that names no node, any will do. `earlier` is the name of
/// the one that was found last time.
pub async fn find(
    context: &Context,
    wanted: &Cordon,
    earlier: Option<&str>,
) -> Result<FoundSite, ConditionDetail> {
    let (all, failure) = look_at_all(context).await;
    let is_meant = |site: &&FoundSite| {
        wanted.is_for_site(site.identity, &site.name)
            && (wanted.node.is_empty() || site.node_of(wanted).is_some())
    };
    match (&Vec::from_iter(all.iter().filter(is_meant))[..], failure) {
        // A site that does not answer may have a node of the same name.
        ([only], Some(failure)) if wanted.site.is_none() && earlier != Some(&only.name) => {
            let message = format!(
                "another Proxmox cluster than {} could be meant, and does not answer ({}); name the site",
                only.name, failure.message
            );
            Err(ConditionDetail::new(Reason::SiteAmbiguous, message))
        }
        ([only], _) => Ok((*only).clone()),
        ([], Some(failure)) => Err(failure),
        ([], None) if all.is_empty() => Err(ConditionDetail::new(
            Reason::SiteUnknown,
            "no ProxmoxCluster or ProxmoxVM leads to any Proxmox, so there is nothing to move",
        )),
        ([], None) => {
            let describe = |site: &FoundSite| {
                format!(
                    "{} with {}",
                    site.name,
                    Vec::from_iter(site.nodes.iter().map(NodeName::as_str)).join(", ")
                )
            };
            let known = Vec::from_iter(all.iter().map(describe)).join("; ");
            Err(ConditionDetail::new(
                Reason::SiteUnknown,
                format_args!("there is no such node or site; these are known: {known}"),
            ))
        }
        (several, _) => {
            let names =
                Vec::from_iter(several.iter().map(|it| format!("{} ({})", it.name, it.identity)));
            let message = format!(
                "{} could be meant; name the site, or give its fingerprint",
                names.join(" and ")
            );
            Err(ConditionDetail::new(Reason::SiteAmbiguous, message))
        }
    }
}

/// Every site that answers, and why one does not.
pub async fn look_at_all(context: &Context) -> (Vec<FoundSite>, Option<ConditionDetail>) {
    let looks = named_sites(context).into_iter().map(async |(namespace, spec)| {
        let site = connection::connect(context, &namespace, &spec).await?;
        Ok::<_, ConditionDetail>(with_site_timeout(look_at(site)).await?)
    });
    let mut sites = Vec::<FoundSite>::new();
    let mut failure = None;
    for look in join_all(looks).await {
        match look {
            Ok(mut found) => {
                match sites.iter_mut().find(|known| known.identity == found.identity) {
                    Some(known) => {
                        if found.sees_all_guests && !known.sees_all_guests {
                            std::mem::swap(&mut known.site, &mut found.site);
                            known.sees_all_guests = true;
                        }
                        known.others.push(found.site);
                    }
                    None => sites.push(found),
                }
            }
            Err(detail) => failure = failure.or(Some(detail)),
        }
    }
    (sites, failure)
}

async fn look_at(site: Arc<Site>) -> Result<FoundSite, capve_site::Error> {
    let inventory = site.reader.inventory(SETTINGS_TTL).await?;
    Ok(FoundSite {
        identity: site.reader.status(RESYNC).await?.site,
        name: site.reader.name().unwrap_or_default(),
        sees_all_guests: site.reader.permissions().await?.sees_all_vms(),
        nodes: inventory.nodes.iter().map(|entry| entry.node.clone()).collect(),
        others: Vec::new(),
        site,
    })
}

/// Each `serverRef` or `identityRef` of an object that is not paused, once for each namespace.
fn named_sites(context: &Context) -> Vec<(String, SiteSpec)> {
    let mut sites = Vec::<(String, SiteSpec)>::new();
    let mut add = |namespace: &str, spec: &SiteSpec| {
        let is_same = |it: &SiteSpec| {
            it.server_ref == spec.server_ref && it.identity_ref == spec.identity_ref
        };
        if !sites.iter().any(|(known, it)| known == namespace && is_same(it)) {
            sites.push((namespace.to_owned(), spec.clone()));
        }
    };
    for cluster in context.proxmox_clusters.store.state_filter(|it| !is_paused(it, None)) {
        for domain in ResolvedFailureDomain::all(&cluster) {
            add(cluster.namespace_name(), &domain.site);
        }
    }
    for vm in context.vms.store.state_filter(|it| !is_paused(it, None)) {
        for entry in &vm.spec.sites {
            add(vm.namespace_name(), &entry.site);
        }
    }
    sites.sort_by_cached_key(|(namespace, it)| (namespace.clone(), it.server_ref.endpoint.clone()));
    sites
}
