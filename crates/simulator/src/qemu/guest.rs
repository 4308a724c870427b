//! One QEMU process.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{fs, process::Child, time::sleep};

use super::{
    socket::{self, Connection},
    text,
};
use crate::Guest;

const POLL: Duration = Duration::from_millis(50);

pub struct QemuGuest {
    process: Mutex<Child>,
    /// The folder of this run, which goes with it.
    run: PathBuf,
    /// The lock on the agent's channel, which serves one caller at a time.
    agent_turn: tokio::sync::Mutex<()>,
}

/// Writes a CD-ROM's medium where QEMU can read it, and returns the path.
pub async fn store_medium(
    run: &Path,
    drive: &str,
    medium: Option<&[u8]>,
) -> Result<Option<String>, String> {
    let path = run.join(format!("{drive}.iso"));
    let _ = fs::remove_file(&path).await;
    let Some(bytes) = medium else { return Ok(None) };
    fs::write(&path, bytes).await.map_err(text)?;
    Ok(Some(path.display().to_string()))
}

impl QemuGuest {
    /// Attaches to a QEMU process, once it has set up every device.
    pub async fn attach(process: Child, run: PathBuf) -> Result<Self, String> {
        let guest = Self { process: process.into(), run, agent_turn: Default::default() };
        while guest.monitor("query-status", json!({})).await.is_err() {
            if !guest.is_running() {
                return Err("QEMU exited with code 1".into());
            }
            sleep(POLL).await;
        }
        Ok(guest)
    }

    async fn monitor(&self, command: &str, arguments: Value) -> Result<Value, String> {
        let mut monitor =
            Connection::to_monitor(&socket::names(&self.run).monitor).await.map_err(text)?;
        monitor.execute(command, arguments).await.map_err(text)?
    }
}

#[async_trait]
impl Guest for QemuGuest {
    fn is_running(&self) -> bool {
        matches!(self.process.lock().try_wait(), Ok(None))
    }

    async fn press_power_button(&self) {
        let _ = self.monitor("system_powerdown", json!({})).await;
    }

    async fn kill(&self) {
        // Unlike a signal, this lets QEMU write out the disk image's metadata.
        if self.monitor("quit", json!({})).await.is_err() {
            let _ = self.process.lock().start_kill();
        }
        while self.is_running() {
            sleep(POLL).await;
        }
    }

    async fn change_medium(&self, drive: &str, medium: Option<Bytes>) -> Result<(), String> {
        self.monitor("eject", json!({"id": drive, "force": true})).await?;
        if let Some(file) = store_medium(&self.run, drive, medium.as_deref()).await? {
            self.monitor(
                "blockdev-change-medium",
                json!({"id": drive, "filename": file, "format": "raw"}),
            )
            .await?;
        }
        Ok(())
    }

    async fn agent(&self, command: &str, arguments: Value) -> Option<Result<Value, String>> {
        let _turn = self.agent_turn.lock().await;
        Connection::to_agent(&socket::names(&self.run).agent)
            .await
            .ok()?
            .execute(command, arguments)
            .await
            .ok()
    }
}

impl Drop for QemuGuest {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.run);
    }
}
