//! The user, who makes, replaces, loses, restores and deletes objects under a few names.

use std::collections::BTreeSet;

use capve_api::keys;
use capve_vm::Stage;
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    History,
    installation::{CAPI, owned_by},
    objects::{EXISTING_VM, Object},
};
use crate::support::{api_server::ApiServer, fixture::GROUP, machine_spec};

const NAMES: [&str; 4] = ["proxmoxvms/a", "proxmoxvms/b", "proxmoxmachines/a", "proxmoxmachines/m"];

pub struct User {
    /// Whether objects take the lowest VMID of a range, and so collide with each other's.
    uses_range: bool,
    /// The names that are always given one and the same static address.
    static_names: Vec<&'static str>,
    /// Old copies of objects, each with the place of the object that it was.
    copies: Vec<(usize, Value)>,
    /// The objects whose blocked deletion has had a remedy, and so may go on at any moment.
    pub unblocked: BTreeSet<usize>,
}

impl User {
    pub fn new(random: &mut Rng) -> Self {
        let static_names = NAMES.into_iter().filter(|_| random.u32(..3) == 0).collect();
        Self {
            uses_range: random.bool(),
            static_names,
            copies: Vec::new(),
            unblocked: BTreeSet::new(),
        }
    }

    pub fn has_static_address(&self, object: &Object) -> bool {
        self.static_names.contains(&&*object.name)
    }
}

/// What the user has written of the object, as a manifest in Git would have it.
fn manifest(object: &Object) -> Value {
    let (value, version) = (object.last().value(), object.last());
    let mut metadata =
        if object.is_machine() { owned_by("Machine", object.short_name()) } else { json!({}) };
    if let Some(range) = version.annotation(keys::VMID_RANGE) {
        metadata["annotations"] = json!({keys::VMID_RANGE: range});
    }
    json!({"apiVersion": value["apiVersion"], "kind": value["kind"], "metadata": metadata, "spec": value["spec"]})
}

impl History {
    pub async fn user_acts(&mut self) {
        let in_need = |object: &&Object| {
            object.last().ready("reason") == "VMOwnedByAnother" || object.last().is_blocked()
        };
        let in_need =
            Vec::from_iter(self.objects.present().filter(in_need).map(|object| object.id));
        if let Some(id) = self.pick_from(in_need).filter(|_| self.random.u32(..3) == 0) {
            return self.follow_advice(id).await;
        }
        let wanted = self.objects.present().filter(|object| object.is_wanted());
        let wanted = Vec::from_iter(wanted.map(|object| object.id));
        match (self.random.u32(..20), self.pick_from(wanted)) {
            (0..6, _) => self.create_object(),
            (6..8, _) => self.restore_object(),
            (8..10, Some(id)) => self.copy_object(id),
            (10..13, Some(id)) => self.delete_object(id),
            (13..15, Some(id)) => self.replace_object(id),
            (15..17, Some(id)) => self.lose_object(id),
            (17..19, Some(id)) if self.objects[id].is_machine() => self.join(id),
            (17..19, Some(id)) => self.keep_data(id),
            (_, Some(id)) if !self.objects[id].is_machine() => self.retain(id),
            _ => self.abandon_object(),
        }
    }

    fn server_of(&self, id: usize) -> &ApiServer {
        &self.installations[self.objects[id].installation].server
    }

    fn tell(&mut self, act: &str, id: usize) {
        let object = &self.objects[id];
        let installation = self.installations[object.installation].id;
        self.transcript.note(format!("the user {act} {} of {installation}", object.name));
    }

    fn edit(&mut self, id: usize, patch: Value) {
        self.tell(&format!("merges {patch} into"), id);
        self.server_of(id).patch(&self.objects[id].name, patch);
        self.observe();
    }

    pub fn annotate(&mut self, id: usize, key: &str, value: &str) {
        self.edit(id, json!({"metadata": {"annotations": {key: value}}}));
    }

    pub fn create_object(&mut self) {
        let (installation, name) =
            (self.random.usize(..self.installations.len()), self.pick(&NAMES));
        let (resource, short_name) = name.split_once('/').unwrap();
        let mut fields = json!({
            "options": {"protection": self.random.u32(..5) == 0},
            "image": {"cloneMode": self.pick(&["Auto", "Full"])},
        });
        if self.random.u32(..3) > 0 {
            fields["disks"] =
                json!([{"name": "data", "size": "1G", "keep": self.random.u32(..3) == 0}]);
        }
        if self.user.static_names.contains(&name) {
            fields["networkDevices"] =
                json!([{"name": "eth0", "ipv4": {"address": "192.0.2.5/24"}}]);
        }
        let (kind, mut metadata) = if resource == "proxmoxvms" {
            let server_ref = &self.installations[installation].server_ref;
            fields["sites"] = json!([{"name": "only", "serverRef": server_ref}]);
            fields["deletion"] = json!({"policy": "Destroy"});
            if let Some(disk) = fields.pointer_mut("/disks/0") {
                disk["slot"] = json!(1);
            }
            ("ProxmoxVM", json!({}))
        } else {
            ("ProxmoxMachine", owned_by("Machine", short_name))
        };
        if self.user.uses_range {
            metadata["annotations"] = json!({keys::VMID_RANGE: "100-199"});
        }
        let spec = machine_spec(&self.proxmox, fields);
        let object = json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": kind, "metadata": metadata, "spec": spec});
        if self.objects.find(installation, name).is_none() {
            self.add_object("creates", installation, name, object);
        }
    }

