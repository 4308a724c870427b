//! Holds a cluster's credentials, and connects to each of its Proxmox clusters.

use std::{iter::once, sync::Arc};

use capve_api::{ProxmoxCluster, keys, site::SiteSpec};
use capve_controller::{Context, connection, credentials, secret_finalizer};
use capve_diagnosis::ConditionDetail;
use capve_preflight::{Check, Status, check_version};
use capve_proxmox::Version;
use capve_runtime::Object;
use capve_site::Site;
use capve_spec::ResolvedFailureDomain;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::{Resource, ResourceExt};

type Answer = Result<(Arc<Site>, Version), ConditionDetail>;

/// A failure domain, and what its Proxmox has answered.
pub struct DomainConnection {
    pub domain: ResolvedFailureDomain,
    pub answer: Answer,
}

/// The first is for the machines that are in no failure domain.
pub struct DomainConnections(Vec<DomainConnection>);

impl DomainConnections {
    /// The connections of a cluster that is not to reach Proxmox yet.
    pub fn held(cluster: &ProxmoxCluster, why: ConditionDetail) -> Self {
        Self(vec![DomainConnection {
            domain: ResolvedFailureDomain::outside(cluster),
            answer: Err(why),
        }])
    }

    /// Sets the finalizer, holds the credentials, and connects with them.
    pub async fn open(
        context: &Context,
        object: &mut ProxmoxCluster,
        cluster_name: &str,
    ) -> kube::Result<Self> {
        let domains = ResolvedFailureDomain::all(object);
        let mut secrets = Vec::new();
        for domain in &domains {
            let reference = &domain.site.server_ref.secret_ref;
            secrets.push(credentials::find(context, object.namespace_name(), reference).await);
        }
        let mut found = Vec::from_iter(secrets.iter().flatten());
        found.sort_by_key(|secret| &secret.metadata.uid);
        found.dedup_by_key(|secret| &secret.metadata.uid);
        if !found.is_empty() && !object.is_deleting() {
            *object = object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, true).await?;
        }
        for secret in found {
            // A Secret that is labelled as part of the cluster is deleted with it.
            let label = secret.labels().get(keys::capi::CLUSTER_NAME);
            let belongs = secret.namespace() == object.namespace()
                && label.is_some_and(|it| it == cluster_name);
            secret_finalizer::hold(context, secret, object.owner_ref(&()).filter(|_| belongs))
                .await?;
        }
        let connections = domains.into_iter().zip(secrets).map(async |(domain, secret)| {
            let answer = async { connect(context, &domain.site, &*secret?).await };
            DomainConnection { answer: answer.await, domain }
        });
        Ok(Self(join_all(connections).await))
    }

    pub fn iter(&self) -> impl Iterator<Item = &DomainConnection> {
        self.0.iter()
    }

    /// The version of the first Proxmox that answers; if none does, why the first does not.
    pub fn version(&self) -> Result<Version, ConditionDetail> {
        let best = self.iter().find(|connected| connected.answer.is_ok()).unwrap_or(&self.0[0]);
        best.answer.clone().map(|(_, version)| version)
    }

    /// Each site once, or why one of them does not answer.
    pub fn sites(&self) -> Result<Vec<&Arc<Site>>, ConditionDetail> {
        let mut sites: Vec<&Arc<Site>> = Vec::new();
        for connected in self.iter() {
            let (site, _) = connected.answer.as_ref().map_err(ConditionDetail::clone)?;
            if !sites.iter().any(|known| Arc::ptr_eq(known, site)) {
                sites.push(site);
            }
        }
        Ok(sites)
    }

    /// The link of the failure domain `name`, or the first if the spec lists no such domain.
    pub fn of(&self, name: &Option<String>) -> &DomainConnection {
        self.iter().find(|connected| connected.domain.name == *name).unwrap_or(&self.0[0])
    }
}

impl DomainConnection {
    pub fn site(&self) -> Option<&Arc<Site>> {
        self.answer.as_ref().ok().map(|(site, _)| site)
    }
}

/// Tries the endpoint that is the best bet, and then each in turn. If none answers, the error is
/// always the first one's, so that it does not change from one reconcile to the next.
async fn connect(context: &Context, spec: &SiteSpec, secret: &Secret) -> Answer {
    let (first, fallbacks) = connection::connect_each(context, spec, secret)?;
    let best = first.clone().or_fallback(fallbacks.clone());
    let mut result = ask_version(best.clone()).await;
    let others = once(first.clone()).chain(fallbacks);
    for site in others.filter(|site| !Arc::ptr_eq(site, &best)) {
        if result.is_ok() {
            break;
        }
        let is_first = Arc::ptr_eq(&site, &first);
        let next = ask_version(site).await;
        if next.is_ok() || is_first {
            result = next;
        }
    }
    result
}

async fn ask_version(site: Arc<Site>) -> Answer {
    let version = site.reader.version().await?;
    Check::condition_detail([&check_version(&version)], Status::Failed)
        .map_or(Ok((site, version)), Err)
}
