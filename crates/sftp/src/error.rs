//! The errors of a login or a transfer. No variant holds a credential or a file's content.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot connect: {0}")]
    Unreachable(String),
    /// The server's host key is not trusted, so the credentials were not sent.
    #[error("its host key {0} is not trusted")]
    Untrusted(String),
    #[error("the private key is not an Ed25519 or RSA key without a passphrase")]
    UnusableKey,
    #[error("the login as {0} was refused")]
    LoginRefused(String),
    /// The server answered the request with an error.
    #[error("cannot write in {folder}: {problem}")]
    Denied { folder: String, problem: String },
    /// The connection broke. The last request may still be carried out.
    #[error("the connection broke: {0}")]
    Broken(String),
}

impl Error {
    /// Whether a write may have been carried out, or may still be.
    pub fn may_have_landed(&self) -> bool {
        matches!(self, Self::Broken(_))
    }
}
