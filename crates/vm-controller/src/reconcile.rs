//! What is particular to a ProxmoxVM in a reconcile.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::{ProxmoxVM, conditions::Reason, vm::NamedSite};
use capve_cloudinit::Bootstrap;
use capve_controller::{
    Context, abandoned,
    builds::{self, ImageRequest},
    claim,
    cleanup::Cleanup,
    ipam,
    reconciler::{KindReconciler, Outcome},
};
use capve_diagnosis::ConditionDetail;
use capve_driver::{AddressWatch, Driver, Report, may_have_vm_of};
use capve_runtime::{Cache, Object, is_paused};
use capve_site::{Site, Wake};
use capve_spec::{
    AddressRequest, CommonSpec, ResolvedFailureDomain, SeedInputs, SpecContext, fields,
};
use capve_vm::{Binding, Desired, Goal, Stage};
use tracing::Span;

use crate::{
    abandon, addresses,
    build::{self, BuildState},
    owner::{ProxmoxVmOwner, gather, user_data},
    site_selection,
    status::{self, Comparison, Seen},
};

pub struct VmReconciler;

pub struct ObjectState {
    driver: Driver,
    addresses: AddressWatch,
    cleanup: Cleanup,
    build: BuildState,
}

#[async_trait]
impl KindReconciler for VmReconciler {
    type Kind = ProxmoxVM;
    type State = ObjectState;
    type Seen = Seen;

    fn cache(context: &Context) -> &Cache<ProxmoxVM> {
        &context.vms
    }

    fn span(object: &ProxmoxVM) -> Span {
        let metadata = &object.metadata;
        tracing::error_span!("ProxmoxVM", namespace = metadata.namespace, object = metadata.name)
    }

    fn new_state(&self, wake: Wake) -> ObjectState {
        ObjectState {
            addresses: AddressWatch::new(wake.clone()),
            build: BuildState::new(wake.clone()),
            cleanup: Cleanup::new(wake.clone()),
            driver: Driver::new(wake),
        }
    }

    fn is_settled(object: &ProxmoxVM) -> bool {
        status::is_up_to_date(object)
    }

    fn reserve(context: &Context, object: &ProxmoxVM) {
        if abandon::is_abandonment_record(object) {
            abandoned::enter(context, object);
        }
        if let Ok(Some(claim)) = claim::stored(object) {
            context.sites.reservations().insert(&claim, capve_spec::vm::footprint(object));
        }
    }

    fn forget(context: &Context, object: &ProxmoxVM) {
        if abandon::is_abandonment_record(object) {
            abandoned::forget(context, object);
        }
    }

    async fn advance(
        context: &Context,
        object: &mut ProxmoxVM,
        state: &mut ObjectState,
    ) -> kube::Result<Option<Outcome<Seen>>> {
        let is_paused = is_paused(object, None);
        ipam::set_paused(context, object, &address_requests(object), is_paused).await?;
        if is_paused {
            Ok(Some(Outcome::Paused))
        } else if abandon::is_abandonment_record(object) {
            Ok(abandon::advance(context, object, &mut state.cleanup).await?.map(Outcome::Held))
        } else {
            let mut driven = drive(context, object, state).await;
            if let Some(build) = builds::build_of(object).filter(|_| !object.is_deleting()) {
                let seen = driven.as_mut().ok().map(|(site, report, _)| (&**site, report));
                driven = state.build.advance(context, object, build, seen).await.and(driven);
            }
            Ok(Some(match driven {
                Ok((_, report, seen)) => Outcome::Driven(report.into(), seen.into()),
                Err(detail) => Outcome::Held(detail),
            }))
        }
    }

    fn abandon_after(_: &Context, object: &ProxmoxVM) -> Option<Duration> {
        builds::build_of(object).map(|_| build::ABANDON_AFTER)
    }

    /// A VM that stays keeps its addresses.
    async fn release(context: &Context, object: &ProxmoxVM, report: &Report) -> kube::Result<()> {
        let requests = address_requests(object);
        match &report.claim {
            Some(claim) if report.is_vm_present => {
                ipam::hand_over(
                    context,
                    object,
                    &requests,
                    None::<&ProxmoxVM>,
                    &claim.uuid.to_string(),
                )
                .await
            }
            _ => ipam::release(context, object, &requests).await,
        }
    }

    async fn abandon(context: &Arc<Context>, object: &ProxmoxVM) -> kube::Result<bool> {
        if abandon::is_abandonment_record(object) {
            return Ok(false);
        }
        let binding = binding(object).unwrap_or(Binding::Nothing);
        abandon::hand_over(context, &with_adoption(object, &binding)).await?;
        Ok(true)
    }

