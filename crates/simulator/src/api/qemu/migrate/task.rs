//! The `qmigrate` task (`AbstractMigrate.pm` and `QemuMigrate.pm`).

use tokio::time::{Instant, sleep};

use super::{
    Call,
    copies::{self, Replica},
    devices::Devices,
    is_live, target_storage,
    volumes::{self, Reference},
};
use crate::{
    api::qemu::{hardware, launch},
    error::{ApiError, Result, die},
    model::{
        storage::storage_of,
        vm::{Config, family},
    },
    worker::Warnings,
};

/// How a migration fails. The task's status tells no more than this.
enum Failure {
    /// It stopped before a QEMU was started on the target.
    Aborted(ApiError),
    /// It failed later, and the VM may be on either node.
    Problems,
    /// The source node went down, and the worker with it.
    WorkerLost,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Aborted(error)
    }
}

struct Migration<'a> {
    call: &'a Call,
    /// The call of the `qm start` on the target.
    on_target: Call,
    is_live: bool,
    config: Config,
    local: Vec<Reference>,
    replicas: Vec<Replica>,
}

pub async fn run(call: Call) -> Result<Warnings> {
    let started = Instant::now();
    let outcome = migrate(&call).await;
    let seconds = started.elapsed().as_secs();
    let duration =
        format!("(duration {:02}:{:02}:{:02})", seconds / 3600, seconds / 60 % 60, seconds % 60);
    match outcome {
        Ok(()) => {
            call.log(&format!("migration finished successfully {duration}"));
            Ok(0)
        }
        Err(Failure::Aborted(error)) => {
            call.log(&format!("ERROR: migration aborted {duration}: {}", error.flatten()));
            die!("migration aborted")
        }
        Err(Failure::Problems) => {
            call.log(&format!("ERROR: migration finished with problems {duration}"));
            die!("migration problems")
        }
        Err(Failure::WorkerLost) => die!("unexpected status"),
    }
}

/// Migrates the VM, and holds its file lock on the source throughout.
async fn migrate(call: &Call) -> std::result::Result<(), Failure> {
    let _lock = call.lock_vm().await?;
    let mut migration = Migration::prepare(call)?;
    let (vmid, target) = (call.vmid(), call.text("target"));
    let address = call.simulator.address_of(target).map(|it| it.to_string()).unwrap_or_default();
    call.log(&format!("starting migration of VM {vmid} to node '{target}' ({address})"));
    call.with_vm(|vm| Ok(vm.config.insert("lock".into(), "migrate".into())))?;

    let outcome = migration.transfer().await;
    // Nothing is left to clear the lock.
    if !migration.is_online(call.node()) {
        copies::abandon(&migration.on_target, migration.replicas).await?;
        return Err(Failure::WorkerLost);
    }
    match outcome {
        Ok(()) => migration.switch_over().await,
        Err(failure) => {
            migration.undo().await?;
            Err(failure)
        }
    }
}

impl<'a> Migration<'a> {
    fn prepare(call: &'a Call) -> Result<Self> {
        let (target, is_live) = (call.text("target"), is_live(call)?);
        let (config, mut local) =
            call.with_vm(|vm| Ok((vm.config.clone(), volumes::references(vm))))?;
        let devices = Devices::of(&config);
        if !devices.raw.is_empty() && !call.flag("force") {
            die!("can't migrate VM which uses local devices: {}", devices.raw.join(", "));
        }
        devices.check_mapped(&call.state(), target, is_live)?;
        volumes::check_storages(call, &local)?;
        if call.state().node(target).is_ok_and(|node| !node.online || node.refuses_ssh) {
            die!("Can't connect to destination address using public key");
        }
        local.retain(|reference| reference.is_local(&call.state().storages));

        let mut on_target = call.about(call.vmid());
        on_target.values.insert("node".into(), target.into());
        on_target.values.insert("migratedfrom".into(), call.node().into());
        Ok(Self { call, on_target, is_live, config, local, replicas: Vec::new() })
    }

    fn is_online(&self, node: &str) -> bool {
        self.call.state().node(node).is_ok_and(|node| node.online)
    }

    /// Does all that can still be undone.
    async fn transfer(&mut self) -> std::result::Result<(), Failure> {
        volumes::scan(self.call, &self.local, self.is_live)
            .map_err(|error| error.prefixed("Problem found while scanning volumes -"))?;
        self.copy_idle_volumes().await?;
        if !self.is_live {
            sleep(self.call.timing().migrate).await;
            return Ok(());
        }
        let outcome = match self.start_on_target().await {
            Ok(()) => self.send_running_vm().await,
            Err(error) => Err(error),
        };
        outcome.map_err(|error| {
            self.call.log(&format!("ERROR: online migrate failure - {}", error.message));
            Failure::Problems
        })
    }

    /// Copies the local volumes that QEMU does not mirror (`sync_offline_local_volumes`).
    async fn copy_idle_volumes(&mut self) -> Result<()> {
        let call = self.call;
        for reference in self.local.iter().filter(|it| !(self.is_live && it.needs_mirror())) {
            let (volid, storage) = (&reference.file, target_storage(call, &reference.file));
            let failed = format!("storage migration for '{volid}' to storage '{storage}' failed -");
            let replica = copies::allocate_copy(call, reference);
            self.replicas.push(replica.map_err(|error| error.prefixed(&failed))?);
            sleep(call.timing().migrate_disk).await;
            if !self.is_online(self.on_target.node()) {
                die!("{failed} command 'ssh' failed: exit code 255");
            }
        }
        Ok(())
    }

