//! What is particular to a ProxmoxMachine in a reconcile.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::{ProxmoxMachine, conditions::Reason, keys};
use capve_controller::{
    Context,
    builds::{self, ImageRequest},
    claim, connection, ipam,
    reconciler::{KindReconciler, Outcome, let_go},
};
use capve_diagnosis::ConditionDetail;
use capve_driver::{Driver, Report};
use capve_proxmox::NodeName;
use capve_runtime::{Cache, Object, is_paused};
use capve_scheduler::Storages;
use capve_site::Wake;
use capve_spec::{CommonSpec, OpenSize, fields};
use capve_vm::{Binding, Desired, Goal, Stage};
use kube::ResourceExt;
use serde_json::json;
use tracing::Span;

use crate::{
    abandon,
    guest::GuestWatch,
    owner::MachineOwner,
    related::RelatedObjects,
    seed::{self, BootstrapCache},
    status::{self, Seen},
    topology::{self, Topology},
};

pub struct MachineReconciler {
    pub bootstrap_timeout: Duration,
}

pub struct ObjectState {
    driver: Driver,
    guest: GuestWatch,
    /// The bootstrap data, until the VM has run.
    bootstrap: BootstrapCache,
    /// The object's `resourceVersion` when the driver last stopped.
    driven_version: Option<String>,
}

#[async_trait]
impl KindReconciler for MachineReconciler {
    type Kind = ProxmoxMachine;
    type State = ObjectState;
    type Seen = Seen;

    fn cache(context: &Context) -> &Cache<ProxmoxMachine> {
        &context.proxmox_machines
    }

    fn span(object: &ProxmoxMachine) -> Span {
        let metadata = &object.metadata;
        tracing::error_span!(
            "ProxmoxMachine",
            namespace = metadata.namespace,
            object = metadata.name
        )
    }

    fn new_state(&self, wake: Wake) -> ObjectState {
        ObjectState {
            guest: GuestWatch::new(self.bootstrap_timeout, &wake),
            driver: Driver::new(wake),
            bootstrap: BootstrapCache::default(),
            driven_version: None,
        }
    }

    fn is_settled(object: &ProxmoxMachine) -> bool {
        object.status.as_ref().is_some_and(|status| status.initialization.is_some())
    }

    /// Each of our own writes starts another reconcile. While a task runs, that one only waits.
    fn can_use_cached(cached: &ProxmoxMachine, state: &ObjectState) -> bool {
        state.driver.is_waiting_for_a_task() && state.driven_version == cached.resource_version()
    }

    fn reserve(context: &Context, object: &ProxmoxMachine) {
        if let Ok(Binding::Claim(claim)) = claim::of_machine(object) {
            context.sites.reservations().insert(&claim, context.footprint(object));
        }
    }

    async fn advance(
        context: &Context,
        object: &mut ProxmoxMachine,
        state: &mut ObjectState,
    ) -> kube::Result<Option<Outcome<Seen>>> {
        let related = RelatedObjects::of(context, object);
        if is_paused(object, related.cluster.as_deref()) {
            return Ok(Some(Outcome::Paused));
        }
        let half_made = half_made(object, object.spec.vm_id);
        // We never ask Proxmox for anything before there is a provider ID.
        if object.is_deleting() && object.spec.provider_id.is_none() {
            if let Some(detail) = half_made {
                context.warn(object, &detail).await;
            }
            release_addresses(context, object).await?;
            let_go(context, object).await?;
            return Ok(None);
        }
        Ok(Some(match half_made {
            Some(detail) => Outcome::Held(detail),
            None => drive(context, object, &related, state).await.unwrap_or_else(Outcome::Held),
        }))
    }

    async fn release(context: &Context, object: &ProxmoxMachine, _: &Report) -> kube::Result<()> {
        release_addresses(context, object).await
    }

    fn abandon_after(context: &Context, object: &ProxmoxMachine) -> Option<Duration> {
        let related = RelatedObjects::of(context, object);
        fields::duration(&related.proxmox_cluster().ok()?.spec.abandon_after)
    }

    async fn abandon(context: &Arc<Context>, object: &ProxmoxMachine) -> kube::Result<bool> {
        let related = RelatedObjects::of(context, object);
        let Ok(cluster) = related.proxmox_cluster() else { return Ok(false) };
        abandon::hand_over(context, object, cluster).await?;
        Ok(true)
    }

    async fn write_status(
        context: &Context,
        object: &ProxmoxMachine,
        outcome: &Outcome<Seen>,
    ) -> kube::Result<()> {
        let (mut status, changed) = status::derive(object, outcome);
        if object.status.as_ref() != Some(&status) {
            status.claim = claim::for_status(object);
        }
        context.report(object, &object.status, &status, changed).await
    }
}

async fn release_addresses(context: &Context, object: &ProxmoxMachine) -> kube::Result<()> {
    ipam::release(context, object, &CommonSpec::of_machine(&object.spec).address_requests()).await
}

