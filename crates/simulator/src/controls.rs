//! What a test can see and change from outside the API.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{
    Container, Cpu, DiskId, Fault, Grant, LoggedDisk, LoggedRequest, LoggedTask, SetupError,
    Simulator, StorageProfile,
    api::qemu::power,
    certificates::{self, Authority, Certificates},
    idle::Idle,
    model::{
        Node,
        storage::Volume,
        task::Task,
        vm::{Vm, family},
    },
};

/// A VM as it really is, with no sampling in between.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmSummary {
    pub vmid: u32,
    pub node: String,
    pub running: bool,
    pub config: BTreeMap<String, String>,
}

/// A disk as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskSummary {
    pub id: DiskId,
    /// `None` on a shared storage.
    pub node: Option<String>,
    pub volid: String,
    pub size: u64,
    /// The VMID that it is named for.
    pub owner: u32,
}

impl Simulator {
    pub fn ca_pem(&self) -> String {
        self.certificates.lock().cluster_ca.certificate.pem()
    }

    /// The CA that signs what `renew_by_acme` installs. A client trusts it through `SSL_CERT_FILE`.
    pub fn public_ca_pem(&self) -> String {
        self.certificates.lock().public_ca.certificate.pem()
    }

    /// The SHA-256 fingerprint of the certificate that the front node serves.
    pub fn fingerprint(&self) -> String {
        let served = self.certificates.lock().served(&self.front_node);
        served.map(|leaf| certificates::fingerprint(&leaf.certificate)).unwrap_or_default()
    }

    /// Makes the cluster's CA anew, as far as `certificates/info` tells. What the API serves stays,
    /// as it does behind a certificate from elsewhere.
    pub fn renew_ca(&self) -> Result<(), SetupError> {
        self.certificates.lock().renewed_ca = Some(Authority::generate(Certificates::CLUSTER_CA)?);
        Ok(())
    }

    /// Has the cluster's CA sign a new certificate for each node, as Proxmox does before one expires.
    pub fn renew_node_certificates(&self) -> Result<(), SetupError> {
        self.certificates.lock().renew(false)
    }

    /// Has each node serve a new certificate from a public CA.
    pub fn renew_by_acme(&self) -> Result<(), SetupError> {
        self.certificates.lock().renew(true)
    }

    pub fn root_password(&self) -> String {
        self.state.lock().access.root_password.clone()
    }

    /// Makes or replaces the token `user@realm!name`, which has its user's rights. Returns its secret.
    pub fn add_token(&self, id: &str) -> String {
        let secret = uuid::Uuid::new_v4().to_string();
        self.state.lock().access.tokens.insert(id.to_owned(), secret.clone());
        secret
    }

    /// Replaces a user's rights. Fails with a privilege that the release does not have.
    pub fn grant(&self, user: &str, grants: Vec<Grant>) -> Result<(), String> {
        self.state.lock().access.set_grants(user, grants)
    }

    /// Makes every ticket issued so far invalid.
    pub fn expire_tickets(&self) {
        self.state.lock().access.tickets.clear();
    }

    /// Puts a file where a download of `url` finds it.
    pub fn publish(&self, url: &str, bytes: Bytes) {
        self.web.lock().insert(url.to_owned(), bytes);
    }

    /// Publishes `bytes` at `url`, and has downloads accept `checksum` for them.
    pub fn stand_in_for(&self, url: &str, checksum: &str, bytes: Bytes) {
        self.publish(url, bytes);
        self.stand_ins.lock().insert(url.to_owned(), checksum.to_owned());
    }

    pub fn set_online(&self, node: &str, online: bool) {
        self.change_node(node, |node| {
            if node.online != online {
                (node.online, node.changed) = (online, Instant::now());
            }
        });
    }

    /// Takes the node offline, and its guests with it.
    pub async fn cut_power(&self, node: &str) {
        self.set_online(node, false);
        let guests: Vec<_> = {
            let vms = &self.state.lock().vms;
            vms.values().filter(|vm| vm.node == node).filter_map(Vm::running_guest).collect()
        };
        for guest in guests {
            guest.kill().await;
        }
    }

    /// Brings the node back. It starts the VMs that have `onboot`, unless HA manages them.
    pub fn boot(&self, node: &str) {
        self.set_online(node, true);
        for vm in self.vms().into_iter().filter(|vm| vm.node == node && !vm.running) {
            let is_managed = self.state.lock().ha.manages(vm.vmid);
            if vm.config.get("onboot").is_some_and(|on| on == "1") && !is_managed {
                power::start_unasked(self, node, vm.vmid);
            }
        }
    }

