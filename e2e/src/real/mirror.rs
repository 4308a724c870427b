//! The web server that real guests have in place of the internet: packages, programs, a network
//! add-on and a container registry. It takes a proxy's requests too.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{
    Method, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use sha2::{Digest, Sha256};
use tower_http::services::ServeDir;

use super::offline;

#[derive(Default)]
pub struct Mirror {
    is_off: AtomicBool,
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Mirror {
    /// While it is off, it refuses every request.
    pub fn set_on(&self, is_on: bool) {
        self.is_off.store(!is_on, Ordering::Relaxed);
    }

    /// The requests that it has had, refused or not, and the bytes that it has answered with.
    pub fn traffic(&self) -> [u64; 2] {
        [&self.requests, &self.bytes].map(|count| count.load(Ordering::Relaxed))
    }

    /// Serves `folder`, which is as `build-images.sh` describes it.
    pub(super) fn router(self: &Arc<Self>, folder: &Path) -> Router {
        Router::new()
            .route(offline::CNI_PATH, get(async || offline::cni_manifest()))
            .route("/v2/{*path}", get(registry).with_state(folder.join("registry")))
            .fallback_service(ServeDir::new(folder))
            .layer(middleware::from_fn_with_state(self.clone(), count))
    }
}

async fn count(State(mirror): State<Arc<Mirror>>, request: Request, next: Next) -> Response {
    mirror.requests.fetch_add(1, Ordering::Relaxed);
    if mirror.is_off.load(Ordering::Relaxed) {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    let has_body = request.method() != Method::HEAD;
    let response = next.run(request).await;
    let length =
        response.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    mirror.bytes.fetch_add(length.filter(|_| has_body).unwrap_or(0), Ordering::Relaxed);
    response
}

/// Answers `/v2/<name>/manifests/<tag>` by the name's last part, and `/v2/<name>/blobs/<digest>`.
async fn registry(State(folder): State<PathBuf>, request: Request) -> Response {
    let parts = Vec::from_iter(request.uri().path().rsplit('/'));
    let (file, kind) = match parts[..] {
        [digest, "blobs", ..] => (digest, "application/octet-stream"),
        [_, "manifests", name, ..] => (name, "application/vnd.oci.image.manifest.v1+json"),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let Ok(bytes) = tokio::fs::read(folder.join(file)).await else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let digest = match file.starts_with("sha256:") {
        true => file.to_owned(),
        false => format!("sha256:{}", hex::encode(Sha256::digest(&bytes))),
    };
    let headers = [(CONTENT_TYPE, kind.to_owned()), (CONTENT_LENGTH, bytes.len().to_string())];
    (headers, [("docker-content-digest", digest)], bytes).into_response()
}
