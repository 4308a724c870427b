//! Waits for a file to appear in a guest.

use std::time::Duration;

use capve_proxmox::{Error, Power};
use capve_site::{Site, Wake};
use capve_vm::Vm;
use tokio::time::Instant;

use super::{FIRST_PAUSE, LONGEST_PAUSE, agent_permit};

/// The last thing learnt about the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileState<T> {
    /// The file is not there yet, or the agent is not.
    Pending,
    /// The credentials may not read guests' files.
    Denied,
    Read(T),
}

/// The schedule and result of looking for one file. Only what is made of its text is kept.
pub struct FileLookup<T> {
    path: &'static str,
    /// The file's parser, which returns `None` while the file is not complete.
    parse: fn(&str) -> Option<T>,
    state: FileState<T>,
    since: Instant,
    next: Instant,
    /// How long the file may take to appear.
    timeout: Duration,
    wake: Wake,
}

impl<T> FileLookup<T> {
    pub fn new(
        path: &'static str,
        parse: fn(&str) -> Option<T>,
        timeout: Duration,
        wake: Wake,
    ) -> Self {
        let now = Instant::now();
        Self {
            path,
            parse,
            state: FileState::Pending,
            since: now,
            next: now + FIRST_PAUSE,
            timeout,
            wake,
        }
    }

    pub fn state(&self) -> &FileState<T> {
        &self.state
    }

    /// Asks if it is time, and returns how long until it is time again. The pause is half of the
    /// time waited so far.
    pub async fn refresh(&mut self, site: &Site, vm: &Vm) -> Option<Duration> {
        if vm.power != Power::Running || matches!(self.state, FileState::Read(_)) {
            return None;
        }
        if Instant::now() >= self.next {
            let Some(_permit) = agent_permit(site, vm, &self.wake).await else {
                return Some(FIRST_PAUSE);
            };
            let is_overdue = self.since.elapsed() >= self.timeout;
            self.state = match read_file(site, vm, self.path, is_overdue).await {
                Ok(text) => (self.parse)(&text).map_or(FileState::Pending, FileState::Read),
                Err(Error::Forbidden(_)) => FileState::Denied,
                Err(_) => FileState::Pending,
            };
            self.next =
                Instant::now() + (self.since.elapsed() / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
        Some(self.next.saturating_duration_since(Instant::now()))
    }
}

/// A file of the guest's. The privilege is optional, so its lack must not fill Proxmox's log with refusals.
/// Once the guest `is_in_trouble`, someone may just have granted it to learn why.
pub async fn read_file(
    site: &Site,
    vm: &Vm,
    file: &str,
    is_in_trouble: bool,
) -> Result<String, Error> {
    let permissions = if is_in_trouble {
        site.reader.permissions().await?
    } else {
        site.reader.recent_permissions().await?
    };
    let path = format!("/vms/{}", vm.vmid);
    if !["VM.GuestAgent.FileRead", "VM.GuestAgent.Unrestricted", "VM.Monitor"]
        .iter()
        .any(|name| permissions.allows(&path, name) || permissions.allows_on_own_vms(name))
    {
        return Err(Error::Forbidden(path.into()));
    }
    site.client.guest_file(&vm.node, vm.vmid, file).await
}
