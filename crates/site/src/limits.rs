//! Keeps our load on a node or storage within what it can take, whatever the credentials.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use capve_proxmox::{Fingerprint, NodeName, StorageId};
use parking_lot::Mutex;

use crate::Wake;

/// Work of which only so much may go on at once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scarce {
    /// Imports, clones and moves of disks into a storage; with no node, a shared one.
    Imports(Option<NodeName>, StorageId),
    /// Calls to guest agents, each of which can block one of the node's workers for 3 s.
    AgentCalls(NodeName),
    /// SSH logins. With ten under way, OpenSSH starts to drop new ones.
    Logins(NodeName),
}

impl Scarce {
    fn limit(&self) -> usize {
        match self {
            Self::Imports(..) | Self::Logins(_) => 4,
            Self::AgentCalls(_) => 1,
        }
    }
}

#[derive(Default)]
pub struct Gates(Mutex<HashMap<(Fingerprint, Scarce), SharedGate>>);

type SharedGate = Arc<Mutex<Gate>>;

#[derive(Default)]
struct Gate {
    inside: usize,
    waiting: VecDeque<Wake>,
}

/// A place inside a gate. Dropping it wakes the first in line.
pub struct Permit(SharedGate);

impl Gates {
    /// Lets the caller in, or puts it in line. One that was woken may have lost interest, so those
    /// in line must also try again by themselves now and then.
    pub fn enter(&self, site: Fingerprint, work: Scarce, wake: &Wake) -> Option<Permit> {
        let limit = work.limit();
        let shared = self.0.lock().entry((site, work)).or_default().clone();
        let mut gate = shared.lock();
        let place = gate.waiting.iter().position(|waiting| Arc::ptr_eq(waiting, wake));
        if gate.inside >= limit {
            gate.waiting.extend(place.is_none().then(|| wake.clone()));
            return None;
        }
        if let Some(place) = place {
            gate.waiting.remove(place);
        }
        gate.inside += 1;
        Some(Permit(shared.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut gate = self.0.lock();
        gate.inside -= 1;
        if let Some(wake) = gate.waiting.pop_front() {
            wake();
        }
    }
}
