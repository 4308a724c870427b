//! Puts the managers' requests in an order that does not depend on chance.
//!
//! kube-runtime and the caches keep objects in hash maps, whose order no seed controls. So requests
//! that are sent at the same moment come in any order, and a fault would strike any one of them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use capve_proxmox::{Endpoint, Error, InvalidValue, Reply, Request, Transport, Trust};
use capve_sftp::{Access, Address, Error as SftpError, Session};
use capve_site::Environment;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::support::fault_injector::SimulatedEnvironment;

const TURN: Duration = Duration::from_millis(1);

/// Lets one request pass each millisecond: the oldest, and of those the first by its text.
#[derive(Clone, Default)]
pub struct RequestSequencer(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: BTreeSet<Ticket>,
    issued: u64,
    last_turn: Option<Instant>,
}

type Ticket = (Instant, String, u64);

/// Leaves the queue when its request passes, or is given up.
struct Place<'a>(&'a RequestSequencer, Ticket);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.0.lock().waiting.remove(&self.1);
    }
}

impl RequestSequencer {
    pub async fn pass(&self, request: String) {
        let place = {
            let mut queue = self.0.lock();
            queue.issued += 1;
            let ticket = (Instant::now(), request, queue.issued);
            queue.waiting.insert(ticket.clone());
            Place(self, ticket)
        };
        loop {
            // On a paused clock this ends only once every task has come to rest.
            sleep_until(Instant::now() + TURN).await;
            let (mut queue, now) = (self.0.lock(), Some(Instant::now()));
            if queue.waiting.first() == Some(&place.1) && queue.last_turn != now {
                queue.last_turn = now;
                return;
            }
        }
    }
}

/// A Proxmox, or a connection to it, behind the turnstile.
pub struct Behind<T> {
    pub sequencer: RequestSequencer,
    pub installation: &'static str,
    pub inner: T,
}

#[async_trait]
impl Environment for Behind<SimulatedEnvironment> {
    fn dial(&self, endpoint: &Endpoint, trust: &Trust) -> Result<Arc<dyn Transport>, InvalidValue> {
        let (sequencer, inner) = (self.sequencer.clone(), self.inner.dial(endpoint, trust)?);
        Ok(Arc::new(Behind { sequencer, installation: self.installation, inner }))
    }

    async fn log_in(
        &self,
        address: &Address,
        access: &Access,
    ) -> Result<Box<dyn Session>, SftpError> {
        self.inner.log_in(address, access).await
    }

    fn now(&self) -> u64 {
        self.inner.now()
    }
}

#[async_trait]
impl Transport for Behind<Arc<dyn Transport>> {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        let body = String::from_utf8_lossy(&request.body[..request.body.len().min(500)]);
        let text =
            format!("{} {} {} {body}", self.installation, request.target, request.route.method());
        self.sequencer.pass(text).await;
        self.inner.send(request).await
    }
}
