//! Every ProxmoxMachine and ProxmoxVM that there has been, in every version.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use capve_api::keys;
use capve_vm::{Claim, Stage};
use serde_json::Value;
use tokio::time::Instant;
use uuid::Uuid;

use super::{IN_FLIGHT, installation::Installation, vm::Vm};
use crate::support::{api_server::Change, fixture::condition};

pub const EXISTING_VM: &str = "infrastructure.cluster.x-k8s.io/existing-vm";

#[derive(Default)]
pub struct Objects {
    all: Vec<Object>,
    /// For each installation, how many of its server's changes have been read.
    read: [usize; 2],
}

/// One UID, from its creation to its removal.
pub struct Object {
    /// Its place among all objects.
    pub id: usize,
    /// The place of its installation.
    pub installation: usize,
    installation_id: &'static str,
    /// As the API server knows it, such as `proxmoxvms/a`.
    pub name: String,
    /// As an owner line names it.
    pub owner: String,
    pub versions: Vec<Version>,
    pub removed: Option<Instant>,
    /// When the last reconcile of it ended at the latest. A reconcile can outlast an object that is lost,
    /// but never overlaps one over the next object of that name.
    last_pass: Option<Instant>,
    /// Whether it was removed past its finalizer, as in a lost management cluster.
    pub is_lost: bool,
    /// Whether it was made from a copy of an earlier object, claim and all.
    pub is_restored: bool,
}

pub struct Version {
    change: Arc<Change>,
    /// The last that the object has had, up to this version.
    pub claim: Option<Claim>,
}

impl Version {
    pub fn value(&self) -> &Value {
        &self.change.object
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.value()["metadata"]["annotations"][key].as_str()
    }

    pub fn is_deleting(&self) -> bool {
        !self.value()["metadata"]["deletionTimestamp"].is_null()
    }

    pub fn has_finalizer(&self) -> bool {
        self.value()["metadata"]["finalizers"][0].is_string()
    }

    pub fn asks_to_take_over(&self) -> bool {
        self.annotation(EXISTING_VM) == Some("take-over")
    }

    pub fn keeps_data(&self) -> bool {
        self.value()["spec"]["disks"][0]["keep"] == true
    }

    pub fn retains(&self) -> bool {
        self.value()["spec"]["deletion"]["policy"] == "Retain"
    }

    /// Whether its deletion waits for something that only a person can do.
    pub fn is_blocked(&self) -> bool {
        let is_held_up = |text| self.ready("message").contains(text);
        match self.ready("reason") {
            "VMAbandoned" => is_held_up("would destroy") || is_held_up("has been protected"),
            reason => reason == "DeletionBlocked",
        }
    }

    pub fn claims(&self, uuid: Uuid) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.uuid == uuid)
    }

    /// A field of its `Ready` condition.
    pub fn ready(&self, field: &str) -> &str {
        condition(self.value(), "Ready")[field].as_str().unwrap_or_default()
    }
}

impl Object {
    pub fn last(&self) -> &Version {
        self.versions.last().unwrap()
    }

    pub fn claim(&self) -> Option<&Claim> {
        self.last().claim.as_ref()
    }

    pub fn is_machine(&self) -> bool {
        self.name.starts_with("proxmoxmachines/")
    }

    /// Its name within its kind.
    pub fn short_name(&self) -> &str {
        self.name.split_once('/').unwrap().1
    }

    /// Whether the manager made it, to hold the record of an abandoned VM.
    pub fn is_record(&self) -> bool {
        self.short_name().starts_with("abandoned-")
    }

    pub fn is_abandoned(&self) -> bool {
        self.last().is_deleting() && self.last().annotation(keys::ABANDON).is_some()
    }

    /// Whether it exists, and is to stay.
    pub fn is_wanted(&self) -> bool {
        self.removed.is_none() && !self.last().is_deleting() && !self.is_record()
    }

    /// Whether a request to destroy its VM may be sent, or be on its way.
    pub fn may_destroy(&self) -> bool {
        let is_recent = self.removed.is_none_or(|removed| removed.elapsed() < IN_FLIGHT);
        let is_unborn = self.claim().is_some_and(|claim| claim.stage < Stage::Started);
        let is_deleting = self.last().is_deleting() && !self.is_lost;
        self.is_abandoned() || self.is_record() || (is_recent && (is_deleting || is_unborn))
    }

