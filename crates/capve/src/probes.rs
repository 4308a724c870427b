//! The health probes.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Context as _;
use axum::{Router, http::StatusCode, routing::get};
use tokio::net::TcpListener;

/// Serves `/healthz`, which passes while the process runs, and `/readyz`, which waits for `set_ready`.
pub struct Probes(Arc<AtomicBool>);

impl Probes {
    pub async fn serve(address: SocketAddr) -> anyhow::Result<Self> {
        let listener = (TcpListener::bind(address).await).with_context(|| {
            format!("cannot serve health probes on {address}; choose another --health-addr")
        })?;
        let probes = Self(Arc::default());
        let ready = probes.0.clone();
        let readiness = async move || match ready.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ok"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "the caches are not filled yet"),
        };
        let routes = Router::new().route("/healthz", get("ok")).route("/readyz", get(readiness));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(probes)
    }

    pub fn set_ready(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
