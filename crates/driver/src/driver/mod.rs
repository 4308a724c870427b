//! Drives one VM: observe, plan, act, until there is something to wait for.

mod act;
mod find;
mod kept;
mod node_failures;
mod observe;
mod queue;
mod requests;
mod seed;
mod send;
mod settled;
mod unconfirmed;

use std::{pin::Pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use backon::ExponentialBackoff;
use capve_cloudinit::Documents;
use capve_proxmox::{Fingerprint, Mac, NodeName, Power, TaskOutcome};
use capve_scheduler::NoFit;
use capve_site::{
    AddressReservation, Error, Operation, Site, VmSize, Wake,
    backoff::doubling,
    tasks::{Task, TaskEnd},
};
use capve_vm::{
    Assumption, BlockReason, Claim, Desired, Evidence, Goal, History, Identity, Observed, Read,
    SeedState, Step, Vm, has_never_run, plan,
};
use tokio::time::Instant;
use uuid::Uuid;

pub use self::observe::past_tasks;
use self::{
    node_failures::NodeFailures,
    observe::{check_absence, observe},
    queue::{QueueSlot, Waiting},
    requests::Requests,
    settled::SettledCache,
};
use crate::report::{DriverEvent, Progress, Report};

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Short enough for a VM that stops to be noticed within 20 s, whatever else keeps failing.
const SLOWEST_RETRY: Duration = Duration::from_secs(15);
/// How often a wait that nothing will end with a wake-up is looked at again.
const RECHECK: Duration = Duration::from_secs(5);

/// The owner's side of the work.
#[async_trait]
pub trait VmOwner: Send {
    /// Stores the claim durably, and only if the owner is still as it was read.
    async fn record(&mut self, claim: &Claim) -> Result<(), OwnerError>;

    /// The seed for the claim's VM, whose NICs have the addresses `macs`.
    async fn seed(&mut self, claim: &Claim, macs: &[Mac]) -> Result<Documents, OwnerError>;
}

#[derive(Debug)]
pub enum OwnerError {
    /// The owner has changed since it was read, so what was planned from it is void.
    Conflict,
    Failed(String),
}

/// One owner's work at a site. Losing a driver loses nothing but time: a new one assumes the worst
/// of what its predecessor may have left under way.
pub struct Driver {
    wake: Wake,
    requests: Requests,
    /// What the last reconcile worked from. A change to either is worth a new try at once.
    inputs: Option<(Desired, Arc<Site>)>,
    /// The tasks that are waited for. One with no operation was found running, and its outcome is
    /// not ours to judge.
    tasks: Vec<(Option<Operation>, Arc<Task>)>,
    queue_slot: QueueSlot,
    backoff: Option<Backoff>,
    node_failures: NodeFailures,
    /// The UUID and the revision of the claim that this driver has last recorded.
    recorded: Option<(Uuid, u64)>,
    settled: SettledCache,
    addresses: Option<AddressReservation>,
    /// What the VM counts for against a quota.
    size: Option<Arc<VmSize>>,
    /// Since when a deletion has been waiting for the VM's node.
    node_down_since: Option<Instant>,
    /// The events and the percentage, for the report of the reconcile under way.
    events: Vec<DriverEvent>,
    percent: Option<u8>,
}

struct Backoff {
    error: Error,
    pause: Duration,
    later_pauses: ExponentialBackoff,
    since: Instant,
}

/// What a reconcile ends in.
type Stop = (Progress, Option<Duration>);

impl Driver {
    pub fn new(wake: Wake) -> Self {
        Self {
            wake,
            requests: Requests::default(),
            inputs: None,
            tasks: Vec::new(),
            queue_slot: QueueSlot::default(),
            backoff: None,
            node_failures: NodeFailures::default(),
            recorded: None,
            settled: SettledCache::default(),
            addresses: None,
            size: None,
            node_down_since: None,
            events: Vec::new(),
            percent: None,
        }
    }

    /// Whether a task is running whose end comes before any other step.
    pub fn is_waiting_for_a_task(&self) -> bool {
        self.tasks.iter().any(|(_, task)| task.is_running())
    }

    /// Does all that can be done for `want` without waiting. The future is large, and boxing it
    /// keeps it out of its callers' own.
    pub fn advance<'a>(
        &'a mut self,
        site: &'a Arc<Site>,
        want: Desired,
        vm_owner: &'a mut dyn VmOwner,
    ) -> Pin<Box<dyn Future<Output = Report> + Send + 'a>> {
        Box::pin(self.reconcile(site, want, vm_owner))
    }

    async fn reconcile(
        &mut self,
        site: &Arc<Site>,
        mut want: Desired,
        vm_owner: &mut dyn VmOwner,
    ) -> Report {
        self.requests.follow(want.binding.claim());
        self.requests.quota_excess = None;
        if let Goal::Provision(new_vm) = &mut want.goal {
            new_vm.own_tags.retain(|tag| !site.refused_tags.contains(tag));
            // If the site does not answer, the reconcile is about to say so.
            let _ = site.fit_architecture(new_vm).await;
            let _ = site.fit_pool(new_vm).await;
        }
        if self.inputs.as_ref().is_some_and(|(last, _)| !is_same_vm(last, &want)) {
            self.node_failures = NodeFailures::default();
        }
        let same_site = self.inputs.as_ref().is_some_and(|(_, last)| Arc::ptr_eq(last, site));
        let has_desired_changed = self.inputs.as_ref().is_some_and(|(last, _)| *last != want);
        if !same_site || has_desired_changed {
            self.queue_slot = QueueSlot::default();
        }
        if !(same_site
            && self.inputs.as_ref().is_some_and(|(last, _)| want.asks_no_more_than(last)))
        {
            if self.settled.holds().is_some_and(|(vm, _)| vm.power == Power::Running) {
                self.requests.on = Some(Instant::now());
            }
            self.settled.end();
        }
        // With every endpoint down, each failure leads to another. That must not skip the pause.
        let has_healthy_new_endpoint = !same_site && !site.has_failed_lately();
        self.requests.has_restarted &= !has_desired_changed;
        if has_healthy_new_endpoint || has_desired_changed {
            self.backoff = None;
        }

        let mut seen = None;
        let (progress, retry_after) =
            match self.backoff.as_ref().filter(|backoff| backoff.since.elapsed() < backoff.pause) {
                Some(Backoff { error, pause, since, .. }) => {
                    (Progress::Failed(error.clone()), Some(pause.saturating_sub(since.elapsed())))
                }
                None => match self.run(site, &mut want, vm_owner, &mut seen).await {
                    Ok(stop) => stop,
                    Err(error) => {
                        if let Some(tag) = error.refused_tag() {
                            site.refused_tags.add(tag);
                        }
                        if let Some((identity, node)) = self.place_of(&want) {
                            let states = &site.shared.node_states;
                            self.events.extend(
                                self.node_failures.note_failure(identity, &node, &error, states),
                            );
                        }
                        self.back_off(error)
                    }
                },
            };
        self.queue_slot.end_reconcile();
        let claim = want.binding.claim();
        // An owner that waits with no claim keeps no one else waiting.
        self.addresses.take_if(|_| claim.is_none());
        self.size.take_if(|_| claim.is_none());
        let is_vm_present = seen.as_ref().is_some_and(|vm| vm.config.uuid() == Some(want.uuid()));
        let vm = seen.filter(|vm| {
            claim.is_some_and(|claim| want.identify(claim, &vm.config) == Identity::Ours)
        });
        // While a failed operation is being tried again, its failure is still what is reported.
        let progress = match (progress, &self.backoff) {
            (Progress::Working(_), Some(backoff)) => Progress::Failed(backoff.error.clone()),
            (progress, _) => progress,
        };
        let is_node_down =
            want.is_deleting() && progress.is_unreachable() && site.reader.version().await.is_ok();
        self.node_down_since =
            is_node_down.then(|| self.node_down_since.unwrap_or_else(Instant::now));
        let report = Report {
            failing_nodes: self.failing_nodes(site, &want).await,
            node_down_for: self.node_down_since.map(|since| since.elapsed()),
            progress,
            percent: self.percent.take(),
            retry_after,
            vm,
            is_vm_present,
            ha_status: self.settled.ha_status(),
            claim: claim.cloned(),
            events: std::mem::take(&mut self.events),
        };
        self.inputs = Some((want, site.clone()));
        report
    }

    async fn run(
        &mut self,
        site: &Arc<Site>,
        want: &mut Desired,
        vm_owner: &mut dyn VmOwner,
        last_seen: &mut Option<Vm>,
    ) -> Result<Stop, Error> {
        // An older claim may name a node that the VM has left, so the owner is read once more.
        if let Some(claim) = want.binding.claim()
            && self
                .recorded
                .take_if(|(uuid, latest)| claim.uuid == *uuid && claim.revision < *latest)
                .is_some()
        {
            return Ok((Progress::Conflict, Some(RECHECK)));
        }
        // What was seen a while ago may show that there is nothing to do, and nothing else.
        if let Some((vm, left)) = self.settled.holds() {
            *last_seen = Some(vm.clone());
            return Ok((Progress::Settled, Some(left)));
        }
        if let Err(waiting) = self.queue_slot.resume(site, want.concurrency, &self.wake) {
            return Ok(queued(waiting));
        }

        let mut still_seen = None;
        loop {
            if let Some(stop) = self.collect_tasks(site, want)? {
                return Ok(stop);
            }
            if let Err(waiting) = self.queue_slot.enter(site, want.concurrency, &self.wake) {
                return Ok(queued(waiting));
            }
            let has_booted = self.requests.has_booted();
            if let Some(upid) =
                self.requests.unconfirmed.untracked_task(site, want, has_booted).await?
            {
                self.tasks.push((None, site.tasks.watch(upid, None)));
                continue;
            }
            *last_seen = None;
            let earlier = still_seen.take();
            let (step, evidence, history) = self.decide(site, want, earlier, last_seen).await?;
            let seen = evidence.observed();
            tracing::debug!(step = act::describe(&step), "planned");
            let moves_on = match (&step, want.binding.claim()) {
                (Step::Record(next), Some(claim)) => {
                    next.stage > claim.stage || (claim.seed.is_some() && next.seed.is_none())
                }
                _ => false,
            };
            if let Some(stop) = self.act(site, want, seen, step, vm_owner).await? {
                // Whatever the reconcile has stopped for, it is no longer a failure to get this far.
                let waits = matches!(stop.0, Progress::Working(_));
                self.backoff.take_if(|backoff| !waits || backoff.error.operation().is_none());
                return Ok(stop);
            }
            still_seen = moves_on.then(|| (evidence.assuming(Assumption::VmIsUnchanged), history));
        }
    }

    /// Reads, and reads more for as long as the planner asks, until it has a step.
    async fn decide(
        &mut self,
        site: &Site,
        want: &Desired,
        earlier: Option<(Evidence, History)>,
        last_seen: &mut Option<Vm>,
    ) -> Result<(Step, Evidence, History), Error> {
        let assumption = self.requests.assumption();
        let (mut evidence, mut history) = match earlier {
            Some(earlier) => earlier,
            None => {
                observe(site, want, &mut self.requests, &self.node_failures, assumption).await?
            }
        };
        loop {
            self.reserve_addresses(site, want, evidence.observed_mut());
            match plan(want, &evidence, &history) {
                Step::Read(Read::Vm) => {
                    // What is only of an earlier step may still spare a part of the new read.
                    let is_stale = evidence.assumes(Assumption::VmIsUnchanged);
                    let assumption = assumption.filter(|_| is_stale);
                    (evidence, history) =
                        observe(site, want, &mut self.requests, &self.node_failures, assumption)
                            .await?;
                }
                Step::Read(Read::Absence) => {
                    check_absence(site, want, &mut self.requests, evidence.observed_mut()).await?;
                }
                step => {
                    let seen = evidence.observed();
                    if seen.absence.is_none()
                        && want.binding.claim().is_some()
                        && !want.is_deleting()
                    {
                        self.requests.search = None;
                    }
                    *last_seen = seen.vm.clone();
                    return Ok((step, evidence, history));
                }
            }
        }
    }

    /// Holds the addresses that the VM is to have, or notes in `seen` who has one of them.
    fn reserve_addresses(&mut self, site: &Site, want: &Desired, seen: &mut Observed) {
        let has_found_a_vm = want.binding.claim().is_none() && seen.vm.is_some();
        if want.is_deleting() || has_found_a_vm {
            self.addresses = None;
            return;
        }
        let wanted = want.addresses(seen.site_status.site, seen.vm.as_ref());
        match site.shared.reservations.addresses.reserve(&want.owner, wanted) {
            Ok(reservation) => {
                self.addresses = seen.address_conflict.is_none().then_some(reservation);
            }
            Err(conflict) => (self.addresses, seen.address_conflict) = (None, Some(conflict)),
        }
    }

    /// Takes in the ends of the tasks, or stops to wait until all have ended.
    fn collect_tasks(&mut self, site: &Site, want: &Desired) -> Result<Option<Stop>, Error> {
        let mut ends = Vec::new();
        for (operation, task) in &self.tasks {
            let Some(end) = task.end(&self.wake) else {
                self.backoff.take_if(|backoff| backoff.error.operation().is_none());
                self.percent = task.percent();
                return Ok(Some(match task.time_until_overdue() {
                    Ok(left) => (Progress::Working(*operation), Some(left)),
                    Err(overdue) => (Progress::Failed(overdue), None),
                }));
            };
            ends.push(end);
        }
        let ended = std::mem::take(&mut self.tasks).into_iter().zip(ends);
        let results =
            ended.map(|((operation, task), end)| self.conclude(site, want, operation, &task, end));
        results.fold(Ok(()), Result::and).map(|()| None)
    }

    fn conclude(
        &mut self,
        site: &Site,
        want: &Desired,
        operation: Option<Operation>,
        task: &Task,
        end: TaskEnd,
    ) -> Result<(), Error> {
        match (operation, end.inspect_err(|_| self.requests.unconfirmed.lose_track())?) {
            (None, _) => {}
            (Some(operation), TaskOutcome::Succeeded { warnings }) => {
                self.succeed(site, want, operation);
                if warnings > 0 {
                    self.events.push(DriverEvent::Warnings { operation, task: task.upid.clone() });
                }
            }
            (Some(operation), TaskOutcome::Failed(cause)) => {
                self.requests.failed(operation);
                return Err(Error::Task { operation, node: task.upid.node.clone(), cause });
            }
        }
        Ok(())
    }

    /// The site and the node of the owner's VM, or of its claim.
    fn place_of(&self, want: &Desired) -> Option<(Fingerprint, NodeName)> {
        let claim = want.binding.claim()?;
        Some((claim.site, self.requests.node.as_ref().unwrap_or(&claim.node).clone()))
    }

    /// The nodes that a VM which is set up had better leave or keep away from, if it has never run.
    async fn failing_nodes(&self, site: &Site, want: &Desired) -> Vec<NodeName> {
        if let (Goal::Maintain { .. }, Some(claim)) = (&want.goal, want.binding.claim())
            && !claim.adopted
            && self.node_failures.is_failing(&site.placer.node_states())
            && let Ok(tasks) = past_tasks(site, &claim.node, claim.vmid).await
            && has_never_run(&tasks, self.requests.is_own_claim)
        {
            return self.node_failures.nodes().collect();
        }
        Vec::new()
    }

    fn succeed(&mut self, site: &Site, want: &Desired, operation: Operation) {
        if let Some((identity, node)) = self.place_of(want) {
            let states = &site.shared.node_states;
            self.events.extend(self.node_failures.note_success(identity, &node, operation, states));
        }
        self.requests.succeeded(operation);
        self.backoff.take_if(|backoff| {
            backoff.error.operation() == Some(operation)
                && !matches!(backoff.error, Error::NoEffect(_))
        });
        let has_ended =
            operation != Operation::DeleteSeed || self.requests.seed == Some(SeedState::Absent);
        if has_ended {
            self.events.push(DriverEvent::Done(operation));
        }
    }

    fn back_off(&mut self, error: Error) -> Stop {
        self.requests.on = None;
        self.queue_slot.expected = None;
        self.requests.has_failed_to_correct = matches!(
            error.operation(),
            Some(Operation::Configure | Operation::Resize | Operation::AttachKept)
        );
        let (error, mut later_pauses) = match self.backoff.take() {
            // Which endpoint was the last to fail is not worth a status write.
            Some(earlier) if earlier.error.is_outage() && error.is_outage() => {
                (earlier.error, earlier.later_pauses)
            }
            Some(earlier) => (error, earlier.later_pauses),
            None => (error, doubling(FIRST_RETRY, SLOWEST_RETRY)),
        };
        let pause = match error {
            Error::NoFit(NoFit::Node(_)) | Error::Source(_) => RECHECK,
            _ => later_pauses.next().unwrap_or(SLOWEST_RETRY),
        };
        let since = Instant::now();
        self.backoff = Some(Backoff { error: error.clone(), pause, later_pauses, since });
        (Progress::Failed(error), Some(pause))
    }

    fn settle(&mut self, site: &Arc<Site>, want: &Desired, seen: &Observed) -> Stop {
        self.requests.last_write = None;
        self.requests.has_failed_to_correct = false;
        let has_booted = self.requests.has_booted();
        let claim = want.binding.claim().filter(|claim| claim.seed.is_some());
        if let Some((claim, vm)) = claim.zip(seen.vm.as_ref())
            && want.goal.retires_seed(claim, has_booted)
        {
            self.events.push(DriverEvent::SeedStays(vm.node.clone()));
        }
        let seed_due = claim.and(self.requests.booted_at()).filter(|_| !has_booted);
        (Progress::Settled, Some(self.settled.begin(site, want, seen, seed_due, &self.wake)))
    }
}

