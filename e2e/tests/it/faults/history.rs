//! Random histories: machines come and go under mixed faults and outsiders.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::{Effect, LoggedRequest, Profile, Release, StorageKind, VmSummary};
use capve_site::{Progress, Report};
use capve_vm::{Claim, Obstacle};
use fastrand::Rng;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::audit::audit;
use crate::support::{
    inject, on_paused_clock, proxmox,
    rig::{self, Machine, Rig},
    tap::Break,
};

const EVENTS: usize = 40;
const NODES: [&str; 3] = ["pve1", "pve2", "pve3"];
/// Proxmox has no conditional write, so nothing can protect a VM that takes a VMID while a request
/// for the VMID's last owner is still on its way. Outsiders wait this long after any such request.
const IN_FLIGHT: Duration = Duration::from_secs(100);

const REQUESTS: [&str; 16] = [
    "",
    "^GET",
    "^(POST|PUT|DELETE)",
    "/qemu$",
    "/clone",
    "/template",
    "/upload",
    "/download-url",
    "/resize",
    "/start",
    "/shutdown",
    r"^DELETE .*/qemu/",
    "^DELETE .*/content/",
    "/config",
    "/tasks",
    "/nextid|/cluster/status",
];
const EFFECTS: [Effect; 13] = [
    Effect::Drop,
    Effect::LoseReply,
    Effect::LandLate(3),
    Effect::LandLate(59),
    Effect::NotForwarded,
    Effect::TimeOut,
    Effect::StripReason,
    Effect::LockTimeout,
    Effect::FailTask,
    Effect::FailTaskAfterWork,
    Effect::SlowTask(20),
    Effect::SlowTask(150),
    Effect::Warnings,
];

/// What the script and a machine's controller tell each other.
struct Shared {
    deleting: bool,
    joined: bool,
    stop_when_settled: bool,
    claim: Option<Claim>,
    /// Since when it has had nothing to do.
    quiet_since: Option<Instant>,
}

fn is_quiet(report: &Report) -> bool {
    matches!(report.progress, Progress::Settled | Progress::Blocked(Obstacle::Missing))
}

struct Running {
    shared: Arc<Mutex<Shared>>,
    woken: Arc<Notify>,
    controller: JoinHandle<Machine>,
}

impl Running {
    fn start(mut machine: Machine) -> Self {
        let state = Shared {
            deleting: false,
            joined: false,
            stop_when_settled: false,
            claim: None,
            quiet_since: None,
        };
        let (shared, woken) = (Arc::new(Mutex::new(state)), machine.woken.clone());
        let own = shared.clone();
        let controller = tokio::spawn(async move {
            for _pass in 0..5000 {
                let may_stop = {
                    let shared = own.lock();
                    (machine.deleting, machine.joined) = (shared.deleting, shared.joined);
                    shared.stop_when_settled
                };
                let report = machine.pass().await;
                let is_quiet = is_quiet(&report);
                let seed_is_due = machine.joined
                    && report.progress == Progress::Settled
                    && machine.claim().seed.is_some();
                if report.progress == Progress::Released || (may_stop && is_quiet && !seed_is_due) {
                    return machine;
                }
                {
                    let mut shared = own.lock();
                    shared.claim = machine.stored.record.claim().cloned();
                    shared.quiet_since =
                        shared.quiet_since.or(Some(Instant::now())).filter(|_| is_quiet);
                }
                if !(is_quiet && seed_is_due) {
                    machine.rest(&report).await;
                }
            }
            panic!("{} never settles: {:?}", machine.object.name_any(), machine.pass().await);
        });
        Self { shared, woken, controller }
    }

    fn change(&self, change: impl FnOnce(&mut Shared)) {
        let mut shared = self.shared.lock();
        change(&mut shared);
        shared.quiet_since = None;
        self.woken.notify_one();
    }
}

struct History {
    random: Rng,
    rig: Rig,
    /// Whether machines take the lowest VMID of a range, and so collide with each other's.
    lowest_vmids: bool,
    machines: Vec<Running>,
    strangers: Vec<VmSummary>,
    destroyed: BTreeSet<String>,
}

