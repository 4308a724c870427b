//! Carries requests to Proxmox. Tests swap the network for a simulator in the same process.

use std::{error::Error as StdError, io, time::Duration};

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use hyper::ext::ReasonPhrase;

use crate::{Endpoint, Error, Fingerprint, InvalidValue, NodeName, Route, Trust, tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Just over Proxmox's own limit of 30 s per hop, so that its error arrives before ours.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(35);
/// Proxmox closes a connection after 5 idle seconds; a write sent at that moment might or might not arrive.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
/// Room for the resource list of about 50,000 guests.
const REPLY_LIMIT: usize = 32 << 20;

/// One call. It holds credentials, and so has no `Debug`.
pub struct Request {
    pub route: Route,
    /// The node whose API worker it takes.
    pub node: Option<NodeName>,
    /// Path and query, below `/api2/json`.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// An answer of any status.
pub struct Reply {
    pub status: u16,
    /// The status line's text, which is where Proxmox puts its error messages.
    pub reason: String,
    pub body: Bytes,
}

/// Sends each request at most once.
#[async_trait]
pub trait Transport: Send + Sync {
    async fn send(&self, request: Request) -> Result<Reply, Error>;
}

/// The real transport. It follows no redirect and uses no proxy, so credentials go to the endpoint alone.
pub struct Https {
    endpoint: Endpoint,
    http: reqwest::Client,
    presented: tls::Presented,
}

impl Https {
    pub fn new(endpoint: Endpoint, trust: &Trust) -> Result<Self, InvalidValue> {
        let presented = tls::Presented::default();
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(trust.client_config(presented.clone())?)
            .https_only(true)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .user_agent(concat!("capve/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|_| InvalidValue::unquoted("the TLS configuration", "usable"))?;
        Ok(Self { endpoint, http, presented })
    }

    /// The fingerprint of the first certificate that the server showed, trusted or not.
    pub fn presented(&self) -> Option<Fingerprint> {
        self.presented.get().copied()
    }

    fn classify(&self, error: reqwest::Error) -> Error {
        let mut cause: &(dyn StdError + 'static) = &error;
        while let Some(inner) = inner_cause(cause) {
            if let Some(refusal) = inner.downcast_ref().and_then(tls::refusal) {
                return Error::Untrusted(refusal);
            }
            cause = inner;
        }
        let cause = if error.is_timeout() { "timed out".to_owned() } else { cause.to_string() };
        let text = format!("{}: {cause}", self.endpoint);
        match (error.is_connect(), self.endpoint.has_usual_port()) {
            (true, true) => Error::Unreachable(text),
            (true, false) => Error::Unreachable(text + " (Proxmox itself listens on port 8006)"),
            (false, _) => Error::Unanswered(text),
        }
    }
}

/// `io::Error::source` skips the error that it wraps, which is the one that rustls made.
fn inner_cause<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a (dyn StdError + 'static)> {
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => error.source(),
    }
}

#[async_trait]
impl Transport for Https {
    async fn send(&self, request: Request) -> Result<Reply, Error> {
        let url = format!("{}{}", self.endpoint, request.target);
        let call = self.http.request(request.route.method(), url).headers(request.headers);
        let mut response = call.body(request.body).send().await.map_err(|e| self.classify(e))?;

        let status = response.status();
        let reason = match response.extensions().get::<ReasonPhrase>() {
            Some(phrase) => String::from_utf8_lossy(phrase.as_bytes()).into_owned(),
            None => status.canonical_reason().unwrap_or_default().to_owned(),
        };
        let mut body = BytesMut::new();
        while let Some(chunk) = response.chunk().await.map_err(|e| self.classify(e))? {
            if body.len() + chunk.len() > REPLY_LIMIT {
                return Err(Error::BadReply(format!("it is over {} MiB", REPLY_LIMIT >> 20)));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Reply { status: status.as_u16(), reason, body: body.freeze() })
    }
}
