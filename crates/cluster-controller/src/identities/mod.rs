//! Reconciles ProxmoxClusterIdentities: holds their Secrets, checks their Proxmox, and outlives
//! their users.

mod status;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::{ProxmoxClusterIdentity, conditions::Reason, keys};
use capve_controller::{
    Context, claim,
    credentials::{self, Login, Server},
    identity::{self, SiteUser},
    secret_finalizer,
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Cache, Object, Running, Shutdown, is_paused};
use capve_vm::Owner;
use futures::StreamExt;
use kube::{
    Resource, ResourceExt,
    runtime::{Controller, controller::Action, reflector::ObjectRef},
};
use serde_json::json;

const RECHECK_HEALTHY: Duration = Duration::from_secs(60);
const RECHECK_FAULTY: Duration = Duration::from_secs(10);

/// Runs until `shutdown`, and then until the reconciles under way have ended. It needs no Cluster API.
pub fn run_identities(context: Arc<Context>, shutdown: Shutdown) -> Running {
    Box::pin(async move {
        let own = context.identities.changes().map(|change| Ok((*change.object).clone()));
        let by_secret = identity::with_changed_secret(&context).map(|it| ObjectRef::from_obj(&*it));
        let measured = async |cached: Arc<_>, context: Arc<Context>| {
            context.measure(&*cached, reconcile(&cached, &context)).await
        };
        Controller::for_stream(own, context.identities.store.clone())
            .reconcile_on(by_secret)
            .graceful_shutdown_on(shutdown)
            .run(
                measured,
                |object, error, context| context.retries.after_failure(&*object, error),
                context,
            )
            .for_each(|_| async {})
            .await;
    })
}

#[tracing::instrument(name = "ProxmoxClusterIdentity", level = "error", skip_all, fields(object = cached.metadata.name))]
async fn reconcile(cached: &ProxmoxClusterIdentity, context: &Context) -> kube::Result<Action> {
    let Some(mut object) = cached.reread(&context.client).await? else {
        return Ok(Action::await_change());
    };
    if is_paused(&object, None) {
        status::report(context, &object, None).await?;
        return Ok(Action::await_change());
    }
    let mut users = users_in(context, &context.proxmox_clusters, keys::CLUSTER_FINALIZER, &object);
    users.extend(users_in(context, &context.vms, keys::VM_FINALIZER, &object));
    if !object.is_deleting() {
        object = object.set_finalizer(&context.client, &finalizer(context), true).await?;
    } else if users.is_empty() {
        release(context, &object).await?;
        return Ok(Action::await_change());
    }

    let login = hold_secret(context, &object).await?;
    let namespaces = BTreeSet::from_iter(users.iter().map(|user| user.namespace.as_str()));
    let mut health = status::examine_site(context, &object, login, &namespaces).await;
    if let Some(user) = users.iter().map(Owner::to_string).min().filter(|_| object.is_deleting()) {
        let message = format!("it stays, and works, until no object names it; {user} still does");
        health.version = health.version.and(Err(ConditionDetail::new(Reason::Deleting, message)));
    }
    let is_healthy = status::report(context, &object, Some(health)).await?;
    Ok(Action::requeue(if is_healthy { RECHECK_HEALTHY } else { RECHECK_FAULTY }))
}

/// The objects that name `identity`, and that may use it or have made something with it.
fn users_in<K: SiteUser>(
    context: &Context,
    cache: &Cache<K>,
    finalizer: &str,
    identity: &ProxmoxClusterIdentity,
) -> Vec<Owner> {
    let name = identity.name_any();
    let users = cache.store.state_filter(|user| {
        user.names_identity(&name)
            && (user.has_finalizer(finalizer)
                || identity::allows(context, identity, user.namespace_name()))
    });
    users.iter().map(|user| claim::owner(&**user)).collect()
}

/// Each manager knows only the users in its own scope, so each has a finalizer of its own.
fn finalizer(context: &Context) -> String {
    format!("{}{}", keys::IDENTITY_FINALIZER, context.scope.suffix())
}

async fn release(context: &Context, object: &ProxmoxClusterIdentity) -> kube::Result<()> {
    let mut finalizers = object.finalizers_with(&finalizer(context), false);
    // A manager of everything also removes what another has left, as before a move.
    if context.scope.suffix().is_empty() {
        finalizers.retain(|name| !name.starts_with(keys::IDENTITY_FINALIZER));
    }
    if finalizers != object.finalizers() {
        let patch = json!({"metadata": {"finalizers": finalizers}});
        object.patch_unchanged(&context.client, patch).await?;
    }
    Ok(())
}

/// Makes the identity an owner of its Secret. `clusterctl move` then copies that, and leaves it
/// for the namespaces that stay.
async fn hold_secret(
    context: &Context,
    object: &ProxmoxClusterIdentity,
) -> kube::Result<Result<Login, ConditionDetail>> {
    let login = credentials::login(context, Server::of_identity(context, object)).await;
    if let Ok(Login { secret, .. }) = &login {
        secret_finalizer::hold(context, secret, object.owner_ref(&())).await?;
    }
    Ok(login)
}
