//! Modelled guests. Each reads the seed on its CD-ROM or disk as cloud-init would, and does to a real
//! API server what kubeadm and the kubelet would. It knows nothing that its VM and seed do not tell it.

pub mod builder;
pub mod external_etcd;
mod interfaces;
mod kubeadm;
mod seed;

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    sync::{Arc, Weak},
};

use anyhow::Result;
use async_trait::async_trait;
use base64::prelude::*;
use bytes::Bytes;
use capve_simulator::{Backend, Guest, Launch, Medium};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub use self::seed::Seed;
use self::{interfaces::Leases, kubeadm::Workloads};
use crate::kubernetes::Host;

const RESULT_FILE: &str = "/run/cloud-init/result.json";

/// A guest's state that outlives a reboot.
type Disk = Arc<Mutex<Contents>>;

#[derive(Default)]
struct Contents {
    /// What the agent says about the network; `None` if there is no agent.
    interfaces: Option<Value>,
    /// Whether cloud-init takes a boot without a seed for a later one of the same instance.
    trusts_its_cache: bool,
    /// cloud-init's errors, once it has finished.
    errors: Option<Vec<&'static str>>,
    /// The host name by which a builder reports.
    builder_name: Option<String>,
}

pub struct ModelledGuests {
    /// The lab's host. It is weak, so that a guest cannot keep a finished lab's processes alive.
    host: Weak<Host>,
    workloads: Arc<Workloads>,
    leases: Arc<Leases>,
    disks: Mutex<HashMap<Option<String>, Disk>>,
}

struct ModelledGuest {
    disk: Disk,
    /// The guest's boot task, or `None` once the guest is off.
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
                let failure = "('scripts-user', RuntimeError('Runparts: 1 failures (runcmd) in 1 attempted commands'))";
                disk.lock().errors = Some(Vec::from_iter(outcome.is_err().then_some(failure)));
                let log = File::options()
                    .create(true)
                    .append(true)
                    .open(host.processes.log_path("guests"));
                let _ = log
                    .and_then(|mut log| writeln!(log, "{:?}: {outcome:?}", vm.config.get("name")));
            });
        } else if seed_in(&vm).is_none() && !disk.lock().trusts_its_cache {
            // cloud-init starts over as a new instance, and drops the network config.
            *disk.lock() = Contents { interfaces: Some(json!([])), ..Contents::default() };
        } else {
            // The commands run only once, so a later boot has nothing that could fail.
            disk.lock().errors = Some(Vec::new());
        }
        Ok(Arc::new(ModelledGuest { disk, boot: Mutex::new(Some(boot)) }))
    }
}

/// The seed that cloud-init would find in `vm`.
pub fn seed_in(vm: &Launch) -> Option<&Bytes> {
    let mut media = vm.drives.iter().filter_map(|drive| match &drive.medium {
        Medium::Cdrom(contents) | Medium::Disk(_, contents) => contents.as_ref(),
    });
    media.find(|contents| Seed::is_labelled(contents))
}

async fn first_boot(
    vm: &Launch,
    host: &Host,
    workloads: &Workloads,
    leases: &Leases,
    disk: &Disk,
) -> Result<()> {
    let Some(iso) = seed_in(vm) else { return Ok(()) };
    let seed = Seed::read(iso)?;
    disk.lock().trusts_its_cache =
        seed.cloud_config.get("manual_cache_clean") == Some(&json!(true));
    // CAPVE deletes the original soon; this one is for people and tests to look at.
    std::fs::create_dir_all(host.folder.join("seeds"))?;
    std::fs::write(
        host.folder.join(format!("seeds/{}.iso", vm.uuid.as_deref().unwrap_or_default())),
        iso,
    )?;
    if seed.parts.is_empty() {
        return Ok(());
    }
    let interfaces = interfaces::configure(&seed.network_config, &vm.nics, leases)?;
    disk.lock().builder_name = builder::last_host_name(&seed);
    if seed.runs("qemu-guest-agent") {
        disk.lock().interfaces = Some(interfaces);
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

    async fn agent(&self, command: &str, arguments: Value) -> Option<Result<Value, String>> {
        let disk = self.disk.lock();
        let interfaces = disk.interfaces.clone()?;
        if let Some(name) = &disk.builder_name {
            return Some(builder::agent(name, command, &arguments));
        }
        let result = json!({"v1": {"datasource": "DataSourceNoCloud [seed=/dev/sr0]", "errors": disk.errors}}).to_string();
        Some(match command {
            "guest-ping" | "guest-file-close" => Ok(json!({})),
            "guest-file-open" if arguments["path"] == RESULT_FILE && disk.errors.is_some() => {
                Ok(json!(1000))
            }
            "guest-file-open" => Err("failed to open file: No such file or directory".to_owned()),
            "guest-file-read" => Ok(
                json!({"count": result.len(), "buf-b64": BASE64_STANDARD.encode(result), "eof": true}),
            ),
            "guest-network-get-interfaces" => Ok(interfaces),
            _ => Err(format!("The command {command} has not been found")),
        })
    }
}
