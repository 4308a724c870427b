//! What is done for a ProxmoxVM that is the builder of a prepared image, besides keeping its VM.

use std::time::Duration;

use capve_api::{ProxmoxVM, conditions::Reason, keys};
use capve_controller::{Context, claim, images};
use capve_diagnosis::ConditionDetail;
use capve_driver::{BuildWatch, Progress, Report, past_tasks};
use capve_proxmox::{Error as ProxmoxError, Power, VolumeId};
use capve_runtime::Object;
use capve_site::{Builder, Readiness, Site, Wake, intervals::POLL_INTERVAL};
use capve_vm::{
    Binding, Build, BuildFailure, BuildPhase, BuildStep, Goal, Identity, ImageId, ObservedBuild,
    Verdict, Vm, plan_build,
};
use kube::ResourceExt;
use serde_json::json;

/// How long the deletion of a builder waits for a dead node. The next builder needs its name.
pub const ABANDON_AFTER: Duration = Duration::from_secs(60);

pub struct BuildState {
    watch: BuildWatch,
    wake: Wake,
}

impl BuildState {
    pub fn new(wake: Wake) -> Self {
        Self { watch: BuildWatch::new(wake.clone()), wake }
    }

    /// Takes the next step of `build`, and notes in `report` when to come back and what has failed.
    /// Without a site and a report, as when the builder waits for an address, it can only end.
    pub async fn advance(
        &mut self,
        context: &Context,
        object: &mut ProxmoxVM,
        build: Build,
        driven: Option<(&Site, &mut Report)>,
    ) -> Result<(), ConditionDetail> {
        if let BuildPhase::Failed(cause) = &build.phase {
            context.build_failures.note(object, build.earlier_failures.saturating_add(1), cause);
        }
        let image = ImageId::of_recipe(&build.recipe, object.namespace_name());
        let mut seen = ObservedBuild {
            is_needed: images::is_in_use(context, &image),
            has_requester: context.has(&build.requester),
            ..ObservedBuild::default()
        };
        if !seen.is_needed {
            context.build_failures.forget(object);
        }
        let now = context.sites.now();
        let Some((site, report)) = driven else {
            let step = plan_build(&build, &seen, now);
            return carry_out(context, object, build, step, "").await;
        };

        let claim = report.started_claim().cloned();
        let vm = report.vm.clone();
        seen.vm = claim.as_ref().zip(vm.as_ref());
        seen.is_lost = report.is_gone() || is_node_down(site, report).await;
        if let (BuildPhase::Running, Some((_, vm))) = (&build.phase, seen.vm) {
            match self.watch.verdict(site, vm).await {
                Ok(verdict) => seen.verdict = verdict,
                Err(denied) => {
                    seen.verdict = Verdict::Unheard;
                    report.progress = Progress::Failed(denied.into());
                }
            }
        }
        let next = self.watch.time_left();
        report.retry_after = Some(report.retry_after.map_or(next, |own| own.min(next)));

        let mut step = plan_build(&build, &seen, now);
        if let (BuildStep::ReadTasks, Some((claim, vm))) = (&step, seen.vm) {
            // The VM comes first, so that the tasks show any start that it has had by then.
            let fresh = site.reader.read_vm(&vm.node, vm.vmid).await?;
            let tasks = past_tasks(site, &vm.node, vm.vmid).await?;
            let uid = object.uid().unwrap_or_default();
            let identity = Identity::of(&fresh.config, claim, &context.scope.installation, &uid);
            let vm = (identity == Identity::Ours).then_some((claim, &fresh));
            step = plan_build(&build, &ObservedBuild { vm, tasks: Some(&tasks), ..seen }, now);
            if let BuildStep::Publish(disk) = &step {
                match self.publish(context, site, object, &build, &fresh, disk).await? {
                    Ok(Readiness::Ready(_)) => step = succeed(context, object).await,
                    Ok(Readiness::Awaiting(..)) => {}
                    Err(error) => report.progress = Progress::Failed(error),
                }
            }
        }
        let details = match (&step, &vm) {
            (BuildStep::Fail(BuildFailure::Guest(_) | BuildFailure::Overdue), Some(vm)) => {
                quote(site, vm).await
            }
            _ => String::new(),
        };
        carry_out(context, object, build, step, &details).await
    }

