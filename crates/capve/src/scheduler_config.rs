//! The flag that `manager`, `check` and `plan` share.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use capve_scheduler::Scheduler;
use clap::Args;

use crate::files;

#[derive(Args)]
#[group(id = "scheduler")]
pub struct Options {
    /// A YAML file that turns scheduler plugins on or off
    #[arg(long, value_name = "FILE")]
    scheduler_plugin_config: Option<PathBuf>,
}

impl Options {
    pub fn load(&self) -> Result<Scheduler> {
        let Some(path) = &self.scheduler_plugin_config else { return Ok(Scheduler::default()) };
        let load = || {
            let text = files::read_text(path)?;
            let config = text
                .parse()
                .map_err(|error| anyhow!("{error}{}", files::no_break_space_hint(&text)));
            anyhow::Ok(Scheduler::new(&config?)?)
        };
        load().with_context(|| format!("cannot use the scheduler config {}", path.display()))
    }
}
