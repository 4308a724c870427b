//! An address to listen on, as Kubernetes' programs take it in a flag.

use std::net::SocketAddr;

/// Reads `IP:PORT`, or `:PORT` for every interface.
pub fn parse(text: &str) -> Result<SocketAddr, &'static str> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    format!("{host}{text}").parse().map_err(|_| "expected IP:PORT or :PORT")
}
