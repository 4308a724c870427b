//! Sends the writes that make, change or destroy a VM.

use capve_proxmox::{Drive, Upid, VolumeId};
use capve_site::{Error, Operation, Site};
use capve_vm::{Claim, Disk, Vm, Write};

use super::{Driver, act::operation};

impl Driver {
    /// Returns the task that is to be waited for, if there is one.
    pub(super) async fn write_to_vm(
        &mut self,
        site: &Site,
        claim: &Claim,
        vm: Option<&Vm>,
        write: &Write,
    ) -> Result<Option<Upid>, Error> {
        let client = &site.client;
        let operation = operation(write);
        if let Some(vm) = vm {
            self.check_shared_disks(site, vm, write).await?;
        }
        let sent = match (write, vm) {
            (Write::Create(config), _) => {
                self.requests.begin_creating(&claim.node);
                client.create_vm(&claim.node, claim.vmid, config.clone()).await.map(Some)
            }
            (Write::Clone { node, source, params }, _) => {
                self.requests.begin_creating(&claim.node);
                client.clone_vm(node, *source, claim.vmid, params.clone()).await.map(Some)
            }
            (
                Write::Configure(changes)
                | Write::ConfigureClone(changes)
                | Write::ImportSeed(changes),
                Some(vm),
            ) if changes.make_disks() => client
                .update_vm_in_task(&vm.node, vm.vmid, &vm.config, changes.clone())
                .await
                .map(Some),
            (Write::MoveDisk { key, to, format }, Some(vm)) => {
                client.move_disk(&vm.node, vm.vmid, &vm.config, key, to, *format).await.map(Some)
            }
            (Write::AttachKept(disk), Some(vm)) => {
                self.attach_kept(site, claim, vm, disk).await?.map(|()| None)
            }
            (Write::Configure(changes) | Write::ConfigureClone(changes), Some(vm)) => client
                .update_vm(&vm.node, vm.vmid, &vm.config, changes.clone())
                .await
                .map(|()| None),
            (Write::Resize(key, size), Some(vm)) => {
                client.resize_disk(&vm.node, vm.vmid, &vm.config, key, *size).await.map(Some)
            }
            (Write::Start, Some(vm)) => client.start_vm(&vm.node, vm.vmid).await.map(Some),
            (Write::Migrate { to, is_live }, Some(vm)) => {
                client.migrate_vm(&vm.node, vm.vmid, to, *is_live).await.map(Some)
            }
            (Write::ShutDown(grace), Some(vm)) => {
                client.shut_down_vm(&vm.node, vm.vmid, *grace).await.map(Some)
            }
            (Write::Destroy, Some(vm)) => {
                let volumes = vm.config.volumes();
                self.requests.kept_disks = volumes.filter(Disk::is_kept).collect();
                self.requests.disks_being_destroyed = Some((vm.node.clone(), volumes_to_free(vm)));
                client.destroy_vm(&vm.node, vm.vmid).await.map(Some)
            }
            _ => return Err(Error::Owner(format!("{operation} needs a VM"))),
        };
        if sent.is_err() && matches!(operation, Operation::ConfigureClone | Operation::ImportSeed) {
            self.requests.failed(operation);
        }
        if operation == Operation::Create && sent.as_ref().is_err_and(|it| !it.may_have_landed()) {
            self.requests.is_creating = false;
        }
        self.answered(operation, sent)
    }
}

/// The volumes that Proxmox is to free with `vm`.
fn volumes_to_free(vm: &Vm) -> Vec<VolumeId> {
    let unused = vm.config.drives().filter(Drive::is_unused).filter_map(|drive| drive.volume);
    vm.config.volumes().chain(unused).filter(|volume| volume.owner() == Some(vm.vmid)).collect()
}
