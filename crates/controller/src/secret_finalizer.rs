//! Keeps each credentials Secret for as long as a ProxmoxCluster, a ProxmoxVM or an identity needs it.
//!
//! All objects of one manager share one finalizer, as a thousand of them may name one Secret.

use std::{collections::HashSet, time::Duration};

use capve_api::{ProxmoxCluster, ProxmoxClusterIdentity, ProxmoxVM, keys};
use capve_runtime::Object;
use futures::{StreamExt, future::ready, stream};
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{
    Context, claim,
    credentials::{self, Server},
};

const RETRY: Duration = Duration::from_secs(2);

fn finalizer(name: &str) -> String {
    format!("{}{name}", keys::CREDENTIALS_FINALIZER_PREFIX)
}

fn own_finalizer(context: &Context) -> String {
    finalizer(&format!("in-use{}", context.scope.suffix()))
}

/// Gives `secret` the finalizer, and the labels that have it watched and moved along. With an
/// `owner`, it is also deleted with that.
pub async fn hold(
    context: &Context,
    secret: &Secret,
    owner: Option<OwnerReference>,
) -> kube::Result<()> {
    let result = try_to_hold(context, secret, &owner).await;
    // Objects that are made together race for it, and the cache may not show the winner yet.
    if result.is_err()
        && let Some(current) = secret.reread(&context.client).await?
    {
        return try_to_hold(context, &current, &owner).await;
    }
    result
}

async fn try_to_hold(
    context: &Context,
    secret: &Secret,
    owner: &Option<OwnerReference>,
) -> kube::Result<()> {
    let mut held = secret.clone();
    let own = own_finalizer(context);
    // The API server refuses a new finalizer on an object that is being deleted.
    if !secret.has_finalizer(&own) && !secret.is_deleting() {
        held.finalizers_mut().push(own);
    }
    for label in [keys::CREDENTIALS_LABEL, keys::capi::MOVE] {
        held.labels_mut().entry(label.to_owned()).or_default();
    }
    if let Some(owner) = owner
        && secret.owner_references().iter().all(|known| known.uid != owner.uid)
    {
        held.owner_references_mut().push(owner.clone());
    }
    if held.metadata != secret.metadata {
        let patch = json!({"finalizers": held.finalizers(), "labels": held.labels(), "ownerReferences": held.metadata.owner_references});
        secret.patch_unchanged(&context.client, json!({"metadata": patch})).await?;
    }
    Ok(())
}

/// An object that names Secrets.
struct User {
    namespace: String,
    named: Vec<ObjectRef<Secret>>,
    /// Those of them that lead to something that it has made.
    needed: Vec<ObjectRef<Secret>>,
    /// The finalizer that the first release gave its Secrets.
    first_finalizer: Option<String>,
}

impl User {
    fn of_cluster(cluster: &ProxmoxCluster) -> Self {
        let named = credentials::targets(cluster);
        let hash = Sha256::digest(claim::owner(cluster).to_string());
        Self {
            namespace: cluster.namespace_name().to_owned(),
            needed: if cluster.has_finalizer(keys::CLUSTER_FINALIZER) {
                named.clone()
            } else {
                Vec::new()
            },
            named,
            first_finalizer: Some(finalizer(&hex::encode(&hash[..8]))),
        }
    }

    fn of_vm(context: &Context, vm: &ProxmoxVM) -> Self {
        let site = vm.status.as_ref().and_then(|status| status.site.as_ref());
        let entries = vm
            .spec
            .sites
            .iter()
            .filter(|entry| Some(&entry.name) == site && entry.site.identity_ref.is_none());
        let namespace = vm.namespace_name();
        Self {
            namespace: namespace.to_owned(),
            named: credentials::targets(vm),
            needed: entries
                .map(|it| credentials::target(namespace, &it.site.server_ref.secret_ref))
                .collect(),
            first_finalizer: Some(finalizer(&format!("vms{}", context.scope.suffix()))),
        }
    }

