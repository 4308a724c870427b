//! Publishes what a pass did.

use capve_api::conditions::Reason;
use capve_site::{Note, Operation, Report};

use crate::{Context, Finding, Object};

pub async fn announce(context: &Context, object: &impl Object, report: &Report) {
    let vm = report.claim.as_ref().map(|claim| format!("VM {}", claim.vmid)).unwrap_or_default();
    let is_kept_in_sync = report.claim.as_ref().is_some_and(|claim| claim.managed.is_some());
    for note in &report.notes {
        let (reason, text) = match note {
            Note::Placed { node, vmid } => ("Placed", format!("claimed VMID {vmid} on {node}")),
            Note::Restored { from, to } => {
                ("Restored", format!("VM {from} was restored as VM {to}"))
            }
            Note::SeedStays(node) => {
                let text = format!(
                    "{vm} cannot start without its seed's files; to put them on a disk of its own, allow the content type import on a storage of {node}, and grant Datastore.AllocateTemplate and Datastore.Allocate on it"
                );
                context.warn(object, &Finding::new(Reason::StorageUnavailable, text)).await;
                continue;
            }
            Note::Done(Operation::ImportSeed) => {
                ("SeedDiskAdded", format!("gave {vm} a seed disk with no user-data"))
            }
            Note::Done(Operation::Create) => ("Created", format!("created {vm}")),
            Note::Done(Operation::Start) => ("Started", format!("started {vm}")),
            Note::Done(Operation::DeleteSeed) => {
                ("SeedRemoved", format!("removed the files of the cloud-init seed of {vm}"))
            }
            Note::Done(Operation::Destroy) => ("Destroyed", format!("destroyed {vm}")),
            Note::Done(Operation::ShutDown) if is_kept_in_sync => {
                ("ShutDown", format!("shut down {vm}"))
            }
            Note::Done(_) => continue,
            Note::Corrected(changes) => {
                ("Corrected", format!("in {vm}, changed {}", changes.join("; ")))
            }
            Note::KeptDisk(disk) => ("DiskKept", format!("{disk} has outlived {vm}")),
            Note::Warnings { operation, task } => {
                let text = format!("{operation} succeeded with warnings; see the log of {task}");
                context.warn(object, &Finding::new(Reason::TaskWarnings, text)).await;
                continue;
            }
            Note::LeftAlone(vmid) => {
                let text = format!(
                    "VM {vmid} is not proven to be this object's, so it is left alone; if no other object or person uses it, destroy it in Proxmox"
                );
                context.warn(object, &Finding::new(Reason::VMLeftAlone, text)).await;
                continue;
            }
            Note::LeftoverDisk(disk) => {
                let text = format!(
                    "Proxmox destroyed {vm} but left its disk; remove that with `pvesm free {disk}`"
                );
                context.warn(object, &Finding::new(Reason::DiskLeftBehind, text)).await;
                continue;
            }
        };
        context.announce(object, reason, &text).await;
    }
}
