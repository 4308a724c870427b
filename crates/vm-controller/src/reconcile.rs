//! One reconcile of a ProxmoxVM.

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxVM, keys, vm::NamedSite};
use capve_cloudinit::Bootstrap;
use capve_controller::{ConditionDetail, Context, Object, claim, events, is_paused};
use capve_site::Progress;
use capve_spec::{
    CommonSpec, SeedInputs, SpecContext,
    fields::{self, is_annotated_true},
};
use capve_vm::{Binding, Desired, Goal};
use kube::runtime::controller::Action;

use crate::{
    ObjectState, Vms, abandon,
    owner::{ProxmoxVmOwner, gather, user_data},
    site_selection,
    status::{self, Comparison, Driven, Outcome},
};

/// For what is missing or wrong in Kubernetes, and for a VM that fits on no site.
const RECHECK: Duration = Duration::from_secs(15);

pub async fn reconcile(cached: Arc<ProxmoxVM>, vms: Arc<Vms>) -> kube::Result<Action> {
    let can_wait = status::is_up_to_date(&cached) && !cached.is_deleting();
    vms.low_priority
        .run(can_wait, || vms.context.measure(&*cached, reconcile_object(&cached, &vms)))
        .await
}

#[tracing::instrument(name = "ProxmoxVM", level = "error", skip_all, fields(namespace = cached.metadata.namespace, object = cached.metadata.name))]
async fn reconcile_object(cached: &ProxmoxVM, vms: &Vms) -> kube::Result<Action> {
    let context = &*vms.context;
    let Some(mut object) = cached.reread(&context.client).await? else {
        return Ok(Action::await_change());
    };
    if object.is_moving() || (object.is_deleting() && !object.has_finalizer(keys::VM_FINALIZER)) {
        return Ok(Action::await_change());
    }
    claim::restore(context, &mut object).await?;
    let outcome = if is_paused(&object, None) {
        Outcome::Paused
    } else if abandon::is_abandonment_record(&object) {
        let mut state = vms.states.lock(&object, ObjectState::new).await;
        match abandon::advance(context, &mut object, &mut state.cleanup).await? {
            Some(detail) => Outcome::Held(detail),
            None => return Ok(Action::await_change()),
        }
    } else {
        let mut state = vms.states.lock(&object, ObjectState::new).await;
        let driven = drive(context, &mut object, &mut state).await;
        driven.map_or_else(Outcome::Held, |driven| Outcome::Driven(driven.into()))
    };

    let retry_after = match &outcome {
        Outcome::Paused => None,
        Outcome::Held(_) => Some(RECHECK),
        Outcome::Driven(driven) => {
            events::announce(context, &object, &driven.report).await;
            if driven.report.progress == Progress::Released {
                object.set_finalizer(&context.client, keys::VM_FINALIZER, false).await?;
                return Ok(Action::await_change());
            }
            claim::finish_take_over(context, &mut object, &driven.report).await?;
            driven.report.retry_after
        }
    };
    if object.is_deleting()
        && is_annotated_true(&object, keys::ABANDON)
        && !abandon::is_abandonment_record(&object)
        && outcome.is_stuck()
    {
        let binding = binding(&object).unwrap_or(Binding::Nothing);
        abandon::hand_over(&vms.context, &with_adoption(&object, &binding)).await?;
        object.set_finalizer(&context.client, keys::VM_FINALIZER, false).await?;
        return Ok(Action::await_change());
    }
    let (mut status, changed) = status::derive(&object, &outcome);
    if object.status.as_ref() != Some(&status) {
        status.claim = claim::for_status(&object);
    }
    context.report(&object, &object.status, &status, changed).await?;
    Ok(retry_after.map_or(Action::await_change(), Action::requeue))
}

fn binding(object: &ProxmoxVM) -> Result<Binding, ConditionDetail> {
    Ok(match (claim::stored(object)?, &object.spec.adopt) {
        (Some(claim), _) => Binding::Claim(claim.into()),
        (None, Some(adopt)) => Binding::Adoptee {
            vmid: fields::vmid("adopt.vmID", adopt.vm_id)?,
            name: adopt.name.clone(),
        },
        (None, None) => Binding::Nothing,
    })
}

