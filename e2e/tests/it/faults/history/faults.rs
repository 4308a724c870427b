//! What goes wrong with requests, managers and nodes.

use capve_simulator::{Effect, Fault};

use super::{History, NODES};
use crate::support::fault_injector::WriteFault;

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

impl History {
    pub fn something_fails(&mut self) {
        let simulator = self.proxmox.simulator.clone();
        let installation = &self.installations[self.random.usize(..self.installations.len())];
        let (id, token, injector) =
            (installation.id, installation.token.clone(), installation.deployment.injector());
        match self.random.u32(..11) {
            0..5 => {
                let fault = Fault {
                    request: self.pick(&REQUESTS).to_owned(),
                    skip: 0,
                    times: self.random.u32(1..4),
                    effect: self.pick(&EFFECTS),
                    user: Some(token),
                };
                self.transcript.note(format!("{fault:?}"));
                simulator.inject(fault).unwrap();
            }
            5 => {
                self.transcript.note(format!("the manager of {id} crashes"));
                injector.crash();
            }
            6 => {
                // A stale answer from a quorate node is not among Proxmox's faults, so only the matrix has it.
                let (writes, how) = (self.random.usize(..8), self.pick(&WriteFault::ALL[..4]));
                self.transcript.note(format!("{how:?} for {id} after {writes} writes"));
                injector.break_after(writes, how);
            }
            7 => {
                let (node, what) =
                    (self.pick(&NODES), self.pick(&["dies", "hangs", "loses quorum"]));
                self.transcript.note(format!("{node} {what}"));
                match what {
                    "dies" => simulator.set_online(node, false),
                    "hangs" => simulator.set_hanging(node, true),
                    _ => simulator.set_quorum(false),
                }
            }
            _ => self.heal_nodes(),
        }
    }

    pub fn heal_nodes(&mut self) {
        self.transcript.note("every node is well".to_owned());
        let simulator = &self.proxmox.simulator;
        for node in NODES {
            simulator.set_online(node, true);
            simulator.set_hanging(node, false);
        }
        simulator.set_quorum(true);
    }
}
