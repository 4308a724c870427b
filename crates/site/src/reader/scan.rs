//! Reads the configs of many VMs, once for all who search them at about the same time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_proxmox::{Error, GuestEntry, VmConfig, VmId, is_drive};
use futures::{StreamExt, stream};
use tokio::{sync::Mutex, time::Instant};

use super::Reader;
use crate::intervals::POLL_INTERVAL;

/// Enough to keep every node's call slots busy, and few enough for none to queue for long.
const READS_AT_ONCE: usize = 12;
/// How long a config is kept for a search that goes on, unless the VM's listing changes.
pub const TTL: Duration = Duration::from_secs(1800);

/// The configs that searches have read. A write never rests on one.
#[derive(Default)]
pub struct ScanCache(Mutex<HashMap<VmId, Entry>>);

struct Entry {
    read: Instant,
    listed: GuestEntry,
    config: Arc<VmConfig>,
}

/// The result of a search through all VMs.
#[derive(Default)]
pub struct Scan {
    /// The VMs, each with only the keys that say whose it is, how large it is, and which volumes
    /// and addresses it has.
    pub vms: Vec<(GuestEntry, Arc<VmConfig>)>,
    /// Why some VM could not be read, if so.
    pub unread: Option<Error>,
}

impl Entry {
    fn is_current(&self, vm: &GuestEntry, since: Instant) -> bool {
        let before = &self.listed;
        self.read >= since
            && self.read.elapsed() < TTL
            && (&before.node, &before.name, &before.lock) == (&vm.node, &vm.name, &vm.lock)
    }
}

fn essentials(config: &VmConfig) -> VmConfig {
    let is_essential = |key: &str| {
        ["cores", "description", "lock", "memory", "smbios1", "sockets"].contains(&key)
            || ["ipconfig", "net", "unused"].iter().any(|prefix| key.starts_with(prefix))
            || is_drive(key)
    };
    config.iter().filter(|(key, _)| is_essential(key)).collect()
}

impl Reader {
    /// Has the next scan read this VM again.
    pub async fn forget_scan_of(&self, vmid: VmId) {
        self.scan_cache.0.lock().await.remove(&vmid);
    }

    /// The VMs that `is_wanted` picks, each as it was at some time from `since` on.
    pub async fn scan(
        &self,
        since: Instant,
        is_wanted: impl Fn(&GuestEntry) -> bool,
    ) -> Result<Scan, Error> {
        let inventory = self.inventory(since.elapsed().min(POLL_INTERVAL)).await?;
        let wanted = Vec::from_iter(inventory.vms.values().filter(|vm| is_wanted(vm)).cloned());
        let mut cache = self.scan_cache.0.lock().await;
        cache.retain(|vmid, _| inventory.vms.contains_key(vmid));

        let mut due = wanted.clone();
        due.retain(|vm| cache.get(&vm.vmid).is_none_or(|entry| !entry.is_current(vm, since)));
        let reads = stream::iter(due).map(|vm| async {
            let read = Instant::now();
            let config = self.config_if_reachable(&inventory, &vm).await;
            (vm, read, config)
        });
        let mut scan = Scan::default();
        for (listed, read, config) in reads.buffered(READS_AT_ONCE).collect::<Vec<_>>().await {
            cache.remove(&listed.vmid);
            match config {
                Ok(Some(config)) => {
                    let config = essentials(&config).into();
                    cache.insert(listed.vmid, Entry { read, listed, config });
                }
                Ok(None) => {}
                Err(error) => scan.unread = Some(error),
            }
        }
        for vm in wanted {
            let config = cache.get(&vm.vmid).map(|entry| entry.config.clone());
            scan.vms.extend(config.map(|config| (vm, config)));
        }
        Ok(scan)
    }
}
