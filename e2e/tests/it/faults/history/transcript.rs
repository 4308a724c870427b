//! What happened in a history, printed if a rule is broken.

use capve_api::keys;
use capve_e2e::proxmox::Proxmox;
use capve_simulator::LoggedRequest;
use capve_vm::Claim;
use tokio::time::Instant;

use super::installation::Installation;
use crate::support::{api_server::ApiServer, fixture::condition};

pub struct Transcript {
    proxmox: Proxmox,
    servers: Vec<(&'static str, ApiServer)>,
    start: Instant,
    /// Each with its second.
    notes: Vec<(f64, String)>,
}

impl Transcript {
    pub fn new(proxmox: &Proxmox, installations: &[Installation], start: Instant) -> Self {
        let servers = installations.iter().map(|it| (it.id, it.server.clone())).collect();
        Self { proxmox: proxmox.clone(), servers, start, notes: Vec::new() }
    }

    pub fn note(&mut self, text: String) {
        self.notes.push((self.proxmox.simulator.second(), text));
    }

    fn writes(&self) -> impl Iterator<Item = (f64, String)> {
        let requests = self.proxmox.simulator.requests().into_iter();
        let writes = requests.filter(|it| it.method != "GET" && it.path != "/access/ticket");
        writes.map(
            |LoggedRequest { second, method, path, user, status, mut parameters, .. }| {
                parameters.remove("digest");
                (second, format!("{status} {user} {method} {path} {parameters:?}"))
            },
        )
    }

    /// Each change of an object's claim or `Ready` condition.
    fn changes(&self) -> Vec<(f64, String)> {
        let mut lines = Vec::<(f64, String)>::new();
        for (installation, server) in &self.servers {
            for change in server.changes(0).iter().filter(|it| it.name.starts_with("proxmox")) {
                let claim = change.object["metadata"]["annotations"][keys::CLAIM].as_str();
                let claim = claim.and_then(|claim| claim.parse::<Claim>().ok());
                let claim = claim.map(|it| format!("{} {} {:?}", it.vmid, it.uuid, it.stage));
                let ready = condition(&change.object, "Ready");
                let subject = format!("{installation} {}:", change.name);
                let line = format!(
                    "{subject} {} {claim:?} {} {}",
                    change.kind, ready["reason"], ready["message"]
                );
                if lines
                    .iter()
                    .rfind(|(_, it)| it.starts_with(&subject))
                    .is_none_or(|(_, it)| *it != line)
                {
                    lines.push(((change.at - self.start).as_secs_f64(), line));
                }
            }
        }
        lines
    }
}

impl Drop for Transcript {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let failed = self.proxmox.simulator.tasks().into_iter().filter_map(|task| {
            let status = task.status.filter(|status| status != "OK")?;
            Some((task.ended?, format!("{} {} ends with {status}", task.kind, task.subject)))
        });
        let mut lines = Vec::from_iter(
            self.notes.iter().cloned().chain(self.changes()).chain(self.writes()).chain(failed),
        );
        lines.sort_by(|a, b| a.0.total_cmp(&b.0));
        let lines = lines.iter().map(|(second, line)| format!("{second:>8.2} {line}\n"));
        // In one piece, as other histories run beside it.
        print!("{}", String::from_iter(lines));
    }
}
