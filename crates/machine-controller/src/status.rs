//! Derives a ProxmoxMachine's status from what a reconcile found.

use capve_api::{
    ProxmoxMachine,
    capi::{Initialization, MachineAddress},
    conditions::{ConditionType, Reason},
    machine::ProxmoxMachineStatus,
};
use capve_controller::{Conditions, claim, progress, reconciler::Outcome};
use capve_diagnosis::ConditionDetail;
use capve_driver::{Progress, Report};
use capve_proxmox::Power;
use capve_runtime::Object;
use capve_scheduler::Violation;
use capve_site::Operation;
use capve_vm::Binding;
use kube::ResourceExt;

use crate::{addresses, guest::GuestReport, topology::Topology};

/// A guest chooses how many addresses it reports; Cluster API takes no more than this.
const ADDRESS_LIMIT: usize = 256;

/// What a reconcile of a machine has learnt besides the driver's report.
pub struct Seen {
    /// The guest's state, if a VM that has run was in sight.
    pub guest: Option<GuestReport>,
    pub topology: Option<Topology>,
    /// Whether a wrong place of the VM is to be reported, and what was last found of that.
    pub is_watched: bool,
    pub placement: Option<Result<(), Violation>>,
}

/// The new status, and the details that it is the first to show. What the reconcile did not see stays as it was.
pub fn derive(
    object: &ProxmoxMachine,
    outcome: &Outcome<Seen>,
) -> (ProxmoxMachineStatus, Vec<ConditionDetail>) {
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    let mut conditions = Conditions::new(status.conditions.clone(), object.metadata.generation);
    conditions.set_paused(matches!(outcome, Outcome::Paused));
    let binding = claim::of_machine(object);
    let has_run = binding.as_ref().map_or(true, Binding::has_run);

    let (report, detail) = match outcome {
        Outcome::Paused => return (finish(status, conditions), Vec::new()),
        Outcome::Driven(report, _) if report.progress == Progress::Conflict => {
            return (finish(status, conditions), Vec::new());
        }
        Outcome::Held(detail) => (None, Some(detail.clone())),
        Outcome::Driven(report, _) => (Some(&**report), work_left(object, report, has_run)),
    };
    let mut changed = Vec::new();
    if conditions.set_unless(ConditionType::Reconciled, detail.as_ref()) {
        changed.extend(detail.clone());
    }

    let vm = report.and_then(|report| report.vm.as_ref());
    let is_gone = report.is_some_and(Report::is_gone);
    if let Some(claim) = binding.as_ref().ok().and_then(Binding::claim) {
        status.vm_id = Some(claim.vmid.get());
        if vm.is_some() || !has_run || status.node.is_none() {
            status.node = Some(vm.map_or(&claim.node, |vm| &vm.node).to_string());
        }
    }
    if is_gone {
        set_power(&mut status, None);
    } else if let Some(vm) = vm.filter(|_| has_run) {
        set_power(&mut status, Some(vm.power));
        status.initialization = Some(Initialization::PROVISIONED);
        status.ready = Some(true);
    }

    match (vm.filter(|_| has_run && !object.is_deleting()).map(|vm| vm.power), &detail) {
        (Some(Power::Running), _) => conditions.set_true(ConditionType::Ready, Reason::VMRunning),
        (Some(power), _) => {
            let halted = halted(power);
            if conditions.set_false(ConditionType::Ready, &halted) {
                changed.push(halted);
            }
        }
        (None, Some(detail)) if !has_run || is_gone || object.is_deleting() => {
            conditions.set_false(ConditionType::Ready, detail);
        }
        // Not seeing a VM says nothing about it, and a false `Ready` could have it replaced.
        (None, Some(detail)) if status.initialization.is_none() => {
            conditions.set_unknown(ConditionType::Ready, detail)
        }
        (None, _) => {}
    }

    let mut others = Vec::new();
    if let Some(now) = outcome.seen().and_then(|seen| seen.topology.as_ref())
        && has_run
    {
        status.failure_domain = now.domain.clone();
        status.region = now.region.clone();
        match now.in_failure_domain.clone() {
            Some(in_failure_domain) => {
                others.push((ConditionType::InFailureDomain, in_failure_domain.err()))
            }
            None => conditions.remove(ConditionType::InFailureDomain),
        }
    }
    if let Some(seen) = outcome.seen()
        && has_run
    {
        changed.extend(conditions.set_well_placed(seen.is_watched, seen.placement.as_ref()));
    }
    let wants_ha = object.spec.high_availability.as_ref().is_some_and(|ha| ha.enabled);
    let wants_ha = wants_ha && !object.is_deleting();
    changed.extend(conditions.set_highly_available(wants_ha, report, detail.as_ref()));

    if let Some(guest) = outcome.seen().and_then(|seen| seen.guest.as_ref()) {
        let ips = guest.addresses.iter().copied().map(MachineAddress::internal_ip);
        status.addresses = Some(
            [MachineAddress::hostname(&object.name_any())]
                .into_iter()
                .chain(ips)
                .take(ADDRESS_LIMIT)
                .collect(),
        );
        changed.extend(guest.late_failure.clone());
        let mut address_detail = guest.address_detail.clone();
        if address_detail.is_none() {
            let comparison = addresses::compare(object, &guest.addresses);
            status.expected_address = comparison.expected.map(|address| address.to_string());
            // A worker goes on with its new address, so an event is enough.
            match capve_spec::machine::is_control_plane(object) {
                true => address_detail = comparison.change,
                false => changed.extend(comparison.change),
            }
        }
        others.push((ConditionType::AddressesKnown, address_detail));
        others.push((ConditionType::Bootstrapped, guest.bootstrap_detail.clone()));
    }
    others.retain(|(kind, detail)| conditions.set_unless(*kind, detail.as_ref()));
    changed.extend(others.into_iter().filter_map(|(_, detail)| detail));
    (finish(status, conditions), changed)
}

