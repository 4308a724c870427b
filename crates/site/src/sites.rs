//! Hands out one site for each endpoint and credentials.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_metrics::Metrics;
use capve_proxmox::{Endpoint, InvalidValue};
use capve_scheduler::{NoFit, Scheduler};
use capve_vm::Owner;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    environment::{Environment, RealEnvironment},
    metered::Metered,
    node_states::NodeStates,
    placement::{SiteCandidate, choose_site},
    reservations::ReservationCache,
    shared::Shared,
    site::{Connection, Site},
    transport::{Fence, GuardedTransport, NodeSemaphores},
};

/// How long a site, and with it its credentials, stays in memory with no one using it.
const IDLE_TTL: Duration = Duration::from_secs(300);

/// Every site of one manager.
pub struct Sites {
    shared: Arc<Shared>,
    fence: Fence,
    semaphores: Mutex<HashMap<Endpoint, Arc<NodeSemaphores>>>,
    open: Mutex<Vec<(Connection, Arc<Site>, Instant)>>,
}

impl Sites {
    pub fn new(scheduler: Scheduler) -> Self {
        Self::within(RealEnvironment, scheduler)
    }

    pub fn within(environment: impl Environment + 'static, scheduler: Scheduler) -> Self {
        let shared = Shared {
            scheduler,
            reservations: ReservationCache::default(),
            node_states: NodeStates::default(),
            limiters: Default::default(),
            metrics: Arc::default(),
            environment: Box::new(environment),
        };
        Self {
            shared: shared.into(),
            fence: Fence::default(),
            semaphores: Mutex::default(),
            open: Mutex::default(),
        }
    }

    pub fn reservations(&self) -> &ReservationCache {
        &self.shared.reservations
    }

    pub fn node_states(&self) -> &NodeStates {
        &self.shared.node_states
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.shared.scheduler
    }

    pub fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    /// The place among `candidates` of the best, where `owner`'s room is then reserved; or for each,
    /// why the VM does not fit.
    pub fn choose(
        &self,
        owner: &Owner,
        candidates: &[&SiteCandidate],
    ) -> Result<usize, Vec<NoFit>> {
        choose_site(&self.shared, owner, candidates)
    }

    /// The time, in seconds since 1970.
    pub fn now(&self) -> u64 {
        self.shared.environment.now()
    }

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// The sites that are in use, or were until lately.
    pub fn in_use(&self) -> Vec<Arc<Site>> {
        let mut open = self.open.lock();
        open.retain(|(_, site, used)| Arc::strong_count(site) > 1 || used.elapsed() < IDLE_TTL);
        open.iter().map(|(_, site, _)| site.clone()).collect()
    }

    /// The site of `connection`. It does no I/O. New credentials or trust give a new site, so a rotation needs no restart.
    pub fn connect(&self, connection: Connection) -> Result<Arc<Site>, InvalidValue> {
        let mut open = self.open.lock();
        open.retain(|(_, site, used)| Arc::strong_count(site) > 1 || used.elapsed() < IDLE_TTL);
        if let Some((_, site, used)) = open.iter_mut().find(|(known, ..)| *known == connection) {
            *used = Instant::now();
            return Ok(site.clone());
        }
        let transport = self.shared.environment.dial(&connection.endpoint, &connection.trust)?;
        let semaphores =
            self.semaphores.lock().entry(connection.endpoint.clone()).or_default().clone();
        let transport = Arc::new(Metered(transport, self.shared.metrics.clone()));
        let transport = GuardedTransport::new(transport, semaphores, self.fence.clone()).into();
        let site = Arc::new(Site::new(transport, &connection, self.shared.clone()));
        open.push((connection, site.clone(), Instant::now()));
        Ok(site)
    }
}
