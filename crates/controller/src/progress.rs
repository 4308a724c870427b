//! Puts what a reconcile saw into the words of a status.

use capve_api::{conditions::Reason, machine::InstanceStatus};
use capve_diagnosis::ConditionDetail;
use capve_driver::{Progress, Report};
use capve_proxmox::{NodeName, Power};
use capve_site::{FAILING_TTL, Operation};

fn place(report: &Report) -> (u32, &str) {
    report.claim.as_ref().map(|claim| (claim.vmid.get(), claim.node.as_str())).unwrap_or_default()
}

/// What keeps a reconcile from its goal, unless that is only work under way.
pub fn obstacle(progress: &Progress) -> Option<ConditionDetail> {
    match progress {
        Progress::Blocked(block_reason) => Some(block_reason.into()),
        Progress::Failed(error) => Some(error.into()),
        Progress::Settled | Progress::Working(_) | Progress::Conflict | Progress::Released => None,
    }
}

/// The detail for a VM that is being made. All steps of that share a message, so that the status is not rewritten for each.
pub fn making(report: &Report) -> ConditionDetail {
    let (vmid, node) = place(report);
    let (reason, work) = match report.progress {
        Progress::Working(Some(Operation::Download)) => {
            (Reason::DownloadingImage, format!("downloading the image to {node}"))
        }
        Progress::Working(Some(Operation::BuildBase)) => {
            (Reason::BuildingTemplate, format!("building the image's base template for {node}"))
        }
        _ => (Reason::Provisioning, creating(vmid, node).message),
    };
    let share = report.percent.map(|percent| format!(" ({percent}% copied)")).unwrap_or_default();
    ConditionDetail::new(reason, work + &share)
}

pub fn creating(vmid: u32, node: &str) -> ConditionDetail {
    ConditionDetail::new(
        Reason::Provisioning,
        format_args!("creating and starting VM {vmid} on {node}"),
    )
}

pub fn updating(what: &str, report: &Report) -> ConditionDetail {
    ConditionDetail::new(
        Reason::Updating,
        format_args!("updating {what} of VM {}", place(report).0),
    )
}

pub fn migrating(report: &Report) -> ConditionDetail {
    ConditionDetail::new(Reason::Migrating, format_args!("migrating VM {}", place(report).0))
}

pub fn failing_node(node: &NodeName, cause: &str) -> ConditionDetail {
    let minutes = FAILING_TTL.as_secs() / 60;
    let message = format!(
        "{node} is passed over for {minutes} minutes, as {cause}; mend the node, or cordon it"
    );
    ConditionDetail::new(Reason::NodeFailing, message)
}

pub fn deleting(report: &Report) -> ConditionDetail {
    ConditionDetail::new(
        Reason::Deleting,
        format_args!("shutting down and destroying VM {}", place(report).0),
    )
}

pub fn paused() -> ConditionDetail {
    ConditionDetail::new(
        Reason::VMPaused,
        "the VM is paused, or halted by an I/O error; check its storage, and resume it in Proxmox",
    )
}

pub fn instance_status(power: Power) -> InstanceStatus {
    match power {
        Power::Running => InstanceStatus::Running,
        Power::Stopped => InstanceStatus::Stopped,
        Power::Paused => InstanceStatus::Paused,
    }
}
