//! Carries out one step.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use capve_scheduler::{NoFit, Rejection};
use capve_site::{Error, Operation, Readiness, Site, intervals::OVERDUE};
use capve_vm::{
    Binding, BlockReason, Claim, Desired, DiskSize, Goal, NewVm, Observed, OwnerLine, Stage, Step,
    Vm, Write, first_claim,
};
use tokio::time::Instant;

use super::{
    Driver, FIRST_RETRY, OwnerError, RECHECK, Stop, VmOwner, blocked,
    queue::{limit_key, removal_after},
    queued,
    seed::{self, with_seed_files},
};
use crate::{
    quota::{note_size, request_quota},
    report::{DriverEvent, Progress},
};

/// A step for the log, without the config that it may hold.
pub fn describe(step: &Step) -> String {
    match step {
        Step::Write(write) => operation(write).to_string(),
        Step::Both(writes) => {
            writes.each_ref().map(|write| operation(write).to_string()).join(", ")
        }
        other => format!("{other:?}"),
    }
}

pub fn operation(write: &Write) -> Operation {
    match write {
        Write::UploadSeed(_) => Operation::UploadSeed,
        Write::DeleteSeed(_) => Operation::DeleteSeed,
        Write::Create(_) | Write::Clone { .. } => Operation::Create,
        Write::ConfigureClone(_) => Operation::ConfigureClone,
        Write::ImportSeed(_) => Operation::ImportSeed,
        Write::MoveDisk { .. } => Operation::MoveDisk,
        Write::AttachKept(_) => Operation::AttachKept,
        Write::Configure(_) => Operation::Configure,
        Write::Resize(..) => Operation::Resize,
        Write::ChangeHa(_) => Operation::ChangeHa,
        Write::Start => Operation::Start,
        Write::Migrate { .. } => Operation::Migrate,
        Write::ShutDown(_) => Operation::ShutDown,
        Write::Destroy => Operation::Destroy,
    }
}

/// The event for a root disk that is larger than its spec states. No disk is ever shrunk.
fn larger_root_disk(new_vm: &NewVm, claim: &Claim, vm: &Vm) -> Option<DriverEvent> {
    let DiskSize::Absolute(stated) = new_vm.spec.disks().find(|disk| disk.is_root())?.size else {
        return None;
    };
    let key = claim.root_disk_in(&vm.config)?;
    let size = vm.config.drives().find(|drive| drive.key == key)?.size?;
    (size > stated && !size.is_about(stated))
        .then_some(DriverEvent::RootDiskLarger { stated, size })
}

fn stop_for(error: OwnerError) -> Result<Option<Stop>, Error> {
    match error {
        OwnerError::Conflict => Ok(Some((Progress::Conflict, Some(RECHECK)))),
        OwnerError::Failed(cause) => Err(Error::Owner(cause)),
    }
}

