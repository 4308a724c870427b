//! Publishes a cluster's failure domains, and tells which of them are down.

use capve_api::{ProxmoxCluster, conditions::Reason, failure_domain::PublishedDomain};
use capve_diagnosis::ConditionDetail;
use capve_preflight::{Check, Examination, Status, Topic};
use capve_spec::ResolvedFailureDomain;

use crate::checks::Examined;

/// Cluster API takes no more.
const LIMIT: usize = 100;

pub struct Published {
    pub list: Vec<PublishedDomain>,
    pub detail: Option<ConditionDetail>,
}

struct Verdict {
    name: String,
    control_plane: bool,
    /// Whether it is out of action or closed by its identity, as opposed to wrongly set up.
    is_down: bool,
    fault: Option<ConditionDetail>,
}

/// The failure domains to show in the status, or `None` if the cluster has none.
pub fn publish(cluster: &ProxmoxCluster, examined: &[Examined]) -> Option<Published> {
    let ((_, outside), listed) =
        examined.split_first().filter(|_| ResolvedFailureDomain::are_published(cluster))?;
    let mut verdicts = match (ResolvedFailureDomain::are_per_node(cluster), outside) {
        (true, Ok(examination)) => of_nodes(examination),
        (false, _) if !listed.is_empty() => listed.iter().map(of_listed).collect(),
        (_, outside) => {
            let list = cluster.status.as_ref().and_then(|status| status.failure_domains.clone());
            return Some(Published {
                list: list.unwrap_or_default(),
                detail: outside.as_ref().err().cloned(),
            });
        }
    };
    verdicts.truncate(LIMIT);

    // A control plane would put a lost machine's successor where it has the fewest: in the dead domain.
    let has_stand_in = verdicts.iter().any(|verdict| verdict.control_plane && !verdict.is_down);
    let list = verdicts.iter().map(|verdict| {
        let mut published = PublishedDomain::default();
        published.name = verdict.name.clone();
        published.control_plane = Some(verdict.control_plane && !(verdict.is_down && has_stand_in));
        published
    });
    let faults = verdicts.iter().filter_map(|it| Some((&*it.name, it.fault.as_ref()?)));
    let faults = Vec::from_iter(
        outside.as_ref().err().map(|it| ("serverRef", it)).into_iter().chain(faults),
    );
    let texts =
        Vec::from_iter(faults.iter().map(|(name, fault)| format!("{name}: {}", fault.message)));
    let detail =
        faults.first().map(|(_, first)| ConditionDetail::new(first.reason, texts.join(". ")));
    Some(Published { list: list.collect(), detail })
}

fn of_nodes(examination: &Examination) -> Vec<Verdict> {
    let verdicts = examination.snapshot.nodes.iter().map(|node| Verdict {
        name: node.name.to_string(),
        control_plane: true,
        is_down: node.unavailable.is_some(),
        fault: node
            .unavailable
            .as_ref()
            .map(|why| ConditionDetail::new(Reason::FailureDomainUnavailable, why)),
    });
    verdicts.collect()
}

fn of_listed((domain, result): &Examined) -> Verdict {
    let (is_down, fault) = match result {
        Err(detail) => {
            let closed =
                [Reason::ProxmoxUnreachable, Reason::OutOfBounds, Reason::NamespaceNotAllowed];
            (closed.contains(&detail.reason), Some(detail.clone()))
        }
        Ok(Examination { checks, snapshot, .. }) => {
            let of_nodes =
                checks.iter().filter(|it| matches!(it.topic, Topic::Quorum | Topic::Nodes));
            let outage = Check::condition_detail(of_nodes.clone(), Status::Failed);
            let is_mistyped =
                domain.nodes.as_ref().is_some_and(|list| list.nodes.len() > snapshot.nodes.len());
            let fault = outage
                .clone()
                .or(Check::condition_detail(of_nodes, Status::Warning).filter(|_| is_mistyped));
            let fault =
                fault.map(|it| ConditionDetail::new(Reason::FailureDomainUnavailable, it.message));
            (outage.is_some(), fault)
        }
    };
    Verdict {
        name: domain.name.clone().unwrap_or_default(),
        control_plane: domain.control_plane,
        is_down,
        fault,
    }
}
