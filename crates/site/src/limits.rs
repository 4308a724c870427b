//! Keeps our load on a node or storage within what it can take, whatever the credentials.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use capve_proxmox::{Fingerprint, NodeName, StorageId, TaskOutcome};
use capve_vm::Concurrency;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Wake, intervals::OVERDUE};

/// How many tasks a storage is trusted with before anything is known of it.
const FIRST_WINDOW: f64 = 4.0;
/// Half of how long Proxmox waits for a storage's lock. A task that was quicker left room for another.
const QUICK: Duration = Duration::from_secs(5);
/// What a slow success adds to a window that a time-out has narrowed.
const RECOVERY: f64 = 0.1;

/// Work of which only so much may go on at once. A storage with no node is a shared one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LimitKey {
    /// Imports, clones and moves of disks into a storage.
    DiskCreations(Option<NodeName>, StorageId),
    /// Removals of disks and seeds. Proxmox leaves a disk behind if it cannot get the lock.
    DiskRemovals(Option<NodeName>, StorageId),
    /// Calls to guest agents, each of which can block one of the node's workers for 3 s.
    AgentCalls(NodeName),
    /// SSH logins. With ten under way, OpenSSH starts to drop new ones.
    Logins(NodeName),
    /// Uploads that this node passes on by SSH. Each holds one of its three workers for seconds.
    RelayedUploads(NodeName),
}

#[derive(Default)]
pub struct Limiters(Mutex<HashMap<(Fingerprint, LimitKey), SharedLimiter>>);

type SharedLimiter = Arc<Mutex<Limiter>>;

struct Limiter {
    in_use: usize,
    /// How many a storage has been found to take.
    window: f64,
    narrowed: Option<Instant>,
    /// When someone last left, or else entered it empty.
    last_activity: Instant,
    waiting: VecDeque<Wake>,
}

/// The right to do one piece of limited work. Dropping it wakes the first in the queue.
pub struct Permit {
    limiter: SharedLimiter,
    bounds: Concurrency,
    since: Instant,
}

impl Limiter {
    fn new() -> Self {
        let last_activity = Instant::now();
        let waiting = VecDeque::new();
        Self { in_use: 0, window: FIRST_WINDOW, narrowed: None, last_activity, waiting }
    }

    fn window(&self, Concurrency { min, max }: Concurrency) -> f64 {
        self.window.max(min.into()).min(max.into())
    }

    fn has_room(&self, bounds: Concurrency) -> bool {
        self.in_use < self.window(bounds) as usize
    }

    fn wake_next(&mut self) {
        self.waiting.pop_front().inspect(|wake| wake());
    }
}

impl Limiters {
    /// Returns a permit, or queues the caller. One that was woken may have lost interest, so those
    /// in the queue must also try again by themselves now and then. `bounds` are for storages.
    pub fn acquire(
        &self,
        (site, work): &(Fingerprint, LimitKey),
        bounds: Concurrency,
        wake: &Wake,
    ) -> Option<Permit> {
        let bounds = match work {
            LimitKey::DiskCreations(..) | LimitKey::DiskRemovals(..) => bounds,
            LimitKey::AgentCalls(_) => Concurrency { min: 1, max: 1 },
            LimitKey::RelayedUploads(_) => Concurrency { min: 2, max: 2 },
            LimitKey::Logins(_) => Concurrency { min: 4, max: 4 },
        };
        let new_limiter = || Arc::new(Limiter::new().into());
        let shared = self.0.lock().entry((*site, work.clone())).or_insert_with(new_limiter).clone();
        let mut limiter = shared.lock();
        let place = limiter.waiting.iter().position(|waiting| Arc::ptr_eq(waiting, wake));
        // Only a deletion with a task of its own can be reported as overdue, and be abandoned.
        let is_stalled =
            matches!(work, LimitKey::DiskRemovals(..)) && limiter.last_activity.elapsed() > OVERDUE;
        if !(limiter.has_room(bounds) || is_stalled) {
            if place.is_none() {
                limiter.waiting.push_back(wake.clone());
            }
            return None;
        }
        if let Some(place) = place {
            limiter.waiting.remove(place);
        }
        if limiter.in_use == 0 {
            limiter.last_activity = Instant::now();
        }
        limiter.in_use += 1;
        if limiter.has_room(bounds) {
            limiter.wake_next();
        }
        Some(Permit { limiter: shared.clone(), bounds, since: Instant::now() })
    }
}

impl Permit {
    /// Widens or narrows the limit by how the task went that this was for.
    pub fn learn(&self, outcome: &TaskOutcome) {
        let mut limiter = self.limiter.lock();
        let window = limiter.window(self.bounds);
        let is_quick = self.since.elapsed() < QUICK;
        // Tasks that began together fail together, which is one lesson.
        let began_after_narrowing = limiter.narrowed.is_none_or(|narrowed| narrowed < self.since);
        limiter.window = match outcome {
            _ if !began_after_narrowing => window,
            _ if outcome.is_lock_timeout() => {
                limiter.narrowed = Some(Instant::now());
                window / 2.0
            }
            TaskOutcome::Failed(_) => window,
            _ if is_quick => window + 1.0,
            // A destroy that has met the lock ends well, but late.
            _ if window > FIRST_WINDOW => (window - 1.0).max(FIRST_WINDOW),
            _ => (window + RECOVERY).min(FIRST_WINDOW),
        };
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut limiter = self.limiter.lock();
        limiter.in_use -= 1;
        limiter.last_activity = Instant::now();
        limiter.wake_next();
    }
}