impl Driver {
    /// Carries out `step`. `None` means that it is done or under way, and the reconcile goes on.
    pub(super) async fn act(
        &mut self,
        site: &Arc<Site>,
        want: &mut Desired,
        seen: &Observed,
        step: Step,
        vm_owner: &mut dyn VmOwner,
    ) -> Result<Option<Stop>, Error> {
        let is_placing = matches!(step, Step::Place);
        let mut claim = match (step, &want.goal, want.binding.claim()) {
            (Step::Settled, ..) => {
                self.size = note_size(site, want, seen).await;
                return Ok(Some(self.settle(site, want, seen)));
            }
            (Step::Blocked(block_reason), ..) => {
                return match (&block_reason, self.requests.unconfirmed.overdue_task()) {
                    (BlockReason::UnconfirmedWrite, Some(task)) => {
                        Err(Error::Overdue(task.clone().into()))
                    }
                    _ => Ok(Some(blocked(block_reason))),
                };
            }
            (Step::Release, _, claim) => {
                // Once the VMID is a stranger's, so is a disk of that name.
                if let (Some(claim), None) = (claim, &seen.vm) {
                    self.report_leftover_disks(site, claim).await;
                }
                self.report_left_alone(want, seen);
                self.events.extend(self.requests.kept_disks.drain(..).map(DriverEvent::KeptDisk));
                return Ok(Some((Progress::Released, None)));
            }
            (Step::RequestQuota(request), ..) => {
                match request_quota(site, want, seen, request).await? {
                    Ok(granted) => self.size = Some(granted),
                    Err(excess) => self.requests.quota_excess = Some(excess),
                }
                return Ok(None);
            }
            (Step::Leave(vmid), ..) => {
                self.events.push(DriverEvent::LeftAlone(vmid));
                return Ok(Some((Progress::Released, None)));
            }
            (Step::Write(write), _, Some(claim)) => {
                return self.write(site, want, claim, seen, write, vm_owner).await;
            }
            (Step::Both(writes), _, Some(claim)) => {
                let [first, second] = *writes;
                return match self.write(site, want, claim, seen, first, vm_owner).await? {
                    None => self.write(site, want, claim, seen, second, vm_owner).await,
                    stop => Ok(stop),
                };
            }
            (Step::PrepareSource, Goal::Provision(new_vm), Some(claim)) => {
                return self.prepare_source(site, new_vm, claim).await;
            }
            (Step::Place, Goal::Provision(new_vm), _) => {
                self.place(site, want, new_vm, seen).await?
            }
            (Step::Record(claim), _, None) => {
                with_seed_files(site, *claim, want.seed_removable).await?
            }
            (Step::Record(claim), ..) => *claim,
            (step, ..) => {
                return Err(Error::Owner(format!("cannot carry out {}", describe(&step))));
            }
        };

        let earlier = want.binding.claim().map(|earlier| earlier.revision);
        claim.revision = earlier.unwrap_or_default() + 1;
        if let Err(error) = vm_owner.record(&claim).await {
            // The owner may be gone, and then nothing else would take its reservation back.
            if matches!(error, OwnerError::Conflict) && want.binding == Binding::Nothing {
                site.shared.reservations.cancel(claim.site, &want.owner);
            }
            return stop_for(error);
        }
        self.recorded = Some((claim.uuid, claim.revision));
        if claim.stage == Stage::Started
            && let (Some(new_vm), Some(vm)) = (want.goal.new_vm(), &seen.vm)
        {
            self.events.extend(larger_root_disk(new_vm, &claim, vm));
        }
        let has_moved = want.binding.claim().and_then(Claim::placement) != claim.placement();
        if has_moved && claim.stage == Stage::Claimed {
            self.report_left_alone(want, seen);
            self.events.push(DriverEvent::Placed { node: claim.node.clone(), vmid: claim.vmid });
        }
        if let Some(earlier) = want.binding.claim().filter(|earlier| earlier.vmid != claim.vmid)
            && claim.stage > Stage::Claimed
        {
            self.events.push(DriverEvent::Restored { from: earlier.vmid, to: claim.vmid });
        }
        self.requests.follow(Some(&claim));
        if let Some(placed) = self.requests.placed.take_if(|_| claim.stage == Stage::Started) {
            site.shared.metrics.provision_time.observe([&claim.owner.kind], placed.elapsed());
        }
        want.binding = Binding::Claim(claim.into());
        // What an owner wants of a VM that was found depends on its claim, so it is asked again.
        let is_found = earlier.is_none() && !is_placing;
        if is_found {
            return Ok(Some((Progress::Working(None), Some(Duration::ZERO))));
        }
        Ok(None)
    }

    async fn prepare_source(
        &mut self,
        site: &Site,
        new_vm: &NewVm,
        claim: &Claim,
    ) -> Result<Option<Stop>, Error> {
        let place = claim.placement().ok_or(Error::Owner("the claim names no storages".into()))?;
        let offline = || NoFit::Node(vec![(place.node.clone(), Rejection::Offline)]);
        let node = site.placer.node(&place.node).await?.ok_or_else(offline)?;
        match site.images.prepare(new_vm, &place.storages, &node, &self.wake).await? {
            Readiness::Awaiting(operation, percent) => {
                self.percent = percent;
                Ok(Some((Progress::Working(Some(operation)), Some(OVERDUE))))
            }
            Readiness::Ready(origin) => {
                self.requests.origin = Some((origin, new_vm.clone().into(), Instant::now()));
                self.backoff.take_if(|backoff| {
                    matches!(
                        backoff.error.operation(),
                        Some(Operation::Download | Operation::BuildBase)
                    )
                });
                Ok(None)
            }
        }
    }

    /// Has a place chosen, and returns its claim. One that moves keeps its UUID, which the provider
    /// ID already names.
    async fn place(
        &mut self,
        site: &Site,
        want: &Desired,
        new_vm: &NewVm,
        seen: &Observed,
    ) -> Result<Claim, Error> {
        let seed = want.owner.seed();
        let placement = async {
            let mut request = site.request_for(new_vm).await?;
            request.avoided_nodes = self.node_failures.nodes().collect();
            site.placer.place(seen.site_status.site, &want.owner.to_string(), &request, seed).await
        };
        let placement = placement
            .await
            .inspect_err(|_| site.shared.reservations.cancel(seen.site_status.site, &want.owner))?;
        let seed_disk_storage =
            site.placer.seed_disk_storage(&placement.node, &placement.storages.seed).await?;
        let claim = first_claim(want, new_vm, seen.site_status.site, placement, seed_disk_storage);
        if seen.relocation.is_some() {
            self.events.extend(self.node_failures.leave());
        }
        self.requests.begin(&claim);
        Ok(claim)
    }

