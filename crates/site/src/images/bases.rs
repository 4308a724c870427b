//! Builds each base template once, however many VMs wait for it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::ExponentialBackoff;
use capve_proxmox::{NodeName, TaskFilter, TaskOutcome, Upid, VmId, VolumeId};
use capve_vm::{
    Base, BaseState, BaseStep, BaseUse, BlockReason, Origin, PreparedImage, Provenance, Source, Vm,
    plan_base,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Fetch, Images, Readiness,
    prepared::{Builder, Original},
};
use crate::{
    Wake,
    backoff::doubling,
    error::{Error, Operation, SourceError},
    intervals::POLL_INTERVAL,
    tasks::Task,
};

/// How long a base that was seen is taken to be still there. Each clone is checked all the same.
pub const PRESENCE_TTL: Duration = Duration::from_secs(10);
/// A failed build may have copied gigabytes, so the pause doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const BUILD_TASKS: [&str; 4] = ["qmcreate", "qmigrate", "qmtemplate", "qmdestroy"];

#[derive(Default)]
pub struct Bases(Mutex<HashMap<Base, Arc<tokio::sync::Mutex<Progress>>>>);

#[derive(Default)]
struct Progress {
    entry: Option<Entry>,
    /// The pauses that are left, if a step has failed since the base was last ready.
    pauses: Option<ExponentialBackoff>,
}

impl Progress {
    fn fail(&mut self, error: Error) {
        let pauses = self.pauses.get_or_insert_with(|| doubling(FIRST_PAUSE, LONGEST_PAUSE));
        let retry_at = Instant::now() + pauses.next().unwrap_or(LONGEST_PAUSE);
        self.entry = Some(Entry::Failed { error, retry_at });
    }
}

enum Entry {
    /// The base, as it was at that time.
    Seen(Origin, Box<Vm>, Instant),
    /// The image is being downloaded to this node. On a shared storage, that serves all.
    Downloading(NodeName, VolumeId, Option<u8>),
    Building(Arc<Task>),
    /// The base waits for the end of this task, which is for another.
    Queued(Arc<Task>),
    Failed {
        error: Error,
        retry_at: Instant,
    },
}

/// What a base would be made from if it is missing, and for which node.
#[derive(Clone, Copy)]
pub struct BaseRequest<'a> {
    pub source: BaseSource<'a>,
    pub node: &'a NodeName,
    pub pool: Option<&'a String>,
    /// Whether the base's storage has linked clones.
    pub can_link: bool,
}

#[derive(Clone, Copy)]
pub enum BaseSource<'a> {
    /// This file of a download or a volume.
    File(&'a Source, &'a VolumeId),
    Builder(&'a Builder<'a>),
    /// Another base of this image.
    Copy(&'a PreparedImage),
}

