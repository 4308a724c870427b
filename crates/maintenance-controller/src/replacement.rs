//! Has Cluster API replace the Machines whose VMs cannot migrate, one at a time.

use std::time::Duration;

use capve_api::{
    ProxmoxMachine, ProxmoxNodeMaintenance,
    capi::Machine,
    keys,
    machine::InstanceStatus,
    maintenance::{GuestState, MachineReplacement},
};
use capve_controller::{Context, claim, connection};
use capve_diagnosis::ConditionDetail;
use capve_driver::check_allowed;
use capve_proxmox::{NodeName, VmId};
use capve_runtime::Object;
use capve_spec::ResolvedFailureDomain;
use capve_vm::{Goal, Replacement, ReplacementRefusal};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Preconditions},
};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::Instant,
};

use crate::{
    drain::DrainPlan,
    owners::OwnerObject,
    site_search::FoundSite,
    survey::{Hold, Run},
};

/// How long a set may stay healthy and smaller before it is taken to have been scaled down.
const SCALED_DOWN_AFTER: Duration = Duration::from_secs(300);

/// Held from the look at other objects' replacements until this one's is stored.
static CHOOSING: Mutex<()> = Mutex::const_new(());

/// The replacement that is under way.
#[derive(Default)]
pub struct Replaced {
    pub record: Option<MachineReplacement>,
    /// The Machine to delete, once the record is stored.
    doomed: Option<(DynamicObject, MutexGuard<'static, ()>)>,
}

impl Replaced {
    pub async fn delete_machine(
        self,
        context: &Context,
        object: &ProxmoxNodeMaintenance,
    ) -> kube::Result<()> {
        let Some((machine, _turn)) = self.doomed else { return Ok(()) };
        let this_one = Preconditions { uid: machine.uid(), resource_version: None };
        let namespace = machine.namespace().unwrap_or_default();
        machines(context, &namespace)
            .delete(&machine.name_any(), &DeleteParams::default().preconditions(this_one))
            .await?;
        let note =
            format!("deleted Machine {namespace}/{}, whose VM cannot migrate", machine.name_any());
        context.announce(object, "MachineReplaced", &note).await;
        Ok(())
    }
}

/// Follows the object's replacement, chooses the next if that has ended, and shows both in `plan`.
pub async fn advance(
    context: &Context,
    object: &ProxmoxNodeMaintenance,
    found: &FoundSite,
    plan: &mut DrainPlan,
    run: &mut Run,
) -> kube::Result<Replaced> {
    let mut replaced = Replaced::default();
    if let Some(record) = object.status.as_ref().and_then(|status| status.replacement.clone())
        && is_under_way(context, &record, plan, run).await?
    {
        show_going(context, &record, plan);
        replaced.record = Some(record);
    }
    if object.spec.replace_machines != Some(true) || plan.immobile.is_empty() {
        return Ok(replaced);
    }
    let mut turn = Some(CHOOSING.lock().await);
    let mut under_way = replaced.record.as_ref().map(|record| record.name.clone());
    for other in object.api(&context.client).list(&ListParams::default()).await? {
        if other.uid() != object.uid()
            && let Some(record) = other.status.and_then(|it| it.replacement)
        {
            under_way.get_or_insert(record.name);
        }
    }
    // A migration may be of the same control plane, and takes room that a new machine could need.
    let is_migrating = plan
        .guests
        .values()
        .any(|it| matches!(it.state, GuestState::Queued | GuestState::Migrating));
    let is_dry_run = object.spec.dry_run == Some(true);

    for vmid in plan.immobile.clone() {
        let Some((machine, mut facts, record)) = examine(context, found, plan, run, vmid).await?
        else {
            continue;
        };
        facts.under_way = under_way.clone().filter(|_| !is_dry_run);
        let Some(guest) = plan.guests.get_mut(&vmid) else { continue };
        let why = guest.message.clone().unwrap_or_default();
        let refused =
            |refusal: &ReplacementRefusal| format!("{why}. It is not replaced, as {refusal}");
        match facts.check() {
            Err(refusal) if refusal.is_passing() => Hold::Passing(refused(&refusal)).show_in(guest),
            Err(refusal) => Hold::Fixed(refused(&refusal)).show_in(guest),
            Ok(()) if is_dry_run => guest.state = GuestState::Replacing,
            Ok(()) if is_migrating => {
                Hold::Passing(format!("{why}. It is replaced after the migrations")).show_in(guest)
            }
            Ok(()) => {
                guest.state = GuestState::Replacing;
                under_way = Some(record.name.clone());
                replaced = Replaced {
                    record: Some(record),
                    doomed: turn.take().map(|turn| (machine, turn)),
                };
            }
        }
    }
    Ok(replaced)
}

/// Whether the Machine of `record` is going, or its successor is yet to be healthy. One that was
/// never deleted is chosen afresh.
async fn is_under_way(
    context: &Context,
    record: &MachineReplacement,
    plan: &DrainPlan,
    run: &mut Run,
) -> kube::Result<bool> {
    let set = read_set(context, record).await?;
    if let Some(old) = set.iter().find(|machine| machine.name_any() == record.name) {
        return Ok(old.metadata.deletion_timestamp.is_some());
    }
    let healthy = set.iter().filter(|machine| is_healthy(context, machine, plan)).count();
    if healthy < set.len() {
        run.steady_since = None;
    }
    let steady_for = run.steady_since.get_or_insert_with(Instant::now).elapsed();
    let is_whole = healthy >= record.replicas as usize || steady_for >= SCALED_DOWN_AFTER;
    if is_whole {
        run.steady_since = None;
    }
    Ok(!is_whole)
}

fn show_going(context: &Context, record: &MachineReplacement, plan: &mut DrainPlan) {
    for (vmid, owned) in &plan.owners {
        if let OwnerObject::Machine(object) = &owned.object
            && object.namespace_name() == record.namespace
            && context.owner(object).is_some_and(|machine| machine.name_any() == record.name)
            && let Some(guest) = plan.guests.get_mut(vmid)
        {
            guest.state = GuestState::Replacing;
            plan.immobile.retain(|other| other != vmid);
        }
    }
}

/// The Machine of the VM as it is now, what bears on its replacement, and the record for that.
async fn examine(
    context: &Context,
    found: &FoundSite,
    plan: &DrainPlan,
    run: &Run,
    vmid: VmId,
) -> kube::Result<Option<(DynamicObject, Replacement, MachineReplacement)>> {
    let (Some(owned), Some(findings)) = (plan.owners.get(&vmid), run.findings(vmid)) else {
        return Ok(None);
    };
    let OwnerObject::Machine(object) = &owned.object else { return Ok(None) };
    let Some(cached) = context.owner(object) else { return Ok(None) };
    let mut record = MachineReplacement::default();
    record.namespace = object.namespace_name().to_owned();
    record.cluster = object.labels().get(keys::capi::CLUSTER_NAME).cloned().unwrap_or_default();
    record.name = cached.name_any();
    record.set = set_of(&*cached).to_owned();

    let mut peers = read_set(context, &record).await?;
    let Some(machine) = peers.extract_if(.., |it| it.name_any() == record.name).next() else {
        return Ok(None);
    };
    let peers =
        Vec::from_iter(peers.iter().map(|it| (it.name_any(), is_healthy(context, it, plan))));
    record.replicas = 1 + peers.iter().filter(|(_, is_healthy)| *is_healthy).count() as u32;
    // A disk may have been attached since the inspection.
    let vm = &findings.mobility.vm;
    let Ok(config) = found.site.client.vm_config(&vm.node, vmid).await else { return Ok(None) };
    let is_control_plane = machine.labels().contains_key(keys::capi::CONTROL_PLANE);
    let facts = Replacement {
        has_controller: machine
            .owner_references()
            .iter()
            .any(|owner| owner.controller == Some(true)),
        is_control_plane,
        peers,
        data_disk: Replacement::data_disk_of(&owned.claim, &config, |volume| {
            plan.survey.inventory.is_shared(&volume.storage)
        }),
        no_room: place_successor(context, object, is_control_plane, &owned.claim.domain, &vm.node)
            .await
            .err()
            .map(|it| it.message),
        under_way: None,
    };
    Ok(Some((machine, facts, record)))
}

/// Checks that a machine like `object` would be allowed, and could be placed on another node than `drained`. A control
/// plane may choose any of its failure domains.
async fn place_successor(
    context: &Context,
    object: &ProxmoxMachine,
    is_control_plane: bool,
    domain: &Option<String>,
    drained: &NodeName,
) -> Result<(), ConditionDetail> {
    let cluster = context.cluster_of(object).and_then(|it| context.infrastructure_of(&it));
    let cluster =
        cluster.ok_or_else(|| ConditionDetail::invalid("its cluster", "it does not exist"))?;
    let mut domains = vec![ResolvedFailureDomain::find(&cluster, domain.as_deref())?];
    if is_control_plane {
        let published = cluster.status.iter().flat_map(|it| it.failure_domains.iter().flatten());
        let open = published.filter(|it| it.control_plane == Some(true));
        domains.extend(open.flat_map(|it| ResolvedFailureDomain::named(&cluster, &it.name)));
    }
    let mut outcome = Ok(());
    for domain in domains {
        let place = async {
            let goal = Goal::Provision(context.new_vm(object, &cluster, &domain, 0)?.into());
            let want =
                claim::desired(context, object, &domain.site, claim::of_machine(object)?, goal)?;
            let site = connection::connect(context, object.namespace_name(), &domain.site).await?;
            check_allowed(&site, &want).await?.map_err(|it| ConditionDetail::from(&it))?;
            let Some(new_vm) = want.goal.new_vm() else { return Ok(()) };
            let mut request = site.request_for(new_vm).await?;
            request.avoided_nodes.insert(drained.clone());
            site.placer.sound_node_for(request).await?;
            Ok::<_, ConditionDetail>(())
        };
        match place.await {
            Ok(()) => return Ok(()),
            Err(detail) => outcome = outcome.and(Err(detail)),
        }
    }
    outcome
}

fn machines(context: &Context, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(context.client.clone(), namespace, &ApiResource::erase::<Machine>(&()))
}

fn set_of(machine: &impl ResourceExt) -> &str {
    let labels = machine.labels();
    match labels.get(keys::capi::DEPLOYMENT_NAME).or(labels.get(keys::capi::SET_NAME)) {
        _ if labels.contains_key(keys::capi::CONTROL_PLANE) => "",
        Some(name) => name,
        None => "-",
    }
}

/// The Machines of the record's set. A cache could show a member as healthy that has just gone.
async fn read_set(
    context: &Context,
    record: &MachineReplacement,
) -> kube::Result<Vec<DynamicObject>> {
    let of_cluster =
        ListParams::default().labels(&format!("{}={}", keys::capi::CLUSTER_NAME, record.cluster));
    let mut all = machines(context, &record.namespace).list(&of_cluster).await?.items;
    all.retain(|machine| set_of(machine) == record.set);
    Ok(all)
}

/// Whether a Machine has a Node that is ready, a sound etcd member if it has any, and a VM that runs.
fn is_healthy(context: &Context, machine: &DynamicObject, plan: &DrainPlan) -> bool {
    let status = &machine.data["status"];
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let has_fault = conditions.any(|it| {
        (it["type"] == "NodeReady" || it["type"] == "EtcdMemberHealthy") && it["status"] != "True"
    });
    let name = machine.data["spec"]["infrastructureRef"]["name"].as_str().unwrap_or_default();
    let object = context.proxmox_machines.get(&machine.namespace().unwrap_or_default(), name);
    let runs = object.as_ref().and_then(|it| it.status.as_ref()).is_some_and(|vm| {
        // A Node stays ready for most of a minute after its host has gone.
        let mut nodes = plan.survey.inventory.nodes.iter();
        let has_lost_host =
            nodes.any(|it| !it.is_online() && Some(it.node.as_str()) == vm.node.as_deref());
        vm.instance_status == Some(InstanceStatus::Running) && !has_lost_host
    });
    machine.metadata.deletion_timestamp.is_none()
        && !status["nodeRef"].is_null()
        && !has_fault
        && runs
}