    /// Puts the node in HA maintenance or takes it out (`ha-manager crm-command node-maintenance`).
    pub fn set_maintenance(&self, node: &str, maintenance: bool) {
        self.change_node(node, |node| node.maintenance = maintenance);
    }

    /// Gives the node another processor.
    pub fn set_cpu(&self, node: &str, cpu: Cpu) {
        self.change_node(node, |node| node.cpu = cpu.clone());
    }

    /// Takes KVM from the node, so that no VM starts there or migrates there live, unless it has
    /// `kvm=0`. VMs that run go on.
    pub fn set_kvm_broken(&self, node: &str, broken: bool) {
        self.change_node(node, |node| node.has_kvm = !broken);
    }

    pub fn add_container(&self, vmid: u32, container: Container) {
        self.state.lock().containers.insert(vmid, container);
    }

    /// Makes every call to the node time out, while it stays in the cluster.
    pub fn set_hanging(&self, node: &str, hanging: bool) {
        self.change_node(node, |node| node.hanging = hanging);
    }

    /// Keeps the other nodes from logging in to `node`, as a stale host key does.
    pub fn set_ssh_broken(&self, node: &str, broken: bool) {
        self.change_node(node, |node| node.refuses_ssh = broken);
    }

    /// Has the node's pvestatd hang. Its last figures last 5 minutes, and its API still answers.
    pub fn set_statistics_stalled(&self, node: &str, stalled: bool) {
        self.change_node(node, |node| node.is_stalled = stalled);
    }

    /// Makes every task hang that makes or frees a volume on the storage.
    pub fn set_storage_hanging(&self, storage: &str, hanging: bool) {
        let all = &mut self.state.lock().storages.hanging;
        all.remove(storage);
        all.extend(hanging.then(|| storage.to_owned()));
    }

    /// Removes a dead node and its local storage, as `pvecm delnode` does.
    pub fn remove_node(&self, name: &str) {
        let mut state = self.state.lock();
        state.nodes.retain(|node| node.profile.name != name);
        state.storages.volumes.retain(|(node, _), _| node != name);
    }

    pub fn set_quorum(&self, quorate: bool) {
        self.state.lock().split = !quorate;
    }

    /// Halts a running guest, as QEMU does when its storage fails.
    pub fn fail_disk(&self, vmid: u32) {
        self.state.lock().vms.entry(vmid).and_modify(|vm| vm.held = Some("io-error"));
    }

    /// Makes the next `count` live migrations fail halfway, whoever starts them. 0 ends that.
    pub fn fail_migrations(&self, count: u32) {
        self.state.lock().migration_failures = count;
    }

    /// Gives a VM a snapshot of the drives that it has now. Only migration takes notice of it.
    pub fn add_snapshot(&self, vmid: u32, name: &str) {
        if let Some(vm) = self.state.lock().vms.get_mut(&vmid) {
            let mut config = vm.config.clone();
            config.retain(|key, _| family(key) != "unused");
            vm.snapshots.insert(name.to_owned(), config);
        }
    }

    pub fn remove_snapshot(&self, vmid: u32, name: &str) {
        self.state.lock().vms.entry(vmid).and_modify(|vm| drop(vm.snapshots.remove(name)));
    }

    /// Adds a fault. Fails if its pattern is not a regular expression.
    pub fn inject(&self, fault: Fault) -> Result<(), String> {
        self.faults.lock().add(fault).map_err(|error| error.to_string())
    }

    pub fn clear_faults(&self) {
        *self.faults.lock() = Default::default();
    }

    /// Makes a storage inactive on the node, which then reports its status as unknown.
    pub fn deactivate_storage(&self, node: &str, storage: &str) {
        self.change_node(node, |node| node.inactive_storages.extend([storage.to_owned()]));
    }

    /// Undoes `deactivate_storage`.
    pub fn activate_storage(&self, node: &str, storage: &str) {
        self.change_node(node, |node| node.inactive_storages.retain(|name| name != storage));
    }

    /// Adds a storage unless one has its name, as `pvesm add` does.
    pub fn add_storage(&self, storage: StorageProfile) {
        let storages = &mut self.state.lock().storages;
        if storages.definition(&storage.name).is_err() && self.make_folders(&storage).is_ok() {
            storages.definitions.push(storage);
        }
    }

