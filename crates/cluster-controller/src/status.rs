//! The one writer of a ProxmoxCluster's status.

use capve_api::{
    ProxmoxCluster,
    capi::Initialization,
    conditions::{ConditionType, Reason},
};
use capve_controller::{Conditions, Context};
use capve_diagnosis::ConditionDetail;
use capve_preflight::Check;
use capve_proxmox::Version;

use crate::{checks::CONDITIONS, domains::Published, endpoint::Endpoint, nodes};

pub struct CheckResults {
    /// What Proxmox answered, or why it was not reached.
    pub version: Result<Version, ConditionDetail>,
    pub checks: Result<Vec<Check>, ConditionDetail>,
    pub abandoned: Option<ConditionDetail>,
    /// The result of the search for orphans, or `None` until the cluster's sites have been swept.
    pub orphans: Option<Result<(), ConditionDetail>>,
    /// A Proxmox node that is passed over.
    pub failing_node: Option<ConditionDetail>,
    pub endpoint: Endpoint,
    pub domains: Option<Published>,
    /// The result of labelling the Nodes, or `None` while they have not been looked at.
    pub nodes: Option<Result<(), ConditionDetail>>,
}

/// Writes the status if it has changed; with no results, the object is paused. Returns whether nothing is wrong.
pub async fn report(
    context: &Context,
    object: &ProxmoxCluster,
    details: Option<CheckResults>,
) -> kube::Result<bool> {
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(details.is_none());
    let mut others = Vec::new();
    if let Some(CheckResults {
        mut version,
        checks,
        abandoned,
        orphans,
        failing_node,
        endpoint,
        domains,
        nodes,
    }) = details
    {
        match &domains {
            Some(Published { list, detail }) => {
                // Cluster API makes the first machine as soon as the cluster is provisioned.
                if let (true, Some(detail)) = (list.is_empty(), detail) {
                    version = version.and(Err(detail.clone()));
                }
                others.push((ConditionType::FailureDomainsAvailable, detail.clone()));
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
        // A cluster that has never had orphans or a failing node is spared the write.
        let earlier = object.status.as_ref().map(|status| &status.conditions);
        let has_had = |kind| earlier.is_some_and(|all| Conditions::find(all, kind).is_some());
        if let Some(outcome) = orphans.filter(|it| it.is_err() || has_had(ConditionType::NoOrphans))
        {
            others.push((ConditionType::NoOrphans, outcome.err()));
        }
        if failing_node.is_some() || has_had(ConditionType::NodesWorking) {
            others.push((ConditionType::NodesWorking, failing_node));
        }
        match endpoint {
            Endpoint::NotFromPool => conditions.remove(ConditionType::EndpointHeld),
            // Cluster API makes no machine before there is an endpoint, so there is nothing to remediate.
            Endpoint::Awaited(detail) => version = version.and(Err(detail)),
            Endpoint::InUse(detail) => others.push((ConditionType::EndpointHeld, detail)),
        }
        match version {
            // A false `Ready` suspends remediation, so a site that answers is ready whatever else is wrong.
            Ok(version) => {
                status.initialization = Some(Initialization::PROVISIONED);
                status.ready = Some(true);
                status.proxmox_version = Some(version.to_string());
                conditions.set_true(ConditionType::Ready, Reason::Connected);
                others.extend(judge(&mut conditions, checks, &CONDITIONS.map(|(kind, ..)| kind)));
            }
            Err(detail) => others.push((ConditionType::Ready, Some(detail))),
        }
    }
    // A cluster may be full or have orphans for months, and the Nodes' labeller wakes us itself.
    let calm =
        [ConditionType::CapacityAvailable, ConditionType::NodesLabeled, ConditionType::NoOrphans];
    let healthy = others.iter().all(|(kind, detail)| detail.is_none() || calm.contains(kind));
    others.retain(|(kind, detail)| conditions.set_unless(*kind, detail.as_ref()));
    status.conditions = conditions.into_list();

    let changed = others.into_iter().filter_map(|(_, detail)| detail);
    context.report(object, &object.status, &status, changed.collect()).await?;
    Ok(healthy)
}

/// The detail for each condition of `kinds` that was checked. The others become unknown.
pub fn judge(
    conditions: &mut Conditions,
    checks: Result<Vec<Check>, ConditionDetail>,
    kinds: &[ConditionType],
) -> Vec<(ConditionType, Option<ConditionDetail>)> {
    let mut details = Vec::new();
    for (kind, topics, status) in CONDITIONS.into_iter().filter(|(kind, ..)| kinds.contains(kind)) {
        let own: Vec<_> =
            checks.iter().flatten().filter(|check| topics.contains(&check.topic)).collect();
        match (&checks, own.is_empty()) {
            (Err(detail), _) if kind == ConditionType::Schedulable => {
                details.push((kind, Some(detail.clone())));
            }
            (_, true) => {
                conditions.set_unknown(
                    kind,
                    &ConditionDetail::new(Reason::NotChecked, "see the other conditions"),
                );
            }
            (_, false) => details.push((kind, Check::condition_detail(own, status))),
        }
    }
    details
}
