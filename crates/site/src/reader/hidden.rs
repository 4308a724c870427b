//! Finds VMs of ours that a token for a pool can no longer see.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use capve_proxmox::{Error, TaskFilter, TaskOutcome, VmId};

use super::Reader;

/// The list takes calls to every node, so a burst of VMs shares one.
const TTL: Duration = Duration::from_secs(60);

impl Reader {
    /// The VMIDs that are not listed, although the nodes' task logs show that our user has made or
    /// started a VM on each, and that no one has destroyed it since.
    pub async fn hidden_vms_of_ours(&self) -> Result<Arc<BTreeSet<VmId>>, Error> {
        self.hidden_vms.get(TTL, self.read_hidden_vms()).await
    }

    async fn read_hidden_vms(&self) -> Result<Arc<BTreeSet<VmId>>, Error> {
        let mut last_used = BTreeMap::new();
        let mut last_destroyed = BTreeMap::new();
        for kind in ["qmcreate", "qmstart", "qmdestroy"] {
            for task in self.tasks_of_all_nodes(TaskFilter::OfKind(kind)).await?.0 {
                let times = match kind {
                    _ if !matches!(task.outcome(), Some(TaskOutcome::Succeeded { .. })) => continue,
                    "qmdestroy" => &mut last_destroyed,
                    _ if task.upid.is_by(self.caller()) => &mut last_used,
                    _ => continue,
                };
                if let Ok(vmid) = task.upid.subject.parse::<VmId>() {
                    let time = times.entry(vmid).or_default();
                    *time = task.upid.started.max(*time);
                }
            }
        }
        let inventory = self.inventory(Duration::ZERO).await?;
        last_used.retain(|vmid, used| {
            !inventory.vms.contains_key(vmid) && last_destroyed.get(vmid).is_none_or(|at| at < used)
        });
        Ok(Arc::new(last_used.into_keys().collect()))
    }
}