    /// Starts the QEMU that receives the VM (`phase2_start_local_cluster`). If that fails, the
    /// source never learns of the volumes that were made for it, and they stay.
    async fn start_on_target(&mut self) -> Result<()> {
        let (vmid, target) = (self.call.vmid(), self.on_target.node());
        self.call.log(&format!("starting VM {vmid} on remote node '{target}'"));
        let mut mirrors = Vec::new();
        if let Err(error) = self.prepare_target(&mut mirrors).await {
            self.call.log(&format!("[{target}] {}", error.message));
            copies::abandon(&self.on_target, mirrors).await?;
            die!("remote command failed with exit code 255");
        }
        self.replicas.extend(mirrors);
        Ok(())
    }

    /// Makes the mirrors, and then the checks of any start. The cloud-init drive is not generated
    /// anew, so no snippet is read (`vm_start` in `QemuServer.pm`).
    async fn prepare_target(&self, mirrors: &mut Vec<Replica>) -> Result<()> {
        let (call, target) = (self.call, self.on_target.node());
        let mut mirrored = Vec::from_iter(self.local.iter().filter(|it| it.needs_mirror()));
        mirrored.sort_by_key(|reference| &reference.key);
        for reference in mirrored {
            mirrors.push(copies::allocate_mirror(call, &self.on_target, &reference.file).await?);
        }
        let drives = call.with_vm(|vm| Ok(vm.drives()))?;
        let attached = drives.iter().filter(|(key, _)| family(key) != "unused");
        for volid in attached.filter_map(|(_, drive)| drive.volid()) {
            if call.state().storages.is_shared(volid) {
                copies::activate(call, target, storage_of(volid))?;
                call.state().storages.get(target, volid)?;
            }
        }
        launch::check_incoming(&self.on_target, &self.config)
    }

    /// Mirrors the disks and sends the memory (`phase2`).
    async fn send_running_vm(&self) -> Result<()> {
        let (call, timing) = (self.call, self.call.timing());
        let mirrors = self.replicas.iter().filter(|replica| replica.is_mirror).count() as u32;
        let half = (timing.migrate + timing.migrate_disk * mirrors) / 2;
        // Only `force` brings a passed-through device this far, and QEMU cannot save its state.
        let has_device = self.config.keys().any(|key| family(key) == "hostpci");
        let is_doomed = call.state().take_migration_failure() || has_device;
        sleep(half).await;
        if !is_doomed {
            sleep(half).await;
        }
        let is_running = call.with_vm(|vm| Ok(vm.is_running()))?;
        if is_doomed || !is_running || !self.is_online(self.on_target.node()) {
            call.log("migration status error: failed");
            die!("aborting");
        }
        call.log("migration status: completed");
        Ok(())
    }

    /// Unlocks the VM, and frees the replicas if the target can be reached (`phase2_cleanup`).
    async fn undo(self) -> Result<()> {
        self.call.with_vm(|vm| Ok(vm.config.remove("lock")))?;
        if !self.is_online(self.on_target.node()) {
            return copies::abandon(&self.on_target, self.replicas).await;
        }
        for replica in &self.replicas {
            self.call.state().storages.remove(self.on_target.node(), &replica.volid);
        }
        Ok(())
    }

    /// Moves the config, resumes the guest, and only then unlocks the VM (`phase3_cleanup`).
    async fn switch_over(self) -> std::result::Result<(), Failure> {
        let (call, vmid) = (self.call, self.call.vmid());
        for Replica { original, volid, .. } in &self.replicas {
            call.log(&format!("volume '{original}' is '{volid}' on the target"));
        }
        let crashes = self.is_live && !self.suits_target_cpu()?;
        copies::adopt(call, &mut call.state(), &self.replicas)?;
        let guest = call.with_vm(|vm| {
            vm.node = self.on_target.node().to_owned();
            Ok(vm.running_guest())
        })?;
        if let Some(guest) = guest.filter(|_| crashes) {
            guest.kill().await;
            let reply = format!("ERR: resume failed - VM {vmid} not running");
            call.log(&format!("ERROR: tunnel replied '{reply}' to command 'resume {vmid}'"));
        }
        sleep(call.timing().small_task).await;
        self.on_target.with_vm(|vm| Ok(vm.config.remove("lock")))?;
        if crashes { Err(Failure::Problems) } else { Ok(()) }
    }

    /// Whether the target has all that the guest was given of the processor that it started on.
    /// Proxmox compares nothing for `host` and `max`, so the VM is lost once it has been sent.
    fn suits_target_cpu(&self) -> Result<bool> {
        let name = self.config.get("cpu").and_then(|cpu| hardware::cpu_type(cpu));
        if !matches!(name.as_deref(), Some("host" | "max")) {
            return Ok(true);
        }
        let mut state = self.call.state();
        let source = state.node(self.call.node())?.cpu.clone();
        let target = state.node(self.on_target.node())?.cpu.clone();
        let vm = state.vm(self.call.node(), self.call.vmid())?;
        Ok(target.can_replace(vm.started_on.get_or_insert(source)))
    }
}
