//! Finds the ProxmoxClusterIdentity that a site names, and holds its users to what it allows.

use std::sync::Arc;

use capve_api::{
    ProxmoxCluster, ProxmoxClusterIdentity, ProxmoxVM, conditions::Reason, site::SiteSpec,
};
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Cache, Object};
use capve_spec::{Bounds, ResolvedFailureDomain, SpecError};
use capve_vm::{Binding, Claim, Desired, Goal, Refusal, Restrictions, SeedForm};
use futures::{Stream, StreamExt, future::ready, stream};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
    runtime::reflector::ObjectRef,
};
use uuid::Uuid;

use crate::{Context, abandoned, claim};

/// A kind of object that names sites.
pub trait SiteUser: Object {
    fn sites(&self) -> Vec<SiteSpec>;

    fn names_identity(&self, name: &str) -> bool {
        self.sites().iter().flat_map(|site| &site.identity_ref).any(|it| it.name == name)
    }
}

impl SiteUser for ProxmoxCluster {
    fn sites(&self) -> Vec<SiteSpec> {
        ResolvedFailureDomain::all(self).into_iter().map(|domain| domain.site).collect()
    }
}

impl SiteUser for ProxmoxVM {
    fn sites(&self) -> Vec<SiteSpec> {
        self.spec.sites.iter().map(|entry| entry.site.clone()).collect()
    }
}

/// The identity that `site` names, or `None` if it has a `serverRef` of its own.
pub fn find(
    context: &Context,
    site: &SiteSpec,
) -> Result<Option<Arc<ProxmoxClusterIdentity>>, ConditionDetail> {
    let Some(reference) = &site.identity_ref else { return Ok(None) };
    let name = &reference.name;
    let missing = || {
        let message = format!(
            "there is no ProxmoxClusterIdentity {name}; correct identityRef, or ask an administrator to create it"
        );
        ConditionDetail::new(Reason::InvalidCredentials, message)
    };
    context.identities.store.get(&ObjectRef::new(name)).map(Some).ok_or_else(missing)
}

/// Whether `namespace` may use `identity` just now.
pub fn allows(context: &Context, identity: &ProxmoxClusterIdentity, namespace: &str) -> bool {
    let Some(allowed) = &identity.spec.allowed_namespaces else { return false };
    if allowed.list.iter().flatten().any(|listed| listed == namespace) {
        return true;
    }
    let selector = allowed.selector.clone().and_then(|it| Selector::try_from(it).ok());
    match (selector, context.namespaces.store.get(&ObjectRef::new(namespace))) {
        (Some(selector), Some(namespace)) => selector.matches(namespace.labels()),
        _ => false,
    }
}

/// Fails if `site` names an identity that `namespace` may not use.
pub fn check_access(
    context: &Context,
    namespace: &str,
    site: &SiteSpec,
) -> Result<(), ConditionDetail> {
    match find(context, site)? {
        Some(identity) if !allows(context, &identity, namespace) => {
            let message = format!(
                "ProxmoxClusterIdentity {} does not allow the namespace {namespace}; ask an administrator to add it to allowedNamespaces. Its VMs keep running, and can be deleted",
                identity.name_any()
            );
            Err(ConditionDetail::new(Reason::NamespaceNotAllowed, message))
        }
        _ => Ok(()),
    }
}

/// The bounds of the identity that `site` names, if it names one.
pub fn bounds(context: &Context, site: &SiteSpec) -> Result<Option<Bounds>, ConditionDetail> {
    Ok(find(context, site)?.map(|identity| Bounds::of(&identity)))
}

