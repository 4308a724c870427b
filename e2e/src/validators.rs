//! The real cloud-init and netplan, for checking what we render without booting it.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::cache;

const SCRIPT: &str = include_str!("../scripts/unpack-validators.sh");

/// A folder with `cloud-init` and `netplan`.
pub fn ensure() -> Result<PathBuf> {
    let unpack = |folder: &_| {
        cache::run(Command::new("bash").args(["-c", SCRIPT]).current_dir(folder)).map(drop)
    };
    let folder = cache::folder("validators", &[SCRIPT], unpack).ok();
    folder.context(
        "cannot unpack cloud-init and netplan; that needs Debian or Ubuntu, after `apt-get update`",
    )
}
