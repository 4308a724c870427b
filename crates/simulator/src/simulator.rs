//! The simulated cluster, and the way of a request through it.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep, timeout},
};

use crate::{
    Backend, Effect, Profile, SetupError,
    api::{self, Call, ha::manager},
    certificates::Certificates,
    error::{ApiError, Result},
    fault::Faults,
    files::node_address,
    locks::Locks,
    model::State,
    wire::{request, response},
};

const WORKERS_PER_NODE: usize = 3;
/// How long one node waits for another.
const HOP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long pveproxy keeps the connection of an upload that it has no answer to.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(5);
const REFUSAL_DELAY: Duration = Duration::from_secs(3);

/// One Proxmox cluster. Clones share it.
#[derive(Clone)]
pub struct Simulator {
    shared: Arc<Shared>,
    /// The node that takes this handle's connections.
    pub(crate) front_node: String,
    suffers_faults: bool,
}

pub struct Shared {
    pub(crate) profile: Profile,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) certificates: Mutex<Certificates>,
    pub(crate) state: Mutex<State>,
    pub(crate) locks: Locks,
    pub(crate) faults: Mutex<Faults>,
    /// What a download finds at each URL, without dialling it.
    pub(crate) web: Mutex<HashMap<String, Bytes>>,
    /// The real file's checksum, for each URL that serves a stand-in.
    pub(crate) stand_ins: Mutex<HashMap<String, String>>,
    /// The folder below which storages keep their snippets in real files.
    pub(crate) real_folder: OnceLock<PathBuf>,
    pub(crate) log: Mutex<Vec<LoggedRequest>>,
    pub(crate) task_ends: Notify,
    workers: HashMap<String, Semaphore>,
    booted: (i64, Instant),
}

/// A line of the request log.
#[derive(Clone, Debug, Default, Serialize)]
pub struct LoggedRequest {
    /// When it was answered, counted from the simulator's start.
    pub second: f64,
    pub method: String,
    /// The path, decoded and without `/api2/json`.
    pub path: String,
    /// The node that took the connection.
    pub endpoint: String,
    /// The caller; empty if the credentials were refused.
    pub user: String,
    pub status: u16,
    /// The parameters from the query and the body. A password reads `*`.
    pub parameters: BTreeMap<String, String>,
    /// The `smbios1` of the VM in the path, as the request found it.
    pub smbios: Option<String>,
    /// The description of that VM, as the request found it.
    pub description: Option<String>,
}

impl Deref for Simulator {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl Simulator {
    /// Starts a cluster. Needs a Tokio runtime, whose clock it follows, paused or not.
    pub fn new(
        profile: Profile,
        backend: Arc<dyn Backend>,
    ) -> std::result::Result<Self, SetupError> {
        let front_node = profile.nodes.first().ok_or(SetupError::NoNodes)?.name.clone();
        let workers =
            profile.nodes.iter().map(|node| (node.name.clone(), Semaphore::new(WORKERS_PER_NODE)));
        let addresses = (profile.nodes.iter().enumerate())
            .map(|(index, node)| (node.name.clone(), node_address(index)));
        let shared = Arc::new(Shared {
            certificates: Certificates::generate(addresses)?.into(),
            state: Mutex::new(State::new(&profile)),
            workers: workers.collect(),
            booted: (jiff::Timestamp::now().as_second(), Instant::now()),
            locks: Locks::default(),
            web: Mutex::default(),
            stand_ins: Mutex::default(),
            real_folder: OnceLock::new(),
            log: Mutex::default(),
            task_ends: Notify::new(),
            faults: Mutex::default(),
            backend,
            profile,
        });

        let (sampled, interval) = (Arc::downgrade(&shared), shared.profile.timing.sample_interval);
        tokio::spawn(async move {
            while sampled.upgrade().map(|shared| shared.state.lock().take_samples()).is_some() {
                sleep(interval).await;
            }
        });
        let (managed, node) = (Arc::downgrade(&shared), front_node.clone());
        tokio::spawn(async move {
            while let Some(shared) = managed.upgrade() {
                manager::work(&Self { shared, front_node: node.clone(), suffers_faults: false })
                    .await;
                sleep(manager::ROUND).await;
            }
        });
        Ok(Self { shared, front_node, suffers_faults: true })
    }

    /// The same cluster, reached through another of its nodes.
    pub fn through(&self, node: &str) -> Self {
        Self { front_node: node.to_owned(), ..self.clone() }
    }

    /// The same cluster, for a request that has had its fault already.
    pub fn without_faults(&self) -> Self {
        Self { suffers_faults: false, ..self.clone() }
    }

    pub fn profile(&self) -> &Profile {
        &self.shared.profile
    }

    pub fn front_node(&self) -> &str {
        &self.front_node
    }

    /// Seconds since 1970.
    pub fn now(&self) -> i64 {
        self.booted.0 + self.booted.1.elapsed().as_secs() as i64
    }

    /// The clock of its logs: seconds since its start.
    pub fn second(&self) -> f64 {
        self.booted.1.elapsed().as_secs_f64()
    }

