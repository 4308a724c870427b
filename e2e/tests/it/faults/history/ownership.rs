//! The audit of ownership: who may write to a VM, which VMs may remain, and that none has a twin.

use std::collections::{BTreeMap, BTreeSet};

use capve_simulator::LoggedRequest;
use capve_vm::Stage;
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    History,
    objects::{EXISTING_VM, Object, Version},
    vm::{OwnerLine, Vm, uuid_in},
};

/// How old a manager's list of VMs may be.
const POLL_SECONDS: f64 = 5.0;

/// VMs are known here by their generation IDs.
#[derive(Default)]
pub struct Ownership {
    pub made_by_hand: BTreeSet<String>,
    /// Those that no object answers for, through no fault of CAPVE's.
    pub spared: BTreeSet<String>,
    /// The UUIDs of those that the administrator destroyed or restored over.
    pub destroyed_by_hand: BTreeSet<Uuid>,
    /// For each object that came with no claim, those whose owner lines have named it ever since.
    namesakes: BTreeMap<usize, Vec<String>>,
    /// For each object, the one that it has last been seen to hold.
    held: BTreeMap<usize, String>,
}

impl History {
    pub fn note_made_by_hand(&mut self, vm: &Vm) {
        self.ownership.made_by_hand.insert(vm.generation_id());
        self.ownership.spared.insert(vm.generation_id());
    }

    pub fn note_destroyed_by_hand(&mut self, vm: &Vm) {
        self.ownership.destroyed_by_hand.extend(vm.uuid);
    }

    /// With no owner line, only the object that made the VM has proof that it is its own.
    pub fn note_rewritten_notes(&mut self, vm: &Vm) {
        let id = vm.generation_id();
        self.ownership.namesakes.values_mut().for_each(|vms| vms.retain(|it| *it != id));
        if !self.objects.claiming(vm.uuid).all(|object| self.is_first_owner(object)) {
            self.ownership.spared.insert(id);
        }
    }

    /// The object was lost, and with it what was known of its VMs.
    pub fn spare_vms_of(&mut self, id: usize) {
        let uuid = self.objects[id].claim().map(|claim| claim.uuid);
        let vms = self.vms.iter().filter(|vm| vm.uuid == uuid);
        self.ownership.spared.extend(vms.map(Vm::generation_id));
    }

    pub fn note_new_object(&mut self, id: usize) {
        let object = &self.objects[id];
        let names_it = |line: &OwnerLine| line.owner == object.owner && !line.is_released;
        let namesakes = self.vms.iter().filter(|vm| vm.line.as_ref().is_some_and(names_it));
        let namesakes =
            namesakes.filter(|vm| !self.objects.claiming(vm.uuid).any(Object::is_abandoned));
        // Two installations that make a name at once cannot know of each other before their next poll.
        let namesakes = namesakes.filter(|vm| object.is_named_by(vm) || !self.is_brand_new(vm));
        let namesakes = Vec::from_iter(namesakes.map(Vm::generation_id));
        if !object.is_restored {
            self.ownership.namesakes.insert(id, namesakes);
        }
    }

    /// Whether the VM was asked for since the last poll of a manager.
    fn is_brand_new(&self, vm: &Vm) -> bool {
        let (simulator, vmid) = (&self.proxmox.simulator, vm.vmid.to_string());
        let makes_it = |request: &LoggedRequest| {
            let key = if request.path.ends_with("/clone") { "newid" } else { "vmid" };
            request.method == "POST" && request.parameters.get(key) == Some(&vmid)
        };
        let asked = simulator.requests().into_iter().rfind(makes_it);
        asked.is_some_and(|request| simulator.second() - request.second <= POLL_SECONDS)
    }

    /// Whether the object made its VM, and no other has had or asked for it.
    fn is_first_owner(&self, object: &Object) -> bool {
        let mut namesakes = self.objects.iter().filter(|other| other.name == object.name);
        !object.is_restored
            && !namesakes.any(|other| other.versions.iter().any(Version::asks_to_take_over))
    }

    pub fn follow_ownership(&mut self) {
        let (objects, ownership) = (&self.objects, &mut self.ownership);
        for object in objects.present().filter(|it| it.is_wanted() && it.last().has_finalizer()) {
            let mut own =
                self.vms.iter().filter(|vm| object.has_claimed(vm) && object.is_named_by(vm));
            let Some(vm) = own.next() else { continue };
            ownership.spared.remove(&vm.generation_id());
            let before = ownership.held.insert(object.id, vm.generation_id());
            let left =
                self.vms.iter().find(|it| it.vmid != vm.vmid && Some(it.generation_id()) == before);
            let was_told = object.last().annotation(EXISTING_VM) == Some("ignore");
            if let Some(left) = left.filter(|left| object.is_named_by(left) && !was_told) {
                panic!("{} has left VM {} for its copy {}", object.name, left.vmid, vm.vmid);
            }
        }
        self.assert_no_twins();
        self.assert_no_shared_address();
    }

