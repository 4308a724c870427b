//! How a history ends: the faults stop, all comes to rest, and the user deletes everything.

use std::time::Duration;

use capve_api::keys;
use capve_vm::Stage;
use tokio::time::Instant;

use super::{
    History, IN_FLIGHT,
    data::{ADMINISTRATOR, is_named_as_kept},
    installation::CLUSTER,
    objects::{EXISTING_VM, Object},
    vm::{Drive, Vm},
};
use crate::support::fixture::condition;

const WAIT_TIMEOUT: Duration = Duration::from_secs(1800);
const ROUND: Duration = Duration::from_secs(10);

impl History {
    /// Checks that each object ends up running, or with a reason that is true, and then writes nothing.
    pub async fn come_to_rest(&mut self) {
        self.heal_nodes();
        self.proxmox.simulator.clear_faults();
        self.wait(IN_FLIGHT).await;
        // No poll shows a changed owner line. It is seen at the next read, as after a restart.
        let is_unnamed = |object: &Object| {
            self.vms.iter().any(|vm| object.has_claimed(vm) && !object.is_named_by(vm))
        };
        if self.objects.present().any(is_unnamed) {
            self.installations.iter().for_each(|it| it.deployment.injector().crash());
        }

        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            self.wait(ROUND).await;
            for id in Vec::from_iter(self.objects.present().map(|object| object.id)) {
                self.join(id);
            }
            let unrest =
                self.objects.present().find_map(|it| Some((it, self.why_not_at_rest(it)?)));
            let problem = match unrest {
                Some((object, why)) => format!("{} {why}: {}", object.name, object.last().value()),
                None => match self.writes_during(8 * ROUND).await.pop() {
                    Some(write) => format!("a manager still writes {write}"),
                    None => return,
                },
            };
            assert!(Instant::now() < deadline, "{problem}");
        }
    }

    /// What new managers write in that time.
    async fn writes_during(&mut self, time: Duration) -> Vec<String> {
        self.installations.iter().for_each(|it| it.deployment.injector().crash());
        self.wait(time).await;
        self.installations
            .iter()
            .flat_map(|it| it.deployment.injector().writes.lock().clone())
            .collect()
    }

    fn why_not_at_rest(&self, object: &Object) -> Option<&'static str> {
        let reason = match condition(object.last().value(), "Reconciled")["reason"].as_str() {
            Some("AddressHeld") => "AddressHeld",
            _ => object.last().ready("reason"),
        };
        let own = self.vms.iter().find(|vm| object.has_claimed(vm));
        if !object.is_wanted() {
            return (!object.last().is_blocked()).then_some("is not deleted");
        }
        let uuid = object.claim().map(|claim| claim.uuid);
        // An object that has had a VM gets no second one, so `ignore` says nothing to it.
        let is_told = (object.last().annotation(EXISTING_VM))
            .is_some_and(|order| order != "ignore" || uuid.is_none());
        match (reason, own) {
            ("VMRunning", Some(vm)) if vm.running => self.why_not_finished(object, vm),
            ("VMStopped", Some(vm)) if !vm.running && object.is_machine() => None,
            ("InvalidSpec", Some(vm)) if !vm.config.contains_key("scsi0") => None,
            ("VMMissing", None) => {
                let is_named = self.vms.iter().any(|vm| vm.uuid == uuid && object.is_named_by(vm));
                let has_cause = object.is_restored
                    || uuid.is_some_and(|uuid| self.ownership.destroyed_by_hand.contains(&uuid))
                    || self.objects.claiming(uuid).count() > 1;
                (is_named || !has_cause).then_some("misses a VM that no one has destroyed")
            }
            ("VMAmbiguous", None) => {
                let is_alike =
                    |vm: &&Vm| (uuid.is_some() && vm.uuid == uuid) || is_namesake(vm, object);
                (self.vms.iter().filter(is_alike).count() < 2)
                    .then_some("has no two VMs to doubt between")
            }
            ("VMOwnedByAnother", _) if own.is_some_and(|vm| object.is_named_by(vm)) => {
                Some("disowns its VM")
            }
            ("VMOwnedByAnother", _) if is_told => Some("does not do as it was told"),
            ("VMOwnedByAnother", _) => {
                let is_cause =
                    |vm: &Vm| (uuid.is_some() && vm.uuid == uuid) || is_namesake(vm, object);
                (!self.vms.iter().any(is_cause)).then_some("gives way to no VM")
            }
            ("AddressHeld", _) => {
                let may_hold_it = |other: &Object| {
                    let has_left_a_vm = self.vms.iter().any(|vm| other.has_claimed(vm));
                    other.claim().is_some()
                        && (other.removed.is_none()
                            || other.is_abandoned()
                            || (other.is_lost && has_left_a_vm))
                };
                let is_held = self.objects.iter().any(|other| {
                    other.id != object.id
                        && other.installation == object.installation
                        && self.user.has_static_address(other)
                        && may_hold_it(other)
                });
                let shows_it = |vm: &Vm| {
                    let is_marked = vm.line.is_some() && !object.has_claimed(vm);
                    is_marked && vm.config["description"].contains("net0=192.0.2.5")
                };
                (!is_held && !self.vms.iter().any(shows_it))
                    .then_some("waits for an address that no one holds")
            }
            _ => Some("is not ready"),
        }
    }

    fn why_not_finished(&self, object: &Object, vm: &Vm) -> Option<&'static str> {
        let claim = object.claim().unwrap();
        let is_seed = |volid: &String| {
            volid.contains(&claim.uuid.to_string())
                && (volid.contains(":iso/") || volid.contains(":import/"))
        };
        let root = vm.config.get("scsi0").filter(|root| !root.contains("size=3G"));
        if claim.stage != Stage::Started || !object.last().has_finalizer() {
            Some("has not recorded its VM")
        } else if !object.is_named_by(vm) {
            Some("is not named in its VM's notes")
        } else if root.is_some_and(|root| !root.contains("size=50G")) {
            Some("has a root disk of the wrong size")
        } else if self.proxmox.simulator.volumes().iter().any(is_seed)
            && !self.objects.claiming(vm.uuid).any(|it| it.is_lost)
        {
            Some("has kept its seed")
        } else {
            None
        }
    }

    /// Deletes every object, and does what the conditions advise until all have gone.
    pub async fn delete_everything(&mut self) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        for installation in &self.installations {
            installation.server.delete(CLUSTER);
        }
        loop {
            for id in Vec::from_iter(self.objects.present().map(|object| object.id)) {
                match &self.objects[id] {
                    object if object.removed.is_some() => {}
                    object if object.is_wanted() => self.delete_object(id),
                    _ => self.follow_advice(id).await,
                }
            }
            self.clean_up_abandoned_vms().await;
            self.wait(ROUND).await;

            let clusters = self.installations.iter().map(|it| it.server.get(CLUSTER));
            let mut left = (self.objects.present().map(|object| object.last().value().clone()))
                .chain(clusters);
            let Some(left) = left.find(|object| !object.is_null()) else { break };
            assert!(Instant::now() < deadline, "this is never deleted: {left}");
        }
        // Whatever is still on its way lands.
        self.wait(IN_FLIGHT).await;
    }

    async fn clean_up_abandoned_vms(&mut self) {
        for server in Vec::from_iter(self.installations.iter().map(|it| it.server.clone())) {
            let cluster = server.get(CLUSTER);
            let message = condition(&cluster, "CleanedUp")["message"].as_str().unwrap_or_default();
            self.remedy_in_proxmox(message).await;
        }
    }

    /// Checks that nothing has leaked, and that what stays is whole.
    pub fn audit_what_remains(&self) {
        for vm in self.vms.iter().filter(|vm| !vm.is_base()) {
            let is_released = vm.line.as_ref().is_none_or(|line| line.is_released)
                && self.objects.claiming(vm.uuid).any(|object| object.last().retains());
            let is_spared = self.ownership.spared.contains(&vm.generation_id());
            assert!(is_released || is_spared, "a VM has leaked: {vm:?}");
            for disk in vm.disks() {
                assert!(
                    self.disk_id(vm, &disk.volid).is_some(),
                    "VM {} has lost {}",
                    vm.vmid,
                    disk.volid
                );
            }
        }

        let (simulator, drives) = (&self.proxmox.simulator, self.vms.iter().flat_map(Vm::drives));
        let in_use = Vec::from_iter(drives.map(|drive| drive.volid));
        let log = simulator.disk_log();
        for disk in simulator.disks() {
            let is_by_hand = log.iter().any(|it| it.id == disk.id && it.made.user == ADMINISTRATOR);
            let is_being_detached = self.data.detached.contains(&disk.id)
                && self.vms.iter().any(|vm| vm.vmid == disk.owner);
            let may_stay = in_use.contains(&disk.volid)
                || is_named_as_kept(&disk.volid)
                || is_by_hand
                || is_being_detached
                || self.data.stranded.contains(&disk.id);
            assert!(may_stay, "a disk has leaked: {disk:?}");
        }
        let lost = self.objects.iter().filter(|object| object.is_lost).filter_map(Object::claim);
        let lost = Vec::from_iter(lost.map(|claim| claim.uuid.to_string()));
        for file in simulator.volumes() {
            let is_seed = file.contains(":iso/") || file.contains("capve-seed-");
            assert!(
                !is_seed || lost.iter().any(|uuid| file.contains(uuid)),
                "a seed has leaked: {file}"
            );
        }
        for installation in &self.installations {
            let secret = installation.server.get("secrets/credentials");
            let finalizer = secret["metadata"]["finalizers"][0].as_str().unwrap_or_default();
            assert!(
                !finalizer.starts_with(keys::CREDENTIALS_FINALIZER_PREFIX),
                "the Secret is still held"
            );
        }
    }
}

/// Whether the VM's owner line has the object's kind, namespace and name, in any installation. With
/// no line, it is whether the VM has that name and a disk that CAPVE has marked.
fn is_namesake(vm: &Vm, object: &Object) -> bool {
    let is_marked =
        |disk: Drive| disk.value.contains("wwn=") || disk.value.contains("serial=capve");
    match &vm.line {
        Some(line) => line.owner == object.owner,
        None => {
            vm.config.get("name").is_some_and(|name| name == object.short_name())
                && vm.disks().any(is_marked)
        }
    }
}
