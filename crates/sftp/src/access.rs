//! The address of an SSH server, and the credentials for it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use secrecy::{ExposeSecret, SecretString};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A name or an IP address.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, self.port).fmt(f),
            Err(_) => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    pub user: String,
    pub proof: Proof,
    /// The host keys to trust, as `ssh-keygen -l` prints them: `SHA256:...`.
    pub fingerprints: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Proof {
    /// The text of a key file.
    PrivateKey(SecretString),
    Password(SecretString),
}

impl PartialEq for Proof {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::PrivateKey(ours), Self::PrivateKey(theirs))
            | (Self::Password(ours), Self::Password(theirs)) => {
                ours.expose_secret() == theirs.expose_secret()
            }
            _ => false,
        }
    }
}
