//! Asks a builder's guest how its build is doing.

use std::time::Duration;

use capve_cloudinit::build::{FAILED, OUTPUT_FILE, SUCCEEDED, last_words};
use capve_proxmox::{Error, Power};
use capve_site::{Site, Wake};
use capve_vm::{Verdict, Vm};
use tokio::time::Instant;

use super::{FIRST_PAUSE, agent_permit, file::read_file};

/// The schedule and the last answer of one builder's guest.
pub struct BuildWatch {
    verdict: Result<Verdict, Error>,
    next: Option<Instant>,
    wake: Wake,
}

impl BuildWatch {
    /// The pause between two questions. Machines wait for the answer, and builders are few.
    pub const INTERVAL: Duration = FIRST_PAUSE;

    pub fn new(wake: Wake) -> Self {
        Self { verdict: Ok(Verdict::Silent), next: None, wake }
    }

    /// Asks if it is time, and returns the last answer. It fails only if the credentials may not ask.
    pub async fn verdict(&mut self, site: &Site, vm: &Vm) -> Result<Verdict, Error> {
        let next = *self.next.get_or_insert(Instant::now() + FIRST_PAUSE);
        if vm.power == Power::Running
            && Instant::now() >= next
            && let Some(_permit) = agent_permit(site, vm, &self.wake).await
        {
            self.next = Some(Instant::now() + Self::INTERVAL);
            match site.client.guest_host_name(&vm.node, vm.vmid).await {
                Ok(name) => self.verdict = Ok(verdict_in(&name)),
                Err(denied @ Error::Forbidden(_)) => self.verdict = Err(denied),
                Err(_) if self.verdict.is_err() => self.verdict = Ok(Verdict::Silent),
                Err(_) => {}
            }
        }
        self.verdict.clone()
    }

    /// How long it is until the next question.
    pub fn time_left(&self) -> Duration {
        let left = self.next.map(|next| next.saturating_duration_since(Instant::now()));
        left.filter(|left| !left.is_zero()).unwrap_or(Self::INTERVAL)
    }

    /// What the guest has last printed.
    pub async fn last_words(site: &Site, vm: &Vm) -> Result<String, Error> {
        Ok(last_words(&read_file(site, vm, OUTPUT_FILE, true).await?))
    }
}

fn verdict_in(host_name: &str) -> Verdict {
    match host_name.strip_prefix(FAILED) {
        Some("") => Verdict::Failed("an unnamed step".to_owned()),
        Some(step) => {
            Verdict::Failed(step.chars().filter(char::is_ascii_graphic).take(64).collect())
        }
        None if host_name == SUCCEEDED => Verdict::Succeeded,
        None => Verdict::AtWork,
    }
}
