//! Checks what machines need to be enrolled in HA.

use std::collections::BTreeSet;

use capve_api::conditions::Reason;
use capve_proxmox::{Error, Permissions};
use capve_site::Site;

use crate::{Check, MachineSet, Topic, role};

pub async fn check(
    site: &Site,
    held: &Permissions,
    sets: &[MachineSet],
) -> Result<Vec<Check>, Error> {
    let mut checks = Vec::new();
    if sets.iter().any(|set| set.blueprint.request.storages.fails_over)
        && !held.allows("/", role::HA)
    {
        let detail = format!("the credentials lack {} on /, which HA needs", role::HA);
        checks.push(Check::failed(
            Topic::Privileges,
            Reason::PermissionDenied,
            detail,
            role::paste_with("--ha"),
        ));
    }
    for name in BTreeSet::from_iter(sets.iter().flat_map(|set| &set.blueprint.ha_group)) {
        checks.push(match site.ha_group(name).await? {
            Some(_) => Check::ok(Topic::Ha, format!("machines join {name}")),
            None => Check::failed(
                Topic::Ha,
                Reason::HighAvailabilityFailed,
                format!("there is no HA group or node affinity rule {name}"),
                "make it, or correct highAvailability.group",
            ),
        });
    }
    Ok(checks)
}
