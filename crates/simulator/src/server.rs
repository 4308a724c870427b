//! Serves a simulator over HTTPS on loopback.

use std::{fmt, io, net::Ipv4Addr, sync::Arc, time::Duration};

use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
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
    /// Listens on 127.0.0.1 as the simulator's front node, and at each other node's own loopback
    /// address as that node. Port 0 takes a free one.
    pub async fn start(simulator: Simulator, port: u16) -> Result<Self, SetupError> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let (port, mut accepting) = (listener.local_addr()?.port(), JoinSet::new());
        accepting.spawn(accept(listener, simulator.clone(), acceptor(&simulator)?));
        for node in &simulator.profile().nodes {
            let Some(address) = simulator.address_of(&node.name) else { continue };
            // 127.0.0.1 is taken by now, and some systems have no other loopback address.
            if let Ok(listener) = TcpListener::bind((address, port)).await {
                let simulator = simulator.through(&node.name);
                accepting.spawn(accept(listener, simulator.clone(), acceptor(&simulator)?));
            }
        }
        Ok(Self { port, _accepting: accepting })
    }

    /// The API's base URL.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}/api2/json", self.port)
    }
}

/// Serves the certificate that the front node has at the moment.
struct CurrentCertificate(Simulator);

impl fmt::Debug for CurrentCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the certificate of {}", self.0.front_node)
    }
}

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.certificates.lock().served(&self.0.front_node)?.key)
    }
}

/// A TLS acceptor that resumes no session, since in Proxmox none outlives a certificate.
fn acceptor(simulator: &Simulator) -> Result<TlsAcceptor, SetupError> {
    let mut tls = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(CurrentCertificate(simulator.clone())));
    tls.send_tls13_tickets = 0;
    Ok(TlsAcceptor::from(Arc::new(tls)))
}

async fn accept(listener: TcpListener, simulator: Simulator, tls: TlsAcceptor) {
    let mut connections = JoinSet::new();
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            connections.spawn(serve(simulator.clone(), tls.clone(), stream));
        }
        while connections.try_join_next().is_some() {}
    }
}

/// Serves one connection. An error concerns only its client, and so ends it quietly.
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