    pub fn has_storage(&self, name: &str) -> bool {
        self.state.lock().storages.definition(name).is_ok()
    }

    /// Gives every node the SDN vnet `name`.
    pub fn add_vnet(&self, zone: &str, name: &str) {
        self.state.lock().vnets.insert(name.to_owned(), zone.to_owned());
    }

    /// Reserves `tag` for those who have `Sys.Modify`.
    pub fn register_tag(&self, tag: &str) {
        self.state.lock().registered_tags.insert(tag.to_owned());
    }

    /// Reserves every other tag for those who have `Sys.Modify`, as `user-allow=list` does.
    pub fn allow_only_tags(&self, tags: &[&str]) {
        self.state.lock().allowed_tags = Some(tags.iter().map(|tag| tag.to_string()).collect());
    }

    /// Defines the CPU type `custom-<name>`.
    pub fn add_cpu_model(&self, name: &str) {
        self.state.lock().cpu_models.insert(name.to_owned());
    }

    /// Adds a resource pool, as `pveum pool add` does.
    pub fn add_pool(&self, name: &str) {
        self.state.lock().access.pools.entry(name.to_owned()).or_default();
    }

    pub fn set_bridges(&self, node: &str, bridges: &[&str]) {
        self.change_node(node, |node| {
            node.profile.bridges = bridges.iter().map(|name| name.to_string()).collect()
        });
    }

    pub fn vms(&self) -> Vec<VmSummary> {
        let state = self.state.lock();
        let summaries = state.vms.iter().map(|(vmid, vm)| VmSummary {
            vmid: *vmid,
            node: vm.node.clone(),
            running: vm.is_running(),
            config: vm.next_config(),
        });
        summaries.collect()
    }

    /// The ID of every disk and every file that is not hidden, once for each node that has a copy.
    pub fn volumes(&self) -> Vec<String> {
        self.read_real_files();
        let state = self.state.lock();
        let all = state.storages.volumes.keys().map(|(_, volid)| volid.clone());
        all.filter(|volid| !volid.contains("/.")).collect()
    }

    /// Every disk on every storage.
    pub fn disks(&self) -> Vec<DiskSummary> {
        let state = self.state.lock();
        let disks = state.storages.volumes.iter().filter_map(|((node, volid), volume)| {
            let Volume::Disk { id, size, owner } = *volume else { return None };
            let node = (!node.is_empty()).then(|| node.clone());
            Some(DiskSummary { id, node, volid: volid.clone(), size, owner })
        });
        disks.collect()
    }

    /// Every disk that there has been, oldest first, with who made it and who freed it.
    pub fn disk_log(&self) -> Vec<LoggedDisk> {
        self.state.lock().disks.log.values().cloned().collect()
    }

    /// The bytes of an uploaded or downloaded file, or of a disk that stems from a small raw one.
    pub fn file(&self, node: &str, volid: &str) -> Option<Bytes> {
        let state = self.state.lock();
        match state.storages.get(node, volid) {
            Ok(Volume::File(bytes)) => Some(bytes),
            Ok(Volume::Disk { id, .. }) => state.disks.contents(id),
            _ => None,
        }
    }

    /// Every request answered so far, oldest first.
    pub fn requests(&self) -> Vec<LoggedRequest> {
        self.log.lock().clone()
    }

    /// Every task so far, oldest first.
    pub fn tasks(&self) -> Vec<LoggedTask> {
        self.state.lock().tasks.iter().map(Task::logged).collect()
    }

    /// Waits for a task's exit status, without a request to the API.
    pub async fn until_ended(&self, upid: &str) -> Option<String> {
        let index = self.state.lock().tasks.iter().rposition(|task| task.upid() == upid)?;
        loop {
            let next_end = self.task_ends.notified();
            if let Some((_, status)) = &self.state.lock().tasks[index].ended {
                return Some(status.clone());
            }
            next_end.await;
        }
    }

    /// Puts a VM in place as if it had long been there. Its drives name no real volumes.
    pub fn add_vm(&self, VmSummary { vmid, node, running, config }: VmSummary) {
        let guest = running.then(|| Arc::new(Idle::silent()) as _);
        self.state.lock().vms.insert(vmid, Vm { config, guest, ..Vm::locked(&node, "") });
    }

    fn change_node(&self, name: &str, change: impl FnMut(&mut Node)) {
        self.state
            .lock()
            .nodes
            .iter_mut()
            .filter(|node| node.profile.name == name)
            .for_each(change);
    }
}
