//! Holds a cluster's credentials, and connects to each of its Proxmox clusters.

use std::{iter::once, sync::Arc};

use capve_api::{ProxmoxCluster, keys};
use capve_controller::{
    Context, connection,
    credentials::{self, Login},
    identity, secret_finalizer,
};
use capve_diagnosis::ConditionDetail;
use capve_preflight::{Check, Status, check_version};
use capve_proxmox::Version;
use capve_runtime::Object;
use capve_site::Site;
use capve_spec::ResolvedFailureDomain;
use futures::future::join_all;
use kube::{Resource, ResourceExt};

type Answer = Result<(Arc<Site>, Version), ConditionDetail>;

/// A failure domain, and what its Proxmox has answered.
pub struct DomainConnection {
    pub domain: ResolvedFailureDomain,
    pub answer: Answer,
    /// The site of an identity that the namespace may no longer use. Its abandoned VMs still go.
    denied_site: Option<Arc<Site>>,
}

/// The first is for the machines that are in no failure domain.
pub struct DomainConnections(Vec<DomainConnection>);

impl DomainConnections {
    /// The connections of a cluster that is not to reach Proxmox yet.
    pub fn held(cluster: &ProxmoxCluster, why: ConditionDetail) -> Self {
        Self(vec![DomainConnection {
            domain: ResolvedFailureDomain::outside(cluster),
            answer: Err(why),
            denied_site: None,
        }])
    }

    /// Sets the finalizer, holds the credentials, and connects with them.
    pub async fn open(
        context: &Context,
        object: &mut ProxmoxCluster,
        cluster_name: &str,
    ) -> kube::Result<Self> {
        let domains = ResolvedFailureDomain::all(object);
        let namespace = &object.namespace_name().to_owned();
        let mut logins = Vec::new();
        let mut own_secrets = Vec::new();
        let mut is_usable = false;
        for domain in &domains {
            let access = identity::check_access(context, namespace, &domain.site);
            let login = credentials::login_for(context, namespace, &domain.site).await;
            is_usable |= access.is_ok() && login.is_ok();
            if let (Ok(login), None) = (&login, &domain.site.identity_ref) {
                own_secrets.push(login.secret.clone());
            }
            logins.push((access, login));
        }
        own_secrets.sort_by_cached_key(|secret| secret.uid());
        own_secrets.dedup_by_key(|secret| secret.uid());
        if is_usable && !object.is_deleting() {
            *object = object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, true).await?;
        }
        for secret in &own_secrets {
            // A Secret that is labelled as part of the cluster is deleted with it.
            let label = secret.labels().get(keys::capi::CLUSTER_NAME);
            let belongs = secret.namespace() == object.namespace()
                && label.is_some_and(|it| it == cluster_name);
            secret_finalizer::hold(context, secret, object.owner_ref(&()).filter(|_| belongs))
                .await?;
        }
        let connections = domains.into_iter().zip(logins).map(async |(domain, (access, login))| {
            let mut denied_site = None;
            let answer = match (access, login) {
                (Ok(()), Ok(login)) => connect(context, &login).await,
                (Err(denial), Ok(login)) => {
                    denied_site = connection::connect_best(context, &login).ok();
                    Err(denial)
                }
                (Err(detail), Err(_)) | (Ok(()), Err(detail)) => Err(detail),
            };
            DomainConnection { domain, answer, denied_site }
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

    /// The site on which the cluster's abandoned VMs are destroyed.
    pub fn site_for_cleanup(&self) -> Option<&Arc<Site>> {
        self.site().or(self.denied_site.as_ref())
    }
}

/// Tries the endpoint that is the best bet, and then each in turn. If none answers, the error is
/// always the first one's, so that it does not change from one reconcile to the next.
pub async fn connect(context: &Context, login: &Login) -> Answer {
    let (first, fallbacks) = connection::connect_each(context, login)?;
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
