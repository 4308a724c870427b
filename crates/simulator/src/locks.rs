//! File and storage locks, which give up after a while.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock},
    time::timeout,
};

use crate::{error::Result, profile::StorageProfile};

/// How many seconds most operations wait for a lock.
pub(crate) const USUAL_WAIT: u64 = 10;

pub(crate) type Exclusive = OwnedRwLockWriteGuard<()>;

#[derive(Default)]
pub(crate) struct Locks(Mutex<HashMap<String, Arc<RwLock<()>>>>);

impl Locks {
    /// The lock on a VM's config file, which is local to a node (`AbstractConfig::lock_config`).
    pub async fn config(&self, node: &str, vmid: u32, seconds: u64) -> Result<Exclusive> {
        let lock = self.named(format!("{node}/vm/{vmid}")).write_owned();
        wait(seconds, lock, config_timeout(vmid)).await
    }

    /// The lock on a VM's config file, as clones of a stopped VM share it.
    pub async fn config_shared(&self, node: &str, vmid: u32) -> Result<OwnedRwLockReadGuard<()>> {
        wait(1, self.named(format!("{node}/vm/{vmid}")).read_owned(), config_timeout(vmid)).await
    }

    /// A storage's lock, for allocating and freeing but not copying (`Plugin::cluster_lock_storage`).
    pub async fn storage(&self, node: &str, storage: &StorageProfile) -> Result<Exclusive> {
        let name = &storage.name;
        let (scope, error) = if storage.is_shared() {
            ("", format!("cfs-lock 'storage-{name}' error: got lock request timeout"))
        } else {
            (
                node,
                format!("can't lock file '/var/lock/pve-manager/pve-storage-{name}' - got timeout"),
            )
        };
        wait(USUAL_WAIT, self.named(format!("{scope}/storage/{name}")).write_owned(), error).await
    }

    fn named(&self, name: String) -> Arc<RwLock<()>> {
        self.0.lock().entry(name).or_default().clone()
    }
}

pub(crate) fn config_timeout(vmid: u32) -> String {
    format!("can't lock file '/var/lock/qemu-server/lock-{vmid}.conf' - got timeout")
}

async fn wait<T>(seconds: u64, lock: impl Future<Output = T>, error: String) -> Result<T> {
    timeout(Duration::from_secs(seconds), lock).await.map_err(|_| error.into())
}