/// `want`, as far as the identity that `site` names allows it. `own_uuid` is the UUID that follows
/// from the UID of the owner's object, if that exists.
pub fn restrict(
    context: &Context,
    site: &SiteSpec,
    own_uuid: Option<Uuid>,
    mut want: Desired,
) -> Result<Desired, ConditionDetail> {
    let Some(bounds) = bounds(context, site)? else { return Ok(want) };
    let quota = bounds.quota();
    let out_of_bounds = bounds.confine(&mut want.goal).err().or(quota.clone().err());
    let has_nothing = matches!(want.binding, Binding::Nothing | Binding::Adoptee { .. });
    let denial = match check_access(context, &want.owner.namespace, site) {
        Err(denial) if has_nothing && !want.is_deleting() => return Err(denial),
        access => access.err().map(|denial| Refusal::NamespaceNotAllowed(denial.message)),
    };
    let refusal = |error: Option<SpecError>| {
        denial.clone().or(error.map(|error| Refusal::OutOfBounds(error.to_string())))
    };
    let ha = match &want.goal {
        Goal::Maintain { ha, .. } => ha.as_deref(),
        Goal::Provision(_) | Goal::Delete(_) => None,
    };
    let may_name_anothers_seed = |claim: &&Claim| match claim.seed_form() {
        None => false,
        // That one is named for the machine alone.
        Some(SeedForm::Cappx) => true,
        Some(_) => Some(claim.uuid) != own_uuid,
    };
    // A VM that is only looked after proves its claim.
    let is_maintained = matches!(want.goal, Goal::Maintain { .. });
    let claim =
        want.binding.claim().filter(|claim| !is_maintained && may_name_anothers_seed(claim));
    want.restrictions = Some(Restrictions {
        refusal: refusal(out_of_bounds),
        ha_refusal: refusal(bounds.check_ha(ha).err()),
        may_adopt: bounds.may_adopt() && denial.is_none(),
        quota: quota.unwrap_or_default(),
        own_uuid,
        is_seed_anothers: claim.is_some_and(|claim| is_seed_anothers(context, claim)),
    });
    Ok(want)
}

/// Whether an object in another namespace has a claim that names a file of this claim's seed.
fn is_seed_anothers(context: &Context, claim: &Claim) -> bool {
    let mut others = Vec::new();
    for machine in context.proxmox_machines.store.state() {
        others.extend(claim::stored(&*machine).ok().flatten());
    }
    for vm in context.vms.store.state() {
        others.extend(claim::stored(&*vm).ok().flatten());
        others.extend(abandoned::read(&*vm).into_iter().flatten().map(|record| record.claim));
    }
    for cluster in context.proxmox_clusters.store.state() {
        others.extend(abandoned::read(&*cluster).into_iter().flatten().map(|record| record.claim));
    }
    let files = claim.seed_volumes();
    others.iter().any(|other| {
        other.owner.namespace != claim.owner.namespace
            && other.site == claim.site
            && other.seed_volumes().iter().any(|file| files.contains(file))
    })
}

/// The objects in `users` that a change to an identity, to its Secret or to the labels of their
/// namespace concerns.
pub fn concerned_users<K: SiteUser>(
    context: &Arc<Context>,
    users: &Cache<K>,
) -> impl Stream<Item = Arc<K>> + Send + use<K> {
    let edited = (context.identities.changes())
        .filter(|change| ready(change.touches(|identity| &identity.spec)))
        .map(|change| change.object);
    let by_identity = stream::select(edited, with_changed_secret(context)).flat_map({
        let users = users.store.clone();
        move |identity| {
            let name = identity.name_any();
            stream::iter(users.state_filter(|user| user.names_identity(&name)))
        }
    });
    let relabelled = (context.namespaces.changes())
        .filter(|change| ready(change.touches(|namespace| namespace.labels())));
    let users = users.store.clone();
    let by_namespace = relabelled.flat_map(move |change| {
        stream::iter(users.state_filter(|user| {
            change.object.metadata.name.as_deref() == Some(user.namespace_name())
                && user.sites().iter().any(|site| site.identity_ref.is_some())
        }))
    });
    stream::select(by_identity, by_namespace)
}

/// Each identity whose Secret has come, gone or got other credentials.
pub fn with_changed_secret(
    context: &Arc<Context>,
) -> impl Stream<Item = Arc<ProxmoxClusterIdentity>> + Send + use<> {
    let context = context.clone();
    context.secrets.changes().flat_map(move |change| {
        let secret = &change.object;
        let is_concerned = secret.namespace_name() == context.own_namespace()
            && change.touches(|secret| &secret.data);
        stream::iter(context.identities.store.state_filter(|identity| {
            is_concerned && identity.spec.server_ref.secret_ref.name == secret.name_any()
        }))
    })
}