fn finish(mut status: ProxmoxMachineStatus, conditions: Conditions) -> ProxmoxMachineStatus {
    status.conditions = conditions.into_list();
    status
}

fn work_left(object: &ProxmoxMachine, report: &Report, has_run: bool) -> Option<ConditionDetail> {
    Some(match &report.progress {
        Progress::Settled if has_run => return None,
        Progress::Settled => halted(Power::Paused),
        Progress::Failed(error)
            if object.is_deleting() && ConditionDetail::from(error).is_fault() =>
        {
            let ConditionDetail { reason, message } = error.into();
            ConditionDetail::new(
                reason,
                format_args!(
                    "{message}. To release this object now, annotate it with {}=true",
                    capve_api::keys::ABANDON
                ),
            )
        }
        Progress::Blocked(block_reason) => block_reason.into(),
        Progress::Failed(error) => error.into(),
        _ if object.is_deleting() => progress::deleting(report),
        Progress::Working(Some(Operation::Migrate)) => progress::migrating(report),
        Progress::Working(Some(Operation::ChangeHa)) => {
            progress::updating("the HA entries", report)
        }
        // Removing a spent seed is routine, and not worth two status writes.
        Progress::Working(Some(Operation::DeleteSeed)) if has_run => return None,
        _ if has_run => progress::updating("the seed", report),
        _ => progress::making(report),
    })
}

fn halted(power: Power) -> ConditionDetail {
    match power {
        Power::Stopped => ConditionDetail::new(
            Reason::VMStopped,
            "the VM is off; start it in Proxmox, or delete the Machine to have it replaced",
        ),
        _ => progress::paused(),
    }
}

fn set_power(status: &mut ProxmoxMachineStatus, power: Option<Power>) {
    let seen = power.map(progress::instance_status);
    if status.instance_status != seen {
        status.instance_status = seen;
        status.instance_status_since = Some(Conditions::now());
    }
}