impl History {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    async fn next_event(&mut self) {
        let simulator = self.rig.proxmox.simulator.clone();
        let chosen = self.random.usize(..self.machines.len().max(1));
        match (self.random.u32(..20), self.machines.get(chosen)) {
            (0..3, _) | (_, None) => self.create(),
            (3..5, Some(machine)) => machine.change(|shared| shared.deleting = true),
            (5..7, Some(machine)) => machine.change(|shared| shared.joined = true),
            (7..12, _) => {
                let (request, effect) = (self.pick(&REQUESTS), self.pick(&EFFECTS));
                inject(&self.rig.proxmox, request, self.random.u32(1..4), effect);
            }
            (12, _) => {
                self.rig.tap.crash();
                self.rig = self.rig.successor();
            }
            (13, _) => {
                // A stale answer from a quorate node is not among Proxmox's faults, so only the matrix has it.
                let how = self.pick(&Break::ALL[..4]);
                self.rig.tap.break_after(self.random.usize(..5), how);
            }
            (14, _) => match (self.random.u32(..3), self.pick(&NODES)) {
                (0, node) => simulator.set_online(node, false),
                (1, node) => simulator.set_hanging(node, true),
                _ => simulator.set_quorum(false),
            },
            (15..17, _) => heal_nodes(&self.rig.proxmox),
            _ => self.meddle(chosen).await,
        }
        let longest = self.pick(&[100, 2000, 2000, 30_000]);
        sleep(Duration::from_millis(self.random.u64(..longest))).await;
        // A break may have crashed the manager meanwhile.
        while futures::FutureExt::now_or_never(self.rig.tap.crashed()).is_some() {
            self.rig = self.rig.successor();
        }
    }

    fn create(&mut self) {
        let mode = self.pick(&["Auto", "Full"]);
        let disks =
            Vec::from_iter(self.random.bool().then(|| json!({"name": "data", "size": "1G"})));
        let mut machine = self.rig.machine(
            &format!("m{}", self.machines.len()),
            json!({"options": {"protection": self.random.u32(..5) == 0}, "image": {"cloneMode": mode}, "disks": disks}),
        );
        if self.lowest_vmids {
            machine.object.annotations_mut().insert(keys::VMID_RANGE.into(), "100-199".into());
        }
        self.machines.push(Running::start(machine));
    }

    /// An outsider does something to one machine's VM or VMID. Like anyone, the outsider may fail.
    async fn meddle(&mut self, chosen: usize) {
        let (proxmox, target) = (self.rig.proxmox.clone(), self.pick(&NODES));
        let (claim, is_quiet) = {
            let shared = self.machines[chosen].shared.lock();
            (
                shared.claim.clone(),
                shared.quiet_since.is_some_and(|since| since.elapsed() > IN_FLIGHT),
            )
        };
        let Some(claim) = claim else { return };
        let (vmid, smbios) = (claim.vmid.get(), format!("uuid={}", claim.uuid));
        let take_vmid = (
            format!("POST /nodes/{target}/qemu"),
            json!({"vmid": vmid, "name": claim.owner.name, "scsi0": "local-lvm:8"}),
        );
        let Some(vm) = proxmox
            .simulator
            .vms()
            .into_iter()
            .find(|vm| vm.config.get("smbios1") == Some(&smbios))
        else {
            let had_a_vm = proxmox.simulator.requests().iter().any(|request| {
                request.parameters.get("vmid").or(request.parameters.get("newid"))
                    == Some(&vmid.to_string())
                    && request.method == "POST"
            });
            if had_a_vm && !is_quiet {
                return self.take_when_safe(vmid, take_vmid).await;
            }
            return self.add_stranger(vmid, take_vmid).await;
        };

        let path = format!("/nodes/{}/qemu/{vmid}", vm.node);
        let (call, parameters) = match self.random.u32(..7) {
            0 => (format!("PUT {path}/config"), json!({"description": "mine now", "tags": "x"})),
            1 => (
                format!("POST {path}/migrate"),
                json!({"target": target, "online": 1, "with-local-disks": 1}),
            ),
            2 => (format!("POST {path}/status/stop"), json!({})),
            // Enrolling starts a VM, which for an unborn one would be the outsider's doing.
            3 if vm.running => {
                ("POST /cluster/ha/resources".to_owned(), json!({"sid": format!("vm:{vmid}")}))
            }
            3 | 4 => {
                let copy = 500 + self.strangers.len() as u32;
                return self
                    .add_stranger(copy, (format!("POST {path}/clone"), json!({"newid": copy})))
                    .await;
            }
            _ => {
                self.destroyed.insert(smbios);
                let _ = proxmox.admin(&format!("POST {path}/status/stop"), Value::Null).await;
                let _ = proxmox.admin(&format!("DELETE {path}?purge=1"), Value::Null).await;
                return if is_quiet {
                    self.add_stranger(vmid, take_vmid).await
                } else {
                    self.take_when_safe(vmid, take_vmid).await
                };
            }
        };
        let _ = proxmox.admin(&call, parameters).await;
    }

