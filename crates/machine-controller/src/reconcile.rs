//! One pass over a ProxmoxMachine.

use std::{net::IpAddr, sync::Arc, time::Duration};

use capve_api::{ProxmoxMachine, conditions::Reason, keys};
use capve_controller::{Context, Finding, Object, claim, credentials, is_paused, site_spec};
use capve_site::{AddressLookup, Addresses, Progress, Report, Site};
use capve_vm::{Desired, Goal, Stage};
use kube::runtime::controller::Action;

use crate::{
    Machines, Tracker, events,
    keeper::{MachineKeeper, Makings},
    relatives::Relatives,
    status::{self, Outcome},
    translate,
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
        Outcome::Driven { report, .. } => {
            events::announce(context, &object, report).await;
            if report.progress == Progress::Released {
                return release(context, &object).await;
            }
            report.retry_after
        }
    };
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
    let record = claim::read(object, object.spec.provider_id.as_deref())?;
    let mut makings = None;
    let goal = if object.is_deleting() {
        Goal::Delete(translate::teardown(object))
    } else if record.has_run() {
        Goal::Keep { joined: relatives.has_joined() }
    } else {
        Goal::Provision(
            makings.insert(gather(context, object, relatives).await?).blueprint.clone().into(),
        )
    };

    let spec = &relatives.proxmox_cluster()?.spec.site;
    let secret =
        credentials::find(context, object.namespace_name(), &spec.server_ref.secret_ref).await?;
    let site = site_spec::connect(context, spec, &secret)?;
    if record.claim().is_some() && !object.is_deleting() {
        // A restore may bring the claim back without it.
        *object = object.set_finalizer(&context.client, keys::MACHINE_FINALIZER, true).await?;
    }

    let want = Desired { owner: claim::owner(object), record, goal };
    let mut keeper = MachineKeeper { client: &context.client, object, relatives, makings };
    let mut report = tracker.driver.advance(&site, want, &mut keeper).await;
    let addresses = addresses(object, relatives, &site, &mut report, tracker).await;
    Ok(Outcome::Driven { report: report.into(), addresses })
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
    Ok(Makings {
        blueprint: translate::blueprint(
            object,
            &relatives.proxmox_cluster()?.spec.site,
            bootstrap.is_cloud_config(),
        )?,
        network: translate::network(&object.spec)?,
        user_config,
        bootstrap,
    })
}

/// The static addresses, and what the guest agent says of the others. `None` while the VM is not in sight.
async fn addresses(
    object: &ProxmoxMachine,
    relatives: &Relatives,
    site: &Site,
    report: &mut Report,
    tracker: &mut Tracker,
) -> Option<(Vec<IpAddr>, Addresses)> {
    let has_run = report.claim.as_ref().is_some_and(|claim| claim.stage == Stage::Started);
    let vm = report.vm.as_ref().filter(|_| has_run && !object.is_deleting())?;
    let network = translate::network(&object.spec).ok()?;
    let fixed: Vec<_> = network.static_addresses().collect();
    if !network.is_dynamic() {
        return Some((fixed, Addresses::Known(Vec::new())));
    }

    let lookup = tracker.lookup.get_or_insert_with(|| {
        let learnt = status::ip_addresses(object).filter(|address| !fixed.contains(address));
        AddressLookup::new(learnt.collect(), tracker.wake.clone())
    });
    // kube-vip puts the control plane's address on the NIC of whichever machine leads.
    let floating =
        relatives.control_plane_endpoint().and_then(|endpoint| endpoint.host.parse().ok());
    let excluded: Vec<_> = fixed.iter().copied().chain(floating).collect();
    let next_lookup = lookup.refresh(site, vm, relatives.has_joined(), &excluded).await;
    report.retry_after = report.retry_after.into_iter().chain(next_lookup).min();
    Some((fixed, lookup.addresses().clone()))
}
