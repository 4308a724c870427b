//! What lies outside the process.

use std::{sync::Arc, time::UNIX_EPOCH};

use async_trait::async_trait;
use capve_proxmox::{Endpoint, Https, InvalidValue, Transport, Trust};
use capve_sftp::{Access, Address, Error, Session};

/// The network and the calendar. Tests put a simulator's in their place.
#[async_trait]
pub trait Environment: Send + Sync {
    /// Does no I/O.
    fn dial(&self, endpoint: &Endpoint, trust: &Trust) -> Result<Arc<dyn Transport>, InvalidValue>;

    async fn log_in(&self, address: &Address, access: &Access) -> Result<Box<dyn Session>, Error>;

    /// Seconds since 1970, to compare with the times of tasks.
    fn now(&self) -> u64;
}

pub(crate) struct RealEnvironment;

#[async_trait]
impl Environment for RealEnvironment {
    fn dial(&self, endpoint: &Endpoint, trust: &Trust) -> Result<Arc<dyn Transport>, InvalidValue> {
        Ok(Arc::new(Https::new(endpoint.clone(), trust)?))
    }

    async fn log_in(&self, address: &Address, access: &Access) -> Result<Box<dyn Session>, Error> {
        capve_sftp::log_in(address, access).await
    }

    fn now(&self) -> u64 {
        UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
    }
}
