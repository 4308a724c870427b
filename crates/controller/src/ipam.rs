//! Claims addresses from any IPAM provider, by Cluster API's contract.
//!
//! A provider frees an address as soon as its claim is marked for deletion, whatever finalizers that
//! has. So a claim is kept by its owner alone, which outlives the VM.

use std::{net::IpAddr, sync::Arc};

use capve_api::{
    ProxmoxCluster, ProxmoxVM,
    conditions::{ConditionType, Reason},
    ipam::{IPAddress, IPAddressClaim, IPAddressClaimSpec, PoolRef},
    keys,
};
use capve_cloudinit::Network;
use capve_diagnosis::ConditionDetail;
use capve_runtime::{Object, is_paused};
use capve_spec::{AddressRequest, AllocatedAddress, AllocatedAddresses, CommonSpec};
use capve_vm::ExistingVm;
use futures::{Stream, StreamExt, stream};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
    runtime::reflector::ObjectRef,
};
use serde_json::json;

use crate::{Conditions, Context, claim::existing_vm};

fn claim_name(request: &AddressRequest, owner: &impl Object) -> String {
    format!("{}-{}", owner.name_any(), request.purpose)
}

/// The claim that has `name`, or else has it for an alias.
fn find_claim(context: &Context, namespace: &str, name: &str) -> Option<Arc<IPAddressClaim>> {
    let has_alias = |claim: &IPAddressClaim| {
        claim.namespace_name() == namespace
            && claim.annotations().get(keys::CLAIM_ALIAS).is_some_and(|alias| alias == name)
    };
    let claims = &context.address_claims;
    claims.get(namespace, name).or_else(|| claims.store.state_filter(has_alias).pop())
}

/// The guest's network, with its addresses from pools. All of those are claimed in one reconcile.
pub async fn network(
    context: &Context,
    owner: &impl Object,
    spec: &CommonSpec,
    in_use: bool,
) -> Result<Network, ConditionDetail> {
    let mut addresses = AllocatedAddresses::new();
    let mut details = Vec::new();
    for request in spec.address_requests() {
        match allocate(context, owner, &request, in_use).await {
            Ok(allocated) => drop(addresses.insert(request.purpose, allocated)),
            Err(detail) => details.push(detail),
        }
    }
    match details.into_iter().min_by_key(|detail| !detail.is_fault()) {
        Some(detail) => Err(detail),
        None => Ok(spec.network(&addresses)?),
    }
}

/// The address for `request`. One that is `in_use` is never claimed anew: that would be another.
pub async fn allocate(
    context: &Context,
    owner: &impl Object,
    request: &AddressRequest,
    in_use: bool,
) -> Result<AllocatedAddress, ConditionDetail> {
    let name = claim_name(request, owner);
    let claim = find_claim(context, owner.namespace_name(), &name);
    let name = claim.as_ref().map_or(name, |claim| claim.name_any());
    let holder = claim.as_deref().and_then(controller_of);
    let has_other_pool = |claim: &IPAddressClaim| !in_use && claim.spec.pool_ref != request.pool;
    let is_foreign = |claim| holder.map_or(has_other_pool(claim), |holder| !is_of(holder, owner));
    let takes_over = holder.is_none() && existing_vm(owner) == Ok(ExistingVm::TakeOver);
    match claim.as_deref() {
        claim if in_use && claim.is_none_or(Object::is_deleting) => Err(ConditionDetail::new(
            Reason::AddressUnavailable,
            format_args!(
                "IPAddressClaim {name} is gone or was never made, so its pool may give any address to another VM; an address is claimed only for a new VM, so replace this one"
            ),
        )),
        None => create(context, owner, request).await.and(Err(waiting(&name, &request.pool))),
        Some(claim) if claim.annotations().contains_key(keys::HELD_FOR) && !takes_over => {
            let message = match holder {
                Some(OwnerReference { kind, name: record_owner, .. }) => format!(
                    "an abandoned VM has IPAddressClaim {name}; see the conditions of {kind} {record_owner}"
                ),
                None => format!(
                    "a VM that has outlived its object has IPAddressClaim {name}; annotate this object with {}=take-over, or delete the claim once that VM is gone",
                    keys::EXISTING_VM
                ),
            };
            Err(ConditionDetail::new(Reason::AddressHeld, message))
        }
        Some(claim) if claim.is_deleting() || is_foreign(claim) => {
            let message = format!("waiting for another owner's IPAddressClaim {name} to go");
            Err(ConditionDetail::new(Reason::WaitingForAddress, message))
        }
        // A claim's spec cannot change.
        Some(claim) if has_other_pool(claim) => {
            delete(context, claim).await?;
            Err(waiting(&name, &request.pool))
        }
        Some(claim) => {
            if holder.is_none() {
                // A restore from backup drops owners.
                give(context, claim, reference_to(owner), None).await?;
            }
            answer(context, claim, in_use)
        }
    }
}

