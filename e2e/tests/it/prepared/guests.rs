//! Guests that follow what is on each root disk, through builds, copies and clones.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_cloudinit::build::SUCCEEDED;
use capve_e2e::modelled::{Seed, builder, seed_in};
use capve_simulator::{Backend, DiskId, DiskSource, Guest, Launch, Medium, SilentGuests};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

const BUILD_TIME: Duration = Duration::from_secs(25);

/// What is on a disk that has been booted from, or on a copy of it.
#[derive(Clone, Copy)]
enum Contents {
    /// A guest's identity.
    Used,
    /// The result of the build with this number, from that moment on.
    Prepared(usize, Instant),
}

#[derive(Default)]
pub struct Guests(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    disks: HashMap<DiskId, Contents>,
    builder_seeds: Vec<Seed>,
    /// For each other VM, the build whose result it first booted, if it was one.
    first_boots: HashMap<Option<String>, Option<usize>>,
}

impl State {
    fn contents(&self, disk: DiskId) -> Option<Contents> {
        self.disks.get(&disk).map(|contents| match contents {
            Contents::Prepared(_, from) if Instant::now() < *from => Contents::Used,
            other => *other,
        })
    }
}

impl Guests {
    /// How many times a builder has booted.
    pub fn builds(&self) -> usize {
        self.0.lock().builder_seeds.len()
    }

    /// The user-data and the network config of the last builder.
    pub fn last_seed(&self) -> String {
        let state = self.0.lock();
        let seed = state.builder_seeds.last().unwrap();
        format!("{} {}", seed.parts.concat(), seed.network_config)
    }

    /// The build that each VM but the builders has booted, in order. It fails if any has booted
    /// something else than the wiped disk of a build that succeeded.
    pub fn booted(&self) -> Vec<usize> {
        let state = self.0.lock();
        let builds =
            state.first_boots.values().map(|build| build.expect("a disk was not prepared"));
        let mut builds = Vec::from_iter(builds);
        builds.sort();
        builds
    }
}

#[async_trait]
impl Backend for Guests {
    async fn start(&self, vm: Launch) -> Result<Arc<dyn Guest>, String> {
        let root = vm.drives.iter().find(|drive| drive.key == "scsi0");
        let Some(&Medium::Disk(disk, _)) = root.map(|drive| &drive.medium) else {
            return SilentGuests.start(vm).await;
        };
        let seed = seed_in(&vm).map(|iso| Seed::read(iso).unwrap());
        let Some((host_name, seed)) = seed.and_then(|it| Some((builder::last_host_name(&it)?, it)))
        else {
            {
                let mut state = self.0.lock();
                let build = match state.contents(disk) {
                    Some(Contents::Prepared(build, _)) => Some(build),
                    _ => None,
                };
                state.first_boots.entry(vm.uuid.clone()).or_insert(build);
                state.disks.insert(disk, Contents::Used);
            }
            return SilentGuests.start(vm).await;
        };
        let (mut state, end) = (self.0.lock(), Instant::now() + BUILD_TIME);
        state.builder_seeds.push(seed);
        let prepared = Contents::Prepared(state.builder_seeds.len(), end);
        state.disks.insert(disk, if host_name == SUCCEEDED { prepared } else { Contents::Used });
        Ok(Arc::new(Builder { state: self.0.clone(), disk, host_name, end, runs: true.into() }))
    }

    async fn make_disk(&self, disk: DiskId, source: DiskSource, _: u64) -> Result<(), String> {
        if let DiskSource::Copy(original) | DiskSource::Base(original) = source {
            let mut state = self.0.lock();
            let contents = state.contents(original);
            state.disks.extend(contents.map(|contents| (disk, contents)));
        }
        Ok(())
    }
}

struct Builder {
    state: Arc<Mutex<State>>,
    disk: DiskId,
    host_name: String,
    end: Instant,
    runs: Mutex<bool>,
}

#[async_trait]
impl Guest for Builder {
    fn is_running(&self) -> bool {
        *self.runs.lock()
    }

    async fn press_power_button(&self) {
        self.kill().await;
    }

    async fn kill(&self) {
        *self.runs.lock() = false;
        if Instant::now() < self.end {
            self.state.lock().disks.insert(self.disk, Contents::Used);
        }
    }

    async fn agent(&self, command: &str, arguments: Value) -> Option<Result<Value, String>> {
        let host_name = if Instant::now() < self.end { "builder" } else { &self.host_name };
        Some(builder::agent(host_name, command, &arguments))
    }
}
