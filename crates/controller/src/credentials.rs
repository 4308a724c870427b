//! Finds credentials Secrets.

use std::sync::Arc;

use capve_api::{
    ProxmoxClusterIdentity,
    conditions::Reason,
    keys,
    site::{SecretRef, ServerRef, SiteSpec},
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::Object;
use capve_spec::fields::given;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt, runtime::reflector::ObjectRef};

use crate::{
    Context,
    identity::{self, SiteUser},
};

/// A Proxmox API, and the namespace in whose name its Secret is read.
#[derive(Clone, PartialEq)]
pub struct Server {
    pub reference: ServerRef,
    pub namespace: String,
}

/// A Proxmox API, and the Secret for it.
pub struct Login {
    pub server: ServerRef,
    pub secret: Arc<Secret>,
}

impl Server {
    /// The server of `site`, for an object in `namespace`. With an identity, nothing of it is the
    /// object's to choose.
    pub fn of_site(
        context: &Context,
        namespace: &str,
        site: &SiteSpec,
    ) -> Result<Self, ConditionDetail> {
        Ok(match identity::find(context, site)? {
            Some(identity) => Self::of_identity(context, &identity),
            None => Self { reference: site.server_ref.clone(), namespace: namespace.to_owned() },
        })
    }

    pub fn of_identity(context: &Context, identity: &ProxmoxClusterIdentity) -> Self {
        let namespace = context.own_namespace().to_owned();
        Self { reference: identity.spec.server_ref.clone(), namespace }
    }

    pub fn secret_name(&self) -> ObjectRef<Secret> {
        target(&self.namespace, &self.reference.secret_ref)
    }
}

/// The Secret that an object in `namespace` means by `reference`.
pub fn target(namespace: &str, reference: &SecretRef) -> ObjectRef<Secret> {
    ObjectRef::new(&reference.name).within(given(&reference.namespace).unwrap_or(namespace))
}

/// Every Secret that `user` names itself, and not through an identity.
pub fn targets(user: &impl SiteUser) -> Vec<ObjectRef<Secret>> {
    let own = user.sites().into_iter().filter(|site| site.identity_ref.is_none());
    own.map(|site| target(user.namespace_name(), &site.server_ref.secret_ref)).collect()
}

/// The login of `site`, for an object in `namespace`.
pub async fn login_for(
    context: &Context,
    namespace: &str,
    site: &SiteSpec,
) -> Result<Login, ConditionDetail> {
    login(context, Server::of_site(context, namespace, site)?).await
}

pub async fn login(context: &Context, server: Server) -> Result<Login, ConditionDetail> {
    let secret = find(context, &server.namespace, &server.reference.secret_ref).await?;
    Ok(Login { server: server.reference, secret })
}

/// The Secret, if an object in `namespace` may use it.
async fn find(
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
