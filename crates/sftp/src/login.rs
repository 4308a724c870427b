//! Connects, checks the host's key, and only then logs in.

use std::{sync::Arc, time::Duration};

use russh::{
    client::{self, Handle},
    keys::{HashAlg, PrivateKeyWithHashAlg, PublicKeyOrCertificate, decode_secret_key},
};
use russh_sftp::client::RawSftpSession;
use secrecy::ExposeSecret;
use tokio::time::timeout;

use crate::{Access, Address, Error, Proof, Session, session::Sftp};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn log_in(address: &Address, access: &Access) -> Result<Box<dyn Session>, Error> {
    let attempt = async {
        let config = client::Config {
            nodelay: true,
            inactivity_timeout: Some(4 * LOGIN_TIMEOUT),
            ..<_>::default()
        };
        let target = (&*address.host, address.port);
        let verifier = HostKeyVerifier(access.fingerprints.clone());
        let mut connection = client::connect(config.into(), target, verifier).await?;
        authenticate(&mut connection, access).await?;

        let channel = connection.channel_open_session().await?;
        channel.request_subsystem(true, "sftp").await?;
        let requests = RawSftpSession::new(channel.into_stream());
        (requests.init().await)
            .map_err(|problem| Error::Unreachable(format!("it offers no SFTP ({problem})")))?;
        Ok(Box::new(Sftp { requests, connection }) as _)
    };
    timeout(LOGIN_TIMEOUT, attempt)
        .await
        .unwrap_or(Err(Error::Unreachable("it timed out".to_owned())))
}

async fn authenticate(
    connection: &mut Handle<HostKeyVerifier>,
    access: &Access,
) -> Result<(), Error> {
    let answer = match &access.proof {
        Proof::Password(password) => {
            connection.authenticate_password(&access.user, password.expose_secret()).await?
        }
        Proof::PrivateKey(text) => {
            let key = decode_secret_key(text.expose_secret().trim(), None).ok();
            let key = key.filter(|key| key.algorithm().is_ed25519() || key.algorithm().is_rsa());
            let key = Arc::new(key.ok_or(Error::UnusableKey)?);
            let key = PrivateKeyWithHashAlg::new(key, Some(HashAlg::Sha512));
            connection.authenticate_publickey(&access.user, key).await?
        }
    };
    if answer.success() { Ok(()) } else { Err(Error::LoginRefused(access.user.clone())) }
}

/// Lets in only the host keys that have these fingerprints.
pub struct HostKeyVerifier(Vec<String>);

impl client::Handler for HostKeyVerifier {
    type Error = Error;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, Error> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = key else { return Ok(false) };
        let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
        if self.0.contains(&fingerprint) { Ok(true) } else { Err(Error::Untrusted(fingerprint)) }
    }
}

impl From<russh::Error> for Error {
    fn from(error: russh::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}
