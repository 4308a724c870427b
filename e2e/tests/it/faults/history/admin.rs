//! Proxmox's administrator, who knows nothing of CAPVE. Like anyone, the administrator may fail.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    DISK_STORAGES, History, IN_FLIGHT, NODES,
    vm::{Drive, Vm},
};

/// No disk of CAPVE's has this size in GiB.
const SIZE: u32 = 3;
/// With a node's place added, the VMID of the VM that takes rescued disks there.
const FIRST_VAULT: u32 = 400;

#[derive(Default)]
pub struct Administrator {
    backups: Vec<Backup>,
    /// How many VMIDs have been taken for clones and restores.
    copies: u32,
    /// For the UUID of each clone and restored copy, that of the VM that it stems from.
    originals: BTreeMap<Option<Uuid>, Option<Uuid>>,
}

#[derive(Clone)]
struct Backup {
    archive: Value,
    /// The VM as it was.
    vm: Vm,
}

impl History {
    pub async fn administrator_acts(&mut self) {
        let is_claimed = |vm: &&Vm| self.objects.claiming(vm.uuid).next().is_some();
        let claimed = Vec::from_iter(self.vms.iter().filter(is_claimed).cloned());
        let (roll, target) = (self.random.u32(..28), self.pick(&NODES));
        let Some(vm) = self.pick_from(claimed).filter(|_| roll > 0) else {
            return self.take_vmid(target).await;
        };
        let path = vm.path();
        match roll {
            1 | 2 => self.rewrite_notes(&vm).await,
            3 => {
                let migration = json!({"target": target, "online": 1, "with-local-disks": 1});
                self.call(&format!("POST {path}/migrate"), migration).await;
            }
            4 => self.stop(&vm).await,
            // Enrolling starts a VM, which for an unborn one would be the administrator's doing.
            5 if vm.running && !self.objects.may_destroy(vm.uuid) => {
                self.call("POST /cluster/ha/resources", json!({"sid": format!("vm:{}", vm.vmid)}))
                    .await;
            }
            5 | 6 => {
                let copy = self.new_vmid();
                self.make_vm(copy, &format!("POST {path}/clone"), json!({"newid": copy})).await;
                self.note_copy(copy, &vm);
            }
            7 => self.destroy(&vm).await,
            8 => self.destroy_vm_9999(&vm.node).await,
            9..13 if !self.administrator.backups.is_empty() => self.restore().await,
            // The rest would be lost to a destroy that is on its way.
            _ if self.objects.may_destroy(vm.uuid) => {}
            9..15 => self.back_up(&vm).await,
            15..18 => self.attach_new_disk(&vm).await,
            _ => {
                let Some(disk) = self.pick_from(vm.disks().collect()) else { return };
                match roll {
                    18..21 => self.move_disk(&vm, &disk).await,
                    21..25 => self.detach_or_reattach(&vm, &disk).await,
                    _ => self.give_away(&vm, &disk).await,
                }
            }
        }
    }

    /// Returns whether it succeeded.
    pub async fn call(&mut self, call: &str, parameters: Value) -> bool {
        let outcome = self.proxmox.admin(call, parameters).await;
        if let Err(error) = &outcome {
            self.transcript.note(format!("the administrator fails: {error}"));
        }
        outcome.is_ok()
    }

    pub async fn configure(&mut self, vm: &Vm, changes: Value) -> bool {
        self.call(&format!("PUT {}/config", vm.path()), changes).await
    }

    fn new_vmid(&mut self) -> u32 {
        self.administrator.copies += 1;
        500 + self.administrator.copies
    }

    fn vm_at(&self, vmid: u32) -> Option<Vm> {
        self.proxmox.simulator.vms().into_iter().find(|vm| vm.vmid == vmid).map(Vm::new)
    }

    /// Makes a call that leaves a VM of the administrator's making at `vmid`.
    async fn make_vm(&mut self, vmid: u32, call: &str, parameters: Value) {
        if self.call(call, parameters).await {
            self.note_made_by_hand(&self.vm_at(vmid).unwrap());
        }
    }

    fn note_copy(&mut self, vmid: u32, source: &Vm) {
        if let Some(copy) = self.vm_at(vmid) {
            self.administrator.originals.insert(copy.uuid, self.original_of(source));
        }
    }

    fn original_of(&self, vm: &Vm) -> Option<Uuid> {
        self.administrator.originals.get(&vm.uuid).copied().unwrap_or(vm.uuid)
    }