    async fn publish(
        &self,
        context: &Context,
        site: &Site,
        object: &ProxmoxVM,
        build: &Build,
        vm: &Vm,
        disk: &VolumeId,
    ) -> Result<Result<Readiness, capve_site::Error>, ConditionDetail> {
        // The base joins the pool that the builder was made in.
        let entry = object.spec.sites.first().cloned().unwrap_or_default();
        let new_vm = capve_spec::vm::new_vm(object, &entry.site, Default::default())?;
        let goal = Goal::Provision(new_vm.into());
        let want = claim::desired(context, object, &entry.site, Binding::Nothing, goal)?;
        let (pool, original) = match want.goal {
            Goal::Provision(mut new_vm) => {
                site.fit_pool(&mut new_vm).await?;
                (new_vm.pool, new_vm.source.to_string())
            }
            _ => Default::default(),
        };
        let image = ImageId::of_recipe(&build.recipe, object.namespace_name());
        Ok(site
            .images
            .publish(&Builder { build, image, vm, disk, pool, original }, &self.wake)
            .await)
    }
}

async fn is_node_down(site: &Site, report: &Report) -> bool {
    let Some(claim) = report.started_claim().filter(|_| report.vm.is_none()) else { return false };
    let Ok(inventory) = site.reader.inventory(POLL_INTERVAL).await else { return false };
    !inventory.is_online(inventory.vms.get(&claim.vmid).map_or(&claim.node, |vm| &vm.node))
}

/// The guest's last words, or how to get them, as the end of a message.
async fn quote(site: &Site, vm: &Vm) -> String {
    match BuildWatch::last_words(site, vm).await {
        Ok(words) => format!(", after the guest had printed \"{words}\""),
        Err(ProxmoxError::Forbidden(_)) => {
            " (with `capve role --bootstrap-results`, the guest's output would show here)"
                .to_owned()
        }
        Err(_) => String::new(),
    }
}

async fn succeed(context: &Context, object: &ProxmoxVM) -> BuildStep {
    context.build_failures.forget(object);
    context.announce(object, "ImagePrepared", "the image is prepared, so this builder goes").await;
    BuildStep::End
}

/// Carries out a step that changes only the builder's object. `details` end the message of a failure.
async fn carry_out(
    context: &Context,
    object: &mut ProxmoxVM,
    build: Build,
    step: BuildStep,
    details: &str,
) -> Result<(), ConditionDetail> {
    let phase = match step {
        BuildStep::Wait | BuildStep::ReadTasks | BuildStep::Publish(_) => return Ok(()),
        BuildStep::End => {
            let preconditions =
                kube::api::Preconditions { uid: object.uid(), resource_version: None };
            let params = kube::api::DeleteParams::default().preconditions(preconditions);
            object.api(&context.client).delete(&object.name_any(), &params).await?;
            return Ok(());
        }
        BuildStep::Enter(phase) => phase,
        BuildStep::Fail(failure) => BuildPhase::Failed(format!("{failure}{details}")),
    };
    let build = Build { phase, since: context.sites.now(), ..build };
    let power = match build.power() {
        Some(Power::Running) => "Running",
        Some(_) => "Stopped",
        None => "Unmanaged",
    };
    let annotations = json!({keys::BUILD: json!(build).to_string()});
    let patch = json!({"metadata": {"annotations": annotations}, "spec": {"powerState": power}});
    *object = object.patch_unchanged(&context.client, patch).await?;
    if let BuildPhase::Failed(cause) = build.phase {
        context.warn(object, &ConditionDetail::new(Reason::PreparationFailed, cause)).await;
    }
    Ok(())
}
