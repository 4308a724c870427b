//! Checks what machines need to be enrolled in HA.

use std::{collections::BTreeSet, time::Duration};

use capve_api::conditions::Reason;
use capve_proxmox::{Error, HaConfig, Permissions};
use capve_site::Site;
use capve_vm::{HaLimitation, NewVm};

use crate::{Check, MachineSet, Topic, role};

/// The checks of one run share a read.
const MAX_AGE: Duration = Duration::from_secs(5);

pub async fn check(
    site: &Site,
    held: &Permissions,
    sets: &[MachineSet],
) -> Result<Vec<Check>, Error> {
    let mut checks = Vec::new();
    if sets.iter().any(|set| set.new_vm.ha.is_some()) && !held.allows("/", role::HA) {
        let detail = format!("the credentials lack {} on /, which HA needs", role::HA);
        checks.push(Check::failed(
            Topic::Privileges,
            Reason::PermissionDenied,
            detail,
            role::paste_with("--ha"),
        ));
    }
    let specs = sets.iter().flat_map(|set| &set.new_vm.ha);
    for name in BTreeSet::from_iter(specs.flat_map(|ha| &ha.group)) {
        checks.push(group(name, &*site.reader.ha_config(MAX_AGE).await?));
    }
    for set in sets {
        let NewVm { ha: Some(ha), request, .. } = &set.new_vm else { continue };
        let config = site.reader.ha_config(MAX_AGE).await?;
        for name in &ha.rules {
            let Some(rule) = config.rule(name).filter(|rule| !rule.is_about_nodes()) else {
                let problem = format!("there is no resource affinity rule {name}");
                let fix = "make it, or correct highAvailability.rules";
                checks.push(Check::failed(Topic::Ha, Reason::HighAvailabilityFailed, problem, fix));
                continue;
            };
            let group = ha.group.as_ref().and_then(|name| config.node_rule(name));
            let has_own_rule = group.is_none() && !request.constraints.node_lists.is_empty();
            if !rule.is_in_force() {
                checks.push(warning(&set.name, HaLimitation::NotInForce(rule.id.clone())));
            } else if let Some(group) = group.filter(|group| group.has_priorities()) {
                checks.push(warning(&set.name, HaLimitation::Prioritized(group.id.clone())));
            } else if has_own_rule && rule.keeps_together() {
                checks.push(warning(&set.name, HaLimitation::NotTogether(rule.id.clone())));
            }
        }
    }
    Ok(checks)
}

fn warning(subject: &str, limitation: HaLimitation) -> Check {
    let message = limitation.to_string();
    let (problem, fix) = message.rsplit_once("; ").unwrap_or((&message, ""));
    Check::warning(Topic::Ha, format!("{subject}: {problem}"), fix)
}

/// The check of the group or node affinity rule `name`.
fn group(name: &str, config: &HaConfig) -> Check {
    match config.node_rule(name) {
        None => Check::failed(
            Topic::Ha,
            Reason::HighAvailabilityFailed,
            format!("there is no HA group or node affinity rule {name}"),
            "make it, or correct highAvailability.group",
        ),
        Some(rule) if !rule.is_in_force() => {
            warning(name, HaLimitation::NotInForce(rule.id.clone()))
        }
        Some(rule) if rule.has_priorities() && config.has_rules => Check::warning(
            Topic::Ha,
            format!(
                "{name} has priorities, so Proxmox keeps none of its members apart in a failover"
            ),
            "give its nodes one priority",
        ),
        Some(rule) if rule.has_priorities() && !rule.nofailback => Check::warning(
            Topic::Ha,
            format!("{name} fails back, so machines go only to its nodes of the highest priority"),
            "set nofailback on it, or give its nodes one priority",
        ),
        Some(_) => Check::ok(Topic::Ha, format!("machines join {name}")),
    }
}