    async fn write(
        &mut self,
        site: &Site,
        want: &Desired,
        claim: &Claim,
        seen: &Observed,
        write: Write,
        vm_owner: &mut dyn VmOwner,
    ) -> Result<Option<Stop>, Error> {
        let operation = operation(&write);
        let goal = &want.goal;
        // Under HA, say, a shutdown only files a request. Asking again at once would spin.
        if self.requests.last_write.take().as_ref() == Some(&write)
            && !matches!(operation, Operation::UploadSeed | Operation::Migrate)
        {
            return Err(Error::NoEffect(operation));
        }
        let limit =
            limit_key(site, claim, seen.vm.as_ref(), &write).await?.map(|work| (claim.site, work));
        let admitted = limit.map(|limit| {
            self.queue_slot.take(site, limit, operation, want.concurrency, &self.wake)
        });
        let permit = match admitted.transpose() {
            Ok(permit) => permit,
            Err(waiting) => return Ok(Some(queued(waiting))),
        };
        if operation == Operation::Migrate {
            self.requests.migration_sent = want.migration.as_ref().map(|order| order.id);
        }
        let task = match &write {
            Write::UploadSeed(node) => {
                let documents = match seed::render(vm_owner, want, claim, seen.vm.as_ref()).await {
                    Ok(documents) => documents,
                    Err(error) => return stop_for(error),
                };
                let task = self.upload_seed(site, claim, node, documents).await?;
                if let Goal::Provision(new_vm) = goal {
                    self.requests.seed_of = Some(new_vm.clone());
                }
                task
            }
            Write::DeleteSeed(file) => Some(self.delete_seed_file(site, claim, file).await?),
            Write::ChangeHa(change) => {
                let answer = site.client.change_ha(change).await;
                self.requests.ha_changed = Some(Instant::now());
                // The machines of a group share rules. Whoever came second reads them again.
                if answer.as_ref().is_err_and(|error| error.is_lost_race()) {
                    return Ok(Some((Progress::Working(Some(operation)), Some(FIRST_RETRY))));
                }
                self.answered(operation, answer).map(|()| None)?
            }
            _ => self.write_to_vm(site, claim, seen.vm.as_ref(), &write).await?,
        };
        match task {
            Some(upid) => self.tasks.push((Some(operation), site.tasks.watch(upid, permit))),
            None => self.succeed(site, want, operation),
        }
        if let Some(removal) = removal_after(&write, want, claim) {
            let limit = limit_key(site, claim, seen.vm.as_ref(), &removal).await?;
            self.queue_slot.expected =
                limit.map(|work| ((claim.site, work), self::operation(&removal)));
        }
        // A machine's other changes have events of their own.
        let is_notes = matches!(&write, Write::Configure(it) if it.get("description").is_some());
        if let (Some(vm), Goal::Maintain { .. }, true) =
            (&seen.vm, goal, want.is_kept_in_sync() || is_notes)
        {
            let changes = write.changes(&vm.config);
            if !changes.is_empty() {
                self.events.push(DriverEvent::Corrected(changes));
            }
        }
        self.requests.last_write = Some(write);
        Ok(None)
    }

    /// Notes whether a request that has failed may still take effect.
    pub(super) fn answered<T>(
        &mut self,
        operation: Operation,
        answer: Result<T, capve_proxmox::Error>,
    ) -> Result<T, Error> {
        answer.map_err(|cause| {
            if cause.may_have_landed() {
                self.requests.unconfirmed.unanswered(operation);
            }
            Error::Request { operation, cause }
        })
    }

    /// A VM on the claimed VMID with our owner line but another UUID, or with no identity at all, is
    /// most likely ours after a restore or a crash. It is not touched, but someone should know.
    fn report_left_alone(&mut self, want: &Desired, seen: &Observed) {
        let is_suspect = |vm: &&Vm| match vm.config.uuid() {
            Some(_) => OwnerLine::in_notes(&vm.config)
                .is_some_and(|line| !line.is_released && line.owner == want.owner.to_string()),
            None => vm.config.get("digest").is_some() && vm.config.get("name").is_none(),
        };
        self.events
            .extend(seen.vm.as_ref().filter(is_suspect).map(|vm| DriverEvent::LeftAlone(vm.vmid)));
    }

    /// A failure to look is no reason to hold the owner back.
    async fn report_leftover_disks(&mut self, site: &Site, claim: &Claim) {
        let (node, doomed) = self.requests.disks_being_destroyed.take().unwrap_or_else(|| {
            let recorded = claim.disks.iter().flatten().filter_map(|disk| disk.volume.clone());
            let own = recorded.filter(|volume| volume.owner() == Some(claim.vmid));
            (claim.node.clone(), own.collect())
        });
        for storage in BTreeSet::from_iter(doomed.iter().map(|volume| &volume.storage)) {
            let list = site.client.disks_of(&node, storage, claim.vmid);
            let listed = site.reader.unresponsive_nodes.ask(&node, list).await.unwrap_or_default();
            let left =
                listed.into_iter().map(|(volume, _)| volume).filter(|it| doomed.contains(it));
            self.events.extend(left.map(DriverEvent::LeftoverDisk));
        }
    }
}
