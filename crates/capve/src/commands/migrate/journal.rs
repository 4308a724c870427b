//! The folder that has a migration's plan, how far it has come, and the objects as they were.

use std::{
    fs::{self, DirBuilder, File},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::step::Step;

const OBJECTS: &str = "objects.yaml";
const PLAN: &str = "plan.json";
const PROGRESS: &str = "progress.json";

/// All steps of a migration, in order.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    /// The UID of the namespace `kube-system`, which tells one management cluster from another.
    pub cluster_id: String,
    /// The name of the old provider, such as `CAPMOX`.
    pub source: String,
    pub entries: Vec<Entry>,
    /// The index of the first entry that hands the Clusters to CAPVE. From there on, there is no way back.
    pub point_of_no_return: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub step: Step,
    /// The steps that take it back, whether it was done or only begun.
    pub undo: Vec<Step>,
}

impl Plan {
    pub fn add(&mut self, step: Step, undo: impl IntoIterator<Item = Step>) {
        self.entries.push(Entry { step, undo: undo.into_iter().collect() });
    }
}

/// How far a migration has come. It is stored before each step.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    /// The index of the entry that has been begun.
    pub entry: usize,
    /// On the way back, the index of the step that has been begun.
    pub undoing: Option<usize>,
}

pub struct Journal(PathBuf);

impl Journal {
    pub fn at(folder: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(folder).context("cannot use --folder")?))
    }

    pub fn folder(&self) -> std::path::Display<'_> {
        self.0.display()
    }

    pub fn load(&self) -> Result<Option<(Plan, Progress)>> {
        let Some(plan) = self.read(PLAN)? else { return Ok(None) };
        let progress = self.read(PROGRESS)?;
        Ok(Some((
            plan,
            progress.with_context(|| format!("{} lacks {PROGRESS}; put it back", self.folder()))?,
        )))
    }

    /// Saves `objects`, and then `plan`, which begins the migration.
    pub fn begin(&self, plan: &Plan, objects: &[Value]) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        made.with_context(|| format!("cannot make {}; name another --folder", self.folder()))?;
        self.write(OBJECTS, serde_saphyr::to_string_multiple(objects)?.as_bytes())?;
        self.record(Progress::default())?;
        self.write(PLAN, &serde_json::to_vec(plan)?)
    }

    pub fn record(&self, progress: Progress) -> Result<()> {
        self.write(PROGRESS, &serde_json::to_vec(&progress)?)
    }

    /// Drops a plan that has been taken back, so that the next run makes a new one.
    pub fn discard(&self) -> Result<()> {
        fs::remove_file(self.0.join(PLAN))
            .with_context(|| format!("cannot remove {PLAN} from {}", self.folder()))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let read = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => {
                bytes.map_err(anyhow::Error::from).and_then(|it| Ok(serde_json::from_slice(&it)?))
            }
        };
        read.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Writes a file whole or not at all. It may hold credentials.
    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let draft = self.0.join(format!("{name}.draft"));
        let write = || {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(bytes)?;
            file.sync_all()?;
            fs::rename(&draft, self.0.join(name))?;
            File::open(&self.0)?.sync_all()
        };
        write().with_context(|| format!("cannot write {name} in {}", self.folder()))
    }
}