    /// Takes a VMID once it has stood free for long enough.
    async fn take_when_safe(&mut self, vmid: u32, call: (String, Value)) {
        for _ in 0..IN_FLIGHT.as_secs() {
            if self.rig.proxmox.simulator.vms().iter().any(|vm| vm.vmid == vmid) {
                return;
            }
            sleep(Duration::from_secs(1)).await;
        }
        self.add_stranger(vmid, call).await;
    }

    async fn add_stranger(&mut self, vmid: u32, (call, parameters): (String, Value)) {
        let proxmox = &self.rig.proxmox;
        let found = || proxmox.simulator.vms().into_iter().find(|vm| vm.vmid == vmid);
        if found().is_none() && proxmox.admin(&call, parameters).await.is_ok() {
            self.strangers.extend(found());
        }
    }
}

fn heal_nodes(proxmox: &Proxmox) {
    for node in NODES {
        proxmox.simulator.set_online(node, true);
        proxmox.simulator.set_hanging(node, false);
    }
    proxmox.simulator.set_quorum(true);
}

/// Prints every write that reached Proxmox, if a rule is broken.
struct Transcript(Proxmox);

impl Drop for Transcript {
    fn drop(&mut self) {
        let requests = std::thread::panicking().then(|| self.0.simulator.requests());
        for request in requests.into_iter().flatten() {
            let LoggedRequest { second, method, path, user, status, parameters, smbios, .. } =
                request;
            if method != "GET" && path != "/access/ticket" {
                let [vmid, new_smbios] =
                    ["vmid", "smbios1"].map(|key| parameters.get(key).cloned());
                let subject = [vmid, smbios.or(new_smbios)]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(" ");
                println!("{second:>7.1} {status} {user:<17} {method} {path} {subject}");
            }
        }
    }
}

async fn live(seed: u64) -> Proxmox {
    let mut random = Rng::with_seed(seed);
    fastrand::seed(!seed);
    let mut profile = Profile::cluster(if random.bool() { Release::V8 } else { Release::V9 }, 3);
    if random.bool() {
        (profile.storages[0].kind, profile.storages[1].kind) = (StorageKind::Nfs, StorageKind::Rbd);
    }
    let proxmox = proxmox(profile);
    let _transcript = Transcript(proxmox.clone());
    let rig = Rig::through(&NODES[..random.usize(1..=3)], rig::token(&proxmox), proxmox.clone());
    let mut history = History {
        lowest_vmids: random.bool(),
        random,
        rig,
        machines: Vec::new(),
        strangers: Vec::new(),
        destroyed: BTreeSet::new(),
    };
    for _ in 0..EVENTS {
        history.next_event().await;
    }

    // The faults end, and whatever was on its way lands. From here every machine must come to rest.
    heal_nodes(&proxmox);
    proxmox.simulator.clear_faults();
    sleep(2 * IN_FLIGHT).await;
    let mut machines = Vec::new();
    for running in history.machines {
        running.change(|shared| shared.stop_when_settled = true);
        let mut machine = running.controller.await.unwrap();
        // No poll shows an erased stamp. It is put back at the next read, as after a restart.
        if !machine.stored.gone {
            machine.restart_in(&history.rig);
            machine.until(is_quiet).await;
        }
        machines.push(machine);
    }
    audit(&proxmox, &mut machines, &history.strangers, &history.destroyed).await;

    futures::future::join_all(machines.iter_mut().map(Machine::delete)).await;
    audit(&proxmox, &mut machines, &history.strangers, &history.destroyed).await;
    proxmox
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
        proxmox
            .simulator
            .requests()
            .into_iter()
            .map(|request| {
                (request.method, request.path.split(':').next().map(String::from), request.status)
            })
            .collect::<Vec<_>>()
    };
    for seed in 0..3 {
        let [first, second] = [seed; 2].map(|seed| shape(play(seed)));
        assert_eq!(first.iter().zip(&second).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(first.len(), second.len());
    }
}