fn answer(
    context: &Context,
    claim: &IPAddressClaim,
    in_use: bool,
) -> Result<AllocatedAddress, ConditionDetail> {
    let name = claim.name_any();
    let status = claim.status.clone().unwrap_or_default();
    let address = (status.address_ref.as_ref())
        .and_then(|address| context.addresses.get(claim.namespace_name(), &address.name))
        // The cache may still show what an earlier claim of this name had.
        .filter(|address| in_use || controller_of(&**address).is_none_or(|is| is_of(is, claim)));
    let unavailable = |problem: String| ConditionDetail::new(Reason::AddressUnavailable, problem);
    let refusal = Conditions::find(&status.conditions, ConditionType::Ready)
        .filter(|ready| ready.status == "False");
    match (address, refusal) {
        (Some(address), _) => read(&address).ok_or_else(|| {
            let address = address.name_any();
            unavailable(format!(
                "IPAddress {address} is malformed; check its pool's gateway and prefix"
            ))
        }),
        (None, Some(ready)) => Err(unavailable(format!(
            "IPAddressClaim {name} has no address ({}: {}); work goes on once {} has one",
            ready.reason,
            ready.message,
            describe(&claim.spec.pool_ref)
        ))),
        (None, None) => Err(waiting(&name, &claim.spec.pool_ref)),
    }
}

fn read(IPAddress { spec, .. }: &IPAddress) -> Option<AllocatedAddress> {
    let address = IpNet::new(spec.address.parse().ok()?, spec.prefix).ok()?;
    let gateway = spec.gateway.as_deref().filter(|gateway| !gateway.is_empty());
    let gateway: Option<IpAddr> = gateway.map(str::parse).transpose().ok()?;
    let is_sound = gateway.is_none_or(|gateway| gateway.is_ipv4() == address.addr().is_ipv4());
    is_sound.then_some(AllocatedAddress { address, gateway })
}

/// The in-cluster provider does not say why it hands out nothing.
fn waiting(claim: &str, pool: &PoolRef) -> ConditionDetail {
    let message = format!(
        "waiting for IPAddressClaim {claim}; if this lasts, check that {} exists, has a free address, and has its IPAM provider running",
        describe(pool)
    );
    ConditionDetail::new(Reason::WaitingForAddress, message)
}

fn describe(pool: &PoolRef) -> String {
    format!("{} {}", pool.kind, pool.name)
}

async fn create<K: Object>(
    context: &Context,
    owner: &K,
    request: &AddressRequest,
) -> Result<(), ConditionDetail> {
    let mut spec = IPAddressClaimSpec::default();
    spec.pool_ref = request.pool.clone();
    // A ProxmoxVM is part of no Cluster, whatever its labels say.
    let cluster = cluster_name(owner).filter(|_| K::kind(&()) != ProxmoxVM::kind(&()));
    spec.cluster_name = cluster.unwrap_or_default().to_owned();
    let mut claim = IPAddressClaim::new(&claim_name(request, owner), spec);
    claim.metadata.namespace = owner.namespace();
    claim.metadata.owner_references = Some(Vec::from_iter(reference_to(owner)));
    let filter = owner.labels().get(keys::capi::WATCH_FILTER).map(String::as_str);
    for (key, value) in [(keys::capi::CLUSTER_NAME, cluster), (keys::capi::WATCH_FILTER, filter)] {
        claim.labels_mut().extend(value.map(|value| (key.to_owned(), value.to_owned())));
    }
    match claim.api(&context.client).create(&PostParams::default(), &claim).await {
        // The cache lags behind our last reconcile.
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        Err(kube::Error::Api(status)) if status.code == 404 => Err(ConditionDetail::new(
            Reason::AddressUnavailable,
            "addresses from pools need the kind IPAddressClaim; install Cluster API and an IPAM provider",
        )),
        created => Ok(created.map(drop)?),
    }
}