/// Whether both ask for a VM of the same spec and image.
fn is_same_vm(one: &Desired, other: &Desired) -> bool {
    let [first, second] = [one, other].map(|want| want.goal.new_vm().map(|new_vm| &new_vm.source));
    one.spec() == other.spec() && first == second
}

fn queued(Waiting(operation): Waiting) -> Stop {
    (Progress::Working(Some(operation)), Some(3 * RECHECK))
}

fn blocked(block_reason: BlockReason) -> Stop {
    let recheck = match block_reason {
        // Only a restore from backup, or an edit by hand, can change these.
        BlockReason::SnippetMissing(_)
        | BlockReason::Missing
        | BlockReason::Namesake { .. }
        | BlockReason::Disowned { .. }
        | BlockReason::OwnedByAnother { .. }
        | BlockReason::AdoptionNotAllowed(_)
        | BlockReason::ClaimUnproven
        | BlockReason::Ambiguous(_) => 12 * RECHECK,
        BlockReason::AddressHeld(_)
        | BlockReason::Hidden(_)
        | BlockReason::MayBeHidden(_)
        | BlockReason::HaRuleMissing { .. }
        | BlockReason::NotAdoptable(_)
        | BlockReason::Refused(_)
        | BlockReason::OverQuota(_)
        | BlockReason::StillOn(_) => SLOWEST_RETRY,
        _ => RECHECK,
    };
    (Progress::Blocked(block_reason), Some(recheck))
}
