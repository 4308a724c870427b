//! Hands out one site for each endpoint and credentials.

use std::{collections::HashMap, sync::Arc, time::Duration};

use capve_metrics::Metrics;
use capve_proxmox::{Credentials, Endpoint, InvalidValue, Trust};
use capve_scheduler::Scheduler;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Books, Site, Ssh,
    link::{Fence, Lanes, Link},
    metered::Metered,
    site::Commons,
    world::{RealWorld, World},
};

/// How long a site, and with it its credentials, stays in memory with no one using it.
const IDLE_LIFE: Duration = Duration::from_secs(300);

/// How to reach a Proxmox cluster, and as whom.
#[derive(Clone, Debug, PartialEq)]
pub struct Connection {
    pub endpoint: Endpoint,
    pub trust: Trust,
    pub credentials: Credentials,
    /// Only snippets need it.
    pub ssh: Option<Ssh>,
}

/// Every site of one manager.
pub struct Sites {
    commons: Arc<Commons>,
    fence: Fence,
    lanes: Mutex<HashMap<Endpoint, Arc<Lanes>>>,
    open: Mutex<Vec<(Connection, Arc<Site>, Instant)>>,
}

impl Sites {
    pub fn new(scheduler: Scheduler) -> Self {
        Self::within(RealWorld, scheduler)
    }

    pub fn within(world: impl World + 'static, scheduler: Scheduler) -> Self {
        let commons = Commons {
            scheduler,
            books: Books::default(),
            gates: Default::default(),
            metrics: Arc::default(),
            world: Box::new(world),
        };
        Self {
            commons: commons.into(),
            fence: Fence::default(),
            lanes: Mutex::default(),
            open: Mutex::default(),
        }
    }

    pub fn books(&self) -> &Books {
        &self.commons.books
    }

    pub fn metrics(&self) -> &Metrics {
        &self.commons.metrics
    }

    pub(crate) fn scheduler(&self) -> &Scheduler {
        &self.commons.scheduler
    }

    /// Seconds since 1970.
    pub fn now(&self) -> u64 {
        self.commons.world.now()
    }

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Those that are in use, or were until lately.
    pub fn in_use(&self) -> Vec<Arc<Site>> {
        let mut open = self.open.lock();
        open.retain(|(_, site, used)| Arc::strong_count(site) > 1 || used.elapsed() < IDLE_LIFE);
        open.iter().map(|(_, site, _)| site.clone()).collect()
    }

    /// Does no I/O. New credentials or trust give a new site, so a rotation needs no restart.
    pub fn connect(&self, connection: Connection) -> Result<Arc<Site>, InvalidValue> {
        let mut open = self.open.lock();
        open.retain(|(_, site, used)| Arc::strong_count(site) > 1 || used.elapsed() < IDLE_LIFE);
        if let Some((_, site, used)) = open.iter_mut().find(|(known, ..)| *known == connection) {
            *used = Instant::now();
            return Ok(site.clone());
        }
        let transport = self.commons.world.dial(&connection.endpoint, &connection.trust)?;
        let lanes = self.lanes.lock().entry(connection.endpoint.clone()).or_default().clone();
        let transport = Arc::new(Metered(transport, self.commons.metrics.clone()));
        let link = Link::new(transport, lanes, self.fence.clone()).into();
        let site = Arc::new(Site::new(link, &connection, self.commons.clone()));
        open.push((connection, site.clone(), Instant::now()));
        Ok(site)
    }
}
