//! What can be done once logged in.

use async_trait::async_trait;
use bytes::BufMut;
use russh::{Disconnect, client::Handle};
use russh_sftp::{
    client::{RawSftpSession, error::Error as SftpError},
    protocol::{FileAttributes, OpenFlags, Packet, StatusCode},
};

use crate::{Error, login::Doorman};

/// What every server must take in one request.
const CHUNK: usize = 32 << 10;

/// A login. Tests put a simulator's in its place.
#[async_trait]
pub trait Session: Send + Sync {
    /// Fails unless `folder` is there for this account to see.
    async fn look_at(&self, folder: &str) -> Result<(), Error>;

    /// Writes `bytes` to the file `draft` with mode 0600, and then renames that to `name`. A failure
    /// may leave the draft behind.
    async fn put(&self, folder: &str, draft: &str, name: &str, bytes: &[u8]) -> Result<(), Error>;

    async fn log_out(&self) {}
}

pub(crate) struct Sftp {
    pub requests: RawSftpSession,
    pub connection: Handle<Doorman>,
}

#[async_trait]
impl Session for Sftp {
    async fn look_at(&self, folder: &str) -> Result<(), Error> {
        self.requests.stat(format!("{folder}/.")).await.map(drop).map_err(within(folder))
    }

    async fn put(&self, folder: &str, draft: &str, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let [draft, path] = [draft, name].map(|file| format!("{folder}/{file}"));
        self.write(&draft, bytes).await.map_err(within(folder))?;
        self.replace(&draft, &path).await.map_err(within(folder))
    }

    async fn log_out(&self) {
        let _ = self.connection.disconnect(Disconnect::ByApplication, "", "").await;
    }
}

impl Sftp {
    /// Always a new file: an old one could have another mode, be a link, or have another writer.
    async fn write(&self, path: &str, bytes: &[u8]) -> Result<(), SftpError> {
        match self.requests.remove(path).await {
            Err(SftpError::Status(status)) if status.status_code == StatusCode::NoSuchFile => {}
            removed => drop(removed?),
        }
        let flags = OpenFlags::WRITE | OpenFlags::CREATE | OpenFlags::EXCLUDE;
        let private = FileAttributes { permissions: Some(0o600), ..FileAttributes::empty() };
        let file = self.requests.open(path, flags, private).await?.handle;
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            self.requests.write(&file, (index * CHUNK) as u64, chunk.to_vec()).await?;
        }
        self.requests.fsync(&file).await?;
        self.requests.close(file).await.map(drop)
    }

    /// The protocol's own rename refuses to replace a file.
    async fn replace(&self, from: &str, to: &str) -> Result<(), SftpError> {
        let mut paths = Vec::new();
        for path in [from, to] {
            paths.put_u32(path.len() as u32);
            paths.put_slice(path.as_bytes());
        }
        match self.requests.extended("posix-rename@openssh.com", paths).await? {
            Packet::Status(status) if status.status_code == StatusCode::Ok => Ok(()),
            Packet::Status(status) => Err(status.into()),
            _ => Err(SftpError::UnexpectedPacket),
        }
    }
}

fn within(folder: &str) -> impl Fn(SftpError) -> Error {
    move |error| match error {
        SftpError::Status(status) => {
            Error::Denied { folder: folder.to_owned(), problem: status.status_code.to_string() }
        }
        other => Error::Broken(other.to_string()),
    }
}
