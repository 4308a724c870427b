//! How often a site is looked at, and how long things may take there.

use std::time::Duration;

use capve_proxmox::VmId;

/// How often the inventory is read. Proxmox samples VMs every 10 s, so a change is noticed within 15 s.
pub const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long settings that an administrator makes by hand are taken to stay as they are.
pub const SETTINGS_TTL: Duration = Duration::from_secs(10);
/// How long a task may make no progress before that is reported. It is still waited for.
pub const OVERDUE: Duration = Duration::from_secs(300);
/// How often a settled VM is read again for changes that the inventory cannot show.
pub const RESYNC: Duration = Duration::from_secs(6 * 3600);

/// The time until a VM's first resync: from a sixth of `RESYNC` to all of it, so that VMs that were
/// seen together are not read together again.
pub fn phase(vmid: VmId) -> Duration {
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    RESYNC.mul_f64((1.0 + 5.0 * (f64::from(vmid.get()) * GOLDEN_RATIO).fract()) / 6.0)
}
