//! Derives a ProxmoxVM's status from what a reconcile found.

use std::net::IpAddr;

use capve_api::{
    ProxmoxVM,
    conditions::{ConditionType, Reason},
    keys,
    vm::{ProxmoxVMStatus, SyncState},
};
use capve_controller::{Conditions, progress, reconciler::Outcome};
use capve_diagnosis::ConditionDetail;
use capve_driver::{Progress, Report};
use capve_proxmox::Power;
use capve_runtime::Object;
use capve_scheduler::Violation;
use capve_site::Operation;
use capve_spec::CommonSpec;
use capve_vm::{BlockReason, Difference, Vm};

/// A guest chooses how many addresses it reports.
const ADDRESS_LIMIT: usize = 256;

/// What a reconcile of a ProxmoxVM has learnt besides the driver's report.
pub struct Seen {
    /// The name of the entry of `sites` that has the VM.
    pub site: String,
    /// How the VM compares with its spec, if one that is set up was in sight.
    pub comparison: Option<Comparison>,
    /// What is wrong with the claims of its addresses from pools.
    pub address_detail: Option<ConditionDetail>,
    /// Whether a wrong place of the VM is to be reported, and what was last found of that.
    pub is_watched: bool,
    pub placement: Option<Result<(), Violation>>,
}

pub struct Comparison {
    pub differences: Vec<Difference>,
    pub pending: Vec<String>,
    pub wanted_power: Option<Power>,
    pub addresses: Vec<IpAddr>,
}

/// Whether the last reconcile was over this spec, and left nothing to do.
pub fn is_up_to_date(object: &ProxmoxVM) -> bool {
    let last = object
        .status
        .as_ref()
        .and_then(|it| Conditions::find(&it.conditions, ConditionType::Reconciled));
    last.is_some_and(|it| {
        it.status == "True" && it.observed_generation == object.metadata.generation
    })
}

/// The new status, and the details that it is the first to show. What the reconcile did not see stays as it was.
pub fn derive(
    object: &ProxmoxVM,
    outcome: &Outcome<Seen>,
) -> (ProxmoxVMStatus, Vec<ConditionDetail>) {
    let mut status = object.status.clone().unwrap_or_default();
    status.observed_generation = object.metadata.generation;
    let mut conditions = Conditions::new(status.conditions.take(), object.metadata.generation);
    conditions.set_paused(matches!(outcome, Outcome::Paused));
    let mut details = Vec::new();
    match outcome {
        Outcome::Paused => {}
        Outcome::Driven(report, _) if report.progress == Progress::Conflict => {}
        Outcome::Held(detail) => details.push((ConditionType::Reconciled, Some(detail.clone()))),
        Outcome::Driven(report, seen) => {
            let Seen { site, comparison, address_detail, .. } = &**seen;
            details.push((ConditionType::Reconciled, work_left(object, report)));
            set_placement(&mut status, site, report);
            if let (Some(comparison), Some(vm)) = (comparison, &report.vm) {
                details.push((ConditionType::InSync, set_sync_state(&mut status, comparison, vm)));
                if CommonSpec::of_vm(&object.spec).address_requests().is_empty() {
                    conditions.remove(ConditionType::AddressesKnown);
                } else {
                    details.push((ConditionType::AddressesKnown, address_detail.clone()));
                }
                match readiness(comparison.wanted_power, vm.power) {
                    Ok(reason) => conditions.set_true(ConditionType::Ready, reason),
                    Err(detail) => drop(conditions.set_false(ConditionType::Ready, &detail)),
                }
            }
        }
    }

    let wants_ha = object.spec.high_availability.as_ref().is_some_and(|ha| ha.enabled);
    let report = outcome.report();
    let work_left = details.first().and_then(|(_, detail)| detail.as_ref());
    let ha_limitation =
        conditions.set_highly_available(wants_ha && !object.is_deleting(), report, work_left);

    let violation = outcome
        .seen()
        .and_then(|seen| conditions.set_well_placed(seen.is_watched, seen.placement.as_ref()));

    // Not seeing a VM says nothing about it.
    let is_gone = report.is_some_and(Report::is_gone);
    if let Some((_, Some(detail))) = details.first()
        && (status.sync.is_none() || is_gone || object.is_deleting())
    {
        conditions.set_false(ConditionType::Ready, detail);
    }
    if is_gone {
        status.instance_status = None;
        status.addresses = None;
        status.sync = status.sync.and(Some(SyncState::OutOfSync));
        conditions.remove(ConditionType::InSync);
    }
    // A difference that is being corrected is no fault.
    let is_working = report.is_some_and(|report| matches!(report.progress, Progress::Working(_)));
    details.retain(|(kind, detail)| conditions.set_unless(*kind, detail.as_ref()) && !is_working);
    status.conditions = conditions.into_list();
    (
        status,
        details
            .into_iter()
            .filter_map(|(_, detail)| detail)
            .chain(ha_limitation)
            .chain(violation)
            .collect(),
    )
}

