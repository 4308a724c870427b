//! Reconciles machine templates: writes their capacity, and has their images prepared ahead of need.

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxMachineTemplate, keys};
use capve_controller::Context;
use capve_runtime::{Object, Shutdown, is_paused};
use futures::StreamExt;
use kube::{
    ResourceExt,
    runtime::{Controller, controller::Action},
};

use crate::ahead;

/// The pauses between looks at images that are being prepared ahead of need, and at those that have been.
const WHILE_PREPARING: Duration = Duration::from_secs(15);
const ONCE_PREPARED: Duration = Duration::from_secs(300);

pub async fn run(context: Arc<Context>, shutdown: Shutdown) {
    let own = context.machine_templates.changes().map(|change| Ok((*change.object).clone()));
    let by_instance_type =
        context.machine_templates.concerned_by(&context.instance_types, |change, template| {
            template.namespace_name() == change.object.namespace_name()
                && template.spec.template.spec.instance_type == change.object.metadata.name
        });
    let reconcile = async |template: Arc<_>, context: Arc<Context>| {
        context.measure(&*template, reconcile_object(&template, &context)).await
    };
    Controller::for_stream(own, context.machine_templates.store.clone())
        .reconcile_on(by_instance_type)
        .graceful_shutdown_on(shutdown)
        .run(
            reconcile,
            |object, error, context| context.retries.after_failure(&*object, error),
            context,
        )
        .for_each(|_| async {})
        .await;
}

async fn reconcile_object(
    template: &ProxmoxMachineTemplate,
    context: &Context,
) -> kube::Result<Action> {
    let spec = &template.spec.template.spec;
    let instance_type = (spec.instance_type.as_ref())
        .and_then(|name| context.instance_types.get(template.namespace_name(), name));
    let found = capve_spec::template_status(spec, instance_type.as_deref());
    if is_paused(template, None) || template.is_deleting() {
        return Ok(Action::await_change());
    }
    let mut status = found.clone().unwrap_or_default();
    let prepared = ahead::advance(context, template).await;
    let is_done = !prepared.is_empty() && prepared.iter().all(|version| version.ready);
    status.prepared = Some(prepared).filter(|versions| !versions.is_empty());
    if template.status.as_ref() != Some(&status) {
        template.write_status(&context.client, template.status.as_ref(), &status).await?;
        if let Err(error) = found {
            context.warn(template, &error.into()).await;
        }
    }
    Ok(match template.annotations().contains_key(keys::PREPARE_AHEAD) {
        true => Action::requeue(if is_done { ONCE_PREPARED } else { WHILE_PREPARING }),
        false => Action::await_change(),
    })
}