async fn drive(
    context: &Context,
    object: &mut ProxmoxMachine,
    related: &RelatedObjects,
    state: &mut ObjectState,
) -> Result<Outcome<Seen>, ConditionDetail> {
    let binding = claim::of_machine(object)?;
    if binding == Binding::Nothing && object.spec.image.preparation.is_some() {
        prepare_image(context, object, related, &binding, None).await?;
    }
    let mut bootstrap = None;
    if object.is_deleting() || binding.has_run() {
        state.bootstrap = BootstrapCache::default();
    } else {
        bootstrap = Some(state.bootstrap.get(context, object, related).await?);
    }
    let cluster = related.proxmox_cluster()?;
    let domain = topology::domain_of(object, related, &binding)?;
    let instance_type = context.instance_type(object);
    let common = capve_spec::machine::sized_if_possible(object, instance_type.as_deref())
        .in_domain(&domain.network.for_claim(binding.claim()));
    let mut seed_inputs = None;
    if let Some(bootstrap) = bootstrap {
        let is_born = binding.claim().is_some_and(|claim| claim.stage > Stage::Claimed);
        seed_inputs = Some(seed::gather(context, object, &common, bootstrap, is_born).await?);
    }
    let goal = match &seed_inputs {
        Some(seed_inputs) => {
            Goal::Provision(context.new_vm(object, cluster, &domain, seed_inputs.digest())?.into())
        }
        None if object.is_deleting() => {
            Goal::Delete(capve_spec::machine::teardown(object, instance_type.as_deref()))
        }
        None => Goal::Maintain {
            joined: related.has_joined(),
            ha: capve_spec::machine::ha_spec(object, &domain, context.installation(cluster))
                .map(Box::new),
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
        None => ipam::network(context, object, &common, true).await.ok(),
    };
    let first_boot =
        first_boot.map(|network| capve_spec::machine::first_boot(object, &common, &network));

    let want = Desired {
        seed_removable,
        first_boot,
        domain: domain.name.clone(),
        may_be_enrolled: object.spec.high_availability.is_some(),
        ..claim::desired(context, object, &domain.site, binding, goal)?
    };

    let site = connection::connect(context, object.namespace_name(), &domain.site).await?;
    if was_begun_by_cappx(object) {
        // CAPPX writes the VMID only after its create has returned.
        let namesake = site.reader.vmid_named(&object.name_any()).await?;
        half_made(object, namesake.map(|vmid| vmid.get())).map_or(Ok(()), Err)?;
    }
    let is_allowed = want.restrictions.as_ref().is_none_or(|it| it.refusal.is_none());
    if let (Some(open), Some(new_vm)) = (OpenSize::of(&object.spec), want.goal.new_vm())
        && want.binding == Binding::Nothing
        && is_allowed
    {
        // With its size in the spec, the machine is placed and counted like any other.
        let request = site.request_for(new_vm).await.map_err(|it| ConditionDetail::from(&it))?;
        let patch = json!({"spec": {"hardware": open.hardware(&request)?}});
        *object = object.patch_unchanged(&context.client, patch).await?;
        return Box::pin(drive(context, object, related, state)).await;
    }

    let mut vm_owner = MachineOwner { context, object, related, common: &common, seed_inputs };
    let mut report = Box::new(state.driver.advance(&site, want, &mut vm_owner).await);
    state.driven_version = object.resource_version();
    if let Some(place) = builds::unprepared_place(&report) {
        prepare_image(context, object, related, &claim::of_machine(object)?, Some(place)).await?;
    }
    let guest = match (report.started_claim(), &report.vm) {
        (Some(claim), Some(vm)) if !object.is_deleting() => {
            let network = ipam::network(context, object, &common, true).await;
            Some(state.guest.look(object, network, related, &site, claim, vm).await)
        }
        _ => None,
    };
    let guest_retry = guest.as_ref().and_then(|guest| guest.retry_after);
    report.retry_after = report.retry_after.into_iter().chain(guest_retry).min();
    let is_watched = context.footprint(object).affinity.is_watched();
    let placement = context.violations.of(&claim::owner(object));
    let topology = report.vm.as_ref().map(|vm| Topology::of(vm, &domain, &site, cluster, related));
    Ok(Outcome::Driven(report, Seen { guest, topology, is_watched, placement }.into()))
}

/// Fails with the state of the build until the machine's site has its prepared image. With a `place`,
/// no copy of it can get there.
async fn prepare_image(
    context: &Context,
    object: &ProxmoxMachine,
    related: &RelatedObjects,
    binding: &Binding,
    place: Option<(&NodeName, &Storages)>,
) -> Result<(), ConditionDetail> {
    related.machine_to_make()?;
    let domain = &topology::domain_of(object, related, binding)?;
    let new_vm = &context.new_vm(object, related.proxmox_cluster()?, domain, 0)?;
    let instance_type = context.instance_type(object);
    let common = &capve_spec::machine::sized_if_possible(object, instance_type.as_deref())
        .in_domain(&domain.network);
    let site = &connection::connect(context, object.namespace_name(), &domain.site).await?;
    ImageRequest { context, site, object, common, domain, new_vm }.require(place).await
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
