//! Modelled guests. Each reads the seed in its CD-ROM drive as cloud-init would, and does to a real
//! API server what kubeadm and the kubelet would. It knows nothing that its VM and seed do not tell it.

mod interfaces;
mod kubeadm;
mod seed;

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use capve_simulator::{Backend, Guest, Launch, Medium};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub use self::seed::Seed;
use self::{interfaces::Leases, kubeadm::Workloads};
use crate::kubernetes::Host;

/// What a guest's agent would say about its network, if it has an agent. It outlives a reboot.
type Disk = Arc<Mutex<Option<Value>>>;

pub struct ModelledGuests {
    /// Weak, so that a guest cannot keep a finished lab's processes alive.
    host: Weak<Host>,
    workloads: Arc<Workloads>,
    leases: Arc<Leases>,
    disks: Mutex<HashMap<Option<String>, Disk>>,
}

struct ModelledGuest {
    disk: Disk,
    /// `None` once it is off.
    boot: Mutex<Option<JoinSet<()>>>,
}

impl ModelledGuests {
    pub(crate) fn new(host: &Arc<Host>) -> Self {
        Self {
            host: Arc::downgrade(host),
            workloads: Arc::default(),
            leases: Arc::default(),
            disks: Mutex::default(),
        }
    }
}

#[async_trait]
impl Backend for ModelledGuests {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        let host = self.host.upgrade().ok_or("the lab has ended")?;
        let mut disks = self.disks.lock();
        let is_first_boot = !disks.contains_key(&vm.uuid);
        let disk = disks.entry(vm.uuid.clone()).or_default().clone();
        let mut boot = JoinSet::new();
        if is_first_boot {
            let (workloads, leases, disk) =
                (self.workloads.clone(), self.leases.clone(), disk.clone());
            boot.spawn(async move {
                let outcome = first_boot(&vm, &host, &workloads, &leases, &disk).await;
                let log = File::options()
                    .create(true)
                    .append(true)
                    .open(host.processes.log_path("guests"));
                let _ = log
                    .and_then(|mut log| writeln!(log, "{:?}: {outcome:?}", vm.config.get("name")));
            });
        }
        Ok(Arc::new(ModelledGuest { disk, boot: Mutex::new(Some(boot)) }))
    }
}

async fn first_boot(
    vm: &Launch,
    host: &Host,
    workloads: &Workloads,
    leases: &Leases,
    disk: &Disk,
) -> Result<()> {
    let mut media = vm.drives.iter().filter_map(|drive| match &drive.medium {
        Medium::Cdrom(inserted) => inserted.as_ref(),
        Medium::Disk(_) => None,
    });
    let seed = Seed::read(media.next().context("no CD-ROM is inserted")?)?;
    let interfaces = interfaces::configure(&seed.network_config, &vm.nics, leases)?;
    if seed.runs("qemu-guest-agent") {
        *disk.lock() = Some(interfaces);
    }
    workloads.bootstrap(host, &seed, vm.uuid.as_deref()).await
}

#[async_trait]
impl Guest for ModelledGuest {
    fn is_running(&self) -> bool {
        self.boot.lock().is_some()
    }

    async fn press_power_button(&self) {
        self.kill().await;
    }

    async fn kill(&self) {
        self.boot.lock().take();
    }

    async fn agent(&self, command: &str, _arguments: Value) -> Option<Result<Value, String>> {
        let interfaces = self.disk.lock().clone()?;
        Some(match command {
            "guest-ping" => Ok(json!({})),
            "guest-network-get-interfaces" => Ok(interfaces),
            _ => Err(format!("The command {command} has not been found")),
        })
    }
}
