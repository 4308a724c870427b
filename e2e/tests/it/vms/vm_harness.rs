//! ProxmoxVMs on two simulated Proxmox clusters, with no Cluster.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::proxmox::{Proxmox, TOKEN_ID};
use capve_simulator::{IdleGuests, Profile, Release, VmSummary};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    faults::matrix::Harness,
    support::{
        INSTALLATION,
        api_server::ApiServer,
        bases_and_vms,
        deployment::Deployment,
        disks_and_seeds,
        fault_injector::FaultInjector,
        fixture::{GROUP, condition},
        machine_spec, merge, proxmox_with,
        templates::until_sampled,
    },
};

const WAIT_TIMEOUT: Duration = Duration::from_secs(1800);
pub const ISO: &str = "local:iso/installer.iso";

pub struct VmHarness {
    /// On 9. A VM goes here unless its spec says otherwise.
    pub west: Proxmox,
    /// On 8.4.
    pub east: Proxmox,
    pub server: ApiServer,
    deployment: Deployment,
    /// The IPAM provider, if one runs.
    pub ipam: Option<JoinSet<()>>,
    /// Those that must stay as they are.
    pub strangers: Vec<VmSummary>,
}

pub fn site(name: &str) -> Value {
    let endpoint = format!("https://pve1.{name}.invalid");
    json!({"name": name, "serverRef": {"endpoint": endpoint, "secretRef": {"name": name}}})
}

pub fn both_sites() -> Value {
    json!({"sites": [site("west"), site("east")]})
}

fn key(name: &str) -> String {
    format!("proxmoxvms/{name}")
}

impl Harness for VmHarness {
    fn new() -> Self {
        Self::of_nodes(2)
    }

    fn injector(&self) -> Arc<FaultInjector> {
        self.deployment.injector()
    }

    /// Each object has one VM, no disk or seed is without its VM, and no stranger has changed.
    async fn audit(&self) {
        self.deployment.assert_at_rest().await;
        let (objects, mut vms) = (self.server.list("proxmoxvms"), Vec::new());
        for proxmox in [&self.west, &self.east] {
            let own = bases_and_vms(proxmox).1;
            let drives =
                own.iter().flat_map(|vm| &vm.config).filter(|(key, _)| !key.starts_with("unused"));
            let in_use = BTreeSet::from_iter(drives.filter_map(|(_, it)| it.split(',').next()));
            for volume in disks_and_seeds(proxmox) {
                let is_kept = volume == ISO || volume.contains("-capve-");
                assert!(is_kept || in_use.contains(&*volume), "{volume} has leaked");
            }
            vms.extend(own);
        }
        for object in &objects {
            let owned =
                vms.extract_if(.., |vm| is_of(vm, object["metadata"]["name"].as_str().unwrap()));
            assert_eq!(owned.count(), 1, "{object}");
        }
        assert_eq!(vms, self.strangers, "a VM has leaked, or a stranger's has changed");
        let is_held = self.server.get("secrets/west")["metadata"]["finalizers"][0].is_string();
        assert_eq!(is_held, !objects.is_empty(), "the Secret is held while it is named");
    }
}

fn is_of(vm: &VmSummary, name: &str) -> bool {
    vm.config.get("description").is_some_and(|notes| {
        notes.contains(&format!("capve-owner: ProxmoxVM/ns/{name} installation=tests "))
    })
}

impl VmHarness {
    /// Each site has `nodes`. Of two, the one that is left has no quorum.
    pub fn of_nodes(nodes: usize) -> Self {
        Self::of_profiles(|release| Profile::cluster(release, nodes))
    }

    pub fn of_profiles(profile: impl Fn(Release) -> Profile) -> Self {
        let [west, east] = [("west", Release::V9), ("east", Release::V8)].map(|(name, release)| {
            let profile = Profile { name: name.into(), ..profile(release) };
            proxmox_with(profile, Arc::new(IdleGuests(Duration::ZERO)))
        });
        Self::installed_as(INSTALLATION, west, east)
    }

    fn installed_as(installation: &'static str, west: Proxmox, east: Proxmox) -> Self {
        let server = ApiServer::default();
        for (name, proxmox) in [("west", &west), ("east", &east)] {
            let token = [(keys::TOKEN_ID, TOKEN_ID), (keys::TOKEN_SECRET, &proxmox.token_secret)];
            server.create_secret(&format!("secrets/{name}"), &token);
        }
        let deployment = Deployment::start_as(installation, &server, &[&west, &east]);
        Self { west, east, server, deployment, ipam: None, strangers: Vec::new() }
    }

