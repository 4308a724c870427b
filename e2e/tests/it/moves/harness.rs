//! One cluster with as many machines as a test adds, and the objects that move them.

use std::{collections::BTreeSet, ops::Deref, sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::proxmox::TOKEN_ID;
use capve_simulator::{LoggedTask, Profile, Release, VmSummary};
use capve_vm::Claim;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    faults::{machine_harness::MachineHarness, matrix::Harness},
    support::{
        bases_and_vms, disks_and_seeds,
        fault_injector::FaultInjector,
        fixture::{GROUP, condition},
        machine_spec, merge, three_nodes,
    },
};

pub const REBALANCE: &str = "proxmoxrebalances/r";
pub const MINUTE: Duration = Duration::from_secs(60);

/// The set that a machine is a member of.
#[derive(Clone, Copy)]
pub enum Role {
    ControlPlane,
    Worker,
}

pub struct MoveHarness(pub MachineHarness);

impl Deref for MoveHarness {
    type Target = MachineHarness;

    fn deref(&self) -> &MachineHarness {
        &self.0
    }
}

pub fn maintenance(node: &str) -> String {
    format!("proxmoxnodemaintenances/{node}")
}

pub fn machine(name: &str) -> String {
    format!("proxmoxmachines/{name}")
}

pub fn shared_storage(release: Release, nodes: usize) -> Profile {
    Profile::cluster(release, nodes).with_shared_storages()
}

/// A spec's fields for a VM that is made on `node`.
pub fn on(node: &str) -> Value {
    json!({"node": node})
}

pub fn merged(mut fields: Value, more: Value) -> Value {
    merge(&mut fields, more);
    fields
}

impl Harness for MoveHarness {
    fn new() -> Self {
        Self(MachineHarness::new())
    }

    fn injector(&self) -> Arc<FaultInjector> {
        self.deployment.injector()
    }

    /// Each machine's VM runs where its status says, with no lock, and no disk is without its VM.
    async fn audit(&self) {
        self.deployment.assert_at_rest().await;
        for object in self.server.list("proxmoxmachines") {
            let vm = self.vm(object["metadata"]["name"].as_str().unwrap());
            assert!(vm.running && !vm.config.contains_key("lock"), "{vm:?}");
            assert_eq!(object["status"]["node"], vm.node);
            assert_eq!(condition(&object, "Reconciled")["status"], "True", "{object}");
        }
        let vms = bases_and_vms(&self.proxmox).1;
        let mut disks = disks_and_seeds(&self.proxmox);
        for drive in vms.iter().flat_map(|vm| vm.config.values()) {
            if let Some(at) = disks.iter().position(|disk| drive.split(',').next() == Some(disk)) {
                disks.remove(at);
            }
        }
        assert_eq!(disks, [""; 0], "a disk has leaked");
        self.assert_never_unready();
    }
}

impl MoveHarness {
    pub async fn start() -> Self {
        Self::on(three_nodes()).await
    }

    pub async fn on(profile: Profile) -> Self {
        Self::with_cluster(profile, json!({})).await
    }

    pub async fn with_cluster(profile: Profile, fields: Value) -> Self {
        let mut harness = MachineHarness::on(profile);
        merge(&mut harness.cluster_spec, fields);
        harness.machine_spec = machine_spec(&harness.proxmox, json!({}));
        harness.add_cluster().await;
        Self(harness)
    }

    /// Makes a Machine as its MachineSet or control plane would, and a ProxmoxMachine with `spec`.
    pub fn begin(&self, name: &str, role: Role, spec: Value) {
        let labels = match role {
            Role::ControlPlane => json!({keys::capi::CONTROL_PLANE: ""}),
            Role::Worker => json!({keys::capi::DEPLOYMENT_NAME: "md"}),
        };
        let labels = merged(labels, json!({keys::capi::CLUSTER_NAME: "c"}));
        let set =
            json!({"apiVersion": "v1", "kind": "Set", "name": "s", "uid": "s", "controller": true});
        let owner = json!({
            "metadata": {"labels": labels, "ownerReferences": [set]},
            "spec": {"failureDomain": spec["failureDomain"]},
        });
        self.add_named(name, owner, json!({"metadata": {"labels": labels}, "spec": spec}));
    }

    /// Waits for a machine's VM to run, has its guest join, and waits for the seed to go.
    pub async fn join(&self, name: &str) {
        self.until_true(&machine(name), "Ready").await;
        let joined = json!({"status": {"nodeRef": {"name": name}}});
        self.server.patch(&format!("machines/{name}"), joined);
        self.until_object(&machine(name), |object| {
            let claim = object["metadata"]["annotations"][keys::CLAIM].as_str().unwrap();
            claim.parse::<Claim>().unwrap().seed.is_none()
        })
        .await;
        self.until_true(&machine(name), "Reconciled").await;
    }

    /// Brings up one machine for each of `names`, in turn.
    pub async fn add(&self, names: &str, role: Role, spec: Value) {
        for name in names.split(' ') {
            self.begin(name, role, spec.clone());
            self.join(name).await;
        }
    }

    /// Makes a ProxmoxVM, and does not wait for it.
    pub fn begin_vm(&self, name: &str, fields: Value) {
        let site = json!({"name": "here", "serverRef": self.cluster_spec["serverRef"]});
        let spec = merged(json!({"sites": [site]}), fields);
        self.create(&format!("proxmoxvms/{name}"), "ProxmoxVM", spec);
    }

    pub async fn add_vm(&self, name: &str, fields: Value) {
        self.begin_vm(name, fields);
        self.until_true(&format!("proxmoxvms/{name}"), "Reconciled").await;
    }

    pub fn create(&self, name: &str, kind: &str, spec: Value) {
        let object = json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": kind, "spec": spec});
        self.server.create(name, object);
    }

