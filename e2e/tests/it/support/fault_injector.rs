//! Sits between one manager and the world, to break its Nth write.

use std::{
    collections::HashMap,
    future::pending,
    net::Ipv4Addr,
    sync::Arc,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use capve_proxmox::{Endpoint, Error, InvalidValue, NodeName, Reply, Request, Transport, Trust};
use capve_scheduler::Scheduler;
use capve_sftp::{Access, Address, Error as SftpError, Session};
use capve_simulator::{NodeProfile, Simulator};
use capve_site::{Environment, Sites};
use hyper::ext::ReasonPhrase;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::sftp;

/// How long a write that lands late is on its way.
const LATE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteFault {
    CrashBefore,
    CrashAfter,
    LoseReply,
    /// The manager crashes, and a write to Proxmox takes effect a minute later.
    CrashAndLandLate,
    /// The next read of each thing shows it as it was before the write.
    StaleRead,
}

impl WriteFault {
    pub const ALL: [Self; 5] = [
        Self::CrashBefore,
        Self::CrashAfter,
        Self::LoseReply,
        Self::CrashAndLandLate,
        Self::StaleRead,
    ];

    /// Whether this only repeats another fault for `write`, one of [`FaultInjector::writes`].
    /// A write to Kubernetes cannot land late, so that is the same as a crash after it.
    pub fn is_repeat_for(self, write: &str) -> bool {
        let has_verb = write.contains(' ');
        self == Self::CrashAndLandLate && !has_verb
    }
}

type Answer = (u16, String, Bytes);

#[derive(Default)]
pub struct FaultInjector {
    /// As behind a firewall that hides the other nodes.
    pub reaches_only_endpoint: AtomicBool,
    /// A text in the answers to reads, and what the manager gets in its place.
    pub replacement: Mutex<Option<(&'static str, &'static str)>>,
    /// How many writes pass before the break.
    plan: Mutex<Option<(usize, WriteFault)>>,
    /// What each write was: a verb and a target for Proxmox and SFTP, and only a path for Kubernetes.
    pub writes: Mutex<Vec<String>>,
    /// Each single object that was read from Kubernetes.
    pub object_reads: Mutex<Vec<String>>,
    /// Not a `watch`, which wakes those who wait in a random order: a history must replay.
    crashed: SetOnce<()>,
    last_answers: Mutex<HashMap<String, Answer>>,
    stale_answers: Mutex<HashMap<String, Answer>>,
    /// For each node: the calls in flight now, and the most that there have been.
    has_write_in_flight: Mutex<HashMap<Option<NodeName>, (usize, usize)>>,
}

impl FaultInjector {
    pub fn break_after(&self, writes: usize, how: WriteFault) {
        *self.plan.lock() = Some((writes, how));
    }

    pub fn has_struck(&self) -> bool {
        self.plan.lock().is_none()
    }

    pub fn most_in_flight(&self) -> usize {
        self.has_write_in_flight.lock().values().map(|(_, most)| *most).max().unwrap_or(0)
    }

    pub fn crash(&self) {
        let _ = self.crashed.set(());
    }

    pub async fn crashed(&self) {
        self.crashed.wait().await;
    }

    /// A dead process does nothing more.
    pub async fn survive(&self) {
        if self.crashed.initialized() {
            pending::<()>().await;
        }
    }

    async fn die<T>(&self) -> T {
        self.crash();
        pending().await
    }

    async fn next_write(&self, what: String) -> Option<WriteFault> {
        self.survive().await;
        self.writes.lock().push(what);
        let mut plan = self.plan.lock();
        let (left, how) = plan.take()?;
        *plan = left.checked_sub(1).map(|left| (left, how));
        plan.is_none().then_some(how)
    }

    /// Makes a write to a node's files. Returns whether it was answered.
    pub async fn write_file(&self, what: &str, write: impl FnOnce() + Send + 'static) -> bool {
        let how = self.next_write(what.to_owned()).await;
        match how {
            Some(WriteFault::CrashBefore) => {}
            Some(WriteFault::CrashAndLandLate) => drop(tokio::spawn(async {
                tokio::time::sleep(LATE).await;
                write()
            })),
            Some(WriteFault::StaleRead) => {
                *self.stale_answers.lock() = self.last_answers.lock().clone();
                write()
            }
            _ => write(),
        }
        match how {
            Some(
                WriteFault::CrashBefore | WriteFault::CrashAfter | WriteFault::CrashAndLandLate,
            ) => self.die().await,
            how => how != Some(WriteFault::LoseReply),
        }
    }

    /// Makes a write to Kubernetes. Returns the break that the caller is to act out, if any.
    pub async fn write_object(&self, what: &str, write: impl FnOnce()) -> Option<WriteFault> {
        let how = self.next_write(what.to_owned()).await;
        if how != Some(WriteFault::CrashBefore) {
            write();
        }
        match how {
            Some(
                WriteFault::CrashBefore | WriteFault::CrashAfter | WriteFault::CrashAndLandLate,
            ) => self.die().await,
            how => how,
        }
    }
}

/// The simulator, with no socket in between.
pub struct InProcess(pub Simulator, pub Arc<FaultInjector>);

/// Several Proxmox clusters. An endpoint that names none of them leads to the first.
pub struct SimulatedEnvironment(pub Vec<Simulator>, pub Arc<FaultInjector>);

/// In place of a node's name, an endpoint that leads to each node in turn.
pub const BALANCER: &str = "balancer";

struct Balancer(Vec<InProcess>, AtomicUsize);

#[async_trait]
impl Transport for Balancer {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        self.0[self.1.fetch_add(1, Ordering::Relaxed) % self.0.len()].send(request).await
    }
}