    async fn write_status(
        context: &Context,
        object: &ProxmoxVM,
        outcome: &Outcome<Seen>,
    ) -> kube::Result<()> {
        let (mut status, changed) = status::derive(object, outcome);
        if object.status.as_ref() != Some(&status) {
            status.claim = claim::for_status(object);
        }
        context.report(object, &object.status, &status, changed).await
    }
}

fn address_requests(object: &ProxmoxVM) -> Vec<AddressRequest> {
    CommonSpec::of_vm(&object.spec).address_requests()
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
) -> Result<(Arc<Site>, Report, Seen), ConditionDetail> {
    let binding = binding(object)?;
    let read = with_adoption(object, &binding);
    let is_unmade = !read.is_deleting() && !binding.has_run();
    let mut spec = None;
    let mut seed_inputs = None;
    let mut first_boot = None;
    let mut seed_removable = false;
    let mut address_detail = None;
    // A spec that cannot be used must not keep its object from going.
    if !read.is_deleting() {
        spec = Some(capve_spec::vm::vm_spec(&read)?);
        let mut bootstrap = None;
        if is_unmade {
            let is_born = binding.claim().is_some_and(|claim| claim.stage > Stage::Claimed);
            seed_inputs = gather(context, &read, is_born).await?;
            bootstrap = seed_inputs.as_ref().map(|inputs| inputs.bootstrap.clone());
        } else if capve_spec::vm::has_seed(&read.spec) {
            // Its Secret may go once the VM has been made.
            bootstrap = user_data(context, &read).await.ok();
        }
        seed_removable = bootstrap.as_ref().is_some_and(Bootstrap::is_cloud_config);
        let network = match &seed_inputs {
            Some(inputs) => Ok(inputs.network.clone()),
            None => ipam::network(context, &read, &CommonSpec::of_vm(&read.spec), true).await,
        };
        match network {
            Ok(network) => {
                let owner = claim::owner(&read);
                first_boot =
                    Some(capve_spec::vm::first_boot(&read, &owner, &network, bootstrap.as_ref())?);
            }
            Err(detail) if detail.reason == Reason::InvalidSpec => return Err(detail),
            // The guest keeps what it has, whatever has become of the claims.
            Err(detail) => address_detail = Some(detail),
        }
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
            ..claim::desired(context, &read, &entry.site, binding.clone(), goal)?
        })
    };
    let selected = match binding.claim() {
        Some(claim) => site_selection::of_claim(context, &read, claim).await?,
        None => site_selection::find(context, &read, want_at).await?,
    };

    let want = want_at(selected.entry)?;
    let to_prepare = want.goal.new_vm().filter(|it| it.source.prepared().is_some()).cloned();
    let prepare_image = async |new_vm, place| {
        let domain =
            &ResolvedFailureDomain { site: selected.entry.site.clone(), ..Default::default() };
        let (site, common) = (&selected.site, &CommonSpec::of_vm(&read.spec));
        ImageRequest { context, site, object: &read, common, domain, new_vm }.require(place).await
    };
    // An object that is restored from Git needs no image to find its VM again.
    if let (Some(new_vm), Binding::Nothing) = (&to_prepare, &binding)
        && !may_have_vm_of(&selected.site, &want).await?
    {
        prepare_image(new_vm, None).await?;
    }
    let mut vm_owner = ProxmoxVmOwner { context, object, seed_inputs };
    let mut report = state.driver.advance(&selected.site, want, &mut vm_owner).await;
    if let (Some(new_vm), Some(place)) = (&to_prepare, builds::unprepared_place(&report)) {
        prepare_image(new_vm, Some(place)).await?;
    }
    let mut comparison = None;
    if let (Some(spec), Some(claim), Some(vm)) = (spec, report.started_claim(), &report.vm) {
        let (addresses, recheck) =
            addresses::look(&mut state.addresses, object, &selected.site, claim, vm).await;
        let spec = spec.bound_to(claim, &vm.config);
        let mut differences = spec.differences(claim, vm, selected.site.reader.is_root());
        differences.extend(first_boot.iter().flat_map(|wanted| wanted.differences(claim, vm)));
        comparison = Some(Comparison {
            differences,
            pending: spec.pending(claim, vm),
            wanted_power: spec.power,
            addresses,
        });
        report.retry_after = report.retry_after.into_iter().chain(recheck).min();
    }
    let seen = Seen {
        site: selected.entry.name.clone(),
        comparison,
        address_detail,
        is_watched: capve_spec::vm::footprint(object).affinity.is_watched(),
        placement: context.violations.of(&claim::owner(object)),
    };
    Ok((selected.site, report, seen))
}
