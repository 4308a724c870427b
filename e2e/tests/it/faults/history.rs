//! Random histories: the real controllers of one or two installations make and delete machines and
//! ProxmoxVMs, under faults, beside an administrator, an operator who drains nodes and a careless user.
//!
//! Proxmox has no conditional start or destroy, so nothing can protect a VM from a request that was
//! right when it was sent. The actors keep clear of that race, and of no other: see `IN_FLIGHT`.

mod admin;
mod advice;
mod data;
mod ending;
mod faults;
mod installation;
mod maintenance;
mod objects;
mod ownership;
mod sequencer;
mod transcript;
mod user;
mod vm;

use std::time::Duration;

use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Profile, Release, StorageKind, StorageProfile};
use fastrand::Rng;
use tokio::time::{Instant, sleep};

use self::{
    admin::Administrator, data::Data, installation::Installation, objects::Objects,
    ownership::Ownership, sequencer::RequestSequencer, transcript::Transcript, user::User, vm::Vm,
};
use crate::support::{on_paused_clock, proxmox};

const EVENTS: usize = 28;
const NODES: [&str; 3] = ["pve1", "pve2", "pve3"];
const DISK_STORAGES: [&str; 2] = ["local-lvm", "second"];
/// Longer than any request is on its way. No actor gives a VMID to another VM, or a disk or a new
/// owner to a VM, until that long after a request that would harm them may have been sent.
const IN_FLIGHT: Duration = Duration::from_secs(100);

struct History {
    random: Rng,
    proxmox: Proxmox,
    /// When the simulator's logs begin.
    start: Instant,
    installations: Vec<Installation>,
    objects: Objects,
    /// As of the last `observe`.
    vms: Vec<Vm>,
    user: User,
    administrator: Administrator,
    ownership: Ownership,
    data: Data,
    transcript: Transcript,
}

fn profile(random: &mut Rng) -> Profile {
    let mut profile = Profile::cluster(if random.bool() { Release::V8 } else { Release::V9 }, 3);
    let (files, disks, second) = match random.u32(..5) {
        0 | 1 => (StorageKind::Dir, StorageKind::LvmThin, StorageKind::Zfs),
        2 | 3 => (StorageKind::Nfs, StorageKind::Rbd, StorageKind::LvmThin),
        _ => (StorageKind::Nfs, StorageKind::Linstor, StorageKind::Rbd),
    };
    (profile.storages[0].kind, profile.storages[1].kind) = (files, disks);
    profile.storages.push(StorageProfile::new(DISK_STORAGES[1], second, "images", 1024));
    profile
}

impl History {
    async fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        fastrand::seed(!seed);
        let (start, proxmox) = (Instant::now(), proxmox(profile(&mut random)));
        let (mut installations, sequencer) = (Vec::new(), RequestSequencer::default());
        let count = if random.u32(..3) == 0 { 2 } else { 1 };
        for number in 0..count {
            installations
                .push(Installation::start(number, &proxmox, random.usize(1..=3), &sequencer).await);
        }
        Self {
            user: User::new(&mut random),
            transcript: Transcript::new(&proxmox, &installations, start),
            objects: Objects::default(),
            vms: Vec::new(),
            administrator: Administrator::default(),
            ownership: Ownership::default(),
            data: Data::default(),
            random,
            proxmox,
            start,
            installations,
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.pick_from(choices.to_vec()).unwrap()
    }

    fn pick_from<T>(&mut self, mut choices: Vec<T>) -> Option<T> {
        let place = self.random.usize(..) % choices.len().max(1);
        (!choices.is_empty()).then(|| choices.swap_remove(place))
    }

    async fn next_event(&mut self) {
        match self.random.u32(..22) {
            _ if self.objects.present().next().is_none() => self.create_object(),
            0..8 => self.user_acts().await,
            8..14 => self.administrator_acts().await,
            14..16 => self.operator_acts(),
            _ => self.something_fails(),
        }
        self.observe();
        let longest = self.pick(&[100, 2000, 10_000, 20_000]);
        let pause = Duration::from_millis(self.random.u64(..longest));
        self.wait(pause).await;
    }

    async fn wait(&mut self, time: Duration) {
        sleep(time).await;
        self.observe();
    }

    /// Catches up with the objects and the VMs, and checks what must hold at every moment.
    fn observe(&mut self) {
        self.objects.follow(&self.installations);
        self.vms = self.proxmox.simulator.vms().into_iter().map(Vm::new).collect();
        self.note_data_disks();
        self.follow_ownership();
    }

    /// The moment that a second in the simulator's logs stands for.
    fn moment(&self, second: f64) -> Instant {
        self.start + Duration::from_secs_f64(second)
    }
}

async fn live(seed: u64) -> Proxmox {
    let mut history = History::new(seed).await;
    // Each event has a generator of its own, so that one that goes another way changes no later roll.
    let mut script = history.random.fork();
    for _ in 0..EVENTS {
        history.random = script.fork();
        history.next_event().await;
    }

    history.random = script.fork();
    history.come_to_rest().await;
    history.audit_drains();
    history.delete_everything().await;
    history.audit_writes();
    history.audit_freed_disks();
    history.audit_what_remains();
    history.proxmox.clone()
}

/// Plays the history of `seed` on a paused clock of its own. Panics if a rule is broken.
pub fn play(seed: u64) -> Proxmox {
    on_paused_clock(live(seed))
}

#[test]
fn a_quick_set_of_histories_keeps_every_rule() {
    super::soak::play_all(0..20, 1);
}

#[test]
fn a_seed_replays_the_same_history() {
    // What follows a colon in a path may hold the time of day.
    let shape = |proxmox: Proxmox| {
        let requests = proxmox.simulator.requests().into_iter();
        Vec::from_iter(requests.map(|request| {
            (request.method, request.path.split(':').next().map(String::from), request.status)
        }))
    };
    for seed in 0..3 {
        let [first, second] = [seed; 2].map(|seed| shape(play(seed)));
        assert_eq!(first.iter().zip(&second).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len());
    }
}
