//! What lies outside the process.

use std::{sync::Arc, time::UNIX_EPOCH};

use capve_proxmox::{Endpoint, Https, InvalidValue, Transport, Trust};

/// The network and the calendar. Tests put a simulator's in their place.
pub trait World: Send + Sync {
    /// Does no I/O.
    fn dial(&self, endpoint: &Endpoint, trust: &Trust) -> Result<Arc<dyn Transport>, InvalidValue>;

    /// Seconds since 1970, to compare with the times of tasks.
    fn now(&self) -> u64;
}

pub(crate) struct RealWorld;

impl World for RealWorld {
    fn dial(&self, endpoint: &Endpoint, trust: &Trust) -> Result<Arc<dyn Transport>, InvalidValue> {
        Ok(Arc::new(Https::new(endpoint.clone(), trust)?))
    }

    fn now(&self) -> u64 {
        UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
    }
}