    fn assert_no_twins(&mut self) {
        let ours =
            self.vms.iter().filter(|vm| !self.ownership.made_by_hand.contains(&vm.generation_id()));
        let mut uuids = BTreeSet::new();
        for uuid in ours.filter(|vm| !vm.is_base()).filter_map(|vm| vm.uuid) {
            assert!(uuids.insert(uuid), "CAPVE has made two VMs with the UUID {uuid}");
        }

        for (id, namesakes) in &mut self.ownership.namesakes {
            let object = &self.objects[*id];
            let is_owned = |vm: &&Vm| vm.line.as_ref().is_some_and(|line| !line.is_released);
            let still = self
                .vms
                .iter()
                .filter(is_owned)
                .filter(|vm| namesakes.contains(&vm.generation_id()));
            let still = Vec::from_iter(still);
            *namesakes = still.iter().map(|vm| vm.generation_id()).collect();
            let was_told = object.versions.iter().any(|it| it.annotation(EXISTING_VM).is_some());
            let own = self.vms.iter().find(|vm| object.has_claimed(vm));
            if let Some((own, first)) = own.zip(still.first()).filter(|_| !was_told) {
                assert_eq!(
                    own.uuid, first.uuid,
                    "{} has made VM {}, a twin of {}",
                    object.name, own.vmid, first.vmid
                );
            }
        }
    }

    /// An object that is restored, or takes a VM over, may get one that runs already.
    fn assert_no_shared_address(&self) {
        let mut holders = BTreeMap::new();
        for object in self.objects.iter().filter(|it| it.removed.is_none() || it.is_abandoned()) {
            let is_released = |vm: &Vm| vm.line.as_ref().is_some_and(|line| line.is_released);
            let runs =
                self.vms.iter().any(|vm| vm.running && object.has_claimed(vm) && !is_released(vm));
            if runs && self.user.has_static_address(object) && self.is_first_owner(object) {
                let other = holders.insert(object.installation, &object.name);
                assert_eq!(other, None, "{} runs with the address of another", object.name);
            }
        }
    }

    /// Checks each write that a token has made, against the VM as the write found it.
    pub fn audit_writes(&self) {
        let mut started = BTreeSet::new();
        for request in self.proxmox.simulator.requests() {
            let Some(installation) =
                self.installations.iter().position(|it| it.token == request.user)
            else {
                continue;
            };
            if request.method == "GET" || request.status != 200 {
                continue;
            }
            assert!(!request.parameters.contains_key("destroy-unreferenced-disks"));
            let found = request.smbios.as_deref().and_then(uuid_in);
            if let Some(uuid) = found.filter(|_| !request.path.ends_with("/clone")) {
                self.audit_write(installation, &request, uuid);
            }

            let given = request.parameters.get("smbios1").filter(|it| !it.contains("sku="));
            if request.path.ends_with("/start") {
                started.extend(found);
            } else if let Some(uuid) =
                given.and_then(|it| uuid_in(it)).filter(|it| Some(*it) != found)
            {
                let moment = self.moment(request.second);
                let mut versions = self.versions_behind(installation, moment);
                assert!(versions.any(|(_, it)| it.claims(uuid)), "{request:?} has no claim");
                // A backup from before the birth cannot know of it.
                let has_forgotten = self.objects.claiming(Some(uuid)).any(|object| {
                    object.versions[0].claim.as_ref().is_some_and(|it| it.stage == Stage::Claimed)
                });
                assert!(
                    !started.contains(&uuid) || has_forgotten,
                    "{uuid} was made again after its birth"
                );
            }
        }
    }

    /// The versions of the installation's objects that a request which lands at `moment` can stem from.
    fn versions_behind(
        &self,
        installation: usize,
        moment: Instant,
    ) -> impl Iterator<Item = (&Object, &Version)> {
        let own = self.objects.iter().filter(move |object| object.installation == installation);
        own.flat_map(move |object| {
            object.versions_behind(moment).iter().map(move |it| (object, it))
        })
    }

    fn audit_write(&self, installation: usize, request: &LoggedRequest, uuid: Uuid) {
        let (id, moment) = (self.installations[installation].id, self.moment(request.second));
        let notes = request.description.as_deref().unwrap_or_default();
        let vmid: u32 = request.path.split('/').nth(4).unwrap().parse().unwrap();
        let claims = Vec::from_iter(self.versions_behind(installation, moment).filter_map(
            |(object, version)| {
                Some((
                    object,
                    version.claim.as_ref().filter(|claim| claim.vmid.get() == vmid)?.uuid,
                ))
            },
        ));
        let is_unfinished = notes.contains(&format!("capve-base: {id}"))
            || claims.iter().any(|(_, uuid)| notes.contains(&format!("capve-clone: {uuid}")));
        if is_unfinished && !request.path.ends_with("/start") {
            return;
        }
        let writers =
            Vec::from_iter(claims.iter().filter(|(_, it)| *it == uuid).map(|(it, _)| *it));
        assert!(!writers.is_empty(), "{request:?} is for a stranger");

        let Some(line) = OwnerLine::find(notes, uuid) else { return };
        let is_own =
            line.installation == id && writers.iter().any(|writer| writer.owner == line.owner);
        if is_own && !line.is_released {
            return;
        }
        let asks = |installation| {
            let mut versions = self.versions_behind(installation, moment);
            versions.any(|(object, it)| object.owner == line.owner && it.asks_to_take_over())
        };
        // What the last owner sent before a take-over or its own release may land after it.
        let has_released =
            is_own && writers.iter().any(|it| it.last().is_deleting() && it.last().retains());
        let is_late = has_released || (0..self.installations.len()).any(asks);
        assert!(
            asks(installation) || (is_late && request.method != "DELETE"),
            "{request:?} is for another's VM"
        );
    }
}