    /// Whether no task has been about `vmid` for so long that no request for it is on its way.
    fn is_calm(&self, vmid: u32) -> bool {
        let (simulator, subject) = (&self.proxmox.simulator, vmid.to_string());
        let long_ago = simulator.second() - IN_FLIGHT.as_secs_f64();
        let mut tasks = simulator.tasks().into_iter().filter(|task| task.subject == subject);
        tasks.all(|task| task.ended.is_some_and(|ended| ended < long_ago))
    }

    /// Makes a VM with an object's name, at the VMID that the object has claimed.
    async fn take_vmid(&mut self, node: &str) {
        let claims = self.objects.iter().filter_map(|object| object.claim().cloned());
        let free = claims.filter(|claim| self.vms.iter().all(|vm| vm.vmid != claim.vmid.get()));
        let Some(claim) = self.pick_from(free.collect()) else { return };
        let vmid = claim.vmid.get();
        if !self.is_calm(vmid) {
            self.wait(IN_FLIGHT).await;
        }
        if self.is_calm(vmid) {
            let vm = json!({"vmid": vmid, "name": claim.owner.name, "scsi0": format!("local-lvm:{SIZE}")});
            self.make_vm(vmid, &format!("POST /nodes/{node}/qemu"), vm).await;
        }
    }

    async fn rewrite_notes(&mut self, vm: &Vm) {
        let notes = vm.config.get("description").cloned().unwrap_or_default();
        let changes = match self.random.u32(..3) {
            0 => json!({"description": format!("Ask me first.\n{notes}\nThank you.")}),
            1 => json!({"description": "Mine now.", "tags": "x"}),
            _ => json!({"delete": "description"}),
        };
        self.note_rewritten_notes(vm);
        self.configure(vm, changes).await;
    }

    async fn stop(&mut self, vm: &Vm) {
        self.call(&format!("POST {}/status/stop", vm.path()), Value::Null).await;
    }

    async fn destroy(&mut self, vm: &Vm) {
        self.stop(vm).await;
        self.note_destroyed_by_hand(vm);
        self.call(&format!("DELETE {}?purge=1", vm.path()), Value::Null).await;
    }

    /// As Terraform does with a template that happens to have that VMID.
    async fn destroy_vm_9999(&mut self, node: &str) {
        if self.call(&format!("POST /nodes/{node}/qemu"), json!({"vmid": 9999})).await {
            let before = self.proxmox.simulator.disks();
            self.note_made_by_hand(&self.vm_at(9999).unwrap());
            let destroy = format!("DELETE /nodes/{node}/qemu/9999?destroy-unreferenced-disks=1");
            self.call(&destroy, Value::Null).await;
            self.assert_kept_disks_survived(&before);
        }
    }

    async fn back_up(&mut self, vm: &Vm) {
        let node = &vm.node;
        if !self
            .call(
                &format!("POST /nodes/{node}/vzdump"),
                json!({"vmid": vm.vmid, "storage": "local"}),
            )
            .await
        {
            return;
        }
        let list =
            format!("GET /nodes/{node}/storage/local/content?content=backup&vmid={}", vm.vmid);
        let listed = self.proxmox.admin(&list, Value::Null).await.unwrap();
        let archive = listed.as_array().unwrap().last().unwrap()["volid"].clone();
        self.administrator.backups.push(Backup { archive, vm: vm.clone() });
    }

    /// Restores a backup beside the VM, after destroying the VM, or over it.
    async fn restore(&mut self) {
        let Backup { archive, vm: was } = self.pick(&self.administrator.backups.clone());
        let (is_unique, way) = (self.random.u32(..3) == 0, self.random.u32(..3));
        let create = format!("POST /nodes/{}/qemu", was.node);
        let mut restore = json!({"vmid": was.vmid, "archive": archive, "unique": is_unique});
        if way < 2 {
            if let Some(original) =
                self.vm_at(was.vmid).filter(|vm| way == 1 && vm.uuid == was.uuid)
            {
                self.destroy(&original).await;
            }
            let vmid = self.new_vmid();
            restore["vmid"] = json!(vmid);
            self.make_vm(vmid, &create, restore).await;
            return self.note_copy(vmid, &was);
        }

        if !self.is_calm(was.vmid) {
            self.wait(IN_FLIGHT + Duration::from_secs(1)).await;
        }
        if !self.is_calm(was.vmid) || self.objects.may_destroy(was.uuid) {
            return;
        }
        match self.vm_at(was.vmid) {
            Some(vm) if vm.uuid == was.uuid && vm.running => {
                self.stop(&vm).await;
                self.note_destroyed_by_hand(&vm);
                restore["force"] = json!(1);
            }
            // A stopped VM may have a start on its way.
            Some(_) => return,
            None => {}
        }
        self.make_vm(was.vmid, &create, restore).await;
        self.note_copy(was.vmid, &was);
    }