/// The address of a node's API, which is never dialled.
pub fn endpoint(node: &str) -> String {
    format!("https://{node}.invalid")
}

impl SimulatedEnvironment {
    /// Every cluster has the same addresses, so the certificate tells which is meant.
    fn dial_node(&self, address: Ipv4Addr, trust: &Trust) -> Option<Arc<dyn Transport>> {
        let mut nodes =
            self.0.iter().filter_map(|site| {
                let is_at_address = |name: &&str| site.address_of(name) == Some(address);
                Some(site.through(
                    site.profile().nodes.iter().map(|node| &*node.name).find(is_at_address)?,
                ))
            });
        let node = nodes.find(|node| {
            node.fingerprint().parse().is_ok_and(|it| trust.fingerprints.contains(&it))
        })?;
        let is_open = !self.1.reaches_only_endpoint.load(Ordering::Relaxed);
        is_open.then(|| Arc::new(InProcess(node, self.1.clone())) as _)
    }
}

#[async_trait]
impl Environment for SimulatedEnvironment {
    fn dial(&self, endpoint: &Endpoint, trust: &Trust) -> Result<Arc<dyn Transport>, InvalidValue> {
        let url = endpoint.to_string();
        if let Some(Ok(address)) = url.split(['/', ':']).nth(3).map(str::parse) {
            return self.dial_node(address, trust).ok_or(InvalidValue::new(&url, "within reach"));
        }
        let node = url.split(['/', '.']).nth(2).unwrap();
        if node == BALANCER {
            let (site, injector) = (&self.0[0], &self.1);
            let to = |node: &NodeProfile| InProcess(site.through(&node.name), injector.clone());
            return Ok(Arc::new(Balancer(site.profile().nodes.iter().map(to).collect(), 0.into())));
        }
        let named = self.0.iter().find(|site| url.contains(&format!(".{}.", site.profile().name)));
        Ok(Arc::new(InProcess(named.unwrap_or(&self.0[0]).through(node), self.1.clone())))
    }

    async fn log_in(&self, address: &Address, _: &Access) -> Result<Box<dyn Session>, SftpError> {
        self.1.survive().await;
        sftp::log_in(self.0[0].clone(), self.1.clone(), address)
    }

    fn now(&self) -> u64 {
        self.0[0].now() as u64
    }
}

async fn deliver(simulator: Simulator, request: Request) -> Result<Answer, Error> {
    let builder = http::Request::builder()
        .method(request.route.method())
        .uri(format!("/api2/json{}", request.target));
    let mut http = builder.body(request.body).unwrap();
    *http.headers_mut() = request.headers;
    let (head, body) =
        simulator.handle(http).await.ok_or_else(|| hung_up(&simulator))?.into_parts();
    let reason = head
        .extensions
        .get::<ReasonPhrase>()
        .map(|phrase| String::from_utf8_lossy(phrase.as_bytes()).into());
    Ok((head.status.as_u16(), reason.unwrap_or_default(), body))
}

/// Names the endpoint, as the real transport does.
fn hung_up(simulator: &Simulator) -> Error {
    Error::Unanswered(format!("{}: connection closed", endpoint(simulator.front_node())))
}

#[async_trait]
impl Transport for InProcess {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        let node = request.node.clone();
        let count = |change| {
            let mut has_write_in_flight = self.1.has_write_in_flight.lock();
            let (now, most) = has_write_in_flight.entry(node.clone()).or_default();
            *now = now.saturating_add_signed(change);
            *most = (*most).max(*now);
        };
        count(1);
        let reply = self.exchange(request).await;
        count(-1);
        reply
    }
}

impl SimulatedEnvironment {
    pub fn into_sites(self) -> Sites {
        Sites::within(self, Scheduler::default())
    }
}

impl InProcess {
    async fn exchange(&self, request: Request) -> Result<Reply, Error> {
        let (Self(simulator, injector), method, target) =
            (self, request.route.method(), request.target.clone());
        let (status, reason, body) = if method.is_safe() {
            injector.survive().await;
            let mut fresh = deliver(simulator.clone(), request).await?;
            if let Some((text, other)) = *injector.replacement.lock() {
                fresh.2 = String::from_utf8_lossy(&fresh.2).replace(text, other).into();
            }
            injector.last_answers.lock().insert(target.clone(), fresh.clone());
            injector.stale_answers.lock().remove(&target).unwrap_or(fresh)
        } else {
            let how = injector.next_write(format!("{method} {target}")).await;
            // A second delay would take it past the minute after which Proxmox's two hops give up.
            let is_late = how == Some(WriteFault::CrashAndLandLate);
            let delivery = deliver(
                if is_late { simulator.without_faults() } else { simulator.clone() },
                request,
            );
            match how {
                None => delivery.await?,
                Some(WriteFault::CrashBefore) => injector.die().await,
                Some(WriteFault::CrashAfter) => {
                    let _ = delivery.await;
                    injector.die().await
                }
                Some(WriteFault::LoseReply) => delivery.await.and(Err(hung_up(simulator)))?,
                Some(WriteFault::CrashAndLandLate) => {
                    tokio::spawn(async {
                        tokio::time::sleep(LATE).await;
                        delivery.await
                    });
                    injector.die().await
                }
                Some(WriteFault::StaleRead) => {
                    *injector.stale_answers.lock() = injector.last_answers.lock().clone();
                    delivery.await?
                }
            }
        };
        Ok(Reply { status, reason, body })
    }
}
