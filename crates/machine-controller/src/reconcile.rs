//! One reconcile of a ProxmoxMachine.

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxMachine, conditions::Reason, keys};
use capve_controller::{
    ConditionDetail, Context, Object, claim, connection, events, ipam, is_paused,
};
use capve_site::Progress;
use capve_spec::CommonSpec;
use capve_vm::{Binding, Desired, Goal, Stage};
use kube::{ResourceExt, runtime::controller::Action};
use tokio::time::Instant;

use crate::{
    Machines, ObjectState, abandon,
    owner::MachineOwner,
    related::RelatedObjects,
    seed::{self, BootstrapCache},
    status::{self, Outcome},
    topology::{self, Topology},
};

/// For what is missing or wrong in Kubernetes. Most of it also wakes us when it changes.
const RECHECK: Duration = Duration::from_secs(15);

pub async fn reconcile(
    cached: Arc<ProxmoxMachine>,
    machines: Arc<Machines>,
) -> kube::Result<Action> {
    let is_provisioned = cached.status.as_ref().is_some_and(|it| it.initialization.is_some());
    let reconcile_object =
        || machines.context.measure(&*cached, reconcile_object(&cached, &machines));
    machines.low_priority.run(is_provisioned && !cached.is_deleting(), reconcile_object).await
}

#[tracing::instrument(name = "ProxmoxMachine", level = "error", skip_all, fields(namespace = cached.metadata.namespace, object = cached.metadata.name))]
async fn reconcile_object(cached: &ProxmoxMachine, machines: &Machines) -> kube::Result<Action> {
    let context = &*machines.context;
    let Some(mut object) = current(cached, machines).await? else {
        return Ok(Action::await_change());
    };
    if object.is_moving()
        || (object.is_deleting() && !object.has_finalizer(keys::MACHINE_FINALIZER))
    {
        return Ok(Action::await_change());
    }
    claim::restore(context, &mut object).await?;

    let related = RelatedObjects::of(context, &object);
    let outcome = if is_paused(&object, related.cluster.as_deref()) {
        Outcome::Paused
    } else if object.is_deleting() && object.spec.provider_id.is_none() {
        // We never ask Proxmox for anything before there is a provider ID.
        if let Some(detail) = half_made(&object, object.spec.vm_id) {
            context.warn(&object, &detail).await;
        }
        return release(context, &object).await;
    } else if let Some(detail) = half_made(&object, object.spec.vm_id) {
        Outcome::Held(detail)
    } else {
        let mut state = machines.states.lock(&object, |wake| machines.new_state(wake)).await;
        drive(context, &mut object, &related, &mut state).await.unwrap_or_else(Outcome::Held)
    };

    let retry_after = match &outcome {
        Outcome::Paused => None,
        Outcome::Held(_) => Some(RECHECK),
        Outcome::Driven { report, guest, .. } => {
            events::announce(context, &object, report).await;
            if report.progress == Progress::Released {
                return release(context, &object).await;
            }
            claim::finish_take_over(context, &mut object, report).await?;
            report
                .retry_after
                .into_iter()
                .chain(guest.as_ref().and_then(|guest| guest.retry_after))
                .min()
        }
    };
    if let Ok(cluster) = related.proxmox_cluster()
        && abandon::is_due(&object, cluster, &outcome)
    {
        abandon::hand_over(&machines.context, &object, cluster).await?;
        return let_go(context, &object).await;
    }
    let (mut status, changed) = status::derive(&object, &outcome);
    if object.status.as_ref() != Some(&status) {
        status.claim = claim::for_status(&object);
    }
    context.report(&object, &object.status, &status, changed).await?;
    Ok(retry_after.map_or(Action::await_change(), Action::requeue))
}

/// The object as the API server has it. Each of our own writes starts another reconcile, and while a task
/// runs, such a reconcile does nothing that needs a fresh read.
async fn current(
    cached: &ProxmoxMachine,
    machines: &Machines,
) -> kube::Result<Option<ProxmoxMachine>> {
    let only_waits = machines.states.peek(cached, |state| {
        state.driver.is_waiting_for_a_task() && state.driven_version == cached.resource_version()
    });
    if only_waits == Some(true) && !cached.is_deleting() {
        return Ok(Some(cached.clone()));
    }
    cached.reread(&machines.context.client).await
}

/// For a machine that has no VM.
async fn release(context: &Context, object: &ProxmoxMachine) -> kube::Result<Action> {
    ipam::release(context, object, &CommonSpec::of_machine(&object.spec).address_requests())
        .await?;
    let_go(context, object).await
}