    /// Answers one request; `None` closes the connection instead. As on a real host, the work goes
    /// on if the caller hangs up.
    pub async fn handle(&self, request: Request<Bytes>) -> Option<Response<Bytes>> {
        let Some(path) = request.uri().path().strip_prefix("/api2/json").map(String::from) else {
            return Some(self.inspect(&request).await);
        };
        self.state.lock().node(&self.front_node).ok().filter(|node| node.online)?;
        let user = self.authenticate(&request).unwrap_or_default();
        let line = format!("{} {}", request.method(), request::unescape(&path));
        let effect = self.suffers_faults.then(|| self.faults.lock().strike(&line, &user)).flatten();
        match effect {
            Some(Effect::Drop) => return None,
            Some(Effect::NotForwarded) => {
                return Some(response::failure(&ApiError::new(595, "Connection refused")));
            }
            Some(Effect::ExpireTickets) => self.expire_tickets(),
            _ => {}
        }

        let (simulator, is_upload) = (self.clone(), path.ends_with("/upload"));
        let answer = tokio::spawn(async move {
            if let Some(Effect::LandLate(seconds)) = effect {
                sleep(Duration::from_secs(seconds)).await;
            }
            simulator.answer(request, &path, effect).await
        });
        match effect {
            Some(Effect::LandLate(_)) => None,
            Some(Effect::LoseReply) => answer.await.ok().and(None),
            Some(Effect::TimeOut) => Some(response::failure(&hop_timeout().await)),
            Some(Effect::StripReason) => answer.await.ok().map(response::without_reason),
            _ if is_upload => timeout(UPLOAD_TIMEOUT, answer).await.ok()?.ok(),
            _ => answer.await.ok(),
        }
    }

    async fn answer(
        &self,
        request: Request<Bytes>,
        path: &str,
        effect: Option<Effect>,
    ) -> Response<Bytes> {
        let mut logged = LoggedRequest {
            method: request.method().to_string(),
            path: request::unescape(path),
            endpoint: self.front_node.clone(),
            ..LoggedRequest::default()
        };
        let response =
            match self.dispatch(&request, path.trim_end_matches('/'), effect, &mut logged).await {
                Ok(data) => response::json(&json!({"data": data})),
                Err(error) => {
                    if error.status == 401 || (error.status == 403 && path.ends_with("/upload")) {
                        sleep(REFUSAL_DELAY).await;
                    }
                    response::failure(&error)
                }
            };
        logged.status = response.status().as_u16();
        logged.second = self.second();
        self.log.lock().push(logged);
        response
    }

    /// Authenticates, routes, authorizes, forwards, validates and runs (`HTTPServer::rest_handler`).
    async fn dispatch(
        &self,
        request: &Request<Bytes>,
        path: &str,
        effect: Option<Effect>,
        logged: &mut LoggedRequest,
    ) -> Result {
        if !(request.method() == Method::POST && path == "/access/ticket") {
            logged.user = self.authenticate(request)?;
        }
        let parameters = request::parameters(request)?;
        logged.parameters = parameters.values.clone();
        logged.parameters.entry("password".into()).and_modify(|password| *password = "*".into());

        let (route, in_path) = api::find(self.profile.release, request.method(), path)?;
        let vmid = in_path.get("vmid").and_then(|vmid| vmid.parse().ok());
        let call =
            Call { effect, ..Call::new(self.clone(), logged.user.clone(), in_path, parameters) };
        route.check_permission(&call)?;
        let node = call.get("node").filter(|_| route.is_proxied);
        let workers = self.forward(node.unwrap_or(&self.front_node)).await?;
        let _worker = workers.acquire().await;
        sleep(self.profile.timing.request).await;
        let found =
            |key| vmid.and_then(|vmid| call.state().vms.get(&vmid)?.config.get(key).cloned());
        (logged.smbios, logged.description) = (found("smbios1"), found("description"));
        route.validate(&call)?;
        self.read_real_files();
        (route.handler)(call).await
    }

    fn authenticate(&self, request: &Request<Bytes>) -> Result<String> {
        let access = &self.state.lock().access;
        let refused = |message| ApiError::new(401, message).bare();
        let cookies = request::header_text(request, "cookie").unwrap_or_default();
        if let Some(ticket) =
            cookies.split(';').find_map(|cookie| cookie.trim().strip_prefix("PVEAuthCookie="))
        {
            let ticket = access
                .live_ticket(&request::unescape(ticket))
                .ok_or(refused("Authentication failed!"))?;
            let csrf = request::header_text(request, "csrfpreventiontoken");
            if request.method() != Method::GET && csrf != Some(&ticket.csrf) {
                return Err(refused("Permission denied - invalid csrf token"));
            }
            return Ok(ticket.user.clone());
        }
        let header = request::header_text(request, "authorization").unwrap_or_default();
        let token = header.strip_prefix("PVEAPIToken=").ok_or(refused("No ticket"))?;
        match token.rsplit_once('=') {
            Some((id, secret)) if access.tokens.get(id).is_some_and(|known| known == secret) => {
                Ok(id.to_owned())
            }
            _ => Err(refused("Authentication failed!")),
        }
    }

    async fn forward(&self, node: &str) -> Result<&Semaphore> {
        let workers = self.workers.get(node).ok_or_else(|| {
            format!("hostname lookup '{node}' failed - failed to get address info for: {node}: Temporary failure in name resolution")
        })?;
        let (online, hanging) =
            self.state.lock().node(node).map(|node| (node.online, node.hanging))?;
        match (online, hanging) {
            (false, _) => Err(ApiError::new(595, "No route to host")),
            (true, true) => Err(hop_timeout().await),
            (true, false) => Ok(workers),
        }
    }
}

async fn hop_timeout() -> ApiError {
    sleep(HOP_TIMEOUT).await;
    ApiError::new(596, "Connection timed out")
}
