//! The reconcile that every kind which owns a VM goes through. [`KindReconciler`] is what differs.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_api::keys;
use capve_diagnosis::ConditionDetail;
use capve_driver::{Progress, Report};
use capve_runtime::{Cache, Change, LowPriorityLimiter, Object, ObjectStates, Shutdown};
use capve_site::Wake;
use capve_spec::fields::is_annotated_true;
use capve_vm::{AbandonPolicy, DeletionState};
use futures::{Stream, StreamExt};
use kube::runtime::{Controller, controller::Action, reflector::ObjectRef};
use tracing::{Instrument, Span};

use crate::{
    Context,
    claim::{self, OwnerKind},
    events,
};

/// The pause after something was missing or wrong in Kubernetes. Most of it also wakes us when it changes.
const RECHECK: Duration = Duration::from_secs(15);

/// How far a reconcile came.
pub enum Outcome<Seen> {
    Paused,
    /// Something kept the reconcile from reaching the VM.
    Held(ConditionDetail),
    /// The driver has run, and the kind has seen more besides.
    Driven(Box<Report>, Box<Seen>),
}

impl<Seen> Outcome<Seen> {
    pub fn report(&self) -> Option<&Report> {
        match self {
            Self::Driven(report, _) => Some(report),
            Self::Paused | Self::Held(_) => None,
        }
    }

    pub fn seen(&self) -> Option<&Seen> {
        match self {
            Self::Driven(_, seen) => Some(seen),
            Self::Paused | Self::Held(_) => None,
        }
    }

    fn deletion_state(&self) -> DeletionState {
        match self {
            Self::Paused => DeletionState::Proceeding,
            Self::Held(_) => DeletionState::Stuck,
            Self::Driven(report, _) => report.deletion_state(),
        }
    }
}

/// The parts of a reconcile that are particular to one kind.
#[async_trait]
pub trait KindReconciler: Send + Sync + 'static {
    type Kind: OwnerKind;
    /// What is remembered of an object between its reconciles.
    type State: Send + 'static;
    /// What a reconcile learns besides the driver's report.
    type Seen: Send + Sync;

    fn cache(context: &Context) -> &Cache<Self::Kind>;

    /// The span that names the object in the log.
    fn span(object: &Self::Kind) -> Span;

    fn new_state(&self, wake: Wake) -> Self::State;

    /// Whether nobody waits for this object, so that others may go first.
    fn is_settled(object: &Self::Kind) -> bool;

    /// Whether the reconcile is known to do nothing that needs a fresh read of the object.
    fn can_use_cached(_cached: &Self::Kind, _state: &Self::State) -> bool {
        false
    }

    /// Reserves the room and the addresses that the object's claim takes.
    fn reserve(context: &Context, object: &Self::Kind);

    /// Drops whatever else was held for an object that has gone.
    fn forget(_context: &Context, _object: &Self::Kind) {}

    /// Translates the object and runs its driver. `None` means that the object has been let go.
    async fn advance(
        context: &Context,
        object: &mut Self::Kind,
        state: &mut Self::State,
    ) -> kube::Result<Option<Outcome<Self::Seen>>>;

    /// Gives back what the object held for its VM, once the driver has released it.
    async fn release(context: &Context, object: &Self::Kind, report: &Report) -> kube::Result<()>;

    /// How long a deletion waits for the VM's node before the VM is abandoned, or `None` for ever.
    fn abandon_after(_context: &Context, _object: &Self::Kind) -> Option<Duration> {
        None
    }

    /// Hands the VM over to a record. Returns false if nothing could keep that record.
    async fn abandon(context: &Arc<Context>, object: &Self::Kind) -> kube::Result<bool>;

    async fn write_status(
        context: &Context,
        object: &Self::Kind,
        outcome: &Outcome<Self::Seen>,
    ) -> kube::Result<()>;
}

struct Reconciler<R: KindReconciler> {
    context: Arc<Context>,
    kind: R,
    low_priority: LowPriorityLimiter,
    states: ObjectStates<R::Kind, R::State>,
}

