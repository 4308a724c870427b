//! Hands out one site for each endpoint and credentials.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use capve_proxmox::{Credentials, Endpoint, Https, InvalidValue, Transport, Trust};
use capve_scheduler::Scheduler;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Books, Site,
    link::{Fence, Lanes, Link},
    site::Commons,
};

/// How long a site, and with it its credentials, stays in memory with no one using it.
const IDLE_LIFE: Duration = Duration::from_secs(300);

/// How to reach a Proxmox cluster, and as whom.
#[derive(Clone, Debug, PartialEq)]
pub struct Connection {
    pub endpoint: Endpoint,
    pub trust: Trust,
    pub credentials: Credentials,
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
        Self::with_clock(scheduler, || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    }

    /// With another source of the seconds since 1970, for a world whose time is simulated.
    pub fn with_clock(
        scheduler: Scheduler,
        clock: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Self {
        let commons = Commons {
            scheduler,
            books: Books::default(),
            gates: Default::default(),
            clock: Box::new(clock),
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

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Does no I/O. New credentials or trust give a new site, so a rotation needs no restart.
    pub fn connect(&self, connection: Connection) -> Result<Arc<Site>, InvalidValue> {
        let mut open = self.open.lock();
        open.retain(|(_, site, used)| Arc::strong_count(site) > 1 || used.elapsed() < IDLE_LIFE);
        if let Some((_, site, used)) = open.iter_mut().find(|(known, ..)| *known == connection) {
            *used = Instant::now();
            return Ok(site.clone());
        }
        let https = Https::new(connection.endpoint.clone(), &connection.trust)?;
        let site = self.connect_over(
            Arc::new(https),
            &connection.endpoint,
            connection.credentials.clone(),
        );
        open.push((connection, site.clone(), Instant::now()));
        Ok(site)
    }

    /// A new site over any transport.
    pub fn connect_over(
        &self,
        transport: Arc<dyn Transport>,
        endpoint: &Endpoint,
        credentials: Credentials,
    ) -> Arc<Site> {
        let lanes = self.lanes.lock().entry(endpoint.clone()).or_default().clone();
        Site::new(
            Link::new(transport, lanes, self.fence.clone()).into(),
            credentials,
            self.commons.clone(),
        )
        .into()
    }
}
