//! Builds each base template once, however many VMs wait for it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_proxmox::{NodeName, TaskFilter, TaskOutcome, Upid, VmId, VolumeId};
use capve_vm::{Base, BaseState, BlockReason, Blueprint, Origin, Vm};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Fetch, Readiness, SourceError};
use crate::{Error, Operation, Site, Wake, task::Task};

/// How long a base that was seen is taken to be still there. Each clone is checked all the same.
const PRESENCE_TTL: Duration = Duration::from_secs(10);
/// A failed build may have copied gigabytes, so the pause doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const BUILD_TASKS: [&str; 3] = ["qmcreate", "qmtemplate", "qmdestroy"];

#[derive(Default)]
pub struct Bases(Mutex<HashMap<Base, Arc<tokio::sync::Mutex<Build>>>>);

#[derive(Default)]
struct Build {
    entry: Option<Entry>,
    /// How many steps have failed since the base was last ready.
    failures: u32,
}

enum Entry {
    Seen(Origin, Instant),
    /// On a shared storage, one node's download serves all.
    Downloading(NodeName, VolumeId, Option<u8>),
    Building(Arc<Task>),
    Failed(Error, Instant),
}

/// What a base would be built from, and where.
#[derive(Clone, Copy)]
pub struct ImageFile<'a> {
    pub blueprint: &'a Blueprint,
    pub file: &'a VolumeId,
    pub node: &'a NodeName,
}

/// What there is on a base's VMIDs.
enum BaseLookup {
    Built(Vm, BaseState),
    Busy(Upid),
    Free(VmId),
}

impl Site {
    pub(super) async fn provide_base(
        &self,
        base: &Base,
        image_file: ImageFile<'_>,
        wake: &Wake,
    ) -> Result<Readiness, Error> {
        let build = self.bases.0.lock().entry(base.clone()).or_default().clone();
        let Build { entry, failures } = &mut *build.lock().await;
        loop {
            let pause =
                FIRST_PAUSE.saturating_mul(2u32.saturating_pow(*failures)).min(LONGEST_PAUSE);
            match &*entry {
                Some(Entry::Seen(origin, at)) if at.elapsed() < PRESENCE_TTL => {
                    return Ok(Readiness::Ready(origin.clone()));
                }
                Some(Entry::Failed(error, at)) if at.elapsed() < pause => return Err(error.clone()),
                Some(Entry::Building(task)) => {
                    let Some(end) = task.end(wake) else {
                        task.time_until_overdue()?;
                        return Ok(Readiness::Awaiting(Operation::BuildBase, task.percent()));
                    };
                    *entry = match end {
                        Ok(TaskOutcome::Failed(cause)) => {
                            let (operation, node) = (Operation::BuildBase, task.upid.node.clone());
                            Some(Entry::Failed(
                                Error::Task { operation, node, cause },
                                Instant::now(),
                            ))
                        }
                        _ => None,
                    };
                }
                _ => {
                    *failures = match entry {
                        Some(Entry::Failed(..)) => *failures + 1,
                        Some(Entry::Seen(..)) => 0,
                        _ => *failures,
                    };
                    let (node, file) = match entry.take() {
                        Some(Entry::Downloading(node, file, _)) => (node, file),
                        _ => (image_file.node.clone(), image_file.file.clone()),
                    };
                    let image_file = ImageFile { node: &node, file: &file, ..image_file };
                    if let Entry::Downloading(.., percent) =
                        entry.insert(self.advance_base(base, image_file, wake).await?)
                    {
                        return Ok(Readiness::Awaiting(Operation::Download, *percent));
                    }
                }
            }
        }
    }

    /// Takes one step from what Proxmox shows now.
    async fn advance_base(
        &self,
        base: &Base,
        image_file: ImageFile<'_>,
        wake: &Wake,
    ) -> Result<Entry, Error> {
        let sent = match self.find_base(base, image_file.node).await? {
            BaseLookup::Built(Vm { node, vmid, .. }, BaseState::Ready) => {
                let origin =
                    Origin::Clone { node, vmid, full: false, format: None, key: Some(base.key()) };
                return Ok(Entry::Seen(origin, Instant::now()));
            }
            BaseLookup::Built(vm, BaseState::Imported) => {
                self.client.make_template(&vm.node, vm.vmid).await
            }
            BaseLookup::Built(vm, _) => self.client.destroy_vm(&vm.node, vm.vmid).await,
            BaseLookup::Busy(upid) => Ok(upid),
            BaseLookup::Free(_)
                if let Fetch::UnderWay(percent) = self.fetch(image_file, wake).await? =>
            {
                return Ok(Entry::Downloading(
                    image_file.node.clone(),
                    image_file.file.clone(),
                    percent,
                ));
            }
            BaseLookup::Free(vmid) => {
                let ImageFile { blueprint, file, node } = image_file;
                let config =
                    base.config(file, &blueprint.source.to_string()).map_err(|invalid| {
                        Error::Invalid(format!("{invalid}; rename the image's file"))
                    })?;
                self.client
                    .create_vm(node, vmid, config.with("pool", blueprint.pool.as_ref()))
                    .await
            }
        };
        Ok(match sent {
            Ok(upid) => Entry::Building(self.tasks.watch(&self.client, upid, None)),
            Err(cause) => Entry::Failed(
                Error::Request { operation: Operation::BuildBase, cause },
                Instant::now(),
            ),
        })
    }

    /// A base on another node that does not answer is passed over, so that `builder` makes one.
    async fn find_base(&self, base: &Base, builder: &NodeName) -> Result<BaseLookup, Error> {
        let inventory = self.inventory(Duration::ZERO).await?;
        let listed = base.vmids().filter_map(|vmid| inventory.vms.get(&vmid));
        for entry in listed.filter(|entry| inventory.is_online(&entry.node)) {
            let (node, vmid) = (&entry.node, entry.vmid);
            let look = async {
                // Tasks first: one that ends between the calls has then left its result.
                let tasks = self.client.tasks(node, TaskFilter::RunningOn(vmid)).await?.into_iter();
                let mut builds = tasks.filter(|task| {
                    BUILD_TASKS.contains(&task.upid.kind.as_str()) && task.outcome().is_none()
                });
                Ok((builds.next(), self.read_vm(node, vmid).await?))
            };
            let answer = if node == builder {
                Some(look.await?)
            } else {
                self.unresponsive_nodes.unless_unresponsive(node, look).await?
            };
            let Some((task, vm)) = answer else { continue };
            match (base.judge(&vm), task) {
                (BaseState::Foreign, _) => {}
                (BaseState::Unknown, None) => {
                    let remains =
                        BlockReason::Unfinished { vmid, node: node.clone(), lock: "create".into() };
                    tracing::warn!("a base template's VMID is passed over: {remains}");
                }
                (_, Some(task)) => return Ok(BaseLookup::Busy(task.upid)),
                (state, None) => return Ok(BaseLookup::Built(vm, state)),
            }
        }
        let site = self.identity().await?;
        for vmid in base.vmids().filter(|vmid| !inventory.vms.contains_key(vmid)) {
            if !self.shared.reservations.with(site, |reserved| reserved.ledger().holds(vmid))
                && self.client.is_vmid_free(vmid).await?
            {
                return Ok(BaseLookup::Free(vmid));
            }
        }
        Err(SourceError::NoRoomForBase(Vec::from_iter(base.vmids())).into())
    }
}
