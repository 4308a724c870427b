//! How the user does what a condition advises.

use capve_api::keys;
use serde_json::{Value, json};

use super::{History, objects::EXISTING_VM};

impl History {
    /// Does one of the things that the object's `Ready` condition offers.
    pub async fn follow_advice(&mut self, id: usize) {
        let object = &self.objects[id];
        let message = object.last().ready("message").to_owned();
        match object.last().ready("reason") {
            "VMOwnedByAnother" if object.is_wanted() => self.decide_on_existing_vm(id, &message),
            _ if object.last().is_blocked() => self.unblock(id, &message).await,
            _ => {}
        }
    }

    fn decide_on_existing_vm(&mut self, id: usize, message: &str) {
        let object = &self.objects[id];
        if object.last().annotation(EXISTING_VM).is_some() {
            return;
        }
        let is_doomed = (self.objects.iter())
            .any(|other| other.name == object.name && other.id != id && other.may_destroy());
        let mut wishes = vec!["take-over", "take-over", "ignore"];
        wishes.retain(|wish| message.contains(&format!("{EXISTING_VM}={wish}")));
        wishes.retain(|wish| !(is_doomed && *wish == "take-over"));
        if let Some(wish) = self.pick_from(wishes) {
            self.annotate(id, EXISTING_VM, wish);
        }
    }

    async fn unblock(&mut self, id: usize, message: &str) {
        // The wait is the last moment at which a disk can be kept.
        let object = &self.objects[id];
        let surely_waits =
            !(self.user.unblocked.contains(&id) || object.is_abandoned() || object.is_record());
        if surely_waits && self.random.u32(..4) == 0 {
            return self.keep_data(id);
        }
        let has_consented = object.last().annotation(keys::DESTROY_ATTACHED_DISKS).is_some();
        self.user.unblocked.insert(id);
        if !has_consented && self.random.bool() && self.consent_to(message) {
            self.annotate(id, keys::DESTROY_ATTACHED_DISKS, "true");
        } else {
            self.remedy_in_proxmox(message).await;
        }
    }

    /// Turns off the protection that `message` names, and reassigns each disk that it names.
    pub async fn remedy_in_proxmox(&mut self, message: &str) {
        for vm in self.vms.clone() {
            if message.contains(&format!("VM {} has been protected", vm.vmid)) {
                self.configure(&vm, json!({"protection": 0})).await;
            }
        }
        for (vm, disk) in self.disks_named_in(message) {
            // Under HA a stop is only a request.
            if vm.running && !disk.is_unused() {
                self.call(&format!("DELETE /cluster/ha/resources/vm:{}", vm.vmid), Value::Null)
                    .await;
            }
            self.put_in_vault(&vm, &disk).await;
        }
        self.observe();
    }
}