/// Deletes this claim, and no later one of its name.
async fn delete(context: &Context, claim: &IPAddressClaim) -> kube::Result<()> {
    let this_one = Preconditions { uid: claim.uid(), resource_version: None };
    let params = DeleteParams::default().preconditions(this_one);
    match claim.api(&context.client).delete(&claim.name_any(), &params).await {
        Err(error) if capve_runtime::is_outdated(&error) => Ok(()),
        deleted => deleted.map(drop),
    }
}

async fn give(
    context: &Context,
    claim: &IPAddressClaim,
    owner: Option<OwnerReference>,
    held_for: Option<&str>,
) -> kube::Result<()> {
    let others = claim.owner_references().iter().filter(|other| other.controller != Some(true));
    let owners = Vec::from_iter(others.cloned().chain(owner));
    let metadata = json!({"ownerReferences": owners, "annotations": {keys::HELD_FOR: held_for}});
    claim.patch_unchanged(&context.client, json!({"metadata": metadata})).await.map(drop)
}

/// `owner`'s claims as the API server has them: the cache may lag behind our own writes.
async fn claims_of(
    context: &Context,
    owner: &impl Object,
    requests: &[AddressRequest],
) -> kube::Result<Vec<IPAddressClaim>> {
    let mut names: Vec<_> = requests.iter().map(|request| claim_name(request, owner)).collect();
    let cached = context.address_claims.store.state_filter(|claim| is_owned_by(claim, owner));
    names.extend(cached.iter().map(|claim| claim.name_any()));
    names.sort();
    names.dedup();
    let api = Api::<IPAddressClaim>::namespaced(context.client.clone(), owner.namespace_name());
    let mut claims = Vec::new();
    for name in names {
        match api.get(&name).await {
            // The kind itself may not be installed. A write to a claim that has gone only fails.
            Err(kube::Error::Api(status)) if status.code == 404 => {
                claims.extend(
                    context.address_claims.get(owner.namespace_name(), &name).as_deref().cloned(),
                );
            }
            claim => claims.push(claim?),
        }
    }
    claims.retain(|claim| is_owned_by(claim, owner) && !claim.is_deleting());
    Ok(claims)
}

/// Gives all of `owner`'s addresses back. Any that this misses go with it, by garbage collection.
pub async fn release(
    context: &Context,
    owner: &impl Object,
    requests: &[AddressRequest],
) -> kube::Result<()> {
    for claim in claims_of(context, owner, requests).await? {
        delete(context, &claim).await?;
    }
    Ok(())
}

/// Keeps `owner`'s addresses for the VM `uuid`, which outlives it. They pass to the object that has
/// the record of an abandoned VM. Those of a retained one have no `record_owner`.
pub async fn hand_over(
    context: &Context,
    owner: &impl Object,
    requests: &[AddressRequest],
    record_owner: Option<&impl Object>,
    uuid: &str,
) -> kube::Result<()> {
    for claim in claims_of(context, owner, requests).await? {
        give(context, &claim, record_owner.and_then(reference_to), Some(uuid)).await?;
    }
    Ok(())
}

