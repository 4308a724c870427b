//! Counts and times requests.

use std::sync::Arc;

use async_trait::async_trait;
use capve_metrics::Metrics;
use capve_proxmox::{Error, Reply, Request, Transport};
use tokio::time::Instant;

pub struct Metered(pub Arc<dyn Transport>, pub Arc<Metrics>);

#[async_trait]
impl Transport for Metered {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        let method = request.route.method();
        let route = request.route.template();
        let start = Instant::now();
        let result = self.0.send(request).await;
        let code = match result.as_ref().map(|reply| reply.status) {
            Ok(200..300) => "2xx",
            Ok(400..500) => "4xx",
            Ok(500..595) => "5xx",
            // From 595 on, Proxmox could not pass the call on to its node.
            Ok(595..600) | Err(_) => "unanswered",
            Ok(_) => "other",
        };
        self.1.requests.with([method.as_str(), route, code]).inc();
        self.1.request_time.observe([method.as_str(), route], start.elapsed());
        result
    }
}