async fn let_go(context: &Context, object: &ProxmoxMachine) -> kube::Result<Action> {
    object.set_finalizer(&context.client, keys::MACHINE_FINALIZER, false).await?;
    Ok(Action::await_change())
}

async fn drive(
    context: &Context,
    object: &mut ProxmoxMachine,
    related: &RelatedObjects,
    state: &mut ObjectState,
) -> Result<Outcome, ConditionDetail> {
    let node_dead_since = state.node_dead_since.take();
    let binding = claim::of_machine(object)?;
    let mut seed_inputs = None;
    if object.is_deleting() || binding.has_run() {
        state.bootstrap = BootstrapCache::default();
    } else {
        let is_born = binding.claim().is_some_and(|claim| claim.stage > Stage::Claimed);
        let bootstrap = state.bootstrap.get(context, object, related).await?;
        seed_inputs = Some(seed::gather(context, object, bootstrap, is_born).await?);
    }
    let (cluster, domain) =
        (related.proxmox_cluster()?, topology::domain_of(object, related, &binding)?);
    let goal = match &seed_inputs {
        Some(seed_inputs) => {
            Goal::Provision(context.new_vm(object, cluster, &domain, seed_inputs.digest())?.into())
        }
        None if object.is_deleting() => Goal::Delete(capve_spec::machine::teardown(
            object,
            context.instance_type(object).as_deref(),
        )),
        None => Goal::Maintain {
            joined: related.has_joined(),
            ha: CommonSpec::of_machine(&object.spec).ha_spec(&domain).map(Box::new),
            spec: None,
        },
    };
    let seed_removable = match (&seed_inputs, &binding) {
        (Some(seed_inputs), _) => seed_inputs.bootstrap.is_cloud_config(),
        (None, Binding::Uuid(_)) => {
            let bootstrap = state.bootstrap.get(context, object, related).await;
            bootstrap.is_ok_and(|bootstrap| bootstrap.is_cloud_config())
        }
        (None, _) => false,
    };
    let first_boot = match &seed_inputs {
        Some(seed_inputs) => Some(seed_inputs.network.clone()),
        None if binding.claim().is_some_and(|claim| claim.first_boot.is_some()) => None,
        None => seed::network(context, object, true).await.ok(),
    };
    let first_boot = first_boot.map(|network| capve_spec::machine::first_boot(object, &network));

    let site = connection::connect(context, object.namespace_name(), &domain.site).await?;
    if was_begun_by_cappx(object) {
        // CAPPX writes the VMID only after its create has returned.
        let namesake = site.vmid_named(&object.name_any()).await?;
        half_made(object, namesake.map(|vmid| vmid.get())).map_or(Ok(()), Err)?;
    }

    let want = Desired {
        seed_removable,
        first_boot,
        domain: domain.name.clone(),
        may_be_enrolled: object.spec.high_availability.is_some(),
        concurrency: capve_spec::site::concurrency(&domain.site),
        ..claim::desired(context, object, binding, goal)?
    };
    let mut vm_owner = MachineOwner { context, object, related, seed_inputs };
    let report = Box::new(state.driver.advance(&site, want, &mut vm_owner).await);
    state.driven_version = object.resource_version();
    let guest = match (report.started_claim(), &report.vm) {
        (Some(claim), Some(vm)) if !object.is_deleting() => {
            let network = seed::network(context, object, true).await;
            Some(state.guest.look(object, network, related, &site, claim, vm).await)
        }
        _ => None,
    };
    if object.is_deleting() && abandon::node_is_dead(&site, &report.progress).await {
        state.node_dead_since = node_dead_since.or(Some(Instant::now()));
    }
    let node_dead_for = state.node_dead_since.map(|since| since.elapsed());
    let topology =
        report.vm.as_ref().map(|vm| Topology::of(vm, &domain, &site, cluster, related).into());
    Ok(Outcome::Driven { report, guest, topology, node_dead_for })
}

/// CAPPX writes its finalizer first, and the provider ID once the VM runs. We write both together.
fn was_begun_by_cappx(object: &ProxmoxMachine) -> bool {
    object.spec.provider_id.is_none() && object.has_finalizer(keys::MACHINE_FINALIZER)
}

fn half_made(object: &ProxmoxMachine, vmid: Option<u32>) -> Option<ConditionDetail> {
    let vmid = vmid.filter(|vmid| *vmid != 0 && was_begun_by_cappx(object))?;
    let message = format!(
        "CAPPX may have begun VM {vmid} for this machine, but nothing proves that, so it is left alone; if it has the machine's name, destroy it in Proxmox, and delete the Machine"
    );
    Some(ConditionDetail::new(Reason::VMHalfMade, message))
}
