//! Notices when a settled VM changes, at the cost of one poll for the whole site.

use std::{
    cell::LazyCell,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use capve_proxmox::Fingerprint;
use capve_vm::{HaLayout, Vm};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    Wake,
    intervals::POLL_INTERVAL,
    reader::{Inventory, Reader},
    shared::Shared,
};

/// How often Proxmox samples the power state and name of each VM.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);

/// How often the site's CA is read. A cluster's checks do that more often, and so pay for it.
const CA_INTERVAL: Duration = Duration::from_secs(90);

/// A VM as it was seen. Watching ends when this is dropped.
pub struct Watch {
    pub vm: Vm,
    /// The CA that its claim knows the site by.
    site: Fingerprint,
    /// Whether it is to have an HA resource, and had one that was not suspended.
    is_enrolled: bool,
    /// The layout that its HA rules were made for, if they depend on where other VMs are.
    ha_layout: Option<HaLayout>,
    since: Instant,
    contradicted: AtomicBool,
    wake: Wake,
}

impl Watch {
    /// Whether there has been no sign of a change.
    pub fn holds(&self) -> bool {
        !self.contradicted.load(Ordering::Relaxed)
    }

    /// Whether `inventory` shows a change. What it may have from before the VM was seen does not count.
    fn is_contradicted_by(&self, inventory: &Inventory) -> bool {
        let is_newer = inventory.asked > self.since;
        let has_newer_sample = inventory.asked >= self.since + SAMPLE_INTERVAL;
        (is_newer && inventory.contradicts(&self.vm, self.is_enrolled))
            || (has_newer_sample && inventory.sample_contradicts(&self.vm))
    }
}

/// The watches on a site's VMs. The poll runs exactly while there are any.
#[derive(Clone)]
pub struct Watches {
    reader: Arc<Reader>,
    shared: Arc<Shared>,
    watches: Arc<Mutex<Vec<Weak<Watch>>>>,
}

impl Watches {
    pub(crate) fn new(reader: Arc<Reader>, shared: Arc<Shared>) -> Self {
        Self { reader, shared, watches: Arc::default() }
    }

    /// Has `wake` called once `vm` shows a change.
    pub fn add(
        &self,
        vm: Vm,
        site: Fingerprint,
        is_enrolled: bool,
        ha_layout: Option<HaLayout>,
        wake: Wake,
    ) -> Arc<Watch> {
        let watch = Arc::new(Watch {
            vm,
            site,
            is_enrolled,
            ha_layout,
            since: Instant::now(),
            contradicted: false.into(),
            wake,
        });
        let mut watches = self.watches.lock();
        if watches.is_empty() {
            tokio::spawn(self.clone().poll());
        }
        watches.push(Arc::downgrade(&watch));
        watch
    }

    async fn poll(self) {
        loop {
            sleep(POLL_INTERVAL).await;
            // An endpoint that does not answer says nothing about its VMs, but another might.
            let inventory = self.reader.inventory(POLL_INTERVAL / 2).await.ok();
            // A claim learns a new CA only by finding its VM under it, so that must not wait.
            let ca = match inventory {
                Some(_) => {
                    self.reader.status(CA_INTERVAL).await.ok().map(|site_status| site_status.site)
                }
                None => None,
            };
            let layout = LazyCell::new(|| {
                let states = self.shared.node_states.of(self.reader.known_site());
                inventory.as_ref().map(|inventory| inventory.ha_layout(&states))
            });
            let mut watches = self.watches.lock();
            watches.retain(|watch| {
                let Some(watch) = watch.upgrade() else { return false };
                let has_new_ca = ca.is_some_and(|ca| ca != watch.site);
                let has_new_layout =
                    watch.ha_layout.is_some() && layout.is_some() && watch.ha_layout != *layout;
                let changed = has_new_ca
                    || has_new_layout
                    || inventory
                        .as_ref()
                        .map_or(self.reader.has_fallback(), |now| watch.is_contradicted_by(now));
                if changed {
                    watch.contradicted.store(true, Ordering::Relaxed);
                    (watch.wake)();
                }
                !changed
            });
            if watches.is_empty() {
                return;
            }
        }
    }
}
