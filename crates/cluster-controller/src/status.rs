//! The one writer of a ProxmoxCluster's status.

use capve_api::{
    ProxmoxCluster,
    capi::Initialization,
    conditions::{ConditionType, Reason},
};
use capve_controller::{Conditions, Context, Finding};
use capve_preflight::Check;
use capve_proxmox::Version;

use crate::{checks::CONDITIONS, domains::Published, endpoint::Endpoint, nodes};

pub struct Findings {
    /// What Proxmox answered, or why it was not reached.
    pub version: Result<Version, Finding>,
    pub checks: Result<Vec<Check>, Finding>,
    pub abandoned: Option<Finding>,
    /// `None` until its sites have been swept.
    pub orphans: Option<Result<(), Finding>>,
    pub endpoint: Endpoint,
    pub domains: Option<Published>,
    /// `None` while the Nodes have not been looked at.
    pub nodes: Option<Result<(), Finding>>,
}

/// Writes the status if it has changed; with no findings, the object is paused. Returns whether nothing is wrong.
pub async fn report(
    context: &Context,
    object: &ProxmoxCluster,
    findings: Option<Findings>,
) -> kube::Result<bool> {
    let mut status = object.status.clone().unwrap_or_default();
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(findings.is_none());
    let mut others = Vec::new();
    if let Some(Findings { mut version, checks, abandoned, orphans, endpoint, domains, nodes }) =
        findings
    {
        match &domains {
            Some(Published { list, finding }) => {
                // Cluster API makes the first machine as soon as the cluster is provisioned.
                if let (true, Some(finding)) = (list.is_empty(), finding) {
                    version = version.and(Err(finding.clone()));
                }
                others.push((ConditionType::FailureDomainsAvailable, finding.clone()));
            }
            None => conditions.remove(ConditionType::FailureDomainsAvailable),
        }
        status.failure_domains =
            domains.map(|domains| domains.list).filter(|list| !list.is_empty());
        match nodes {
            Some(outcome) => others.push((ConditionType::NodesLabeled, outcome.err())),
            None if !nodes::is_wanted(object) => conditions.remove(ConditionType::NodesLabeled),
            None => {}
        }
        others.push((ConditionType::CleanedUp, abandoned));
        // A cluster that has never had orphans is spared the write.
        let earlier = object.status.as_ref().map(|status| &status.conditions);
        let has_had_orphans =
            earlier.is_some_and(|all| Conditions::find(all, ConditionType::NoOrphans).is_some());
        if let Some(outcome) = orphans.filter(|outcome| outcome.is_err() || has_had_orphans) {
            others.push((ConditionType::NoOrphans, outcome.err()));
        }
        match endpoint {
            Endpoint::NotFromPool => conditions.remove(ConditionType::EndpointHeld),
            // Cluster API makes no machine before there is an endpoint, so there is nothing to remediate.
            Endpoint::Awaited(finding) => version = version.and(Err(finding)),
            Endpoint::InUse(finding) => others.push((ConditionType::EndpointHeld, finding)),
        }
        match version {
            // A false `Ready` suspends remediation, so a site that answers is ready whatever else is wrong.
            Ok(version) => {
                (status.initialization, status.ready) =
                    (Some(Initialization::PROVISIONED), Some(true));
                status.proxmox_version = Some(version.to_string());
                conditions.set_true(ConditionType::Ready, Reason::Connected);
                others.extend(judge(&mut conditions, checks));
            }
            Err(finding) => others.push((ConditionType::Ready, Some(finding))),
        }
    }
    // A cluster may be full or have orphans for months, and the Nodes' labeller wakes us itself.
    let calm =
        [ConditionType::CapacityAvailable, ConditionType::NodesLabeled, ConditionType::NoOrphans];
    let healthy = others.iter().all(|(kind, finding)| finding.is_none() || calm.contains(kind));
    others.retain(|(kind, finding)| conditions.set_unless(*kind, finding.as_ref()));
    status.conditions = conditions.into_list();

    let news = others.into_iter().filter_map(|(_, finding)| finding);
    context.report(object, &object.status, &status, news.collect()).await?;
    Ok(healthy)
}

/// The finding for each condition that was checked. The others become unknown.
fn judge(
    conditions: &mut Conditions,
    checks: Result<Vec<Check>, Finding>,
) -> Vec<(ConditionType, Option<Finding>)> {
    let mut findings = Vec::new();
    for (kind, topics, status) in CONDITIONS {
        let own: Vec<_> =
            checks.iter().flatten().filter(|check| topics.contains(&check.topic)).collect();
        match (&checks, own.is_empty()) {
            (Err(finding), _) if kind == ConditionType::Schedulable => {
                findings.push((kind, Some(finding.clone())));
            }
            (_, true) => {
                conditions.set_unknown(
                    kind,
                    &Finding::new(Reason::NotChecked, "see the other conditions"),
                );
            }
            (_, false) => findings.push((kind, Check::finding(own, status))),
        }
    }
    findings
}