    /// Whether the VM's owner line names it.
    pub fn is_named_by(&self, vm: &Vm) -> bool {
        vm.line.as_ref().is_some_and(|line| {
            !line.is_released
                && line.owner == self.owner
                && line.installation == self.installation_id
        })
    }

    pub fn has_claimed(&self, vm: &Vm) -> bool {
        self.claim().is_some_and(|claim| Some(claim.uuid) == vm.uuid && claim.vmid.get() == vm.vmid)
    }

    /// The versions that a request which lands at `moment` can stem from.
    pub fn versions_behind(&self, moment: Instant) -> &[Version] {
        let is_stale = |at: Instant| at + IN_FLIGHT < moment;
        if (if self.is_lost { self.last_pass } else { self.removed }).is_some_and(is_stale)
            && !self.is_abandoned()
        {
            return &[];
        }
        let stale = self.versions.partition_point(|version| is_stale(version.change.at));
        &self.versions_until(moment)[stale.saturating_sub(1)..]
    }

    pub fn versions_until(&self, moment: Instant) -> &[Version] {
        &self.versions[..self.versions.partition_point(|version| version.change.at <= moment)]
    }
}

impl Objects {
    /// Reads the changes since the last call.
    pub fn follow(&mut self, installations: &[Installation]) {
        for (number, installation) in installations.iter().enumerate() {
            for change in installation.server.changes(self.read[number]) {
                self.read[number] += 1;
                if ["proxmoxvms/", "proxmoxmachines/"].iter().any(|it| change.name.starts_with(it))
                {
                    self.add(number, installation.id, change);
                }
            }
        }
    }

    fn add(&mut self, installation: usize, installation_id: &'static str, change: Arc<Change>) {
        let claim = change.object["metadata"]["annotations"][keys::CLAIM].as_str();
        let claim = claim.map(|claim| claim.parse::<Claim>().unwrap());
        if change.kind == "ADDED" {
            let [kind, name] = [&change.object["kind"], &change.object["metadata"]["name"]];
            self.all.push(Object {
                id: self.all.len(),
                installation,
                installation_id,
                name: change.name.clone(),
                owner: format!("{}/ns/{}", kind.as_str().unwrap(), name.as_str().unwrap()),
                versions: Vec::new(),
                removed: None,
                last_pass: None,
                is_lost: false,
                is_restored: claim.is_some(),
            });
        }
        if !change.object["status"].is_null() {
            let earlier = self.all.iter_mut().filter(|object| {
                object.installation == installation
                    && object.name == change.name
                    && object.removed.is_some()
            });
            earlier.for_each(|object| object.last_pass = object.last_pass.or(Some(change.at)));
        }
        let object = (self.all.iter_mut())
            .rfind(|object| object.installation == installation && object.name == change.name)
            .unwrap();
        object.removed = (change.kind == "DELETED").then_some(change.at);
        // An object that made its claim can find its VM again. One that was restored has only the two copies.
        let has_forgotten = object.is_restored && change.object["status"]["claim"].is_null();
        let claim =
            claim.or_else(|| object.versions.last()?.claim.clone().filter(|_| !has_forgotten));
        object.versions.push(Version { change, claim });
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.all.iter()
    }

    pub fn present(&self) -> impl Iterator<Item = &Object> {
        self.iter().filter(|object| object.removed.is_none())
    }

    pub fn find(&self, installation: usize, name: &str) -> Option<&Object> {
        self.present().find(|object| object.installation == installation && object.name == name)
    }

    /// Those, present or not, whose last claim is for `uuid`.
    pub fn claiming(&self, uuid: Option<Uuid>) -> impl Iterator<Item = &Object> {
        self.iter().filter(move |object| uuid.is_some_and(|uuid| object.last().claims(uuid)))
    }

    /// Whether a request to destroy a VM with `uuid` may be sent, or be on its way.
    pub fn may_destroy(&self, uuid: Option<Uuid>) -> bool {
        self.claiming(uuid).any(Object::may_destroy)
    }
}

impl Index<usize> for Objects {
    type Output = Object;

    fn index(&self, id: usize) -> &Object {
        &self.all[id]
    }
}

impl IndexMut<usize> for Objects {
    fn index_mut(&mut self, id: usize) -> &mut Object {
        &mut self.all[id]
    }
}