/// The object as it is to be read. An adopted VM stays one, even if `adopt` has left the spec.
fn with_adoption(object: &ProxmoxVM, binding: &Binding) -> ProxmoxVM {
    let mut object = object.clone();
    if binding.claim().is_some_and(|claim| claim.adopted) {
        object.spec.adopt.get_or_insert_default();
    }
    object
}

async fn drive(
    context: &Context,
    object: &mut ProxmoxVM,
    state: &mut ObjectState,
) -> Result<Driven, ConditionDetail> {
    let binding = binding(object)?;
    let read = with_adoption(object, &binding);
    let is_unmade = !read.is_deleting() && !binding.has_run();
    let mut spec = None;
    let mut seed_inputs = None;
    let mut first_boot = None;
    let mut seed_removable = false;
    // A spec that cannot be used must not keep its object from going.
    if !read.is_deleting() {
        spec = Some(capve_spec::vm::vm_spec(&read)?);
        let mut bootstrap = None;
        if is_unmade {
            seed_inputs = gather(context, &read).await?;
            bootstrap = seed_inputs.as_ref().map(|inputs| inputs.bootstrap.clone());
        } else if capve_spec::vm::has_seed(&read.spec) {
            // Its Secret may go once the VM has been made.
            bootstrap = user_data(context, &read).await.ok();
        }
        seed_removable = bootstrap.as_ref().is_some_and(Bootstrap::is_cloud_config);
        let network = CommonSpec::of_vm(&read.spec).network(&Default::default())?;
        let owner = claim::owner(&read);
        first_boot = Some(capve_spec::vm::first_boot(&read, &owner, &network, bootstrap.as_ref())?);
    }
    let spec_context = SpecContext {
        installation: &context.scope.installation,
        now: context.sites.now(),
        seed_digest: seed_inputs.as_ref().map_or(0, SeedInputs::digest),
        ..SpecContext::default()
    };
    let want_at = |entry: &NamedSite| {
        let goal = if is_unmade {
            Goal::Provision(capve_spec::vm::new_vm(&read, &entry.site, spec_context)?.into())
        } else if read.is_deleting() {
            Goal::Delete(capve_spec::vm::teardown(&read))
        } else {
            let ha = capve_spec::vm::ha_spec(&read).map(Box::new);
            Goal::Maintain { joined: false, ha, spec: spec.clone().map(Box::new) }
        };
        Ok(Desired {
            seed_removable,
            first_boot: first_boot.clone(),
            domain: Some(entry.name.clone()),
            may_be_enrolled: read.spec.high_availability.is_some(),
            concurrency: capve_spec::site::concurrency(&entry.site),
            ..claim::desired(context, &read, binding.clone(), goal)?
        })
    };
    let selected = match binding.claim() {
        Some(claim) => site_selection::of_claim(context, &read, claim).await?,
        None => site_selection::find(context, &read, want_at).await?,
    };

    let want = want_at(selected.entry)?;
    let mut vm_owner = ProxmoxVmOwner { context, object, seed_inputs };
    let mut report = state.driver.advance(&selected.site, want, &mut vm_owner).await;
    let mut comparison = None;
    if let (Some(spec), Some(claim), Some(vm)) = (spec, report.started_claim(), &report.vm) {
        let (addresses, recheck) = state.addresses.look(object, &selected.site, claim, vm).await;
        let spec = spec.bound_to(claim, &vm.config);
        let mut differences = spec.differences(claim, vm, selected.site.is_root());
        differences.extend(first_boot.iter().flat_map(|wanted| wanted.differences(claim, vm)));
        comparison = Some(Comparison {
            differences,
            pending: spec.pending(claim, vm),
            wanted_power: spec.power,
            addresses,
        });
        report.retry_after = report.retry_after.into_iter().chain(recheck).min();
    }
    Ok(Driven { site: selected.entry.name.clone(), report, comparison })
}
