//! Finds credentials Secrets.

use std::sync::Arc;

use capve_api::{ProxmoxCluster, ProxmoxVM, conditions::Reason, keys, site::SecretRef};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::fields::given;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, runtime::reflector::ObjectRef};

use crate::Context;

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

/// Every Secret that `vm` names.
pub fn targets_of_vm(vm: &ProxmoxVM) -> Vec<ObjectRef<Secret>> {
    let references = vm.spec.sites.iter().map(|entry| &entry.site.server_ref.secret_ref);
    references.map(|reference| target(vm.namespace_name(), reference)).collect()
}

/// The Secret, if an object in `namespace` may use it.
pub async fn find(
    context: &Context,
    namespace: &str,
    reference: &SecretRef,
) -> Result<Arc<Secret>, ConditionDetail> {
    let name = &reference.name;
    let secret_namespace = given(&reference.namespace).unwrap_or(namespace);
    let secret = read(context, &target(namespace, reference)).await?;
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

/// The Secret `name`. The cache has only those that are labelled, in the namespaces that it covers.
pub(crate) async fn read(
    context: &Context,
    name: &ObjectRef<Secret>,
) -> kube::Result<Option<Arc<Secret>>> {
    if let Some(secret) = context.secrets.store.get(name) {
        return Ok(Some(secret));
    }
    let api =
        Api::namespaced(context.client.clone(), name.namespace.as_deref().unwrap_or_default());
    Ok(api.get_opt(&name.name).await?.map(Arc::new))
}

/// Whether an object in `namespace` may use `secret`.
pub fn is_open_to(secret: &Secret, namespace: &str) -> bool {
    let allowed = secret.annotations().get(keys::ALLOWED_NAMESPACES).map_or("", String::as_str);
    secret.namespace_name() == namespace
        || allowed.split(',').any(|allowed| [namespace, "*"].contains(&allowed.trim()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
