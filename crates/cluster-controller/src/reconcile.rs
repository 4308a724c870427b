//! One pass over a ProxmoxCluster.

use std::{sync::Arc, time::Duration};

use capve_api::{ProxmoxCluster, ProxmoxMachine, capi::Cluster, conditions::Reason, keys};
use capve_controller::{Context, Finding, Object, credentials, is_paused, owner_name, site_spec};
use capve_site::Health;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, api::ListParams, runtime::controller::Action};

use crate::status::{self, Outcome};

const OLDEST_RELEASE: (u32, u32) = (8, 4);
const RECHECK_HEALTHY: Duration = Duration::from_secs(60);
const RECHECK_FAULTY: Duration = Duration::from_secs(10);

#[tracing::instrument(name = "ProxmoxCluster", level = "error", skip_all, fields(namespace = cached.metadata.namespace, object = cached.metadata.name))]
pub async fn reconcile(cached: Arc<ProxmoxCluster>, context: Arc<Context>) -> kube::Result<Action> {
    let Some(mut object) = cached.reread(&context.client).await? else {
        return Ok(Action::await_change());
    };
    let managed_elsewhere = [object.annotations(), object.labels()]
        .iter()
        .any(|keys| keys.contains_key(keys::capi::MANAGED_BY));
    if managed_elsewhere || object.is_moving() {
        return Ok(Action::await_change());
    }

    let cluster_name = owner_name::<Cluster>(&object).map(String::from);
    let cluster =
        cluster_name.as_ref().and_then(|name| context.clusters.get(object.namespace_name(), name));
    let secret =
        credentials::target(object.namespace_name(), &object.spec.site.server_ref.secret_ref);
    let outcome = if is_paused(&object, cluster.as_deref()) {
        Outcome::Paused
    } else if object.is_deleting() {
        let machines = count_machines(&context, &object, cluster_name).await?;
        if machines == 0 {
            credentials::release(&context, &object, &secret, true).await?;
            object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, false).await?;
            return Ok(Action::await_change());
        }
        let message =
            format!("waiting for its ProxmoxMachines to go, of which {machines} are left");
        Outcome::NotReady(Finding::new(Reason::Deleting, message))
    } else if let Some(cluster) = cluster {
        object = object.set_finalizer(&context.client, keys::CLUSTER_FINALIZER, true).await?;
        let outcome = match credentials::find(
            &context,
            object.namespace_name(),
            &object.spec.site.server_ref.secret_ref,
        )
        .await
        {
            Ok(found) => {
                credentials::hold(&context, &object, &cluster.name_any(), &found).await?;
                check(&context, &object, &found)
                    .await
                    .map_or_else(Outcome::NotReady, Outcome::Connected)
            }
            Err(finding) => Outcome::NotReady(finding),
        };
        credentials::release(&context, &object, &secret, false).await?;
        outcome
    } else {
        Outcome::NotReady(Finding::new(
            Reason::WaitingForOwner,
            "waiting for a Cluster whose infrastructureRef names this object",
        ))
    };

    let healthy = status::report(&context, &object, outcome).await?;
    Ok(Action::requeue(if healthy { RECHECK_HEALTHY } else { RECHECK_FAULTY }))
}

async fn check(
    context: &Context,
    object: &ProxmoxCluster,
    secret: &Secret,
) -> Result<Health, Finding> {
    let site = site_spec::connect(context, &object.spec.site, secret)?;
    let health = site
        .health(&site_spec::storages(&object.spec.site)?)
        .await
        .map_err(|error| Finding::from(&error))?;
    if health.version.release < OLDEST_RELEASE {
        let message = format!(
            "Proxmox VE {} cannot import cloud images through its API; upgrade to 8.4 or later",
            health.version
        );
        return Err(Finding::new(Reason::UnsupportedVersion, message));
    }
    Ok(health)
}

/// Asks the API server: the cache leaves out machines that another manager handles.
async fn count_machines(
    context: &Context,
    object: &ProxmoxCluster,
    cluster_name: Option<String>,
) -> kube::Result<usize> {
    // Deleting a Cluster without its dependents strips the owner, and leaves the label.
    let Some(name) =
        cluster_name.or_else(|| object.labels().get(keys::capi::CLUSTER_NAME).cloned())
    else {
        return Ok(0);
    };
    let machines =
        Api::<ProxmoxMachine>::namespaced(context.client.clone(), object.namespace_name());
    let of_cluster = ListParams::default().labels(&format!("{}={name}", keys::capi::CLUSTER_NAME));
    Ok(machines.list_metadata(&of_cluster).await?.items.len())
}
