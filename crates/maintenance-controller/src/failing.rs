//! Migrates a ProxmoxVM that has never run off a node where it keeps failing to start. A machine
//! needs none of this: its own reconcile makes it anew on another node.

use std::time::Duration;

use capve_controller::Context;
use capve_proxmox::NodeName;
use capve_scheduler::Rejection;

use crate::{
    orders,
    owners::Owned,
    site_search::{FoundSite, look_at_all},
    survey::{Run, Survey},
};

const INTERVAL: Duration = Duration::from_secs(10);

/// Orders those migrations. It never ends.
pub async fn run(context: &Context) {
    let mut run = Run::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let mut failing = Vec::from_iter(std::mem::take(&mut *context.migrations.failing.lock()));
        if failing.is_empty() {
            continue;
        }
        failing.sort_by_key(|(owner, _)| owner.to_string());
        let (sites, _) = look_at_all(context).await;
        for (owner, (identity, nodes)) in failing {
            if let Some(found) = sites.iter().find(|found| found.identity == identity)
                && let Some(owned) = Owned::find(context, &owner)
            {
                move_away(context, &mut run, found, &owned, &nodes).await;
            }
        }
    }
}

/// A VM that cannot move stays, and its own conditions say why it does not start.
async fn move_away(
    context: &Context,
    run: &mut Run,
    found: &FoundSite,
    owned: &Owned,
    failed_on: &[NodeName],
) -> Option<()> {
    let listed = Survey::take(found).await.ok()?.inventory.vms.get(&owned.claim.vmid)?.clone();
    if !failed_on.contains(&listed.node) || owned.names_its_node() {
        return None;
    }
    run.inspect(context, vec![(listed.clone(), owned.clone())]).await;
    if run.findings(listed.vmid)?.mobility.is_live() {
        return None;
    }
    let survey = Survey::take(found).await.ok()?;
    let mut vm = run.movable(context, &survey, &listed, owned).ok()?;
    vm.barred.extend(failed_on.iter().map(|node| (node.clone(), Rejection::Failing)));
    let target = context.sites.scheduler().plan_drain(survey.snapshot, &[vm]).pop()?.ok()?;
    if orders::prepare(context, run, &owned.claim, &target, orders::DEFAULT_LIMIT) {
        orders::release(context, std::slice::from_ref(&owned.claim.owner), true);
    }
    Some(())
}
