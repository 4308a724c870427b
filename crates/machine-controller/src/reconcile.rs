//! One pass over a ProxmoxMachine.

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxMachine, conditions::Reason, keys};
use capve_controller::{
    Context, Finding, Object, abandoned, claim, credentials, events, is_paused, site_spec,
    translate,
};
use capve_site::Progress;
use capve_vm::{Desired, Goal, Record, Stage};
use kube::runtime::controller::Action;
use tokio::time::Instant;

use crate::{
    Machines, Tracker, abandon,
    keeper::{MachineKeeper, Makings},
    relatives::Relatives,
    status::{self, Outcome},
};

/// For what is missing or wrong in Kubernetes. Most of it also wakes us when it changes.
const RECHECK: Duration = Duration::from_secs(15);

#[tracing::instrument(name = "ProxmoxMachine", level = "error", skip_all, fields(namespace = cached.metadata.namespace, object = cached.metadata.name))]
pub async fn reconcile(
    cached: Arc<ProxmoxMachine>,
    machines: Arc<Machines>,
) -> kube::Result<Action> {
    let context = &*machines.context;
    let Some(mut object) = cached.reread(&context.client).await? else {
        return Ok(Action::await_change());
    };
    if object.is_moving()
        || (object.is_deleting() && !object.has_finalizer(keys::MACHINE_FINALIZER))
    {
        return Ok(Action::await_change());
    }

    let relatives = Relatives::of(context, &object);
    let outcome = if is_paused(&object, relatives.cluster.as_deref()) {
        Outcome::Paused
    } else if object.is_deleting() && object.spec.provider_id.is_none() {
        // Proxmox is never asked for anything before there is a provider ID.
        return release(context, &object).await;
    } else {
        let tracker = machines.tracker(&object);
        drive(context, &mut object, &relatives, &mut *tracker.lock().await)
            .await
            .unwrap_or_else(Outcome::Held)
    };

    let retry_after = match &outcome {
        Outcome::Paused => None,
        Outcome::Held(_) => Some(RECHECK),
        Outcome::Driven { report, guest, .. } => {
            events::announce(context, &object, report).await;
            if report.progress == Progress::Released {
                return release(context, &object).await;
            }
            report
                .retry_after
                .into_iter()
                .chain(guest.as_ref().and_then(|guest| guest.retry_after))
                .min()
        }
    };
    if let Ok(cluster) = relatives.proxmox_cluster()
        && abandon::is_due(&object, cluster, &outcome)
    {
        abandon::hand_over(context, &object, cluster).await?;
        return release(context, &object).await;
    }
    let (status, news) = status::derive(&object, &outcome);
    if object.status.as_ref() != Some(&status) {
        object.write_status(&context.client, &status).await?;
    }
    for finding in news.iter().filter(|finding| finding.is_fault()) {
        context.warn(&object, finding).await;
    }
    Ok(retry_after.map_or(Action::await_change(), Action::requeue))
}

async fn release(context: &Context, object: &ProxmoxMachine) -> kube::Result<Action> {
    object.set_finalizer(&context.client, keys::MACHINE_FINALIZER, false).await?;
    Ok(Action::await_change())
}

async fn drive(
    context: &Context,
    object: &mut ProxmoxMachine,
    relatives: &Relatives,
    tracker: &mut Tracker,
) -> Result<Outcome, Finding> {
    let node_dead_since = tracker.node_dead_since.take();
    let record = claim::read(object, object.spec.provider_id.as_deref())?;
    let mut makings = None;
    let goal = if object.is_deleting() {
        Goal::Delete(translate::teardown(object))
    } else if record.has_run() {
        Goal::Keep { joined: relatives.has_joined() }
    } else {
        let digest = makings.insert(gather(context, object, relatives).await?).digest();
        Goal::Provision(
            translate::blueprint(object, &relatives.proxmox_cluster()?.spec.site, digest)?.into(),
        )
    };
    let seed_removable = match (&makings, &record) {
        (Some(makings), _) => makings.bootstrap.is_cloud_config(),
        (None, Record::Uuid(_)) => {
            relatives.bootstrap(context).await.is_ok_and(|bootstrap| bootstrap.is_cloud_config())
        }
        (None, _) => false,
    };
    if record.claim().is_none() {
        let held = abandoned::enter(context, relatives.proxmox_cluster()?);
        makings.as_ref().map_or(Ok(()), |makings| check_addresses(makings, &held))?;
    }

    let spec = &relatives.proxmox_cluster()?.spec.site;
    let secret =
        credentials::find(context, object.namespace_name(), &spec.server_ref.secret_ref).await?;
    let site = site_spec::connect(context, spec, &secret)?;
    if record.claim().is_some() && !object.is_deleting() {
        // A restore may bring the claim back without it.
        *object = object.set_finalizer(&context.client, keys::MACHINE_FINALIZER, true).await?;
    }

    let want = Desired { owner: claim::owner(object), record, goal, seed_removable };
    let mut keeper = MachineKeeper { client: &context.client, object, relatives, makings };
    let report = Box::new(tracker.driver.advance(&site, want, &mut keeper).await);
    let guest = match (&report.claim, &report.vm) {
        (Some(claim), Some(vm)) if claim.stage == Stage::Started && !object.is_deleting() => {
            Some(tracker.guest.look(object, relatives, &site, claim, vm).await)
        }
        _ => None,
    };
    if object.is_deleting() && abandon::node_is_dead(&site, &report.progress).await {
        tracker.node_dead_since = node_dead_since.or(Some(Instant::now()));
    }
    let node_dead_for = tracker.node_dead_since.map(|since| since.elapsed());
    Ok(Outcome::Driven { report, guest, node_dead_for })
}

async fn gather(
    context: &Context,
    object: &ProxmoxMachine,
    relatives: &Relatives,
) -> Result<Makings, Finding> {
    let bootstrap = relatives.bootstrap(context).await?;
    let user_config = translate::user_config(&object.spec);
    if !user_config.is_empty() && !bootstrap.is_cloud_config() {
        return Err(Finding::new(
            Reason::InvalidSpec,
            "cloudInit.user cannot be merged with bootstrap data that is not cloud-config; remove it",
        ));
    }
    Ok(Makings { network: translate::network(&object.spec)?, user_config, bootstrap })
}

/// An abandoned VM starts again with its node, and would then share the address.
fn check_addresses(makings: &Makings, abandoned: &[abandoned::Abandoned]) -> Result<(), Finding> {
    for address in makings.network.static_addresses() {
        if let Some(holder) = abandoned.iter().find(|record| record.addresses.contains(&address)) {
            let (vmid, key) = (holder.claim.vmid, holder.key());
            let message = format!(
                "abandoned VM {vmid} has the address {address}; if its node is gone for good, remove the ProxmoxCluster's annotation {key}"
            );
            return Err(Finding::new(Reason::AddressHeld, message));
        }
    }
    Ok(())
}
