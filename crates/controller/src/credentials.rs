//! Finds and holds on to credentials Secrets.

use std::sync::Arc;

use capve_api::{ProxmoxCluster, conditions::Reason, keys, site::SecretRef};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::fields::given;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Api, ResourceExt, runtime::reflector::ObjectRef};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Context, claim};

/// The Secret that an object in `namespace` means by `reference`.
pub fn target(namespace: &str, reference: &SecretRef) -> ObjectRef<Secret> {
    ObjectRef::new(&reference.name).within(given(&reference.namespace).unwrap_or(namespace))
}

/// Every Secret that `cluster` names.
pub fn targets(cluster: &ProxmoxCluster) -> Vec<ObjectRef<Secret>> {
    let domains = cluster.spec.failure_domains.iter().flatten();
    let servers = domains.flat_map(|domain| &domain.site.server_ref);
    (servers.chain([&cluster.spec.site.server_ref]))
        .map(|server| target(cluster.namespace_name(), &server.secret_ref))
        .collect()
}

/// The Secret, if an object in `namespace` may use it.
pub async fn find(
    context: &Context,
    namespace: &str,
    reference: &SecretRef,
) -> Result<Arc<Secret>, ConditionDetail> {
    let (name, secret_namespace) =
        (&reference.name, given(&reference.namespace).unwrap_or(namespace));
    let secret = match context.secrets.get(secret_namespace, name) {
        Some(secret) => Some(secret),
        None => Api::namespaced(context.client.clone(), secret_namespace)
            .get_opt(name)
            .await?
            .map(Arc::new),
    };
    // One message for both cases, so that it does not tell which Secrets another namespace has.
    secret.filter(|secret| is_open_to(secret, namespace)).ok_or_else(|| {
        let remedy = match secret_namespace == namespace {
            true => "; create it".to_owned(),
            false => format!(
                ", or its annotation {} does not list {namespace}",
                keys::ALLOWED_NAMESPACES
            ),
        };
        ConditionDetail::new(
            Reason::InvalidCredentials,
            format_args!("Secret {secret_namespace}/{name} does not exist{remedy}"),
        )
    })
}

/// Whether an object in `namespace` may use `secret`.
pub fn is_open_to(secret: &Secret, namespace: &str) -> bool {
    let allowed = secret.annotations().get(keys::ALLOWED_NAMESPACES).map_or("", String::as_str);
    secret.namespace_name() == namespace
        || allowed.split(',').any(|allowed| [namespace, "*"].contains(&allowed.trim()))
}

/// Each user has a finalizer of its own, so that none needs to know of the others.
fn finalizer(user: &impl Object) -> String {
    let hash = Sha256::digest(claim::owner(user).to_string());
    format!("{}{}", keys::CREDENTIALS_FINALIZER_PREFIX, hex::encode(&hash[..8]))
}

/// Keeps the Secret until `user` lets go, and has it watched and moved along. A Secret that is
/// labelled as part of the user's cluster also becomes the user's, and is deleted with it.
pub async fn hold(
    context: &Context,
    user: &impl Object,
    cluster_name: &str,
    secret: &Secret,
) -> kube::Result<()> {
    let belongs = secret.namespace() == user.namespace()
        && secret.labels().get(keys::capi::CLUSTER_NAME).is_some_and(|name| name == cluster_name);
    hold_by(context, finalizer(user), user.owner_ref(&()).filter(|_| belongs), secret).await
}

pub async fn hold_by(
    context: &Context,
    finalizer: String,
    owner: Option<OwnerReference>,
    secret: &Secret,
) -> kube::Result<()> {
    let mut metadata = secret.metadata.clone();
    // The API server refuses a new finalizer on an object that is being deleted.
    if !secret.has_finalizer(&finalizer) && !secret.is_deleting() {
        metadata.finalizers.get_or_insert_default().push(finalizer);
    }
    for label in [keys::CREDENTIALS_LABEL, keys::capi::MOVE] {
        metadata.labels.get_or_insert_default().entry(label.to_owned()).or_default();
    }
    let is_new = |owner: &OwnerReference| {
        secret.owner_references().iter().all(|known| known.uid != owner.uid)
    };
    if let Some(owner) = owner.filter(is_new) {
        metadata.owner_references.get_or_insert_default().push(owner);
    }
    if metadata != secret.metadata {
        let patch = json!({"finalizers": metadata.finalizers, "labels": metadata.labels, "ownerReferences": metadata.owner_references});
        secret.patch_unchanged(&context.client, json!({"metadata": patch})).await?;
    }
    Ok(())
}

/// Lets go of the Secrets that `user` is known to hold, but for `keep`.
pub async fn release(
    context: &Context,
    user: &impl Object,
    keep: &[ObjectRef<Secret>],
) -> kube::Result<()> {
    let finalizer = finalizer(user);
    let held = context.secrets.store.state_filter(|secret| {
        secret.has_finalizer(&finalizer) && !keep.contains(&ObjectRef::from_obj(secret))
    });
    for secret in held {
        release_one(context, user, &ObjectRef::from_obj(&*secret)).await?;
    }
    Ok(())
}

/// Asks the API server: the cache may lag behind our hold, or not cover the Secret's namespace.
pub async fn release_one(
    context: &Context,
    user: &impl Object,
    secret: &ObjectRef<Secret>,
) -> kube::Result<()> {
    let namespace = secret.namespace.as_deref().unwrap_or_default();
    let secrets = Api::<Secret>::namespaced(context.client.clone(), namespace);
    if let Some(secret) = secrets.get_opt(&secret.name).await? {
        secret.set_finalizer(&context.client, &finalizer(user), false).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(allowed: &str) -> Secret {
        let metadata = json!({"name": "s", "namespace": "home", "annotations": {keys::ALLOWED_NAMESPACES: allowed}});
        Secret { metadata: serde_json::from_value(metadata).unwrap(), ..Secret::default() }
    }

    #[test]
    fn another_namespace_must_be_listed() {
        for (allowed, namespace, open) in [
            ("", "home", true),
            ("", "a", false),
            ("ab", "a", false),
            ("b, a", "a", true),
            ("*", "a", true),
        ] {
            assert_eq!(
                is_open_to(&secret(allowed), namespace),
                open,
                "{allowed:?} for {namespace}"
            );
        }
    }
}
