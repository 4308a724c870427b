//! The migrations that are ordered. The maintenance controller chooses and follows each, and the
//! reconcile of the VM's owner sends it, as it does every other write to that VM.

use std::{collections::HashMap, sync::Arc};

use capve_diagnosis::ConditionDetail;
use capve_driver::{Progress, Report};
use capve_proxmox::{Fingerprint, NodeName, StorageId, VmId};
use capve_site::{Error, Operation};
use capve_vm::{Migration, Owner};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::progress::obstacle;

#[derive(Clone, Debug)]
pub struct Order {
    pub migration: Migration,
    pub site: Fingerprint,
    pub vmid: VmId,
    /// The storages that the VM's disks are copied to.
    pub storages: Vec<StorageId>,
    /// Whether the owner may send it. One that an earlier manager may have sent is only waited for.
    pub may_send: bool,
    /// When there was last a sign that it is under way.
    pub last_activity: Instant,
    /// Why Proxmox has refused it, or its task has failed.
    pub failure: Option<String>,
    /// What else has last kept the owner's reconcile from its goal.
    pub obstacle: Option<String>,
    /// Where a failure is noted for whoever gave the order.
    pub failure_log: FailureLog,
}

pub type FailureLog = Arc<Mutex<Vec<FailedMigration>>>;

#[derive(Clone, Debug)]
pub struct FailedMigration {
    pub vmid: VmId,
    pub target: NodeName,
    pub at: Instant,
    pub cause: String,
}

#[derive(Default)]
pub struct Migrations {
    pub orders: Mutex<HashMap<Owner, Order>>,
    /// The VMs that have never run and keep failing to start, each with the nodes where they have.
    pub failing: Mutex<HashMap<Owner, (Fingerprint, Vec<NodeName>)>>,
}

impl Migrations {
    pub fn of(&self, owner: &Owner) -> Option<Order> {
        self.orders.lock().get(owner).cloned()
    }

    /// Takes in what a reconcile of `owner` has done.
    pub(crate) fn note(&self, owner: &Owner, report: &Report) {
        match &report.claim {
            Some(claim) if !report.failing_nodes.is_empty() => {
                self.failing
                    .lock()
                    .insert(owner.clone(), (claim.site, report.failing_nodes.clone()));
            }
            _ => drop(self.failing.lock().remove(owner)),
        }
        let mut orders = self.orders.lock();
        let Some(order) = orders.get_mut(owner) else { return };
        match &report.progress {
            Progress::Working(Some(Operation::Migrate)) => order.last_activity = Instant::now(),
            Progress::Failed(Error::Request { operation: Operation::Migrate, cause })
                if cause.may_have_landed() =>
            {
                order.last_activity = Instant::now();
            }
            Progress::Failed(error) if error.operation() == Some(Operation::Migrate) => {
                order.failure = Some(ConditionDetail::from(error).message);
            }
            other => order.obstacle = obstacle(other).map(|detail| detail.message),
        }
    }
}
