//! Sends the writes that make, change or destroy a VM.

use capve_proxmox::{Content, Params, StorageKind, Upid, VmId, VolumeId};
use capve_scheduler::VOLUME_OWNER;
use capve_vm::{Claim, DataDisk, Vm, Write};

use super::{Driver, act::operation};
use crate::{Error, Operation, Site, watch::POLL_INTERVAL};

impl Driver {
    /// Returns the task that is to be waited for, if there is one.
    pub(super) async fn write_to_vm(
        &mut self,
        site: &Site,
        claim: &Claim,
        vm: Option<&Vm>,
        write: &Write,
    ) -> Result<Option<Upid>, Error> {
        let (client, operation) = (&site.client, operation(write));
        let sent = match (write, vm) {
            (Write::Create(config), _) => {
                (self.memory.node, self.memory.untouched) = (Some(claim.node.clone()), None);
                client.create_vm(&claim.node, claim.vmid, config.clone()).await.map(Some)
            }
            (Write::Clone { node, source, params }, _) => {
                (self.memory.node, self.memory.untouched) = (Some(claim.node.clone()), None);
                client.clone_vm(node, *source, claim.vmid, params.clone()).await.map(Some)
            }
            (Write::Configure(changes) | Write::Fit(changes), Some(vm)) if changes.make_disks() => {
                client
                    .update_vm_in_task(&vm.node, vm.vmid, &vm.config, changes.clone())
                    .await
                    .map(Some)
            }
            (Write::MoveDisk(key, to), Some(vm)) => {
                client.move_disk(&vm.node, vm.vmid, &vm.config, key, to).await.map(Some)
            }
            (Write::AttachKept(disk), Some(vm)) => {
                attach_kept(site, claim, vm, disk).await?.map(|()| None)
            }
            (Write::Configure(changes) | Write::Fit(changes), Some(vm)) => client
                .update_vm(&vm.node, vm.vmid, &vm.config, changes.clone())
                .await
                .map(|()| None),
            (Write::Resize(key, size), Some(vm)) => {
                client.resize_disk(&vm.node, vm.vmid, &vm.config, key, *size).await.map(Some)
            }
            (Write::Start, Some(vm)) => client.start_vm(&vm.node, vm.vmid).await.map(Some),
            (Write::ShutDown(grace), Some(vm)) => {
                client.shut_down_vm(&vm.node, vm.vmid, *grace).await.map(Some)
            }
            (Write::Destroy, Some(vm)) => {
                let volumes = vm.config.volumes();
                self.memory.kept_disks =
                    volumes.filter(|disk| DataDisk::uuid_of_kept(disk).is_some()).collect();
                self.memory.doomed_disk =
                    vm.config.boot_disk().and_then(|disk| Some((vm.node.clone(), disk.volume?)));
                client.destroy_vm(&vm.node, vm.vmid).await.map(Some)
            }
            _ => return Err(Error::Keeper(format!("{operation} needs a VM"))),
        };
        if sent.is_err() && operation == Operation::Fit {
            self.memory.failed(operation);
        }
        self.answered(operation, sent)
    }
}

/// The inner result is Proxmox's answer to a write. Attaching fails if the VM is no longer as it was read.
async fn attach_kept(
    site: &Site,
    claim: &Claim,
    vm: &Vm,
    disk: &DataDisk,
) -> Result<Result<(), capve_proxmox::Error>, Error> {
    let malformed = |problem: &dyn ToString| Error::Invalid(problem.to_string());
    let beside_root = vm.config.boot_disk().and_then(|root| Some(root.volume?.storage));
    let storage = disk.storage.clone().or(beside_root).ok_or_else(|| {
        malformed(&"there is no root disk for a kept disk to go beside; give the disk a storage")
    })?;
    let inventory = site.inventory(POLL_INTERVAL).await?;
    let holds_files = inventory
        .storages
        .iter()
        .any(|entry| entry.storage == storage && entry.kind == StorageKind::Files);
    let name = disk.kept_name(claim.uuid) + if holds_files { ".raw" } else { "" };

    let listed = site.client.volumes(&vm.node, &storage, Content::Images).await?;
    let volume = match listed.into_iter().find(|volume| volume.file_name() == name) {
        Some(volume) => volume,
        None => {
            let owner = VmId::try_from(VOLUME_OWNER).map_err(|invalid| malformed(&invalid))?;
            match site
                .client
                .allocate_volume(&vm.node, &VolumeId { storage, name }, owner, disk.size)
                .await
            {
                Ok(volume) => volume,
                Err(refusal) => return Ok(Err(refusal)),
            }
        }
    };
    let drive = disk.drive(&volume.to_string()).map_err(|invalid| malformed(&invalid))?;
    let change = Params::new().with(disk.key.clone(), drive);
    Ok(site.client.update_vm(&vm.node, vm.vmid, &vm.config, change).await)
}