    pub async fn cordon(&self, node: &str) {
        self.create(&maintenance(node), "ProxmoxNodeMaintenance", on(node));
        self.until_true(&maintenance(node), "Cordoned").await;
    }

    pub fn begin_drain(&self, node: &str, fields: Value) {
        let spec = merged(json!({"node": node, "drain": true}), fields);
        self.create(&maintenance(node), "ProxmoxNodeMaintenance", spec);
    }

    /// Drains `node` as far as it can be, and returns the object.
    pub async fn drain(&self, node: &str) -> Value {
        self.begin_drain(node, json!({}));
        self.until_ended(&maintenance(node), "Drained").await
    }

    /// Rebalances as far as that is possible, and returns the object, which is then gone.
    pub async fn rebalance(&self, spec: Value) -> Value {
        self.create(REBALANCE, "ProxmoxRebalance", spec);
        let object = self.until_ended(REBALANCE, "Balanced").await;
        self.server.delete(REBALANCE);
        object
    }

    /// Returns the object once its condition `kind` says that nothing more will move.
    pub async fn until_ended(&self, name: &str, kind: &str) -> Value {
        self.until_object(name, |object| {
            let found = condition(object, kind);
            found["observedGeneration"] == object["metadata"]["generation"]
                && found["status"] != "Unknown"
                && found["reason"] != "Migrating"
        })
        .await
    }

    /// Returns the object once it passes `check`.
    pub async fn until_object(&self, name: &str, check: impl Fn(&Value) -> bool) -> Value {
        for _ in 0..7200 {
            let object = self.server.get(name);
            if check(&object) {
                return object;
            }
            sleep(Duration::from_millis(250)).await;
        }
        panic!("waited in vain: {}", self.server.get(name));
    }

    /// Returns the entry of a drain's status for the VM `name` once it has `state`.
    pub async fn until_guest(&self, node: &str, name: &str, state: &str) -> Value {
        let object =
            self.until_object(&maintenance(node), |it| guest(it, name)["state"] == state).await;
        guest(&object, name).clone()
    }

    pub fn vm(&self, name: &str) -> VmSummary {
        let mut vms = self.proxmox.simulator.vms().into_iter();
        vms.find(|vm| vm.config.get("name").is_some_and(|it| it == name)).unwrap()
    }

    /// The node of each VM of `names`.
    pub fn nodes(&self, names: &str) -> String {
        Vec::from_iter(names.split(' ').map(|name| self.vm(name).node)).join(" ")
    }

    /// The nodes that have any VM of `names`.
    pub fn hosts(&self, names: &str) -> BTreeSet<String> {
        names.split(' ').map(|name| self.vm(name).node).collect()
    }

    /// Calls the API for a VM as its administrator, as in `PUT config`.
    pub async fn by_hand(&self, name: &str, call: &str, parameters: Value) {
        let VmSummary { node, vmid, .. } = self.vm(name);
        let (method, tail) = call.split_once(' ').unwrap();
        self.admin(&format!("{method} /nodes/{node}/qemu/{vmid}/{tail}"), parameters).await;
    }

    pub async fn migrate_by_hand(&self, name: &str, target: &str) {
        let live = json!({"target": target, "online": 1, "with-local-disks": 1});
        self.by_hand(name, "POST migrate", live).await;
    }

    /// The migrations that have run, whoever began them.
    pub fn migrations(&self) -> Vec<LoggedTask> {
        let mut tasks = self.proxmox.simulator.tasks();
        tasks.retain(|task| task.kind == "qmigrate");
        tasks
    }

    /// How often the manager has asked for a migration.
    pub fn requested_migrations(&self) -> usize {
        let requests = self.proxmox.simulator.requests().into_iter();
        requests
            .filter(|it| {
                it.user == TOKEN_ID && it.method == "POST" && it.path.ends_with("/migrate")
            })
            .count()
    }

    /// The most migrations that have run at one time.
    pub fn most_at_once(&self) -> usize {
        let tasks = self.migrations();
        let running_at = |time: f64| {
            tasks.iter().filter(|it| it.started <= time && it.ended.unwrap() > time).count()
        };
        tasks.iter().map(|task| running_at(task.started)).max().unwrap_or(0)
    }

    /// Checks that no machine or ProxmoxVM that was once ready has said otherwise since.
    pub fn assert_never_unready(&self) {
        let mut ready = BTreeSet::new();
        for change in self.server.changes(0) {
            let owns_vm = change.name.starts_with("proxmoxmachines/")
                || change.name.starts_with("proxmoxvms/");
            if !owns_vm || !change.object["metadata"]["deletionTimestamp"].is_null() {
                continue;
            }
            if condition(&change.object, "Ready")["status"] == "True" {
                ready.insert(change.name.clone());
            } else {
                assert!(!ready.contains(&change.name), "{}", change.object);
            }
        }
    }
}

/// The entry for the VM `name` in the status of a drain or a rebalance.
pub fn guest<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut guests = object["status"]["guests"].as_array().into_iter().flatten();
    // Proxmox lists a name only some seconds after the VM is made.
    let is_it = |guest: &&Value| guest["name"] == name || owner_of(guest) == Some(name);
    guests.find(is_it).unwrap_or(&Value::Null)
}

/// The name of the object that owns the VM of a status entry.
pub fn owner_of(guest: &Value) -> Option<&str> {
    guest["owner"].as_str()?.rsplit('/').next()
}

/// The status and the reason of an object's condition.
pub fn verdict(object: &Value, kind: &str) -> String {
    let found = condition(object, kind);
    let text = |key: &str| found[key].as_str().unwrap_or("absent").to_owned();
    format!("{} {}", text("status"), text("reason"))
}
