//! Builds each base template once, however many VMs wait for it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::ExponentialBackoff;
use capve_proxmox::{NodeName, TaskFilter, TaskOutcome, Upid, VmId, VolumeId};
use capve_vm::{Base, BaseState, BaseStep, BlockReason, NewVm, Origin, Vm, plan_base};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Fetch, Images, Readiness};
use crate::{
    Wake,
    backoff::doubling,
    error::{Error, Operation, SourceError},
    tasks::Task,
};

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
    /// The pauses that are left, if a step has failed since the base was last ready.
    pauses: Option<ExponentialBackoff>,
}

impl Build {
    fn fail(&mut self, error: Error) {
        let pauses = self.pauses.get_or_insert_with(|| doubling(FIRST_PAUSE, LONGEST_PAUSE));
        let retry_at = Instant::now() + pauses.next().unwrap_or(LONGEST_PAUSE);
        self.entry = Some(Entry::Failed { error, retry_at });
    }
}

enum Entry {
    Seen(Origin, Instant),
    /// The image is being downloaded to this node. On a shared storage, that serves all.
    Downloading(NodeName, VolumeId, Option<u8>),
    Building(Arc<Task>),
    Failed {
        error: Error,
        retry_at: Instant,
    },
}

/// What a base would be built from, and where.
#[derive(Clone, Copy)]
pub struct ImageFile<'a> {
    pub new_vm: &'a NewVm,
    pub file: &'a VolumeId,
    pub node: &'a NodeName,
}

/// What there is on a base's VMIDs.
enum BaseLookup {
    Found(Box<Vm>, BaseStep),
    /// A base that is not in its pool yet, and so cannot be seen.
    BeingMade(Upid),
    Free(VmId),
}

impl Images {
    pub(super) async fn provide_base(
        &self,
        base: &Base,
        image_file: ImageFile<'_>,
        wake: &Wake,
    ) -> Result<Readiness, Error> {
        let build = self.bases.0.lock().entry(base.clone()).or_default().clone();
        let mut build = build.lock().await;
        loop {
            match &build.entry {
                Some(Entry::Seen(origin, at)) if at.elapsed() < PRESENCE_TTL => {
                    return Ok(Readiness::Ready(origin.clone()));
                }
                Some(Entry::Failed { error, retry_at }) if Instant::now() < *retry_at => {
                    return Err(error.clone());
                }
                Some(Entry::Building(task)) => match task.end(wake) {
                    None => {
                        task.time_until_overdue()?;
                        return Ok(Readiness::Awaiting(Operation::BuildBase, task.percent()));
                    }
                    Some(Ok(TaskOutcome::Failed(cause))) => {
                        let node = task.upid.node.clone();
                        build.fail(Error::Task { operation: Operation::BuildBase, node, cause });
                    }
                    Some(_) => build.entry = None,
                },
                _ => {
                    let (node, file) = match build.entry.take() {
                        Some(Entry::Downloading(node, file, _)) => (node, file),
                        _ => (image_file.node.clone(), image_file.file.clone()),
                    };
                    let image_file = ImageFile { node: &node, file: &file, ..image_file };
                    self.advance_base(&mut build, base, image_file, wake).await?;
                    if let Some(Entry::Downloading(.., percent)) = build.entry {
                        return Ok(Readiness::Awaiting(Operation::Download, percent));
                    }
                }
            }
        }
    }

