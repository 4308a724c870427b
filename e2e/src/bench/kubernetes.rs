//! The few calls that the benchmark makes to the API server.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::Client;
use serde_json::Value;

pub const OURS: &str = "infrastructure.cluster.x-k8s.io/v1beta1";
pub const CAPI: &str = "cluster.x-k8s.io/v1beta2";
const CALLS_AT_ONCE: usize = 8;

pub struct Kubernetes {
    client: Client,
    own_writes: AtomicU64,
}

/// The path of `object`'s kind in its namespace.
pub fn collection(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let (version, plural) = (text("/apiVersion"), text("/kind").to_lowercase() + "s");
    let root = if version == "v1" { "api" } else { "apis" };
    format!("/{root}/{version}/namespaces/{}/{plural}", text("/metadata/namespace"))
}

pub fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), object["metadata"]["name"].as_str().unwrap_or_default())
}

/// Runs `calls` in order, a few at a time.
pub async fn each<T>(
    calls: impl IntoIterator<Item = impl Future<Output = Result<T>>>,
) -> Result<()> {
    stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).try_for_each(async |_| Ok(())).await
}

impl Kubernetes {
    pub fn new(client: Client) -> Self {
        Self { client, own_writes: AtomicU64::new(0) }
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(self.client.request(Request::get(path).body(Vec::new())?).await?)
    }

    pub async fn create(&self, object: &Value) -> Result<Value> {
        self.write(Method::POST, &collection(object), "application/json", object).await
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Result<Value> {
        let kind = if patch.is_array() { "json" } else { "merge" };
        self.write(Method::PATCH, path, &format!("application/{kind}-patch+json"), &patch).await
    }

    pub async fn delete(&self, object: &Value) -> Result<Value> {
        self.write(Method::DELETE, &path(object), "application/json", &serde_json::json!({})).await
    }

    async fn write(&self, method: Method, path: &str, kind: &str, body: &Value) -> Result<Value> {
        self.own_writes.fetch_add(1, Ordering::Relaxed);
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, kind);
        Ok(self.client.request(request.body(body.to_string().into_bytes())?).await?)
    }

    /// How many writes others have sent so far, refused ones included: to objects, and of events.
    pub async fn writes(&self) -> Result<[f64; 2]> {
        let metrics = self.client.request_text(Request::get("/metrics").body(Vec::new())?).await?;
        let count = |signs: &[&str]| -> f64 {
            let lines = metrics.lines().filter(|line| {
                line.starts_with("apiserver_request_total{")
                    && ["GET", "LIST", "WATCH"]
                        .iter()
                        .all(|verb| !line.contains(&format!("verb=\"{verb}\"")))
                    && signs.iter().any(|sign| line.contains(sign))
            });
            lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
        };
        let own = self.own_writes.load(Ordering::Relaxed) as f64;
        Ok([
            count(&["cluster.x-k8s.io", "resource=\"secrets\""]) - own,
            count(&["resource=\"events\""]),
        ])
    }
}
