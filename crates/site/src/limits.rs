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

use crate::{Wake, task::OVERDUE};

/// How many tasks a storage is trusted with before anything is known of it.
const FIRST_WINDOW: f64 = 4.0;
/// Half of how long Proxmox waits for a storage's lock. A task that was quicker left room for another.
const QUICK: Duration = Duration::from_secs(5);
/// What a slow success adds to a window that a time-out has narrowed.
const RECOVERY: f64 = 0.1;

/// Work of which only so much may go on at once. A storage with no node is a shared one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scarce {
    /// Imports, clones and moves of disks into a storage.
    Making(Option<NodeName>, StorageId),
    /// Removals of disks and seeds. Proxmox leaves a disk behind if it cannot get the lock.
    Freeing(Option<NodeName>, StorageId),
    /// Calls to guest agents, each of which can block one of the node's workers for 3 s.
    AgentCalls(NodeName),
    /// SSH logins. With ten under way, OpenSSH starts to drop new ones.
    Logins(NodeName),
    /// Uploads that this node passes on by SSH. Each holds one of its three workers for seconds.
    RelayedUploads(NodeName),
}

#[derive(Default)]
pub struct Gates(Mutex<HashMap<(Fingerprint, Scarce), SharedGate>>);

type SharedGate = Arc<Mutex<Gate>>;

struct Gate {
    inside: usize,
    /// How many a storage has been found to take.
    window: f64,
    narrowed: Option<Instant>,
    /// When someone last left, or else entered it empty.
    moved: Instant,
    waiting: VecDeque<Wake>,
}

/// A place inside a gate. Dropping it wakes the first in line.
pub struct Permit {
    gate: SharedGate,
    bounds: Concurrency,
    since: Instant,
}

impl Gate {
    fn new() -> Self {
        let (moved, waiting) = (Instant::now(), VecDeque::new());
        Self { inside: 0, window: FIRST_WINDOW, narrowed: None, moved, waiting }
    }

    fn window(&self, Concurrency { min, max }: Concurrency) -> f64 {
        self.window.max(min.into()).min(max.into())
    }

    fn has_room(&self, bounds: Concurrency) -> bool {
        self.inside < self.window(bounds) as usize
    }

    fn wake_next(&mut self) {
        self.waiting.pop_front().inspect(|wake| wake());
    }
}

impl Gates {
    /// Lets the caller in, or puts it in line. One that was woken may have lost interest, so those
    /// in line must also try again by themselves now and then. `bounds` are for storages.
    pub fn enter(
        &self,
        (site, work): &(Fingerprint, Scarce),
        bounds: Concurrency,
        wake: &Wake,
    ) -> Option<Permit> {
        let bounds = match work {
            Scarce::Making(..) | Scarce::Freeing(..) => bounds,
            Scarce::AgentCalls(_) => Concurrency { min: 1, max: 1 },
            Scarce::RelayedUploads(_) => Concurrency { min: 2, max: 2 },
            Scarce::Logins(_) => Concurrency { min: 4, max: 4 },
        };
        let new_gate = || Arc::new(Gate::new().into());
        let shared = self.0.lock().entry((*site, work.clone())).or_insert_with(new_gate).clone();
        let mut gate = shared.lock();
        let place = gate.waiting.iter().position(|waiting| Arc::ptr_eq(waiting, wake));
        // Only a deletion with a task of its own can be reported as overdue, and be abandoned.
        let is_jammed = matches!(work, Scarce::Freeing(..)) && gate.moved.elapsed() > OVERDUE;
        if !(gate.has_room(bounds) || is_jammed) {
            gate.waiting.extend(place.is_none().then(|| wake.clone()));
            return None;
        }
        if let Some(place) = place {
            gate.waiting.remove(place);
        }
        if gate.inside == 0 {
            gate.moved = Instant::now();
        }
        gate.inside += 1;
        if gate.has_room(bounds) {
            gate.wake_next();
        }
        Some(Permit { gate: shared.clone(), bounds, since: Instant::now() })
    }
}

impl Permit {
    /// Widens or narrows the gate by how the task went that this was for.
    pub fn learn(&self, outcome: &TaskOutcome) {
        let mut gate = self.gate.lock();
        let (window, is_quick) = (gate.window(self.bounds), self.since.elapsed() < QUICK);
        // Tasks that began together fail together, which is one lesson.
        let is_news = gate.narrowed.is_none_or(|narrowed| narrowed < self.since);
        gate.window = match outcome {
            _ if !is_news => window,
            _ if outcome.is_lock_timeout() => {
                gate.narrowed = Some(Instant::now());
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
        let mut gate = self.gate.lock();
        (gate.inside, gate.moved) = (gate.inside - 1, Instant::now());
        gate.wake_next();
    }
}