fn work_left(object: &ProxmoxVM, report: &Report) -> Option<ConditionDetail> {
    Some(match &report.progress {
        Progress::Settled => return None,
        Progress::Blocked(BlockReason::Missing) => ConditionDetail::new(
            Reason::VMMissing,
            format_args!(
                "no VM of this name has the SMBIOS UUID {}, and none is ever made again; restore it under any VMID, or put that UUID or its name back. For a new VM, delete this object and apply it anew, with no annotation {}",
                report.claim.as_ref().map(|claim| claim.uuid.to_string()).unwrap_or_default(),
                keys::CLAIM
            ),
        ),
        Progress::Blocked(block_reason) => block_reason.into(),
        Progress::Failed(error) => error.into(),
        _ if object.is_deleting() => progress::deleting(report),
        Progress::Working(Some(Operation::Migrate)) => progress::migrating(report),
        Progress::Working(Some(Operation::ChangeHa)) => {
            progress::updating("the HA entries", report)
        }
        _ if report.started_claim().is_some() => progress::updating("the config or power", report),
        _ => progress::making(report),
    })
}

fn set_placement(status: &mut ProxmoxVMStatus, site: &str, report: &Report) {
    let Some(claim) = &report.claim else { return };
    status.site = Some(site.to_owned());
    status.vm_id = Some(claim.vmid.get());
    if let Some(vm) = &report.vm {
        status.node = Some(vm.node.to_string());
        status.instance_status = Some(progress::instance_status(vm.power));
    } else if status.sync.is_none() {
        status.node = Some(claim.node.to_string());
    }
}

/// Returns why the VM is not in sync.
fn set_sync_state(
    status: &mut ProxmoxVMStatus,
    comparison: &Comparison,
    vm: &Vm,
) -> Option<ConditionDetail> {
    fn list(items: impl Iterator<Item = impl ToString>) -> Option<Vec<String>> {
        Some(Vec::from_iter(items.map(|item| item.to_string()))).filter(|all| !all.is_empty())
    }
    status.mac_addresses = list(vm.config.macs().map(|(_, mac)| mac));
    status.addresses = list(comparison.addresses.iter().take(ADDRESS_LIMIT));
    status.out_of_sync = list(comparison.differences.iter().map(|difference| &difference.key));
    status.pending_restart = list(comparison.pending.iter());
    let (state, detail) = match (list(comparison.differences.iter()), &status.pending_restart) {
        (Some(differences), _) => {
            let message = format!("the VM differs in {}", differences.join(", "));
            (SyncState::OutOfSync, Some(ConditionDetail::new(Reason::OutOfSync, message)))
        }
        (None, Some(keys)) => {
            let message = format!(
                "the VM must be restarted, by Proxmox and not from within, for {}",
                keys.join(", ")
            );
            (SyncState::PendingRestart, Some(ConditionDetail::new(Reason::PendingRestart, message)))
        }
        (None, None) => (SyncState::InSync, None),
    };
    status.sync = Some(state);
    detail
}

fn readiness(wanted: Option<Power>, power: Power) -> Result<Reason, ConditionDetail> {
    match power {
        Power::Running if wanted != Some(Power::Stopped) => Ok(Reason::VMRunning),
        Power::Stopped if wanted != Some(Power::Running) => Ok(Reason::VMStopped),
        Power::Running => Err(ConditionDetail::new(Reason::VMRunning, "the VM is to be shut down")),
        Power::Stopped => Err(ConditionDetail::new(Reason::VMStopped, "the VM is to be started")),
        Power::Paused => Err(progress::paused()),
    }
}
