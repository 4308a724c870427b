//! The checks of `capve check`, for a cluster and the machines that it has now.

use std::{collections::BTreeMap, sync::Arc};

use capve_api::{ProxmoxCluster, ProxmoxMachine, conditions::ConditionType};
use capve_controller::{Context, identity};
use capve_diagnosis::ConditionDetail;
use capve_preflight::{Check, Depth, Examination, MachineSet, Needs, Status, Topic, examine};
use capve_runtime::Object;
use capve_spec::ResolvedFailureDomain;
use futures::future::join_all;
use kube::ResourceExt;

use crate::connections::{DomainConnection, DomainConnections};

/// Each condition, the checks that it sums up, and how bad one must be to make it false.
pub const CONDITIONS: [(ConditionType, &[Topic], Status); 4] = [
    (ConditionType::Authorized, &[Topic::Privileges], Status::Failed),
    (
        ConditionType::Schedulable,
        &[
            Topic::Quorum,
            Topic::Nodes,
            Topic::Pool,
            Topic::Ha,
            Topic::Storage,
            Topic::Snippets,
            Topic::Image,
        ],
        Status::Failed,
    ),
    (ConditionType::BridgesAvailable, &[Topic::Bridge], Status::Failed),
    (ConditionType::CapacityAvailable, &[Topic::Capacity], Status::Warning),
];

/// A failure domain, and how its checks went or why they were not made.
pub type Examined<'a> = (&'a ResolvedFailureDomain, Result<Examination, ConditionDetail>);

pub async fn run<'a>(
    context: &Context,
    object: &ProxmoxCluster,
    mut machines: Vec<Arc<ProxmoxMachine>>,
    connections: &'a DomainConnections,
) -> Vec<Examined<'a>> {
    machines.retain(|machine| !machine.is_deleting());
    // The newest machine of each set stands for it, as the next will be like that one.
    machines.sort_by_cached_key(|machine| (machine.creation_timestamp(), machine.name_any()));
    let newest = BTreeMap::from_iter(machines.iter().map(|machine| {
        let asked = context.failure_domain(machine);
        let set = capve_spec::machine::set_name(machine).unwrap_or_else(|| machine.name_any());
        ((&connections.of(&asked).domain.name, set), machine)
    }));

    let check = async |DomainConnection { domain, answer, .. }: &DomainConnection| {
        let ((site, version), mut needs) = (answer.clone()?, Needs::new(domain)?);
        let bounds = identity::bounds(context, &domain.site)?;
        if let Some(bounds) = &bounds {
            bounds.check_domain(domain)?;
            needs = needs.within(bounds);
        }
        let own = newest.iter().filter(|((name, _), _)| **name == domain.name);
        // A machine whose spec cannot be read says so itself.
        needs.sets.extend(own.flat_map(|(_, machine)| {
            let mut new_vm = context.new_vm(machine, object, domain, 0)?;
            // Other providers write a machine's VMID into its spec, and the next gets another.
            new_vm.request.constraints.vmid = None;
            if let Some(bounds) = &bounds {
                bounds.confine_new_vm(&mut new_vm)?;
            }
            Ok::<_, ConditionDetail>(MachineSet::new(
                machine.name_any(),
                0,
                machine,
                domain,
                new_vm,
            )?)
        }));
        examine(&site, &version, &needs, Depth::Quick).await.map_err(ConditionDetail::from)
    };
    let results = join_all(connections.iter().map(check)).await;
    connections.iter().map(|connected| &connected.domain).zip(results).collect()
}

/// The checks that were made; if none was, why not.
pub fn combine(examined: &[Examined]) -> Result<Vec<Check>, ConditionDetail> {
    let created = examined.iter().filter_map(|(domain, result)| {
        Some((domain.name.as_deref(), &result.as_ref().ok()?.checks[..]))
    });
    match (Check::combine(created), examined.first()) {
        (checks, Some((_, Err(detail)))) if checks.is_empty() => Err(detail.clone()),
        (checks, _) => Ok(checks),
    }
}
