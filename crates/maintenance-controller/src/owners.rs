//! The objects that own VMs, of either kind, as far as a move cares.

use std::{collections::BTreeMap, sync::Arc};

use capve_api::{ProxmoxMachine, ProxmoxVM, conditions::Reason};
use capve_controller::{Context, claim, identity};
use capve_diagnosis::ConditionDetail;
use capve_proxmox::{Fingerprint, VmId};
use capve_runtime::{Object, is_paused};
use capve_spec::{CommonSpec, MoveRules, ResolvedFailureDomain, fields::given};
use capve_vm::{Claim, Owner};
use kube::{Resource, ResourceExt};

#[derive(Clone)]
pub enum OwnerObject {
    Machine(Arc<ProxmoxMachine>),
    Vm(Arc<ProxmoxVM>),
}

/// An object, and its claim.
#[derive(Clone)]
pub struct Owned {
    pub object: OwnerObject,
    pub claim: Claim,
}

/// The owners of the VMs at `site`, by VMID. `is_wanted` picks by the VMID and node in the status,
/// which spares reading every claim.
pub fn at_site(
    context: &Context,
    site: Fingerprint,
    is_wanted: impl Fn(u32, &str) -> bool,
) -> BTreeMap<VmId, Owned> {
    let may_be_wanted = |vmid: Option<u32>, node: Option<&String>| {
        vmid.zip(node).is_none_or(|(vmid, node)| is_wanted(vmid, node))
    };
    let machines = context.proxmox_machines.store.state_filter(|machine| {
        machine.status.as_ref().is_none_or(|it| may_be_wanted(it.vm_id, it.node.as_ref()))
    });
    let vms = context.vms.store.state_filter(|vm| {
        vm.status.as_ref().is_none_or(|it| may_be_wanted(it.vm_id, it.node.as_ref()))
    });
    let objects =
        machines.into_iter().map(OwnerObject::Machine).chain(vms.into_iter().map(OwnerObject::Vm));
    let owned = objects.filter_map(Owned::new).filter(|owned| owned.claim.site == site);
    owned.map(|owned| (owned.claim.vmid, owned)).collect()
}

impl Owned {
    fn new(object: OwnerObject) -> Option<Self> {
        let claim = match &object {
            OwnerObject::Machine(machine) => claim::stored(&**machine),
            OwnerObject::Vm(vm) => claim::stored(&**vm),
        };
        Some(Self { claim: claim.ok()??, object })
    }

    pub fn find(context: &Context, Owner { kind, namespace, name }: &Owner) -> Option<Self> {
        if *kind == ProxmoxMachine::kind(&()) {
            Self::new(OwnerObject::Machine(context.proxmox_machines.get(namespace, name)?))
        } else {
            Self::new(OwnerObject::Vm(context.vms.get(namespace, name)?))
        }
    }

    pub fn uid(&self) -> String {
        match &self.object {
            OwnerObject::Machine(machine) => machine.uid().unwrap_or_default(),
            OwnerObject::Vm(vm) => vm.uid().unwrap_or_default(),
        }
    }

    /// Whether the spec names the node to make the VM on.
    pub fn names_its_node(&self) -> bool {
        match &self.object {
            OwnerObject::Machine(machine) => given(&machine.spec.node).is_some(),
            OwnerObject::Vm(vm) => given(&vm.spec.node).is_some(),
        }
    }

    pub fn is_paused(&self, context: &Context) -> bool {
        match &self.object {
            OwnerObject::Machine(machine) => {
                is_paused(&**machine, context.cluster_of(machine).as_deref())
            }
            OwnerObject::Vm(vm) => is_paused(&**vm, None),
        }
    }

    /// Whether the object is being deleted, or its Machine is.
    pub fn is_going(&self, context: &Context) -> bool {
        match &self.object {
            OwnerObject::Machine(machine) => {
                machine.is_deleting() || context.owner(machine).is_some_and(|it| it.is_deleting())
            }
            OwnerObject::Vm(vm) => vm.is_deleting(),
        }
    }

    /// The failure domain or the entry of `sites` that has the VM, and where the VM may go within it.
    pub fn rules(
        &self,
        context: &Context,
    ) -> Result<(ResolvedFailureDomain, MoveRules), ConditionDetail> {
        let name = self.claim.domain.as_deref();
        let (domain, common, annotations) = match &self.object {
            OwnerObject::Machine(machine) => {
                let cluster =
                    context.cluster_of(machine).and_then(|it| context.infrastructure_of(&it));
                let missing = || {
                    ConditionDetail::new(
                        Reason::WaitingForClusterInfrastructure,
                        "its cluster does not exist",
                    )
                };
                let domain = ResolvedFailureDomain::find(&*cluster.ok_or_else(missing)?, name)?;
                (domain, CommonSpec::of_machine(&machine.spec), machine.annotations())
            }
            OwnerObject::Vm(vm) => {
                let name = vm.status.as_ref().and_then(|status| status.site.as_deref()).or(name);
                let entry = vm.spec.sites.iter().find(|entry| Some(entry.name.as_str()) == name);
                let missing =
                    || ConditionDetail::new(Reason::WrongSite, "its entry of `sites` is gone");
                let site = entry.ok_or_else(missing)?.site.clone();
                (
                    ResolvedFailureDomain { site, ..Default::default() },
                    CommonSpec::of_vm(&vm.spec),
                    vm.annotations(),
                )
            }
        };
        let mut rules = common.move_rules(annotations, &domain)?;
        let bounds = identity::bounds(context, &domain.site)?;
        rules.constraints.node_lists.extend(bounds.and_then(|bounds| bounds.nodes()));
        Ok((domain, rules))
    }

    /// Publishes an event about the object. One that is `Err` is a warning.
    pub async fn announce(
        &self,
        context: &Context,
        event: Result<(&str, String), ConditionDetail>,
    ) {
        match (&self.object, event) {
            (OwnerObject::Machine(it), Ok((reason, note))) => {
                context.announce(&**it, reason, &note).await
            }
            (OwnerObject::Machine(it), Err(detail)) => context.warn(&**it, &detail).await,
            (OwnerObject::Vm(it), Ok((reason, note))) => {
                context.announce(&**it, reason, &note).await
            }
            (OwnerObject::Vm(it), Err(detail)) => context.warn(&**it, &detail).await,
        }
    }
}
