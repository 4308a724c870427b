//! Writes each machine template's capacity into its status.

use std::sync::Arc;

use capve_api::ProxmoxMachineTemplate;
use capve_controller::Context;
use capve_runtime::{Object, Shutdown, is_paused};
use futures::StreamExt;
use kube::runtime::{Controller, controller::Action};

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
    let status = found.clone().unwrap_or_default();
    if template.status.as_ref() != Some(&status)
        && !is_paused(template, None)
        && !template.is_deleting()
    {
        template.write_status(&context.client, template.status.as_ref(), &status).await?;
        if let Err(error) = found {
            context.warn(template, &error.into()).await;
        }
    }
    Ok(Action::await_change())
}
