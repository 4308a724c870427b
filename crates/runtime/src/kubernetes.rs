//! Clients of Kubernetes that give up on a server that has died without a word.

use std::time::Duration;

use kube::{Client, Config, client::ClientBuilder, runtime::watcher};
use tower::timeout::TimeoutLayer;

/// How long a call may take until its answer begins.
const DEADLINE: Duration = Duration::from_secs(30);
/// How long one watch lasts, in seconds.
const WATCH_SECONDS: u32 = 60;
/// How long a connection may be silent. A quiet watch is, until it ends.
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 15);

pub fn client(mut config: Config) -> kube::Result<Client> {
    config.read_timeout = Some(SILENCE);
    Ok(ClientBuilder::try_from(config)?.with_layer(&TimeoutLayer::new(DEADLINE)).build())
}

/// A client of the cluster that the kubeconfig names, or that this Pod runs in.
pub async fn default_client() -> kube::Result<Client> {
    client(Config::infer().await.map_err(kube::Error::InferConfig)?)
}

pub fn watch_config() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_SECONDS)
}

#[cfg(test)]
mod tests {
    use tokio::{net::TcpListener, time::Instant};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_to_a_server_that_never_answers_ends() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", server.local_addr().unwrap());
        let mut config = Config::new(url.parse().unwrap());
        config.connect_timeout = None;
        let began = Instant::now();
        let error = client(config).unwrap().apiserver_version().await.unwrap_err();
        assert!(error.to_string().contains("timed out"), "{error}");
        assert_eq!(began.elapsed().as_secs(), DEADLINE.as_secs());
    }
}
