//! Publishes what a reconcile did.

use capve_api::conditions::Reason;
use capve_diagnosis::ConditionDetail;
use capve_driver::{DriverEvent, Report};
use capve_runtime::Object;
use capve_site::Operation;

use crate::{Context, progress};

pub async fn announce(context: &Context, object: &impl Object, report: &Report) {
    let vm = report.claim.as_ref().map(|claim| format!("VM {}", claim.vmid)).unwrap_or_default();
    let is_kept_in_sync = report.claim.as_ref().is_some_and(|claim| claim.managed.is_some());
    for event in &report.events {
        let (reason, text) = match event {
            DriverEvent::Placed { node, vmid } => {
                ("Placed", format!("claimed VMID {vmid} on {node}"))
            }
            DriverEvent::Restored { from, to } => {
                ("Restored", format!("VM {from} was restored as VM {to}"))
            }
            DriverEvent::SeedStays(node) => {
                let text = format!(
                    "{vm} cannot start without its seed's files; to put them on a disk of its own, allow the content type import on a storage of {node}, and grant Datastore.AllocateTemplate and Datastore.Allocate on it"
                );
                context.warn(object, &ConditionDetail::new(Reason::StorageUnavailable, text)).await;
                continue;
            }
            DriverEvent::RootDiskLarger { stated, size } => {
                let text = format!(
                    "the root disk of {vm} has its image's size, {size}, and not {stated}; ask for that much or more"
                );
                context.warn(object, &ConditionDetail::new(Reason::RootDiskLarger, text)).await;
                continue;
            }
            DriverEvent::LeftNode { node, cause } => {
                ("LeftNode", format!("trying another node than {node}, where {cause}"))
            }
            DriverEvent::NodeFailing { node, cause } => {
                context.warn(object, &progress::failing_node(node, cause)).await;
                continue;
            }
            DriverEvent::Done(Operation::ImportSeed) => {
                ("SeedDiskAdded", format!("gave {vm} a seed disk with no user-data"))
            }
            DriverEvent::Done(Operation::Create) => ("Created", format!("created {vm}")),
            DriverEvent::Done(Operation::Start) => ("Started", format!("started {vm}")),
            DriverEvent::Done(Operation::DeleteSeed) => {
                ("SeedRemoved", format!("removed the files of the cloud-init seed of {vm}"))
            }
            DriverEvent::Done(Operation::Destroy) => ("Destroyed", format!("destroyed {vm}")),
            DriverEvent::Done(Operation::ShutDown) if is_kept_in_sync => {
                ("ShutDown", format!("shut down {vm}"))
            }
            DriverEvent::Done(_) => continue,
            DriverEvent::Corrected(changes) => {
                ("Corrected", format!("in {vm}, changed {}", changes.join("; ")))
            }
            DriverEvent::KeptDisk(disk) => ("DiskKept", format!("{disk} has outlived {vm}")),
            DriverEvent::Warnings { operation, task } => {
                let text = format!("{operation} succeeded with warnings; see the log of {task}");
                context.warn(object, &ConditionDetail::new(Reason::TaskWarnings, text)).await;
                continue;
            }
            DriverEvent::LeftAlone(vmid) => {
                let text = format!(
                    "VM {vmid} is not proven to be this object's, so it is left alone; if no other object or person uses it, destroy it in Proxmox"
                );
                context.warn(object, &ConditionDetail::new(Reason::VMLeftAlone, text)).await;
                continue;
            }
            DriverEvent::LeftoverDisk(disk) => {
                let text = format!(
                    "Proxmox destroyed {vm} but left its disk; remove that with `pvesm free {disk}`"
                );
                context.warn(object, &ConditionDetail::new(Reason::DiskLeftBehind, text)).await;
                continue;
            }
        };
        context.announce(object, reason, &text).await;
    }
}