    fn add_object(&mut self, act: &str, installation: usize, name: &str, object: Value) {
        let server = self.installations[installation].server.clone();
        if let Some(short_name) = name.strip_prefix("proxmoxmachines/") {
            let owner = format!("machines/{short_name}");
            if !server.get(&owner).is_null() {
                server.delete(&owner);
            }
            let spec = json!({
                "infrastructureRef": {"kind": "ProxmoxMachine", "name": short_name},
                "bootstrap": {"dataSecretName": self.pick(&["cloud-config", "cloud-config", "ignition"])},
            });
            server.create(&owner, json!({"apiVersion": CAPI, "kind": "Machine", "spec": spec}));
        }
        server.create(name, object);
        self.observe();
        let id = self.objects.find(installation, name).unwrap().id;
        self.tell(act, id);
        self.note_new_object(id);
    }

    /// Its guest becomes a Node.
    pub fn join(&mut self, id: usize) {
        let object = &self.objects[id];
        if object.is_machine() && object.claim().is_some_and(|claim| claim.stage == Stage::Started)
        {
            let (owner, node) = (format!("machines/{}", object.short_name()), object.short_name());
            self.server_of(id).patch(&owner, json!({"status": {"nodeRef": {"name": node}}}));
            self.tell("sees a Node for", id);
        }
    }

    pub fn keep_data(&mut self, id: usize) {
        let mut disks = self.objects[id].last().value()["spec"]["disks"].clone();
        if !self.objects[id].is_machine() && disks.is_array() {
            disks[0]["keep"] = json!(true);
            self.edit(id, json!({"spec": {"disks": disks}}));
        }
    }

    fn retain(&mut self, id: usize) {
        self.edit(id, json!({"spec": {"deletion": {"policy": "Retain"}}}));
    }

    fn replace_object(&mut self, id: usize) {
        if self.objects[id].last().annotation(EXISTING_VM).is_none() {
            self.tell("replaces", id);
            // A restore has dropped one copy of the claim, and this drops the other before it is back.
            let object = &self.objects[id];
            if object.is_restored && object.last().value()["status"]["claim"].is_null() {
                self.spare_vms_of(id);
            }
            self.server_of(id).replace(&self.objects[id].name, manifest(&self.objects[id]));
        }
    }

    /// Whether a write that takes over the VM of an object of this name may be on its way.
    fn is_being_taken_over(&self, id: usize) -> bool {
        let namesakes = self.objects.iter().filter(|other| other.name == self.objects[id].name);
        let mut others = namesakes.filter(|other| other.id != id);
        others.any(|other| {
            let versions = other.versions_behind(Instant::now());
            let is_pending = other.removed.is_some() || other.last().asks_to_take_over();
            is_pending && versions.last().is_some_and(|version| version.asks_to_take_over())
        })
    }

    pub fn delete_object(&mut self, id: usize) {
        // An admission policy refuses this until the finalizer is back.
        let last = self.objects[id].last();
        let is_refused = !last.has_finalizer() && !last.value()["status"]["claim"].is_null();
        if !is_refused && !self.is_being_taken_over(id) {
            self.tell("deletes", id);
            self.server_of(id).delete(&self.objects[id].name);
            self.observe();
        }
    }

    fn abandon_object(&mut self) {
        let deleting =
            self.objects.present().filter(|it| it.last().is_deleting() && !it.is_record());
        if let Some(id) = self.pick_from(deleting.map(|object| object.id).collect()) {
            self.annotate(id, keys::ABANDON, "true");
        }
    }

    /// Takes a backup, which has all but the status.
    fn copy_object(&mut self, id: usize) {
        let last = self.objects[id].last();
        if last.annotation(keys::CLAIM).is_some() && last.annotation(EXISTING_VM).is_none() {
            let mut copy = last.value().clone();
            copy.as_object_mut().unwrap().remove("status");
            self.user.copies.push((id, copy));
            self.tell("backs up", id);
        }
    }

    /// Restores a backup, in the place of any object that has its name now.
    fn restore_object(&mut self) {
        let Some((was, copy)) = self.pick_from(self.user.copies.clone()) else { return };
        let (installation, name) = (self.objects[was].installation, self.objects[was].name.clone());
        if self.objects[was].is_abandoned() {
            return;
        }
        let present = self.objects.find(installation, &name).map(|object| object.id);
        if present.is_none_or(|id| self.remove_past_finalizer(id)) {
            self.add_object("restores", installation, &name, copy);
        }
    }

    /// Loses the object with its management cluster, and gets it back from a fresh backup or from Git.
    fn lose_object(&mut self, id: usize) {
        let object = &self.objects[id];
        let (installation, name) = (object.installation, object.name.clone());
        let (mut from_git, mut from_backup) = (manifest(object), object.last().value().clone());
        from_git["spec"].as_object_mut().unwrap().remove("providerID");
        from_backup.as_object_mut().unwrap().remove("status");
        let has_backup = self.random.bool() && object.last().annotation(keys::CLAIM).is_some();
        if !self.remove_past_finalizer(id) {
            return;
        }
        if has_backup {
            self.add_object("restores", installation, &name, from_backup);
        } else {
            self.add_object("applies anew", installation, &name, from_git);
        }
    }

    /// Returns false, and does nothing, while its manager may be making or destroying a VM for it.
    fn remove_past_finalizer(&mut self, id: usize) -> bool {
        let object = &self.objects[id];
        let is_undecided =
            object.claim().is_none() || object.last().annotation(EXISTING_VM).is_some();
        if is_undecided || object.may_destroy() {
            return false;
        }
        self.tell("loses", id);
        let (server, name) = (self.server_of(id), &self.objects[id].name);
        server.patch(name, json!({"metadata": {"finalizers": []}}));
        server.delete(name);
        self.objects[id].is_lost = true;
        self.observe();
        self.spare_vms_of(id);
        true
    }
}
