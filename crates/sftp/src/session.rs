//! The file operations of an SFTP session.

use async_trait::async_trait;
use bytes::BufMut;
use russh::{Disconnect, client::Handle};
use russh_sftp::{
    client::{RawSftpSession, error::Error as SftpError},
    protocol::{FileAttributes, OpenFlags, Packet, StatusCode},
};

use crate::{Error, login::HostKeyVerifier};

/// The bytes in one write request: the size that every SFTP server must accept.
const CHUNK: usize = 32 << 10;
/// The file that `probe` creates. It is hidden, so Proxmox does not list it.
const PROBE: &str = ".capve-probe";
const KEEP: &str = ".keep";

/// A logged-in SFTP session. Tests use a simulator's in its place.
#[async_trait]
pub trait Session: Send + Sync {
    /// Fails unless this account can make files in `folder`.
    async fn probe(&self, folder: &str) -> Result<(), Error>;

    /// Creates a hidden file in `folder`, unless it exists or the account may not. Proxmox removes
    /// a folder that it has emptied, and recreates it writable by root alone.
    async fn keep(&self, folder: &str) -> Result<(), Error>;

    /// Writes a new file with mode 0600. A failure may leave part of it behind.
    async fn write(&self, folder: &str, name: &str, bytes: &[u8]) -> Result<(), Error>;

    /// Renames `from` to `to`, atomically replacing any file of that name.
    async fn rename(&self, folder: &str, from: &str, to: &str) -> Result<(), Error>;

    async fn log_out(&self) {}
}

pub(crate) struct Sftp {
    pub requests: RawSftpSession,
    pub connection: Handle<HostKeyVerifier>,
}

#[async_trait]
impl Session for Sftp {
    async fn probe(&self, folder: &str) -> Result<(), Error> {
        let path = format!("{folder}/{PROBE}");
        let flags = OpenFlags::WRITE | OpenFlags::CREATE;
        let make_and_remove = async {
            let file = self.requests.open(&path, flags, FileAttributes::empty()).await?.handle;
            self.requests.close(file).await?;
            self.remove(&path).await
        };
        make_and_remove.await.map_err(within(folder))
    }

    async fn keep(&self, folder: &str) -> Result<(), Error> {
        let flags = OpenFlags::WRITE | OpenFlags::CREATE | OpenFlags::EXCLUDE;
        match self.requests.open(format!("{folder}/{KEEP}"), flags, FileAttributes::empty()).await {
            Ok(file) => self.requests.close(file.handle).await.map(drop).map_err(within(folder)),
            Err(SftpError::Status(_)) => Ok(()),
            Err(error) => Err(within(folder)(error)),
        }
    }

    async fn write(&self, folder: &str, name: &str, bytes: &[u8]) -> Result<(), Error> {
        self.write_anew(&format!("{folder}/{name}"), bytes).await.map_err(within(folder))
    }

    async fn rename(&self, folder: &str, from: &str, to: &str) -> Result<(), Error> {
        let [from, to] = [from, to].map(|file| format!("{folder}/{file}"));
        self.replace(&from, &to).await.map_err(within(folder))
    }

    async fn log_out(&self) {
        let _ = self.connection.disconnect(Disconnect::ByApplication, "", "").await;
    }
}

impl Sftp {
    async fn remove(&self, path: &str) -> Result<(), SftpError> {
        match self.requests.remove(path).await {
            Err(SftpError::Status(status)) if status.status_code == StatusCode::NoSuchFile => {
                Ok(())
            }
            removed => removed.map(drop),
        }
    }

    /// Writes `path` as a new file: an old one could be a link, or have another mode or writer.
    async fn write_anew(&self, path: &str, bytes: &[u8]) -> Result<(), SftpError> {
        self.remove(path).await?;
        let flags = OpenFlags::WRITE | OpenFlags::CREATE | OpenFlags::EXCLUDE;
        let private = FileAttributes { permissions: Some(0o600), ..FileAttributes::empty() };
        let file = self.requests.open(path, flags, private).await?.handle;
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            self.requests.write(&file, (index * CHUNK) as u64, chunk.to_vec()).await?;
        }
        self.requests.fsync(&file).await?;
        self.requests.close(file).await.map(drop)
    }

    /// Renames with OpenSSH's extension, since SFTP's own rename refuses to replace a file.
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
