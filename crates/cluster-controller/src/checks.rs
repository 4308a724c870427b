//! The checks of `capve check`, for a cluster and the machines that it has now.

use std::{collections::BTreeMap, sync::Arc};

use capve_api::{ProxmoxCluster, ProxmoxMachine, conditions::ConditionType};
use capve_controller::{Context, Finding, Object, site_spec, translate};
use capve_preflight::{Check, Depth, MachineSet, Needs, Status, Topic, examine};
use capve_proxmox::Version;
use capve_site::Site;
use kube::ResourceExt;

/// Each condition, the checks that it sums up, and how bad one must be to make it false.
pub const CONDITIONS: [(ConditionType, &[Topic], Status); 4] = [
    (ConditionType::Authorized, &[Topic::Privileges], Status::Failed),
    (
        ConditionType::Schedulable,
        &[Topic::Quorum, Topic::Nodes, Topic::Pool, Topic::Storage, Topic::Snippets, Topic::Image],
        Status::Failed,
    ),
    (ConditionType::BridgesAvailable, &[Topic::Bridge], Status::Failed),
    (ConditionType::CapacityAvailable, &[Topic::Capacity], Status::Warning),
];

pub async fn run(
    context: &Context,
    object: &ProxmoxCluster,
    mut machines: Vec<Arc<ProxmoxMachine>>,
    site: &Site,
    version: &Version,
) -> Result<Vec<Check>, Finding> {
    machines.retain(|machine| !machine.is_deleting());
    // The newest machine of each group stands for it, as the next will be like that one.
    machines.sort_by_cached_key(|machine| (machine.creation_timestamp(), machine.name_any()));
    let newest: BTreeMap<_, _> = (machines.iter())
        .map(|machine| (translate::group(machine).unwrap_or_else(|| machine.name_any()), machine))
        .collect();

    let mut needs = Needs::new(&site_spec::of(object))?;
    // A machine whose spec cannot be read says so itself.
    needs.sets.extend(newest.into_values().flat_map(|machine| {
        MachineSet::new(machine.name_any(), 0, machine, context.blueprint(machine, object, 0)?)
    }));
    let examination = examine(site, version, &needs, Depth::Quick).await;
    Ok(examination.map_err(|error| Finding::from(&error))?.checks)
}
