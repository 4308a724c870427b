//! Serves a simulator over HTTPS on loopback.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::{SetupError, Simulator};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A listening simulator. Dropping it closes the port and every connection.
pub struct Server {
    pub port: u16,
    _accepting: JoinSet<()>,
}

impl Server {
    /// Listens on 127.0.0.1; port 0 takes a free one.
    pub async fn start(simulator: Simulator, port: u16) -> Result<Self, SetupError> {
        let certificates = &simulator.certificates;
        let key = PrivateKeyDer::Pkcs8(certificates.leaf_key.serialize_der().into());
        let tls = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificates.leaf.der().clone()], key)?;
        let tls = TlsAcceptor::from(Arc::new(tls));

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let port = listener.local_addr()?.port();
        let mut accepting = JoinSet::new();
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                if let Ok((stream, _)) = listener.accept().await {
                    connections.spawn(serve(simulator.clone(), tls.clone(), stream));
                }
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { port, _accepting: accepting })
    }

    /// The API's base URL.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}/api2/json", self.port)
    }
}

/// A connection that fails concerns only its client, so errors end it quietly.
async fn serve(simulator: Simulator, tls: TlsAcceptor, stream: TcpStream) {
    let _ = stream.set_nodelay(true);
    let Ok(stream) = tls.accept(stream).await else { return };
    let service = service_fn(|request: Request<Incoming>| {
        let simulator = simulator.clone();
        async move {
            let (head, body) = request.into_parts();
            let request = Request::from_parts(
                head,
                body.collect().await.map_err(io::Error::other)?.to_bytes(),
            );
            let response =
                simulator.handle(request).await.ok_or(io::ErrorKind::ConnectionAborted)?;
            io::Result::Ok(response.map(Full::new))
        }
    });
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
