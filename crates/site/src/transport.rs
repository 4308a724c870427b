//! The way to one endpoint: paces calls, stops writes once the lease is gone, and notes failures.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use async_trait::async_trait;
use capve_proxmox::{Error, NodeName, Reply, Request, Transport};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

/// A node has this many API workers. More calls would only queue there, ahead of everyone else's.
const CALLS_PER_NODE: usize = 3;
/// A write that has waited longer for its slot is not sent: the read that it rests on is no longer fresh.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);

/// How long an endpoint that has failed is expected to fail again.
const FAILURE_TTL: Duration = Duration::from_secs(120);

/// Call slots by node, so that a node that hangs holds up only the calls that are for it.
#[derive(Default)]
pub struct NodeSemaphores(Mutex<HashMap<Option<NodeName>, Arc<Semaphore>>>);

/// The time until which this process may write. It is checked at the last moment, so that a process
/// which was frozen for a while does not write before it has noticed. It starts with no limit.
#[derive(Clone, Default)]
pub struct Fence(Arc<Mutex<Option<Instant>>>);

impl Fence {
    pub fn allow_until(&self, deadline: Instant) {
        *self.0.lock() = Some(deadline);
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().is_some_and(|deadline| Instant::now() >= deadline)
    }
}

pub struct GuardedTransport {
    inner: Arc<dyn Transport>,
    semaphores: Arc<NodeSemaphores>,
    fence: Fence,
    /// When the endpoint itself last let us down, as opposed to a node behind it.
    pub failed: Mutex<Option<Instant>>,
    /// Whether another endpoint could be asked instead.
    pub has_fallback: AtomicBool,
}

impl GuardedTransport {
    pub fn new(inner: Arc<dyn Transport>, semaphores: Arc<NodeSemaphores>, fence: Fence) -> Self {
        Self { inner, semaphores, fence, failed: Mutex::default(), has_fallback: false.into() }
    }

    /// A link to another node of the same cluster. Its failures are not this endpoint's.
    pub fn beside(&self, inner: Arc<dyn Transport>) -> Self {
        Self::new(inner, self.semaphores.clone(), self.fence.clone())
    }

    pub fn check_fence(&self) -> Result<(), Error> {
        match self.fence.is_closed() {
            true => Err(Error::Unreachable("this manager no longer holds the lease".to_owned())),
            false => Ok(()),
        }
    }

    pub fn has_failed_lately(&self) -> bool {
        self.failed.lock().is_some_and(|at| at.elapsed() < FAILURE_TTL)
    }

    pub fn note_failure(&self) {
        *self.failed.lock() = Some(Instant::now());
    }
}

#[async_trait]
impl Transport for GuardedTransport {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        let new_semaphore = || Arc::new(Semaphore::new(CALLS_PER_NODE));
        let semaphore = self
            .semaphores
            .0
            .lock()
            .entry(request.node.clone())
            .or_insert_with(new_semaphore)
            .clone();
        let queued = Instant::now();
        let is_write = !request.route.method().is_safe();
        let _slot = semaphore.acquire().await;
        if is_write {
            self.check_fence()?;
        }
        if is_write && queued.elapsed() > LONGEST_QUEUE {
            return Err(Error::Busy);
        }
        let is_for_endpoint = request.node.is_none();
        let result = self.inner.send(request).await;
        // 502 to 504 come from a load balancer. From 595 on, Proxmox could not pass the call on.
        let has_failed = |status| matches!(status, 502..=504) || (is_for_endpoint && status >= 595);
        if result.as_ref().map_or(true, |reply| has_failed(reply.status)) {
            self.note_failure();
        }
        result
    }
}