    /// Takes one step from what Proxmox shows now, and notes it in `build`.
    async fn advance_base(
        &self,
        build: &mut Build,
        base: &Base,
        image_file: ImageFile<'_>,
        wake: &Wake,
    ) -> Result<(), Error> {
        let ImageFile { new_vm, file, node } = image_file;
        let sent = match self.find_base(base, node).await? {
            BaseLookup::Found(_, BaseStep::Use(origin)) => {
                *build = Build { entry: Some(Entry::Seen(origin, Instant::now())), pauses: None };
                return Ok(());
            }
            BaseLookup::Found(vm, BaseStep::MakeTemplate) => {
                self.reader.client.make_template(&vm.node, vm.vmid).await
            }
            BaseLookup::Found(vm, BaseStep::Destroy) => {
                self.reader.client.destroy_vm(&vm.node, vm.vmid).await
            }
            BaseLookup::Found(_, BaseStep::Wait(upid)) | BaseLookup::BeingMade(upid) => Ok(upid),
            BaseLookup::Free(vmid) => {
                if let Fetch::UnderWay(percent) = self.fetch(image_file, wake).await? {
                    build.entry = Some(Entry::Downloading(node.clone(), file.clone(), percent));
                    return Ok(());
                }
                let config = base.config(file, &new_vm.source.to_string());
                let config = config.map_err(|invalid| {
                    Error::Invalid(format!("{invalid}; rename the image's file"))
                })?;
                let config = config.with("pool", new_vm.pool.as_ref());
                self.reader.client.create_vm(node, vmid, config).await
            }
        };
        match sent {
            Ok(upid) => {
                build.entry = Some(Entry::Building(self.tasks.watch(upid, None)));
            }
            Err(cause) => build.fail(Error::Request { operation: Operation::BuildBase, cause }),
        }
        Ok(())
    }

    /// A base on another node that does not answer is passed over, so that `builder` makes one.
    async fn find_base(&self, base: &Base, builder: &NodeName) -> Result<BaseLookup, Error> {
        // Tasks first: a base whose task ends between the calls is then listed.
        let creation = self.hidden_creation(base).await?;
        let inventory = self.reader.inventory(Duration::ZERO).await?;
        let listed = base.vmids().filter_map(|vmid| inventory.vms.get(&vmid));
        for entry in listed.filter(|entry| inventory.is_online(&entry.node)) {
            let node = &entry.node;
            let vmid = entry.vmid;
            let look = async {
                // Tasks first: one that ends between the calls has then left its result.
                let tasks =
                    self.reader.client.tasks(node, TaskFilter::RunningOn(vmid)).await?.into_iter();
                let mut builds = tasks.filter(|task| {
                    BUILD_TASKS.contains(&task.upid.kind.as_str()) && task.outcome().is_none()
                });
                Ok((builds.next(), self.reader.read_vm(node, vmid).await?))
            };
            let answer = if node == builder {
                Some(look.await?)
            } else {
                self.reader.unresponsive_nodes.unless_unresponsive(node, look).await?
            };
            let Some((task, vm)) = answer else { continue };
            if let Some(step) = plan_base(base, &vm, task.map(|task| task.upid)) {
                return Ok(BaseLookup::Found(vm.into(), step));
            }
            if base.judge(&vm) == BaseState::Unknown {
                let remains =
                    BlockReason::Unfinished { vmid, node: node.clone(), lock: "create".into() };
                tracing::warn!("a base template's VMID is passed over: {remains}");
            }
        }
        if let Some(upid) = creation {
            return Ok(BaseLookup::BeingMade(upid));
        }
        let site = self.reader.identity().await?;
        for vmid in base.vmids().filter(|vmid| !inventory.vms.contains_key(vmid)) {
            if !self.shared.reservations.with(site, |reserved| reserved.ledger().holds(vmid))
                && self.reader.client.is_vmid_free(vmid).await?
            {
                return Ok(BaseLookup::Free(vmid));
            }
        }
        Err(SourceError::NoRoomForBase(base.vmids().take(3).collect()).into())
    }

    /// Our task that is making a VM on one of the base's VMIDs, if the credentials would not see that VM.
    async fn hidden_creation(&self, base: &Base) -> Result<Option<Upid>, Error> {
        if self.reader.permissions().await?.sees_all_vms() {
            return Ok(None);
        }
        let (tasks, _) =
            self.reader.tasks_of_all_nodes(TaskFilter::RunningOfKind("qmcreate")).await?;
        let running = tasks.into_iter().filter(|task| task.outcome().is_none());
        Ok(running.map(|task| task.upid).find(|upid| {
            upid.is_by(self.reader.caller())
                && upid
                    .subject
                    .parse()
                    .is_ok_and(|made: VmId| base.vmids().any(|vmid| vmid == made))
        }))
    }
}
