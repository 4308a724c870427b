//! Checks an identity's Proxmox, and writes the identity's status.

use std::collections::BTreeSet;

use capve_api::{
    ProxmoxClusterIdentity,
    conditions::{ConditionType, Reason},
    identity::NamespaceUsage,
};
use capve_controller::{Conditions, Context, credentials::Login};
use capve_diagnosis::ConditionDetail;
use capve_driver::namespace_usage;
use capve_preflight::{Check, Depth, Needs, examine};
use capve_proxmox::Version;
use capve_site::Site;
use capve_spec::Bounds;
use kube::core::Selector;

use crate::{connections::connect, status::judge};

/// The conditions of a cluster's checks that need no machine.
const CHECKED: [ConditionType; 2] = [ConditionType::Authorized, ConditionType::Schedulable];

pub struct Health {
    /// What Proxmox answered, or why the identity cannot be used.
    pub version: Result<Version, ConditionDetail>,
    checks: Result<Vec<Check>, ConditionDetail>,
    /// What each namespace has, or `None` if that could not be counted.
    usage: Option<Vec<NamespaceUsage>>,
}

pub async fn examine_site(
    context: &Context,
    object: &ProxmoxClusterIdentity,
    login: Result<Login, ConditionDetail>,
    namespaces: &BTreeSet<&str>,
) -> Health {
    let bounds = Bounds::of(object);
    let answer = async {
        let selector = object.spec.allowed_namespaces.as_ref().and_then(|it| it.selector.clone());
        if let Some(Err(problem)) = selector.map(Selector::try_from) {
            return Err(ConditionDetail::invalid("allowedNamespaces.selector", problem));
        }
        bounds.quota()?;
        connect(context, &login?).await
    };
    let (site, version) = match answer.await {
        Ok(answer) => answer,
        Err(detail) => {
            return Health { version: Err(detail.clone()), checks: Err(detail), usage: None };
        }
    };
    let examination =
        examine(&site, &version, &Needs::default().within(&bounds), Depth::Quick).await;
    Health {
        version: Ok(version),
        checks: examination.map(|found| found.checks).map_err(ConditionDetail::from),
        usage: match object.spec.quota {
            Some(_) => count(&site, namespaces).await,
            None => Some(Vec::new()),
        },
    }
}

async fn count(site: &Site, namespaces: &BTreeSet<&str>) -> Option<Vec<NamespaceUsage>> {
    let mut all = Vec::new();
    for namespace in namespaces {
        let usage = namespace_usage(site, namespace).await.ok()?;
        let mut entry = NamespaceUsage::default();
        entry.namespace = namespace.to_string();
        entry.vms = usage.vms.try_into().unwrap_or(u32::MAX);
        entry.cpus = usage.cpus.try_into().unwrap_or(u32::MAX);
        entry.memory = usage.memory.to_string();
        entry.disk = usage.disk.to_string();
        all.push(entry);
    }
    Some(all)
}

/// Writes the status if it has changed; with no `health`, the object is paused. Returns whether
/// nothing is wrong.
pub async fn report(
    context: &Context,
    object: &ProxmoxClusterIdentity,
    health: Option<Health>,
) -> kube::Result<bool> {
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(health.is_none());
    let mut details = Vec::new();
    if let Some(Health { version, checks, usage }) = health {
        match version {
            Ok(version) => {
                status.proxmox_version = Some(version.to_string());
                conditions.set_true(ConditionType::Ready, Reason::Connected);
                details = judge(&mut conditions, checks, &CHECKED);
            }
            Err(detail) => details.push((ConditionType::Ready, Some(detail))),
        }
        if let Some(mut usage) = usage {
            // The other namespaces have managers of their own.
            if let Some(watched) = &context.scope.namespace {
                usage.extend(
                    status.usage.into_iter().flatten().filter(|it| it.namespace != *watched),
                );
                usage.sort_by(|one, other| one.namespace.cmp(&other.namespace));
            }
            status.usage = Some(usage).filter(|usage| !usage.is_empty());
        }
    }
    let is_healthy = details.iter().all(|(_, detail)| detail.is_none());
    details.retain(|(kind, detail)| conditions.set_unless(*kind, detail.as_ref()));
    status.conditions = conditions.into_list();
    let changed = details.into_iter().filter_map(|(_, detail)| detail);
    context.report(object, &object.status, &status, changed.collect()).await?;
    Ok(is_healthy)
}