/// Reconciles each object when it changes, when its driver asks, and when `triggers` names it.
/// Runs until `shutdown`, and then until the reconciles under way have ended. The caches must be filled.
pub async fn run<R: KindReconciler>(
    context: Arc<Context>,
    kind: R,
    triggers: impl Stream<Item = ObjectRef<R::Kind>> + Send + 'static,
    shutdown: Shutdown,
) {
    let (states, woken) = ObjectStates::new();
    let low_priority = LowPriorityLimiter::default();
    let reconciler = Arc::new(Reconciler { context: context.clone(), kind, low_priority, states });

    // Every claim is among the reservations before the first VM is placed.
    let cache = R::cache(&context);
    let changes = cache.changes();
    for object in cache.store.state() {
        R::reserve(&context, &object);
    }
    let changed = changes.map({
        let reconciler = reconciler.clone();
        move |change| {
            reconciler.follow(&change);
            Ok(R::Kind::clone(&change.object))
        }
    });

    Controller::for_stream(changed, cache.store.clone())
        .reconcile_on(woken)
        .reconcile_on(triggers)
        .reconcile_on(context.wake_ups.of_kind())
        .graceful_shutdown_on(shutdown)
        .run(
            reconcile,
            |object, error, it| it.context.retries.after_failure(&*object, error),
            reconciler,
        )
        .for_each(|_| async {})
        .await;
}

/// Removes our finalizer, which is the last thing to happen to an object.
pub async fn let_go<K: OwnerKind>(context: &Context, object: &K) -> kube::Result<()> {
    object.set_finalizer(&context.client, K::FINALIZER, false).await.map(drop)
}

async fn reconcile<R: KindReconciler>(
    cached: Arc<R::Kind>,
    reconciler: Arc<Reconciler<R>>,
) -> kube::Result<Action> {
    let can_wait = R::is_settled(&cached) && !cached.is_deleting();
    let measured = || {
        let work = async {
            let retry_after = reconciler.reconcile(&cached).instrument(R::span(&cached)).await?;
            Ok(retry_after.map_or(Action::await_change(), Action::requeue))
        };
        reconciler.context.measure(&*cached, work)
    };
    reconciler.low_priority.run(can_wait, measured).await
}

impl<R: KindReconciler> Reconciler<R> {
    fn follow(&self, change: &Change<R::Kind>) {
        if let Some(gone) = self.states.forget(change) {
            self.context.sites.reservations().remove(&claim::owner(gone));
            R::forget(&self.context, gone);
        }
        if !change.removed {
            R::reserve(&self.context, &change.object);
        }
    }

    /// Returns when to reconcile again, if nothing changes before.
    async fn reconcile(&self, cached: &R::Kind) -> kube::Result<Option<Duration>> {
        let context = &*self.context;
        let Some(mut object) = self.current(cached).await? else { return Ok(None) };
        let is_let_go = object.is_deleting() && !object.has_finalizer(R::Kind::FINALIZER);
        if object.is_moving() || is_let_go {
            return Ok(None);
        }
        claim::restore(context, &mut object).await?;

        let mut state = self.states.lock(&object, |wake| self.kind.new_state(wake)).await;
        let Some(outcome) = R::advance(context, &mut object, &mut state).await? else {
            return Ok(None);
        };
        if let Some(report) = outcome.report() {
            context.migrations.note(&claim::owner(&object), report);
            events::announce(context, &object, report).await;
            if report.progress == Progress::Released {
                R::release(context, &object, report).await?;
                let_go(context, &object).await?;
                return Ok(None);
            }
            claim::finish_take_over(context, &mut object, report).await?;
        }
        let policy = AbandonPolicy {
            is_requested: is_annotated_true(&object, keys::ABANDON),
            after: R::abandon_after(context, &object),
        };
        if object.is_deleting()
            && policy.abandons(outcome.deletion_state())
            && R::abandon(&self.context, &object).await?
        {
            let_go(context, &object).await?;
            return Ok(None);
        }
        R::write_status(context, &object, &outcome).await?;
        Ok(match outcome {
            Outcome::Paused => None,
            Outcome::Held(_) => Some(RECHECK),
            Outcome::Driven(report, _) => report.retry_after,
        })
    }

    /// The object as the API server has it.
    async fn current(&self, cached: &R::Kind) -> kube::Result<Option<R::Kind>> {
        let can_use_cached = self.states.peek(cached, |state| R::can_use_cached(cached, state));
        if can_use_cached == Some(true) && !cached.is_deleting() {
            return Ok(Some(cached.clone()));
        }
        cached.reread(&self.context.client).await
    }
}
