//! The state that a lab keeps across restarts: its keys and its ports.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};

use crate::processes::Processes;

const FOLDER: &str = "kept";
const COMPLETE: &str = "complete";

/// The folder in which a lab keeps its state across restarts. With no folder, nothing is kept.
#[derive(Default)]
pub struct PersistentState(Option<PathBuf>);

impl PersistentState {
    pub fn of(lab: &Path) -> Self {
        Self(Some(lab.join(FOLDER)))
    }

    /// Whether the lab keeps its state across restarts.
    pub fn last(&self) -> bool {
        self.0.is_some()
    }

    /// Whether the providers have been installed. From then on, the lab may hold someone's clusters.
    pub fn is_complete(&self) -> bool {
        self.0.as_ref().is_some_and(|folder| folder.join(COMPLETE).exists())
    }

    pub fn set_complete(&self) -> Result<()> {
        self.keep(COMPLETE, || Ok(()))
    }

    /// The value that is stored as `name`. The first time, `make` creates it.
    pub fn keep<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(folder) = &self.0 else { return make() };
        let path = folder.join(name);
        if path.exists() {
            return serde_json::from_slice(&fs::read(&path)?)
                .with_context(|| format!("{} is damaged", path.display()));
        }
        let value = make()?;
        fs::create_dir_all(folder)?;
        let file = fs::File::create(path)?;
        serde_json::to_writer(&file, &value)?;
        file.sync_all()?;
        Ok(value)
    }

    pub fn port(&self, name: &str, processes: &Processes) -> Result<u16> {
        if !self.last() {
            return processes.free_port();
        }
        let mut is_new = false;
        let port = self.keep(&format!("{name}-port"), || {
            is_new = true;
            processes.lasting_port()
        })?;
        match is_new {
            true => Ok(port),
            false => (processes.port_among(port..port.saturating_add(1))).with_context(|| {
                format!("the lab needs its port {port} again; stop what has taken it")
            }),
        }
    }
}