/// Pauses the claims of an `owner` that has no Cluster to do that, or lets them go on. In a move,
/// a claim arrives before its address, and a provider would give it another.
pub async fn set_paused(
    context: &Context,
    owner: &impl Object,
    requests: &[AddressRequest],
    paused: bool,
) -> kube::Result<()> {
    for request in requests {
        let claim = find_claim(context, owner.namespace_name(), &claim_name(request, owner));
        if let Some(claim) = claim
            && is_owned_by(&claim, owner)
            && is_paused(&*claim, None) != paused
        {
            let annotations = json!({keys::capi::PAUSED: paused.then_some("true")});
            claim
                .patch_unchanged(&context.client, json!({"metadata": {"annotations": annotations}}))
                .await?;
        }
    }
    Ok(())
}

/// Undoes `hand_over`, for an `owner` that has been restored.
pub async fn hand_back(context: &Context, owner: &impl Object, uuid: &str) -> kube::Result<()> {
    let is_held = |claim: &IPAddressClaim| {
        claim.namespace() == owner.namespace()
            && claim.annotations().get(keys::HELD_FOR).is_some_and(|held_for| held_for == uuid)
    };
    for claim in context.address_claims.store.state_filter(is_held) {
        give(context, &claim, reference_to(owner), None).await?;
    }
    Ok(())
}

/// Gives back the addresses of the abandoned VMs that `cluster` no longer has a record of.
pub async fn release_unheld(context: &Context, cluster: &ProxmoxCluster) -> kube::Result<()> {
    let records = crate::records::of(cluster);
    let has_record = |uuid| records.contains_key(&format!("{}{uuid}", keys::ABANDONED_PREFIX));
    // A restore from backup drops owners, and keeps labels.
    let is_the_clusters = |claim: &IPAddressClaim| match controller_of(claim) {
        Some(holder) => is_of(holder, cluster),
        None => {
            claim.namespace() == cluster.namespace()
                && cluster_name(claim).is_some_and(|name| Some(name) == cluster_name(cluster))
        }
    };
    for claim in context.address_claims.store.state_filter(is_the_clusters) {
        if claim.annotations().get(keys::HELD_FOR).cloned().is_some_and(|uuid| !has_record(uuid))
            && !claim.is_deleting()
        {
            // Fails if a record has been added since the cluster was read.
            cluster.patch_unchanged(&context.client, json!({})).await?;
            delete(context, &claim).await?;
        }
    }
    Ok(())
}

/// The objects of kind `K` whose claims or addresses change.
pub fn triggers<K: Object>(
    context: &Arc<Context>,
) -> impl Stream<Item = ObjectRef<K>> + Send + use<K> {
    let claims = context.address_claims.changes();
    let addresses = context.addresses.changes();
    let context = context.clone();
    let by_address = addresses.flat_map(move |change| {
        let namespace = change.object.namespace_name();
        let claim = &change.object.spec.claim_ref;
        stream::iter(context.address_claims.get(namespace, &claim.name))
    });
    // The earlier version names the owner of a claim that has just lost it.
    let by_claim =
        claims.flat_map(|change| stream::iter(change.before.into_iter().chain([change.object])));
    stream::select(by_claim, by_address).flat_map(|claim| {
        let owner = controller_of(&*claim).filter(|owner| owner.kind == K::kind(&()));
        stream::iter(owner.map(|owner| ObjectRef::new(&owner.name).within(claim.namespace_name())))
    })
}

fn cluster_name(owner: &impl Object) -> Option<&str> {
    owner.labels().get(keys::capi::CLUSTER_NAME).map(String::as_str)
}

/// The owner reference that the contract asks for, so that `clusterctl move` takes the claim along.
fn reference_to(owner: &impl Object) -> Option<OwnerReference> {
    let reference = owner.controller_owner_ref(&())?;
    Some(OwnerReference { block_owner_deletion: Some(true), ..reference })
}

fn controller_of(object: &impl Object) -> Option<&OwnerReference> {
    object.owner_references().iter().find(|owner| owner.controller == Some(true))
}

fn is_of(reference: &OwnerReference, object: &impl Object) -> bool {
    object.meta().uid.as_ref() == Some(&reference.uid)
}

fn is_owned_by(claim: &IPAddressClaim, owner: &impl Object) -> bool {
    controller_of(claim).is_some_and(|reference| is_of(reference, owner))
}
