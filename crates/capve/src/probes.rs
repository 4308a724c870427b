//! The health probes, and the metrics.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Context as _;
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use capve_controller::{Context, metrics::scrape};
use tokio::net::TcpListener;

/// Serves `/metrics`; `/healthz`, which passes while the process runs; and `/readyz`, which waits for `set_ready`.
pub struct Probes(Arc<AtomicBool>);

impl Probes {
    pub async fn serve(address: SocketAddr, context: Arc<Context>) -> anyhow::Result<Self> {
        let listener = (TcpListener::bind(address).await).with_context(|| {
            format!("cannot serve health probes on {address}; choose another --health-addr")
        })?;
        let probes = Self(Arc::default());
        let ready = probes.0.clone();
        let readiness = async move || match ready.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ok"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "the caches are not filled yet"),
        };
        tracing::info!("serving http://{}/metrics", listener.local_addr()?);
        let metrics =
            async move || ([(CONTENT_TYPE, capve_metrics::CONTENT_TYPE)], scrape(&context));
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", get("ok"))
            .route("/readyz", get(readiness));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(probes)
    }

    pub fn set_ready(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