    fn of_identity(context: &Context, identity: &ProxmoxClusterIdentity) -> Self {
        let server = Server::of_identity(context, identity);
        let named = vec![server.secret_name()];
        Self { namespace: server.namespace, needed: Vec::new(), named, first_finalizer: None }
    }
}

/// What is remembered of the objects that have been seen, some of which may have gone.
#[derive(Default)]
struct Seen {
    first_finalizers: HashSet<String>,
    /// The Secrets in namespaces that the cache does not cover.
    uncached: HashSet<ObjectRef<Secret>>,
}

/// Lets go of each Secret once no object needs it. It never ends.
pub async fn release_unused(context: &Context) {
    let clusters = (context.proxmox_clusters.changes())
        .filter(|change| ready(change.touches(credentials::targets)))
        .map(|change| Some(User::of_cluster(&change.object)));
    let vms = (context.vms.changes())
        .filter(|change| ready(change.touches(credentials::targets)))
        .map(|change| Some(User::of_vm(context, &change.object)));
    let secrets = context.secrets.changes().map(|_| None);
    let identities = (context.identities.changes())
        .filter(|change| ready(change.touches(|identity| &identity.spec.server_ref)))
        .map(|change| Some(User::of_identity(context, &change.object)));
    let users = stream::select(stream::select(clusters, vms), identities);
    let mut batches = stream::select(users, secrets).ready_chunks(1 << 16);
    let mut seen = Seen::default();
    while let Some(batch) = batches.next().await {
        for user in batch.into_iter().flatten() {
            seen.first_finalizers.extend(user.first_finalizer);
            if let Some(watched) = &context.scope.namespace {
                let others =
                    user.named.into_iter().filter(|it| it.namespace.as_ref() != Some(watched));
                seen.uncached.extend(others);
            }
        }
        while let Err(error) = sweep(context, &seen).await {
            tracing::debug!(%error, "cannot release a Secret; retrying");
            tokio::time::sleep(RETRY).await;
        }
    }
}

async fn sweep(context: &Context, seen: &Seen) -> kube::Result<()> {
    let mut secrets = context.secrets.store.state();
    for name in &seen.uncached {
        match credentials::read(context, name).await {
            // What cannot be read was never held.
            Err(kube::Error::Api(status)) if status.is_forbidden() => {}
            read => secrets.extend(read?),
        }
    }
    let mut users = Vec::from_iter(
        context.proxmox_clusters.store.state().iter().map(|it| User::of_cluster(it)),
    );
    users.extend(context.vms.store.state().iter().map(|vm| User::of_vm(context, vm)));
    users.extend(context.identities.store.state().iter().map(|it| User::of_identity(context, it)));

    let own = own_finalizer(context);
    // A manager of everything also removes what another has left, as before a move.
    let is_alone = context.scope.suffix().is_empty();
    let is_ours = |name: &String| {
        *name == own
            || seen.first_finalizers.contains(name)
            || (is_alone && name.starts_with(keys::CREDENTIALS_FINALIZER_PREFIX))
    };
    for secret in secrets {
        let (ours, mut finalizers): (Vec<_>, Vec<_>) =
            secret.finalizers().iter().cloned().partition(is_ours);
        if ours.is_empty() {
            continue;
        }
        if is_needed(context, &secret, &users).await? {
            if ours == [own.as_str()] || secret.is_deleting() {
                continue;
            }
            finalizers.push(own.clone());
        }
        secret
            .patch_unchanged(&context.client, json!({"metadata": {"finalizers": finalizers}}))
            .await?;
    }
    Ok(())
}

async fn is_needed(context: &Context, secret: &Secret, users: &[User]) -> kube::Result<bool> {
    let users =
        Vec::from_iter(users.iter().filter(|it| credentials::is_open_to(secret, &it.namespace)));
    let name = ObjectRef::from_obj(secret);
    if users.iter().any(|user| user.named.contains(&name)) {
        return Ok(true);
    }
    // A mistyped name must not cost an object the Secret that it had, which may be this one.
    for needed in users.iter().flat_map(|user| &user.needed) {
        if credentials::read(context, needed).await?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}