    /// A key that the VM does not have, and that may be one that a disk of CAPVE's has left.
    fn free_key(&mut self, vm: &Vm, keys: &[&'static str]) -> Option<&'static str> {
        self.pick_from(keys.iter().copied().filter(|key| !vm.config.contains_key(*key)).collect())
    }

    async fn attach_new_disk(&mut self, vm: &Vm) {
        if let Some(key) = self.free_key(vm, &["scsi0", "scsi1", "scsi2", "virtio5"]) {
            let storage = self.pick(&DISK_STORAGES);
            self.configure(vm, json!({key: format!("{storage}:{SIZE}")})).await;
        }
    }

    async fn move_disk(&mut self, vm: &Vm, disk: &Drive) {
        let storage = DISK_STORAGES.iter().find(|storage| !disk.volid.starts_with(*storage));
        let (source, deletes) = (self.disk_id(vm, &disk.volid), self.random.bool());
        let parameters = json!({"disk": disk.key, "storage": storage, "delete": deletes});
        if self.call(&format!("POST {}/move_disk", vm.path()), parameters).await {
            self.note_moved(source);
        }
    }

    async fn detach_or_reattach(&mut self, vm: &Vm, disk: &Drive) {
        if !disk.is_unused() {
            self.data.detached.extend(self.disk_id(vm, &disk.volid));
            // A running VM keeps the disk that it has booted from.
            if disk.key == "scsi0" {
                self.stop(vm).await;
            }
            if !self.configure(vm, json!({"delete": disk.key})).await || self.random.bool() {
                return;
            }
        }
        if let Some(key) = self.free_key(vm, &["scsi3", "scsi4", "virtio6"]) {
            self.configure(vm, json!({key: disk.volid})).await;
        }
    }

    /// Reassigns the disk to another VM on the node, or else to the vault.
    async fn give_away(&mut self, vm: &Vm, disk: &Drive) {
        let may_take_it = |other: &&Vm| {
            let is_set_up = other.uuid.is_some() && !other.is_base();
            let is_fresh_clone =
                other.config.get("description").is_some_and(|it| it.contains("capve-clone:"));
            // A copy's disks have the marks of the original's, and nothing could tell them apart.
            is_set_up
                && !is_fresh_clone
                && other.node == vm.node
                && self.original_of(other) != self.original_of(vm)
                && !self.objects.may_destroy(other.uuid)
        };
        let others = Vec::from_iter(self.vms.iter().filter(may_take_it).cloned());
        let Some(other) = self.pick_from(others) else { return self.put_in_vault(vm, disk).await };
        let (from, disk, to) = match self.random.bool() {
            true => (vm.clone(), Some(disk.clone()), other),
            false => (other.clone(), self.pick_from(other.disks().collect()), vm.clone()),
        };
        // A detached disk has no mark, so one that took the name of a disk that has moved away since
        // the manager's last look would pass for what that move left behind.
        let has_free_name = self.has_lost_a_recorded_volume(&to);
        let keys = &["scsi7", "scsi8", "unused5"][..if has_free_name { 2 } else { 3 }];
        if let Some((disk, key)) = disk.zip(self.free_key(&to, keys)) {
            self.reassign(&from, &disk, &to, key).await;
        }
    }

    fn has_lost_a_recorded_volume(&self, vm: &Vm) -> bool {
        let claims = self.objects.claiming(vm.uuid).filter_map(|object| object.claim());
        let disks = claims.flat_map(|claim| claim.disks.iter().flatten());
        disks.flat_map(|disk| &disk.volume).any(|it| self.disk_id(vm, &it.to_string()).is_none())
    }

    async fn reassign(&mut self, from: &Vm, disk: &Drive, to: &Vm, key: &str) {
        let id = self.disk_id(from, &disk.volid);
        if !disk.is_unused() {
            self.stop(from).await;
        }
        let parameters = json!({"disk": disk.key, "target-vmid": to.vmid, "target-disk": key});
        if self.call(&format!("POST {}/move_disk", from.path()), parameters).await {
            self.note_reassigned(id, from, to);
        }
    }

    pub async fn put_in_vault(&mut self, vm: &Vm, disk: &Drive) {
        let vmid = FIRST_VAULT + NODES.iter().position(|node| *node == vm.node).unwrap() as u32;
        if self.vm_at(vmid).is_none() {
            self.make_vm(vmid, &format!("POST /nodes/{}/qemu", vm.node), json!({"vmid": vmid}))
                .await;
        }
        if let Some(vault) = self.vm_at(vmid) {
            let mut keys = (0..).map(|slot| format!("unused{slot}"));
            let key = keys.find(|key| !vault.config.contains_key(key)).unwrap();
            self.reassign(vm, disk, &vault, &key).await;
        }
    }
}
