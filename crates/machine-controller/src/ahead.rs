//! Prepares a machine template's image on every node before a machine needs it there.

use std::sync::Arc;

use capve_api::{
    ProxmoxCluster, ProxmoxMachine, ProxmoxMachineTemplate, capi::Cluster, conditions::Reason,
    keys, template::PreparedVersion,
};
use capve_controller::{Context, builds::ImageRequest, claim, connection, images};
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Object, is_paused};
use capve_site::{Error, Readiness, SourceError, Wake, intervals::POLL_INTERVAL};
use capve_spec::{ResolvedFailureDomain, SpecContext, fields::owner_name};
use capve_vm::{Binding, BlockReason, Goal};
use kube::ResourceExt;

/// Takes the next step for each version that `template` asks for, and returns how each stands.
pub async fn advance(context: &Context, template: &ProxmoxMachineTemplate) -> Vec<PreparedVersion> {
    let mut states = Vec::new();
    for version in images::versions_ahead(context, template) {
        let mut state = PreparedVersion::default();
        let result = match &version {
            Ok(version) => prepare(context, template, version).await,
            Err(_) => Err(ConditionDetail::invalid(
                &format!("annotation {}", keys::PREPARE_AHEAD),
                "it must be true, or list versions such as v1.36.3",
            )),
        };
        state.version = version.unwrap_or_else(|text| text);
        state.ready = result.is_ok();
        state.message = result.err().map(|detail| detail.message);
        states.push(state);
    }
    states
}

async fn prepare(
    context: &Context,
    template: &ProxmoxMachineTemplate,
    version: &str,
) -> Result<(), ConditionDetail> {
    if template.spec.template.spec.image.preparation.is_none() {
        return Err(ConditionDetail::invalid("image", "it has no preparation"));
    }
    let cluster = cluster_of(context, template)?;
    let mut result = Ok(());
    for domain in ResolvedFailureDomain::all(&cluster) {
        result = result.and(prepare_in(context, template, version, &cluster, &domain).await);
    }
    result
}

fn cluster_of(
    context: &Context,
    template: &ProxmoxMachineTemplate,
) -> Result<Arc<ProxmoxCluster>, ConditionDetail> {
    let waiting = |message: String| ConditionDetail::new(Reason::WaitingForOwner, message);
    let label = template.labels().get(keys::capi::CLUSTER_NAME).map(String::as_str);
    let name = owner_name::<Cluster>(template).or(label).ok_or_else(|| {
        waiting(format!(
            "no Cluster uses the template; give it the label {}",
            keys::capi::CLUSTER_NAME
        ))
    })?;
    let cluster = context.clusters.get(template.namespace_name(), name);
    let active = cluster.filter(|it| !it.is_deleting() && !is_paused(template, Some(it)));
    (active.and_then(|cluster| context.infrastructure_of(&cluster)))
        .ok_or_else(|| waiting(format!("the Cluster {name} is missing, paused or being deleted")))
}

async fn prepare_in(
    context: &Context,
    template: &ProxmoxMachineTemplate,
    version: &str,
    cluster: &ProxmoxCluster,
    domain: &ResolvedFailureDomain,
) -> Result<(), ConditionDetail> {
    let mut machine =
        ProxmoxMachine::new(&template.name_any(), template.spec.template.spec.clone());
    machine.metadata.namespace = template.namespace();
    machine.metadata.annotations =
        template.spec.template.metadata.as_ref().and_then(|it| it.annotations.clone());
    let instance_type = context.instance_type(&machine);
    let spec_context = SpecContext {
        instance_type: instance_type.as_deref(),
        kubernetes_version: Some(version),
        installation: context.installation(cluster),
        now: context.sites.now(),
        seed_digest: 0,
    };
    let goal = Goal::Provision(capve_spec::machine::new_vm(&machine, domain, spec_context)?.into());
    let want = claim::desired(context, &machine, &domain.site, Binding::Nothing, goal)?;
    if let Some(refusal) = want.restrictions.and_then(|it| it.refusal) {
        return Err((&BlockReason::Refused(refusal)).into());
    }
    let Goal::Provision(mut new_vm) = want.goal else { return Ok(()) };
    if new_vm.source.prepared().is_none() {
        return Ok(());
    }
    let site = connection::connect(context, template.namespace_name(), &domain.site).await?;
    site.fit_pool(&mut new_vm).await?;
    let common = capve_spec::machine::sized_if_possible(&machine, instance_type.as_deref())
        .in_domain(&domain.network);
    let request = ImageRequest {
        context,
        site: &site,
        object: template,
        common: &common,
        domain,
        new_vm: &new_vm,
    };
    request.require(None).await?;

    // The template is looked at again after a pause, and nobody waits for it.
    let wake: Wake = Arc::new(|| {});
    let wanted = site.request_for(&new_vm).await?;
    let mut result = Ok(());
    for name in site.reader.inventory(POLL_INTERVAL).await?.online_nodes() {
        let Some(node) = site.placer.node(name).await? else { continue };
        let Ok(storages) = site.shared.scheduler.storages_on(&wanted, &node) else { continue };
        result = result.and(match site.images.prepare(&new_vm, &storages, &node, &wake).await {
            Ok(Readiness::Ready(_)) => Ok(()),
            Ok(Readiness::Awaiting(..)) => Err(ConditionDetail::new(
                Reason::BuildingTemplate,
                format!("copying the image to {name}"),
            )),
            Err(Error::Source(SourceError::Unprepared)) => {
                request.require(Some((name, &storages))).await
            }
            Err(error) => Err(error.into()),
        });
    }
    result
}