impl BaseRequest<'_> {
    fn base_use(&self) -> BaseUse {
        let provenance = match self.source {
            BaseSource::File(..) => Provenance::File,
            BaseSource::Builder(builder) => builder.provenance(),
            BaseSource::Copy(_) => Provenance::Copy,
        };
        BaseUse { provenance, can_link: self.can_link }
    }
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
        request: BaseRequest<'_>,
        wake: &Wake,
    ) -> Result<Readiness, Error> {
        let progress = self.bases.0.lock().entry(base.clone()).or_default().clone();
        let mut progress = progress.lock().await;
        loop {
            match &progress.entry {
                Some(Entry::Seen(origin, _, at)) if at.elapsed() < PRESENCE_TTL => {
                    return Ok(Readiness::Ready(origin.clone()));
                }
                Some(Entry::Seen(origin, vm, _)) if self.is_unchanged(vm).await => {
                    progress.entry = Some(Entry::Seen(origin.clone(), vm.clone(), Instant::now()));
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
                        progress.fail(Error::Task { operation: Operation::BuildBase, node, cause });
                    }
                    Some(_) => progress.entry = None,
                },
                Some(Entry::Queued(task)) if task.end(wake).is_none() => {
                    task.time_until_overdue()?;
                    return Ok(Readiness::Awaiting(Operation::BuildBase, None));
                }
                _ => {
                    let earlier = progress.entry.take();
                    let request = match (&earlier, request.source) {
                        (Some(Entry::Downloading(node, file, _)), BaseSource::File(source, _)) => {
                            BaseRequest { source: BaseSource::File(source, file), node, ..request }
                        }
                        _ => request,
                    };
                    self.advance_base(&mut progress, base, request, wake).await?;
                    if let Some(Entry::Downloading(.., percent)) = progress.entry {
                        return Ok(Readiness::Awaiting(Operation::Download, percent));
                    }
                }
            }
        }
    }

    /// Whether the base `vm` still has the config that it had. One read shows that.
    async fn is_unchanged(&self, vm: &Vm) -> bool {
        let inventory = self.reader.inventory(POLL_INTERVAL).await;
        if !inventory.is_ok_and(|inventory| !inventory.contradicts(vm, false)) {
            return false;
        }
        let read = self.reader.client.vm_config(&vm.node, vm.vmid);
        self.reader.unresponsive_nodes.ask(&vm.node, read).await.is_ok_and(|now| now == vm.config)
    }

    /// Takes one step from what Proxmox shows now, and notes it in `progress`.
    async fn advance_base(
        &self,
        progress: &mut Progress,
        base: &Base,
        request: BaseRequest<'_>,
        wake: &Wake,
    ) -> Result<(), Error> {
        let sent = match self.find_base(base, request).await? {
            BaseLookup::Found(vm, BaseStep::Use(origin)) => {
                *progress =
                    Progress { entry: Some(Entry::Seen(origin, vm, Instant::now())), pauses: None };
                return Ok(());
            }
            BaseLookup::Found(vm, BaseStep::MakeTemplate) => {
                self.reader.client.make_template(&vm.node, vm.vmid).await
            }
            BaseLookup::Found(vm, BaseStep::Destroy) => {
                self.reader.client.destroy_vm(&vm.node, vm.vmid).await
            }
            BaseLookup::Found(vm, BaseStep::Migrate(to)) => {
                let sent = self.reader.client.migrate_vm(&vm.node, vm.vmid, &to, false).await;
                self.prepared.copying.lock().await.extend(self.follow(progress, sent));
                return Ok(());
            }
            BaseLookup::Found(_, BaseStep::AwaitBuilder) => {
                return Err(SourceError::Unprepared.into());
            }
            BaseLookup::Found(_, BaseStep::Wait(upid)) | BaseLookup::BeingMade(upid) => Ok(upid),
            BaseLookup::Free(vmid) => {
                return self.create_base(progress, base, vmid, request, wake).await;
            }
        };
        self.follow(progress, sent);
        Ok(())
    }

    /// Asks for `base` on the free `vmid`, or notes in `progress` what that waits for.
    async fn create_base(
        &self,
        progress: &mut Progress,
        base: &Base,
        vmid: VmId,
        request: BaseRequest<'_>,
        wake: &Wake,
    ) -> Result<(), Error> {
        let provenance = request.base_use().provenance;
        let mut copying = None;
        let (node, config) = match request.source {
            BaseSource::File(source, file) => {
                if let Fetch::UnderWay(percent) =
                    self.fetch(source, request.node, file, wake).await?
                {
                    progress.entry =
                        Some(Entry::Downloading(request.node.clone(), file.clone(), percent));
                    return Ok(());
                }
                (request.node.clone(), base.config(file, &source.to_string(), provenance, None))
            }
            BaseSource::Builder(Builder { build, disk, original, .. }) => {
                let version = build.kubernetes_version.as_deref();
                (request.node.clone(), base.config(disk, original, provenance, version))
            }
            BaseSource::Copy(image) => {
                let tasks = copying.insert(self.prepared.copying.lock().await);
                tasks.retain(|task| task.is_running());
                let (node, disk) = match self.original_for(base, tasks).await? {
                    Original::Disk(node, disk) => (node, disk),
                    Original::Busy(task) => {
                        progress.entry = Some(Entry::Queued(task));
                        return Ok(());
                    }
                };
                let version = image.preparation.kubernetes_version.as_deref();
                (node, base.config(&disk, &image.original.to_string(), provenance, version))
            }
        };
        let config = config
            .map_err(|invalid| Error::Invalid(format!("{invalid}; rename the image's file")))?;
        let sent =
            self.reader.client.create_vm(&node, vmid, config.with("pool", request.pool)).await;
        let task = self.follow(progress, sent);
        if let Some(tasks) = &mut copying {
            tasks.extend(task);
        }
        Ok(())
    }

    /// Notes in `progress` what has come of a request, and returns its task.
    fn follow(
        &self,
        progress: &mut Progress,
        sent: Result<Upid, capve_proxmox::Error>,
    ) -> Option<Arc<Task>> {
        match sent {
            Ok(upid) => {
                let task = self.tasks.watch(upid, None);
                progress.entry = Some(Entry::Building(task.clone()));
                Some(task)
            }
            Err(cause) => {
                progress.fail(Error::Request { operation: Operation::BuildBase, cause });
                None
            }
        }
    }

    /// A base on another node that does not answer is passed over, so that the requested one makes another.
    async fn find_base(&self, base: &Base, request: BaseRequest<'_>) -> Result<BaseLookup, Error> {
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
            let answer = if node == request.node {
                Some(look.await?)
            } else {
                self.reader.unresponsive_nodes.unless_unresponsive(node, look).await?
            };
            let Some((task, vm)) = answer else { continue };
            if let Some(step) = plan_base(base, &vm, task.map(|task| task.upid), request.base_use())
            {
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
