//! Kills `capve migrate` after each of its writes, before it learns the answer.

use std::{collections::HashSet, fs, path::PathBuf, process::Output, sync::Arc};

use anyhow::Result;
use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{Request, State},
    response::Response,
};
use capve_e2e::Shell;
use kube::{Client, Config, config::Kubeconfig};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, sync::Notify, task::JoinSet};

/// A proxy in front of the API server.
pub struct Interrupter {
    shell: Shell,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    client: Client,
    progress_file: PathBuf,
    /// Each write that has landed, with the step that it was part of.
    writes: Mutex<HashSet<String>>,
    has_written: Notify,
}

async fn forward(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    parts.headers.remove("host");
    let step = fs::read_to_string(&shared.progress_file).unwrap_or_default();
    let write =
        (parts.method != "GET").then(|| format!("{step} {} {}", parts.method, parts.uri.path()));
    let body = to_bytes(body, usize::MAX).await.unwrap().to_vec();
    let response = shared.client.send(Request::from_parts(parts, body.into())).await.unwrap();
    if response.status().is_success()
        && write.is_some_and(|write| shared.writes.lock().insert(write))
    {
        shared.has_written.notify_one();
        std::future::pending::<()>().await;
    }
    response.map(Body::new)
}

impl Interrupter {
    pub async fn start(shell: &Shell) -> Result<Self> {
        let kubeconfig = Kubeconfig::read_from(&shell.variables["KUBECONFIG"])?;
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        let shared = Arc::new(Shared {
            client: config.try_into()?,
            progress_file: shell.home.join("migration/progress.json"),
            writes: Mutex::default(),
            has_written: Notify::new(),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let server = json!({"server": format!("http://{}", listener.local_addr()?)});
        let kubeconfig = json!({
            "current-context": "a", "clusters": [{"name": "a", "cluster": server}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        });
        let path = shell.home.join("interrupter.kubeconfig");
        fs::write(&path, kubeconfig.to_string())?;
        let router = Router::new().fallback(forward).with_state(shared.clone());
        let server = JoinSet::from_iter([async { axum::serve(listener, router).await.unwrap() }]);
        Ok(Self {
            shell: shell.clone().with([("KUBECONFIG", path.display())]),
            shared,
            _server: server,
        })
    }

    /// Runs `line`, and kills it at its first new write. `None` if it was killed.
    pub async fn run_once(&self, line: &str) -> Result<Option<Output>> {
        tokio::select! {
            output = self.shell.output(line, "") => output.map(Some),
            () = self.shared.has_written.notified() => Ok(None),
        }
    }

    /// Runs `line` again and again until it ends by itself with `code`. Returns how often it was killed.
    pub async fn run_to_its_end(&self, line: &str, code: i32) -> Result<usize> {
        let mut kills = 0;
        loop {
            let Some(output) = self.run_once(line).await? else {
                kills += 1;
                continue;
            };
            assert_eq!(
                output.status.code(),
                Some(code),
                "{}",
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            );
            return Ok(kills);
        }
    }
}