    pub fn scrape(&self) -> String {
        self.deployment.scrape()
    }

    /// Another management cluster for the same two sites.
    pub fn second_installation(&self) -> Self {
        Self::installed_as("second", self.west.clone(), self.east.clone())
    }

    /// `fields`, and a full copy of the lab's image.
    pub fn on_image(&self, fields: Value) -> Value {
        machine_spec(&self.west, fields)
    }

    pub fn add(&self, name: &str, fields: Value) {
        let mut spec = json!({"sites": [site("west")]});
        merge(&mut spec, fields);
        let object =
            json!({"apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxVM", "spec": spec});
        self.server.create(&key(name), object);
    }

    pub async fn make(&self, name: &str, fields: Value) -> Value {
        self.add(name, fields);
        self.settled(name).await
    }

    pub fn patch(&self, name: &str, patch: Value) {
        self.server.patch(&key(name), patch);
    }

    /// Returns the status once the edit has been worked on.
    pub async fn edit(&self, name: &str, spec: Value) -> Value {
        self.patch(name, json!({"spec": spec}));
        self.settled(name).await
    }

    pub fn get(&self, name: &str) -> Value {
        self.server.get(&key(name))
    }

    pub fn begin_deleting(&self, name: &str) {
        self.server.delete(&key(name));
    }

    pub async fn delete(&self, name: &str) {
        self.begin_deleting(name);
        self.until(name, Value::is_null).await;
    }

    /// Returns the object once it passes `check`.
    pub async fn until(&self, name: &str, check: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        while !check(&self.get(name)) {
            assert!(start.elapsed() < WAIT_TIMEOUT, "waited in vain: {}", self.get(name));
            sleep(start.elapsed() / 20 + Duration::from_millis(20)).await;
        }
        self.get(name)
    }

    /// Returns the status once nothing is left to do for the spec.
    pub async fn settled(&self, name: &str) -> Value {
        let is_done = |object: &Value| {
            let last = condition(object, "Reconciled");
            last["status"] == "True"
                && last["observedGeneration"] == object["metadata"]["generation"]
        };
        self.until(name, is_done).await["status"].take()
    }

    /// Returns the condition's message.
    pub async fn until_reason(&self, name: &str, kind: &str, reason: &str) -> String {
        let object = self.until(name, |object| condition(object, kind)["reason"] == reason).await;
        condition(&object, kind)["message"].to_string()
    }

    pub fn vm(&self, name: &str) -> VmSummary {
        let mut all = [&self.west, &self.east].into_iter().flat_map(|it| it.simulator.vms());
        all.find(|vm| is_of(vm, name)).unwrap()
    }

    /// Calls the API for a VM on `west`, as in `PUT config`.
    pub async fn by_hand(&self, name: &str, call: &str, parameters: Value) {
        let (VmSummary { node, vmid, .. }, (method, tail)) =
            (self.vm(name), call.split_once(' ').unwrap());
        self.west
            .admin(&format!("{method} /nodes/{node}/qemu/{vmid}/{tail}"), parameters)
            .await
            .unwrap();
    }

    /// Makes the running VM 100 on pve2 of `west`, as an administrator would.
    pub async fn add_legacy(&mut self) {
        let mut config = json!({
            "vmid": 100, "name": "legacy", "cores": 6, "memory": 3000, "tags": "old", "description": "Mine.",
            "virtio0": "local-lvm:8", "scsi3": "local-lvm:2", "net0": "e1000=BC:24:11:00:00:64,bridge=vmbr0", "start": 1,
            "smbios1": "uuid=99999999-1111-4222-8333-444455556666", "boot": "order=virtio0",
        });
        if let Some(pool) = self.west.pool {
            config["pool"] = json!(pool);
        }
        self.west.admin("POST /nodes/pve2/qemu", config).await.unwrap();
        until_sampled().await;
        self.strangers = self.west.simulator.vms();
    }

    /// Puts `ISO` on `node` of `west`.
    pub async fn add_iso(&self, node: &str) {
        let url = "https://images.example/installer.iso";
        self.west.simulator.publish(url, "an installer".into());
        let download = json!({"content": "iso", "filename": "installer.iso", "url": url});
        self.west
            .admin(&format!("POST /nodes/{node}/storage/local/download-url"), download)
            .await
            .unwrap();
    }
}

pub fn adopting_legacy(mut fields: Value) -> Value {
    fields["adopt"] = json!({"vmID": 100, "name": "legacy"});
    fields
}
